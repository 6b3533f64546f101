"""`rabbitmqctl` and its siblings, as containers' scripts and probes run them."""

import json
import os
import shlex
import socket
import stat
import subprocess
import sys
import tomllib
from contextlib import ExitStack

import pytest

from broker.cli import RABBITMQ_COMMANDS
from broker.http import control
from chaos.clusters.processes import CHECKOUT
from tests.broker.cli.support import Operator, leveret, start_node


class Shell:
    """Runs commands beside a node, with a login in the variables that would not work."""

    def __init__(self, socket_path, **environment):
        self.environment = {"LEVERET_CONTROL_SOCKET": str(socket_path), **environment}

    def run(self, line):
        return leveret(*shlex.split(line), LEVERET_PASSWORD="wrong", **self.environment)

    def output(self, line):
        result = self.run(line)
        assert result.exit_code == 0, result.output
        return result.stdout


@pytest.fixture
def shell(node):
    return Shell(node.directory / "control")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rabbitmq-diagnostics -q ping", "Ping succeeded\n"),
        ("rabbitmq-diagnostics ping --silent -t 5 -n rabbit@localhost --longnames", ""),
        ("rabbitmq-diagnostics -q check_running", "on node n1 is fully booted and running"),
        ("rabbitmq-diagnostics is_running", "is fully booted and running"),
        ("rabbitmq-diagnostics check_port_connectivity", "ports 5552, 5672, 15672, 25672 on"),
        ("rabbitmq-diagnostics -q check_local_alarms", "reported no local alarms"),
        ("rabbitmq-diagnostics alarms", "reported no alarms"),
        ("rabbitmq-diagnostics check_port_listener 5672", "OK"),
        ("rabbitmq-diagnostics check_protocol_listener amqp", "OK"),
        ("rabbitmq-diagnostics check_virtual_hosts", "OK"),
        ("rabbitmq-diagnostics check_certificate_expiration --unit days --within 3", "OK"),
        ("rabbitmq-diagnostics listeners", "port: 5672, protocol: amqp\n"),
        ("rabbitmqctl status", "\nRabbitMQ version: 4.2.0\n"),
        ("rabbitmqctl -q -n rabbit status --formatter json", '"rabbitmq_version": "4.2.0"'),
        ("rabbitmqctl cluster_status", "\nRunning Nodes\n\nn1\n"),
        ("rabbitmqctl node_health_check", "Health check passed"),
        ("rabbitmqctl await_startup --timeout 60", ""),
        ("rabbitmqctl wait --timeout 60 /var/lib/rabbitmq/mnesia/rabbit.pid", "running on node"),
        ("rabbitmqctl --version", "4.2.0\n"),
        ("rabbitmq-queues check_if_node_is_quorum_critical", "OK"),
        ("rabbitmq-upgrade await_online_synchronized_mirror -t 604800", "Nothing to do"),
        ("rabbitmq-plugins list -e management$", "\n[E*] rabbitmq_management  "),
    ],
)
def test_a_probe_passes_without_a_password(shell, line, expected):
    assert expected in shell.output(line)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("rabbitmqctl join_cluster rabbit@other", 64),
        ("rabbitmqctl authenticate_user guest wrong", 65),
        ("rabbitmq-diagnostics check_port_listener 1", 69),
        ("rabbitmq-plugins is_enabled rabbitmq_mqtt", 69),
        ("rabbitmqctl add_user guest again", 70),
        ("rabbitmqctl -n rabbit@elsewhere status", 70),
        ("rabbitmqctl await_online_nodes 2 -t 0.01", 75),
    ],
)
def test_a_failure_has_rabbitmqs_exit_status(shell, line, status):
    assert shell.run(line).exit_code == status


def test_an_entry_point_script_sets_up_a_vhost_in_which_only_its_user_has_rights(node, shell):
    hashed = shell.output("rabbitmqctl hash_password rye").strip()
    shell.output(f"rabbitmqctl add_user baker {hashed} --pre-hashed-password")
    shell.output("rabbitmqctl add_vhost bakery")
    assert shell.output("rabbitmqctl -q list_permissions -p bakery") == ""
    shell.output("rabbitmqctl set_permissions -p bakery guest '.*' '.*' '.*'")
    assert shell.output("rabbitmqctl authenticate_user baker rye") == "Success\n"
    guest = Operator(node, "bakery")
    guest.declare("loaves")
    guest.publish("loaves", "one")
    assert shell.output("rabbitmqctl list_queues -p bakery").splitlines()[2:] == [
        *("name\tmessages", "loaves\t1")
    ]
    shell.output("rabbitmqctl purge_queue loaves -p bakery")
    listed = shell.output("rabbitmqctl list_queues -p bakery --formatter json")
    assert json.loads(listed) == [{"name": "loaves", "messages": 0}]
    for line in ("delete_vhost bakery", "delete_user baker", "delete_user baker"):
        shell.output(f"rabbitmqctl {line}")


def test_the_ports_still_need_a_login_and_cannot_stop_the_node(node, shell):
    assert shell.run(f"rabbitmqctl --url {node.http_url} list_users").exit_code == 65
    with pytest.raises(Exception, match="404"):
        node.api("POST", "control/stop")


