"""Faults of nodes, and the groups that they stop or endanger."""

import trio

from chaos.sim.story import story
from cluster.alarms import LOG_CONFLICT
from tests.broker.diagnosis.support import findings, kinds, the_finding
from tests.broker.http.support import start


@story()
async def test_nodes_fail_one_after_another(cluster):
    (api, *_), (n1, n2, n3) = await start(cluster, 3), cluster.nodes
    await n1.declare("orders")
    await n3.declare("local", "classic")
    n3.crash()
    await trio.sleep(5)
    found = await findings(api)
    assert [(each["kind"], each["queue"], each["node"]) for each in found] == [
        ("node_unreachable", None, "n3"),
        ("queue_unavailable", "local", None),
        ("quorum_at_risk", None, None),
        ("quorum_at_risk", "orders", None),
    ]
    assert "out of reach of 'n1' and 'n2' for" in found[0]["what"]
    assert found[3]["why"] == "It has 3 voters, and gets no answer from 'n3'."

    n3.wipe()
    n3.start()
    await cluster.ready()
    await trio.sleep(10)
    assert await kinds(api) == ["queue_lost"]
    await api.ok("DELETE", "queues/%2F/local")
    assert await findings(api) == []

    n2.crash()
    n3.crash()
    await trio.sleep(5)
    assert {*await kinds(api)} == {"node_cut_off", "node_unreachable", "queue_unavailable"}
    assert "those on 'n2' and 'n3'" in (await the_finding(api, "queue_unavailable"))["why"]


@story()
async def test_a_cut_between_two_other_nodes_is_told_from_a_dead_node(cluster):
    (api, *_), (_, n2, n3) = await start(cluster, 3), cluster.nodes
    cluster.partition([n2], [n3])
    await trio.sleep(5)
    cuts = [each for each in await findings(api) if each["kind"] == "node_unreachable"]
    assert [each["node"] for each in cuts] == ["n2", "n3"]
    assert all(each["why"].startswith("It is running") for each in cuts)


@story()
async def test_voters_that_are_too_few_or_share_a_zone(cluster):
    api, *_ = await start(cluster, 4, each=[{"zone": zone} for zone in "aabc"])
    for queue in ("spread", "crowded"):
        await cluster["n1"].declare(queue)
    assert await findings(api) == []
    await api.ok("PUT", "queues/quorum/%2F/crowded/replicas", {"nodes": ["n1", "n2", "n3"]})
    await cluster["n1"].declare("single", quorum_initial_group_size=1)
    await trio.sleep(10)
    finding = await the_finding(api, "voters_share_zone")
    assert finding["what"] == "Queue 'crowded' in vhost '/' would stop with zone 'a'."
    assert "only 1 voter" in (await the_finding(api, "quorum_at_risk"))["why"]

    await api.ok("POST", "queues/quorum/%2F/crowded/replicas/add", {"node": "n4"})
    await api.ok("DELETE", "queues/quorum/%2F/crowded/replicas/delete", {"node": "n2"})
    await trio.sleep(15)
    assert await kinds(api) == ["quorum_at_risk"]


@story()
async def test_a_non_voter_that_only_a_deleted_replicas_node_could_hold(cluster):
    api, *_ = await start(cluster, 4)
    await cluster["n1"].declare("orders")
    await api.ok("POST", "queues/quorum/%2F/orders/replicas/add", {"node": "n4"})
    await trio.sleep(10)
    await api.ok("DELETE", "queues/quorum/%2F/orders/replicas/delete", {"node": "n2"})
    await trio.sleep(10)
    assert await findings(api) == []

    await api.ok("PUT", "policies/%2F/standby", {"pattern": "", "definition": {"non-voters": 1}})
    await trio.sleep(10)
    assert "its replica on 'n2'" in (await the_finding(api, "replica_barred"))["why"]

    standby = {"node": "n2", "membership": "non_voter"}
    await api.ok("POST", "queues/quorum/%2F/orders/replicas/add", standby)
    await trio.sleep(10)
    assert await findings(api) == []


@story()
async def test_a_classic_queue_follows_the_advice_to_reach_a_new_zone(cluster):
    api, *_ = await start(cluster, 4, each=[{"zone": zone} for zone in "aabc"])
    await cluster["n1"].declare("emails", "classic")

    async def set_policy(definition):
        await api.ok("PUT", "policies/%2F/ha", {"pattern": "", "definition": definition})
        await trio.sleep(30)

    await set_policy({"ha-mode": "nodes", "ha-params": ["n1", "n2", "n3"]})
    await set_policy(three := {"ha-mode": "exactly", "ha-params": 3})
    assert "by `non-voters` in a policy" in str(await the_finding(api, "voters_share_zone"))
    await set_policy(three | {"non-voters": 1})
    assert await findings(api) == []


@story()
async def test_a_third_zone_of_non_voters_cannot_spread_the_votes(cluster):
    nodes = [{"zone": zone} for zone in "aab"] + [{"zone": "c", "role": "non-voter"}]
    api, *_ = await start(cluster, 4, each=nodes)
    await trio.sleep(10)
    assert "the role `voter` in three zones" in str(await the_finding(api, "voters_share_zone"))


@story()
async def test_alarms_and_faults(cluster):
    (api, *_), (n1, n2, n3) = await start(cluster, 3), cluster.nodes
    await n1.declare("orders")
    n2.memory_used_bytes, n3.disk.capacity_bytes = 2 * n2.memory_limit_bytes, 100 << 20
    n1.clock_offset_ms = 60_000
    await trio.sleep(15)
    found = {each["kind"]: each for each in await findings(api)}
    assert {kind: each["node"] for kind, each in found.items()} == {
        "memory_alarm": "n2",
        "disk_alarm": "n3",
        "clock_skew": "n1",
    }
    assert found["disk_alarm"]["what"].startswith("Publishers on all nodes are blocked")

    n2.memory_used_bytes, n3.disk.capacity_bytes, n1.clock_offset_ms = 0, n1.disk.capacity_bytes, 0
    await trio.sleep(15)
    assert await findings(api) == []

    await api.ok("POST", "nodes/n2/drain")
    assert "`leveret ctl revive n2`" in (await the_finding(api, "node_drained"))["advice"]
    await api.ok("POST", "nodes/n2/revive")
    n2.parts.cluster.alarms.set(LOG_CONFLICT, True)  # tests/cluster shows what raises it.
    n3.hang_disk()
    await n1.publish("orders", b"paid")
    await trio.sleep(12)
    assert (await the_finding(api, "disk_hung"))["node"] == "n3"
    assert (await the_finding(api, "log_conflict"))["node"] == "n2"


@story(errors=["a check of the diagnosis failed"])
async def test_a_node_that_cannot_be_examined_is_not_called_healthy(cluster):
    (api, *_), (_, n2, n3) = await start(cluster, 3), cluster.nodes

    async def fail(report):
        raise ValueError

    n2.parts.checks.add(fail)
    n3.parts.checks.add(lambda report: trio.sleep_forever())
    found = await findings(api)
    assert [(each["kind"], each["node"]) for each in found] == [
        ("node_not_examined", "n2"),
        ("node_not_examined", "n3"),
    ]
    assert n2.is_ready
