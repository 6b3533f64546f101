"""One group, peer or transfer in trouble does not trouble the rest."""

import trio

from broker.queues.fifo.machine import QueueMachine
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from raft.progress import WINDOW_BYTES
from raft.replica import APPLY_BYTES_PER_TURN, MachineError, Replica
from storage.limits import KIB, MIB
from tests.sim.support import cast, checkpoint, figures, healed, numbered


def terms(cluster):
    return {(node, g.id): g.log.term for node in cluster.nodes for g in node.groups.values()}


@story(errors=["replica stopped"])
async def test_an_idle_group_notices_a_leader_that_died_on_a_live_node(cluster):
    leader, *_ = await cast(cluster)
    await trio.sleep(5)
    replicas = cluster.replicas("orders")
    assert not any(replica.core.needs_ticks for replica in replicas.values())

    leader.parts.cluster.raft.fail(replicas[leader], MachineError("planted"))

    await cluster.leader("orders", but=leader)
    await leader.publish("orders", b"served by the others")
    assert await leader.drain("orders") == [b"served by the others"]


@story()
async def test_a_follower_that_lost_an_append_gets_it_although_the_group_is_idle(cluster):
    leader, follower, _ = await cast(cluster)
    cluster.cut(leader, follower)
    await leader.publish("orders", b"lost on the way")
    cluster.network.reset_connections(leader.ip, follower.ip)
    cluster.heal()

    await trio.sleep(2)

    assert cluster.replicas("orders")[follower].machine.figures()["messages"] == 1


@story(errors=["cannot be applied"])
async def test_an_entry_that_cannot_be_applied_stops_its_group_only(cluster, monkeypatch):
    (node,) = await cluster.start(1)
    await node.declare("orders")
    await node.declare("other")
    orders, finish_entry = cluster.group_id("orders"), QueueMachine.finish_entry

    def choke_on_two(machine, context):
        if machine.state.ready.count == 2:
            raise ZeroDivisionError
        finish_entry(machine, context)

    with monkeypatch.context() as planted:
        planted.setattr(QueueMachine, "finish_entry", choke_on_two)
        async with node.client() as client:
            publisher = await Publisher.on(client)
            publisher.send("orders", b"one", b"two")
            await client.pause(1)
        assert not publisher.acked
        node.restart()
        await node.publish("other", b"unharmed")
        assert orders not in node.groups

    node.restart()  # With the bug mended, the entry is still there to be applied.
    assert await node.drain("orders") == [b"one", b"two"]


@story()
async def test_a_stall_of_every_node_at_once_causes_no_election(cluster):
    leader, *_ = nodes = await cast(cluster)
    await healed(cluster)
    before = terms(cluster)
    async with leader.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("orders", b"in flight")
        await client.pause(0.0006)
        for node in nodes:
            node.pause()
        await client.pause(5)
        for node in nodes:
            node.resume()
        await publisher.confirmed()
    await trio.sleep(5)

    assert terms(cluster) == before
    assert not cluster.timeline.find("link down")


@story()
async def test_a_long_replay_is_applied_a_bounded_piece_at_a_time(cluster, monkeypatch):
    (node,) = await cluster.start(1)
    await node.declare("orders")
    for body in numbered(16, APPLY_BYTES_PER_TURN // 4):
        await node.publish("orders", body)
    advance, turns = Replica.advance, {}

    def note_turn(group, *arguments):
        before = group.state.index
        advance(group, *arguments)
        scheduler = trio.lowlevel.current_task()._schedule_points
        turns[scheduler] = turns.get(scheduler, 0) + (group.state.index - before) * (group.id > 1)

    monkeypatch.setattr(Replica, "advance", note_turn)
    node.restart()
    await healed(cluster)

    assert figures(cluster, "orders")["messages"] == 16
    assert max(turns.values()) <= 10


@story()
async def test_a_peer_that_takes_nothing_neither_blocks_the_others_nor_fills_memory(cluster):
    leader, stuck, _ = await cast(cluster, silence_timeout_s=60)
    await leader.declare("other")
    cluster.move("other", cluster.others(stuck), voters=2)
    await healed(cluster)
    stuck.pause()

    for _ in range(3 * WINDOW_BYTES // MIB):
        await leader.publish("orders", bytes(MIB))
    await leader.publish("other", b"unhindered")

    messenger = leader.parts.cluster.messenger
    assert 0 < messenger.backlog_bytes(stuck.name) <= WINDOW_BYTES + 2 * MIB
    stuck.resume()
    await healed(cluster)


@story()
async def test_a_long_snapshot_transfer_holds_up_neither_heartbeats_nor_other_groups(cluster):
    leader, behind, third = await cast(cluster)
    await leader.declare("other", queue_leader_locator="client-local")
    behind.crash()
    await leader.publish("orders", *[bytes(256 * KIB)] * 32)
    await checkpoint(leader)
    cluster.network.buffer_bytes = 32 * KIB  # With this delay, 0.6 MiB a second on each connection.
    cluster.network.set_delay(leader.ip, behind.ip, 0.05)
    behind.start()
    await cluster.until(lambda: cluster.replicas("orders")[leader].compactor.sending)
    await cluster.ready()
    third.crash()  # So a confirm needs the node that is being refilled.
    links_lost = len(cluster.timeline.find(f"link down peer={behind}"))

    with trio.fail_after(1):
        await leader.publish("other", b"overtakes")
    assert cluster.replicas("orders")[leader].compactor.sending

    machine = cluster.replicas("orders")[behind].machine
    await cluster.until(lambda: machine.figures()["messages"] == 32)
    assert len(cluster.timeline.find(f"link down peer={behind}")) == links_lost
