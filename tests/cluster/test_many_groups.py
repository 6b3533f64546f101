"""Whole nodes with many queues: what concerns them all is done in slices, and is all done."""

import pytest
import trio

from broker.catalog import changes
from broker.catalog.changes import DeleteQueue
from broker.catalog.records import Binding, ConnectionId, Destination, QueueRecord, VHostRecord
from broker.model.message import MessageMetadata
from broker.queues.base import PublishReceipt
from chaos.sim.story import story
from cluster.metadata_view import STEPS_PER_ENTRY
from cluster.registry import METADATA_GROUP
from raft import snapshot_protocol, snapshot_transfers
from raft.replica import Replica
from raft.turns import current_turn, step_clock
from raft.workers import WorkerId
from tests.cluster.support import inside, set_policy
from tests.sim.support import checkpoint, healed

QUEUES = 60
STEPS_PER_SLICE = 5
TWO_ZONES = [{"zone": zone} for zone in "aab"]  # For which `auto` picks autoheal.


def use_short_slices():
    current_turn().clock = step_clock(STEPS_PER_SLICE)
    current_turn().begin_slice()


class CallsPerTurn(trio.abc.Instrument):
    """Counts the calls of a method: all of them, and the most in one turn."""

    def __init__(self, monkeypatch, owner, name):
        self.total = self.most = self._before = 0
        method = getattr(owner, name)

        def counted(*arguments):
            self.total += 1
            return method(*arguments)

        monkeypatch.setattr(owner, name, counted)
        trio.lowlevel.add_instrument(self)

    def before_io_wait(self, timeout):
        self.most, self._before = max(self.most, self.total - self._before), self.total


async def declare_many(cluster, node, count=QUEUES, vhost="/", voters=3, owner=None):
    kind, names = "quorum" if voters > 1 else "classic", [each.name for each in cluster.nodes]
    queue = QueueRecord(vhost, "", kind, owner=owner)
    group_kind = node.parts.queues.type_of(queue).placement_for(queue).kind
    placement = changes.PlacementRequest(group_kind, voters, names, node.name)
    records = [QueueRecord(vhost, f"q{n}", kind, owner=owner) for n in range(count)]
    wanted = [changes.CreateQueue(record, placement) for record in records]
    await node.parts.catalog.change(changes.Batch([changes.PutVHost(VHostRecord(vhost)), *wanted]))
    await all_led(cluster, node)


async def all_led(cluster, node):
    groups = node.parts.catalog.now.queues
    await cluster.until(lambda: all(map(cluster.leader_of, groups)))


@story()
async def test_replicas_are_created_started_and_deleted_in_slices(cluster, monkeypatch):
    use_short_slices()
    (n1,) = await cluster.start(1)
    started = CallsPerTurn(monkeypatch, Replica, "__init__")
    await declare_many(cluster, n1, vhost="many")
    await n1.stop()
    n1.start()
    await cluster.ready()
    await all_led(cluster, n1)
    assert started.total > 2 * QUEUES and started.most < QUEUES / 3

    deleted = CallsPerTurn(monkeypatch, inside(n1).storage.store, "delete")
    await n1.parts.catalog.change(changes.DeleteVHost("many"))
    await cluster.until(lambda: list(n1.groups) == [METADATA_GROUP])
    await trio.sleep(0.1)
    assert deleted.total == QUEUES and deleted.most < QUEUES / 3


@pytest.mark.parametrize("seed", range(2))
def test_links_that_flap_faster_than_replicas_learn_of_it_lose_nothing(seed, monkeypatch):
    @story(seed)
    async def run(cluster):
        use_short_slices()
        n1, n2, n3 = await cluster.start(3)
        await declare_many(cluster, n1)
        await n2.publish("q59", b"before")
        told = CallsPerTurn(monkeypatch, Replica, "on_link_up")
        raft, boot_id = inside(n1).raft, inside(n3).storage.boot_id
        for _ in range(2):  # Only this end flaps, and within one turn.
            raft.on_link_down(WorkerId(n3.name))
            raft.on_link_up(WorkerId(n3.name), boot_id)
        await n3.publish("q59", b"between")
        await healed(cluster)
        assert told.total == 2 * (QUEUES + 1) and told.most < QUEUES / 2
        n1.crash()
        await all_led(cluster, n2)
        assert await n3.drain("q59") == [b"before", b"between"]

    run()