def test_a_node_without_users_is_operated_killed_and_stopped():
    with ExitStack() as stack:
        node = start_node(stack)
        shell = Shell(path := node.directory / "control")
        shell.output("rabbitmqctl delete_user guest")
        shell.output("rabbitmqctl stop_app")
        assert shell.run("rabbitmq-diagnostics check_port_connectivity").exit_code == 69
        shell.output("rabbitmq-diagnostics ping")
        shell.output("rabbitmqctl start_app")
        node.kill()
        assert path.is_socket() and shell.run("rabbitmq-diagnostics ping").exit_code == 69
        node.start()
        shell.output("rabbitmqctl await_startup -t 60")
        assert shell.output("rabbitmqctl -q list_users") == ""
        shell.output("rabbitmqctl stop")
        assert not path.exists() and node.wait_exit() == 0


async def test_the_socket_is_private_and_replaces_no_live_socket_or_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path is limited to about 100 bytes.
    path = tmp_path.joinpath("control").relative_to(tmp_path)
    with control.listening(path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with pytest.raises(OSError, match="in use"), control.listening(path):
            pass
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(path))
    path.write_text("mine")
    with pytest.raises(OSError, match="in use"), control.listening(path):
        pass
    assert path.read_text() == "mine"
    path.unlink()
    path.symlink_to("elsewhere")
    with pytest.raises(OSError, match="in use"), control.listening(path):
        pass
    assert path.is_symlink() and not path.exists()


def test_no_password_is_sent_to_another_users_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind("control")
        stranger.listen()
        stranger.setblocking(False)
        if os.geteuid() == 0:
            os.chown("control", 1234, 1234)
        monkeypatch.setattr(os, "geteuid", lambda: os.stat("control").st_uid + 1)
        result = Shell("control").run("rabbitmqctl -t 1 add_user ann sesame")
        assert "only the node's user and root" in result.stderr
        with pytest.raises(BlockingIOError):
            stranger.accept()


def test_plugins_are_enabled_and_disabled_without_a_node(tmp_path):
    (home := tmp_path / "rabbitmq").mkdir()
    shell, file = Shell(tmp_path / "none", LEVERET_CONFIG=str(home)), home / "enabled_plugins"
    shell.output("rabbitmq-plugins enable --offline rabbitmq_management")
    assert not file.exists()
    file.write_text("[rabbitmq_management].")
    refused = shell.run("rabbitmq-plugins enable rabbitmq_stream rabbitmq_sharding")
    assert refused.exit_code == 70 and "no rabbitmq_sharding" in refused.stderr
    assert shell.output("rabbitmq-plugins list -q -E -m stream$") == ""
    shell.output("rabbitmq-plugins enable rabbitmq_stream_management")
    assert shell.output("rabbitmq-plugins list -q stream$").startswith("[E ] rabbitmq_stream ")
    shell.output("rabbitmq-plugins disable rabbitmq_stream")
    assert file.read_text() == "[rabbitmq_management].\n"


def test_a_link_runs_the_command_that_it_is_named_after_and_pip_installs_none(tmp_path, shell):
    (script := tmp_path / "leveret").write_text("from broker.cli import main; main()")
    (link := tmp_path / "rabbitmq-diagnostics").symlink_to(script)
    environment = os.environ | shell.environment | {"PYTHONPATH": str(CHECKOUT)}
    output = subprocess.check_output([sys.executable, link, "-q", "ping"], env=environment)
    assert output == b"Ping succeeded\n"
    scripts = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts.keys().isdisjoint(RABBITMQ_COMMANDS)


def test_what_ansible_reads_back_is_json(shell):
    def ctl(line):
        return shell.output(f"rabbitmqctl -q -n rabbit {line}")

    ctl("add_vhost limited")
    ctl("add_user limited secret")
    assert ctl("list_vhost_limits -p limited") == "\n"
    assert ctl("list_user_limits --user limited") == "{}\n"
    ctl("""set_parameter -p limited vhost-limits limits '{"max-queues": 5}'""")
    ctl("""set_user_limits limited '{"max-channels": 9}'""")
    assert ctl("list_vhost_limits -p limited") == '{"max-queues":5}\n'
    assert ctl("list_user_limits --user limited") == '{"max-channels":9}\n'
    assert 'limited\t{"max-queues":5}' in ctl("list_vhost_limits --global")
    ctl("clear_parameter -p limited vhost-limits limits")
    assert ctl("list_vhost_limits -p limited") == "\n"
    ctl("""set_global_parameter owner '"bakery"'""")
    assert 'owner\t"bakery"\n' in ctl("list_global_parameters")
    assert json.loads(ctl("status --formatter json"))["is_under_maintenance"] is False
    shell.output("rabbitmq-upgrade post_upgrade")


def test_the_explicit_plugins_are_just_those_that_were_enabled(tmp_path):
    (home := tmp_path / "rabbitmq").mkdir()
    shell = Shell(tmp_path / "none", LEVERET_CONFIG=str(home))
    (home / "enabled_plugins").write_text("[].")
    shell.output("rabbitmq-plugins set rabbitmq_stream_management")
    shell.output("rabbitmq-plugins enable rabbitmq_consistent_hash_exchange")
    listed = shell.output("rabbitmq-plugins list -q -E -m").split()
    assert listed == ["rabbitmq_consistent_hash_exchange", "rabbitmq_stream_management"]
    assert "rabbitmq_stream" in shell.output("rabbitmq-plugins list -q -e -m").split()
