"""A rolling upgrade to a release with a new machine version."""

from broker.queues.machine import QueueMachine
from chaos.sim.story import story
from tests.sim.support import cast, healed


@story(errors=["upgrade it"])
async def test_new_rules_hold_from_one_entry_on_once_every_node_knows_them(cluster, monkeypatch):
    monkeypatch.setattr("cluster.cluster.MACHINE_VERSION", 1)
    nodes = await cast(cluster)
    rules, conclude = {}, QueueMachine.conclude  # The versions under which each entry was applied.

    def note_version(machine, context):
        rules.setdefault(context.index, set()).add(context.version)
        conclude(machine, context)

    async def install(node, version):
        monkeypatch.setattr("cluster.cluster.MACHINE_VERSION", version)
        node.restart()
        await cluster.until(lambda: node.is_ready or node.exits)

    monkeypatch.setattr(QueueMachine, "conclude", note_version)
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