@story()
async def test_a_replica_learns_of_a_lost_link_before_its_next_message(cluster):
    use_short_slices()
    n1, n2, _ = await cluster.start(3)
    await declare_many(cluster, n1)
    await healed(cluster)
    raft, follower = inside(n2).raft, cluster.replicas("q59")[n2]
    leader = cluster.replicas("q59")[n1]
    sent = []
    post, inside(n1).raft.outbox.post = inside(n1).raft.outbox.post, lambda *a: sent.append(a)
    leader.leadership.probe(n2.name, leader.log.last_index + 1)
    leader.core.replicate(())
    inside(n1).raft.outbox.post = post

    raft.on_link_down(WorkerId(n1.name))
    raft.on_link_up(WorkerId(n1.name), inside(n1).storage.boot_id)
    raft.receive(n1.name, sent[0][1])
    assert follower.core.leader == n1.name
    while raft._to_wake:
        await trio.lowlevel.checkpoint()
    assert follower.core.leader == n1.name


@story()
async def test_the_metadata_learns_of_a_lost_link_first(cluster):
    use_short_slices()
    n1, n2, n3 = await cluster.start(3)
    await declare_many(cluster, n1)
    await n3.stop()
    n3.start()  # Its replica of the metadata is now the last that it has started.
    await healed(cluster)
    raft, order = inside(n3).raft, []
    for replica in n3.groups.values():
        replica.core.on_link_down = lambda node, group=replica.id: order.append(group)
    raft.on_link_down(WorkerId(n2.name))
    await cluster.until(lambda: len(order) > QUEUES)
    assert order[0] == METADATA_GROUP


@story()
async def test_a_lease_that_returns_before_a_deletion_is_reconciled_loses_nothing(cluster):
    n1, _, n3 = await cluster.start(3, each=TWO_ZONES)
    await n3.declare("orders", "classic")
    cluster.isolate(n3)
    await trio.sleep(30)
    await n1.delete("orders")
    await n1.declare("orders", "classic")
    await n3.publish("orders", b"paid")

    backlog, held_back = inside(n3)._changed_groups, []
    add, backlog.add = backlog.add, held_back.extend
    cluster.heal()
    await cluster.until(lambda: inside(n3).metadata.lease.is_held)
    backlog.add = add
    add(held_back)
    await trio.sleep(10)
    assert await n1.drain("orders") == [b"paid"]


@story()
async def test_an_entry_of_the_metadata_holds_a_bounded_number_of_changes(cluster):
    (n1,) = await cluster.start(1)
    owner, count = ConnectionId(n1.name, 7), 3 * STEPS_PER_ENTRY
    await declare_many(cluster, n1, count, voters=1, owner=owner)
    metadata = n1.groups[METADATA_GROUP]
    before = metadata.log.last_index
    await n1.parts.topology.delete_owned(owner)
    assert not n1.parts.catalog.now.queues and metadata.log.last_index >= before + 3

    await declare_many(cluster, n1, count)
    before = metadata.log.last_index
    await set_policy(n1, non_voters=1)
    records = inside(n1).metadata.registry.groups
    await cluster.until(lambda: sum(each.goal.non_voters for each in records.values()) == count)
    indexes = range(before + 1, metadata.log.last_index + 1)
    assert max(len(metadata.operations_at(index)) for index in indexes) <= STEPS_PER_ENTRY


