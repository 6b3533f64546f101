"""A rolling upgrade to a release with a new machine version."""

import pytest
from msgspec.structs import replace

from broker.queues.fifo.machine import QueueMachine
from chaos.sim.story import story
from cluster.registry import RefusedError
from tests.sim.support import cast, healed


@story(errors=["upgrade it"])
async def test_new_rules_hold_from_one_entry_on_once_every_node_knows_them(cluster, monkeypatch):
    monkeypatch.setattr("cluster.upgrades.MACHINE_VERSION", 1)
    nodes = await cast(cluster)
    rules, finish_entry = (
        {},
        QueueMachine.finish_entry,
    )  # The versions under which each entry was applied.

    def note_version(machine, context):
        rules.setdefault(context.index, set()).add(context.version)
        finish_entry(machine, context)

    async def install(node, version):
        monkeypatch.setattr("cluster.upgrades.MACHINE_VERSION", version)
        node.restart()
        await cluster.until(lambda: node.is_ready or node.exits)

    monkeypatch.setattr(QueueMachine, "finish_entry", note_version)
    for node in nodes:
        await nodes[0].publish("orders", b"old rules")
        assert set().union(*rules.values()) == {1}
        await install(node, 2)
    await nodes[2].publish("orders", b"new rules")
    await install(nodes[1], 2)  # It replays the whole log.
    await healed(cluster)

    assert all(len(versions) == 1 for versions in rules.values())
    in_order = [min(rules[index]) for index in sorted(rules)]
    assert in_order == sorted(in_order) and in_order[-1] == 2

    await install(nodes[1], 1)
    assert "the release on" in str(nodes[1].exits[0])
    assert await nodes[0].drain("orders") == [b"old rules"] * 3 + [b"new rules"]


def versions(nodes):
    return {node.parts.cluster.metadata.registry.state.version for node in nodes}


@story()
async def test_a_held_upgrade_waits_until_it_is_finalized(cluster, monkeypatch):
    async def install(node, version, **settings):
        monkeypatch.setattr("cluster.upgrades.MACHINE_VERSION", version)
        node.settings = replace(node.settings, **settings)
        node.restart()
        await cluster.ready()

    monkeypatch.setattr("cluster.upgrades.MACHINE_VERSION", 1)
    n1, n2, n3 = nodes = await cluster.start(3)
    await n1.declare("orders")
    for node in (n1, n2):
        await install(node, 2, hold_upgrade=True)
    admin = n1.parts.cluster.admin
    with pytest.raises(RefusedError, match="older release: n3"):
        await admin.finalize_upgrade()

    await install(n3, 2, hold_upgrade=True)
    await n3.publish("orders", b"held")
    assert versions(nodes) == {1}
    assert {replica.state.version for replica in cluster.replicas("orders").values()} == {1}

    await n1.parts.cluster.admin.drain("n2")
    await admin.finalize_upgrade()
    assert versions(nodes) == {2}
    assert not n2.is_ready, "finalizing ended the drain"

    await install(n2, 2, hold_upgrade=True)  # The flag may stay.
    assert versions(nodes) == {2}
    assert await n2.drain("orders") == [b"held"]
