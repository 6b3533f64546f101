"""The verbs for the audit log, and for the settings of a running node."""

import pytest


def test_the_audit_log_is_listed_oldest_first(operator):
    operator.declare("=orders")
    operator.ctl("purge_queue =orders")
    rows = operator.json("list_audit_log user protocol action --since 1h --object =orders")
    assert [list(row.values()) for row in rows] == [
        ["guest", "http", "queue.created"],
        ["guest", "http", "queue.purged"],
    ]
    assert operator.ctl("list_audit_log name --limit 1 -s --formatter csv") == "'=orders\n"
    assert "such as 7D" in operator.error("ctl list_audit_log --since yesterday")


def test_limits_are_set_in_the_forms_of_rabbitmqctl(operator):
    route = f"nodes/{operator.node.name}/settings"
    usual = operator.node.api("GET", route)
    assert "log level is warning" in operator.ctl("set_log_level WARNING")
    assert "2,000,000,000 bytes" in operator.ctl("set_vm_memory_high_watermark absolute 2GB")
    assert "1,024 bytes" in operator.ctl("set_disk_free_limit 1KiB")
    operator.ctl("set_vm_memory_high_watermark 0.5")
    operator.ctl("set_disk_free_limit mem_relative 0.005")
    status = operator.json("status")
    assert status["mem_limit"] == pytest.approx(100 * status["disk_free_limit"])
    assert "with a point" in operator.error("ctl set_vm_memory_high_watermark 0,5")
    assert "follows `absolute`" in operator.error("ctl set_vm_memory_high_watermark 2GB")
    assert "is no size" in operator.error("ctl set_disk_free_limit lots")
    operator.node.api("PUT", route, usual)


@pytest.mark.parametrize("command", ["ctl", "rabbitmqctl"])
def test_tracing_is_switched_on_and_off(operator, command):
    for verb, is_traced in (("trace_on", True), ("trace_off", False)):
        assert operator.run(f"{command} {verb}").exit_code == 0
        traced = [
            row["name"] for row in operator.json("list_vhosts name tracing") if row["tracing"]
        ]
        assert traced == [operator.vhost] * is_traced
    assert "misspelt" in operator.error("ctl trace_on -p misspelt")