@pytest.mark.parametrize("holds_upgrade", [False, True])
@story()
async def test_a_returning_node_gets_many_snapshots_over_few_streams(
    cluster, monkeypatch, holds_upgrade
):
    n1, n2, n3 = await cluster.start(3, hold_upgrade=holds_upgrade)
    use_short_slices()
    n3.crash()
    await declare_many(cluster, n1, 30)
    bindings = [Binding("/", "amq.topic", Destination(True, "q0"), f"k{n}") for n in range(200)]
    await n1.parts.catalog.change(changes.Batch([*map(changes.Bind, bindings)]))
    await n1.publish("q0", b"kept")
    for node in (n1, n2):
        await checkpoint(node)
        for replica in node.groups.values():
            replica.compactor.compact()

    streams = CallsPerTurn(monkeypatch, inside(n1).messenger, "open_bulk")
    bound = CallsPerTurn(monkeypatch, type(n1.parts.catalog.now.vhost("/")), "bind")
    n3.start()
    await healed(cluster)
    assert streams.total >= 30 if holds_upgrade else streams.total < 20
    assert bound.total == len(bindings) and bound.most < 3 * STEPS_PER_SLICE
    assert n3.parts.catalog.now.snapshot() == n1.parts.catalog.now.snapshot()
    assert await n3.drain("q0") == [b"kept"]

    await n3.stop()
    n3.start()  # Now it restores its own snapshot.
    await healed(cluster)
    assert bound.total == 2 * len(bindings) and bound.most < 3 * STEPS_PER_SLICE


@story()
async def test_groups_whose_snapshots_must_wait_do_not_tick(cluster, monkeypatch):
    n1, _, n3 = await cluster.start(3)
    n3.crash()
    await declare_many(cluster, n1)
    await checkpoint(n1)
    for replica in n1.groups.values():
        replica.compactor.compact()
    n3.disk.sync_latency_s = 0.2
    n3.start()
    await cluster.until(lambda: n3.groups and inside(n3).raft.snapshot_transfers.receiving)
    await trio.sleep(1)
    ticking = sum(replica.core.needs_ticks for replica in n1.groups.values())
    assert len(inside(n1).raft.snapshot_transfers._sending) > QUEUES / 2 > 2 * ticking
    await healed(cluster)


@story()
async def test_only_one_transfer_to_a_node_carries_large_entries(cluster, monkeypatch):
    monkeypatch.setattr(snapshot_protocol, "LARGE_ENTRY_BYTES", 1000)
    monkeypatch.setattr(snapshot_protocol, "CHUNK_BYTES", 500)
    n1, _, n3 = await cluster.start(3)
    count = snapshot_transfers.TRANSFERS_PER_PEER
    await declare_many(cluster, n1, count)
    n3.crash()
    for n in range(3 * count):
        await n1.publish(f"q{n % count}", bytes(2000))
    await checkpoint(n1)
    for replica in n1.groups.values():
        replica.compactor.compact()

    streams, send = [], snapshot_protocol._send_entries

    async def send_slowly(stream, chunk):
        streams.append(stream)
        await trio.sleep(0.05)
        return await send(stream, chunk)

    monkeypatch.setattr(snapshot_protocol, "_send_entries", send_slowly)
    n3.start()
    await healed(cluster)
    assert len(streams) == 3 * count
    assert streams == [stream for stream in streams[::3] for _ in range(3)]


@story()
async def test_a_deleted_queue_confirms_nothing_while_it_waits_to_be_stopped(cluster, monkeypatch):
    (node,) = await cluster.start(1)
    await node.declare("q")
    queue, answers = node.parts.queues.open(node.parts.catalog.now.vhost("/").queue("q")), []
    backlog = node.parts.cluster._changed_groups
    monkeypatch.setattr(backlog, "add", lambda groups: None)  # As if thousands were ahead of it.
    await node.parts.catalog.change(DeleteQueue(queue.record.group))
    # A node that has not heard of the deletion would send the same.
    receipt = PublishReceipt(1, 1, lambda done: answers.append(done.accepted))
    queue.publish([(b"\0\1q", b"\0\0", b"late")], 4, MessageMetadata(True), receipt)
    await trio.sleep(2)
    assert answers == []
    monkeypatch.undo()
    backlog.add([queue.record.group])
    await trio.sleep(1)
    assert answers == [0]
