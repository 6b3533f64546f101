"""Changing a running node's limits, and what its log lines say of a queue."""

from chaos.sim.story import story
from tests.broker.http.support import Api


@story()
async def test_limits_change_on_every_worker_of_another_node_until_it_restarts(cluster):
    n1, n2 = await cluster.start(2, workers=2)
    api, route = Api(n1), "nodes/n2/settings"
    usual, n2.memory_used_bytes = await api.get(route), 50 << 20

    for change, alarm in [
        ({"memory_limit_relative": 0}, "memory"),
        ({"disk_free_limit_bytes": 1 << 60, "memory_limit_bytes": 1 << 40}, "disk"),
    ]:
        await api.ok("PUT", route, change)
        await cluster.until(lambda alarm=alarm: n1.parts.flow.alarms == {"n2": [alarm]})
    assert [worker.memory.limit_bytes for worker in n2.workers] == [1 << 39] * 2
    assert (await Api(n2).get("nodes/n2"))["mem_limit"] == 1 << 40
    assert await api.get("nodes/n1/settings") == usual
    [entry] = await api.get("audit", limit=1)
    assert (entry["action"], entry["name"], entry["details"]) == ("node.settings.set", "n2", change)

    n2.crash()
    assert (await api("PUT", route, {"log_level": "debug"})).status == 503
    n2.start()
    await cluster.ready()
    assert await api.get(route) == usual


@story()
async def test_a_bad_change_names_its_cause_and_changes_nothing(cluster):
    api = Api(*await cluster.start(1))
    usual = await api.get("nodes/n1/settings")
    for body, cause in [
        ({"log_level": "loud"}, "loud"),
        ({"memory_limit_relative": 60}, "memory_limit_relative"),
        ({"memory_limit": 1, "log_level": "debug"}, "unknown field `memory_limit`"),
        ({"disk_free_limit_bytes": 1, "disk_free_limit_relative": 1}, "not both"),
    ]:
        assert cause in (await api("PUT", "nodes/n1/settings", body)).reason
    assert (await api("PUT", "nodes/n9/settings", {})).status == 404
    monitor = await api.add_user("ann", "monitoring")
    assert (await api("PUT", "nodes/n1/settings", {}, auth=monitor)).status == 401
    assert await api.get("nodes/n1/settings", auth=monitor) == usual


@story()
async def test_a_log_line_about_a_group_names_its_queue(cluster):
    n1, _, _ = await cluster.start(3)
    await n1.declare("orders")
    leader = await cluster.leader("orders")
    leader.crash()
    successor = await cluster.leader("orders", but=leader)
    lines = [line.details for line in cluster.timeline.find("elected leader", successor.name)]
    assert any(line.items() >= {"queue": "orders", "vhost": "/"}.items() for line in lines)
