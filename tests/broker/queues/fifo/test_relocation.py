"""A queue's disk use follows its live messages, however they are spread over the log."""

from dataclasses import replace

import pytest
import trio

from broker.formats.convert import pack_amqp091
from broker.queues.fifo import operations as op
from broker.queues.fifo import relocator
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.faults import FAULTS
from chaos.sim.scenario import discover
from chaos.sim.simulation import run_scenario
from chaos.sim.story import story
from raft.replica import Replica
from storage.limits import KIB, MIB, StorageLimits
from tests.broker.queues.fifo.support import declare_exchange, fetch
from tests.broker.queues.fifo.test_machine import Replicas, enqueue
from tests.sim.support import STORE, figures, numbered

LIMITS = StorageLimits(
    wal_padding_bytes=0, reserve_bytes=0, segment_bytes=MIB, reclaim_bytes=256 * KIB
)
BATCHES, BATCH = 12, 20
BODIES = numbered(BATCHES * BATCH, 16 * KIB)
FEW = BODIES[::BATCH]  # 192 KiB of 3.75 MiB.


@pytest.fixture
def relocations(monkeypatch):
    """The ids in each `Relocate` that is proposed."""
    proposed, propose = [], Replica.propose_as_leader

    def note_and_propose(replica, operations=(), abandoned=None):
        proposed.extend(each.ids for each in operations if isinstance(each, op.Relocate))
        propose(replica, operations, abandoned)

    monkeypatch.setattr(Replica, "propose_as_leader", note_and_propose)
    return proposed


async def start(cluster, count=1, kind="quorum", **arguments):
    cluster.limits = LIMITS
    nodes = await cluster.start(count)
    await nodes[0].declare("q", kind, **arguments)
    return nodes


async def fill(node, few=None, others=None, **both):
    async with node.client() as client:
        publisher = await Publisher.on(client)
        for at in range(0, len(BODIES), BATCH):
            publisher.send("q", BODIES[at], **both, **few or {})
            publisher.send("q", *BODIES[at + 1 : at + BATCH], **both, **others or {})
            await publisher.confirmed()


async def ack_the_others(client):
    """Returns the deliveries of the few."""
    consumer = await Consumer.on(client, "q")
    await consumer.received(len(BODIES))
    await client.call(client.channel.basic_cancel, "q")
    for delivery in consumer.deliveries:
        if delivery.body not in FEW:
            client.channel.basic_ack(delivery.tag)
    await client.pause(0.1)
    return [delivery for delivery in consumer.deliveries if delivery.body in FEW]


async def assert_small(*nodes):
    await trio.sleep(20)
    assert max(sum(node.disk.files(STORE).values()) for node in nodes) < MIB


async def restart(cluster, *nodes):
    for node in nodes:
        node.crash()
        node.start()
    await cluster.ready(*nodes)


@story()
async def test_a_few_waiting_messages_do_not_pin_the_disk_of_those_consumed(cluster):
    (node,) = await start(cluster, kind="classic", max_priority=9)
    await fill(node, {"priority": 0}, {"priority": 5})
    async with node.client() as client:
        for _ in range(len(BODIES) - len(FEW)):
            client.channel.basic_ack((await fetch(client, "q")).tag)
        await client.close()
    await assert_small(node)
    await restart(cluster, node)
    assert await node.drain("q") == FEW


@pytest.mark.parametrize("state", ["held", "returned", "retrying"])
@story()
async def test_nor_do_those_that_a_consumer_did_not_acknowledge(cluster, state):
    retry = {"delayed_retry_type": "all", "delayed_retry_min": 40_000}
    nodes = await start(cluster, 3, **retry if state == "retrying" else {})
    await fill(nodes[0])
    async with nodes[1].client() as client:
        first, *_ = await ack_the_others(client)
        if state != "held":
            client.channel.basic_nack(0, multiple=True)
            await client.pause(0.1)
        await assert_small(*nodes)
        if state == "held":
            client.channel.basic_ack(first.tag)
        await client.close()
    await restart(cluster, *nodes)
    await trio.sleep(25)
    assert await nodes[2].drain("q") == (FEW[1:] if state == "held" else FEW)


@story()
async def test_nor_do_dead_letters_without_a_route_and_they_keep_their_bcc_keys(cluster):
    waiting = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
    (node,) = await start(cluster, dead_letter_exchange="dlx", **waiting)
    await fill(node, {"headers": {"BCC": ["blind"]}})
    async with node.client() as client:
        await ack_the_others(client)
        client.channel.basic_nack(0, multiple=True, requeue=False)
        await client.close()
    await assert_small(node)
    await restart(cluster, node)
    await node.declare("dead")
    async with node.client() as client:
        await declare_exchange(client, "dlx", "direct", ["dead"], key="blind")
    await trio.sleep(5)
    assert await node.drain("dead") == FEW


@story()
async def test_nor_do_messages_with_a_long_delay(cluster):
    (node,) = await start(cluster)
    async with node.client() as client:
        kind, delayed = "x-delayed-message", {"x_delayed_type": "direct"}
        await declare_exchange(client, "later", kind, ["q"], key="q", **delayed)
        publisher, bodies = await Publisher.on(client), numbered(1000, 2 * KIB)
        for number, body in enumerate(bodies):
            delay = {"x-delay": 100 if number % 10 else 60_000}
            publisher.send("q", body, exchange="later", headers=delay)
        await publisher.confirmed()
        await (await Consumer.on(client, "q", auto_ack=True)).received(900)
    await assert_small(node)
    await restart(cluster, node)
    await trio.sleep(45)
    assert await node.drain("q") == bodies[::10]


@story()
async def test_a_slow_drain_in_order_relocates_nothing(cluster, monkeypatch, relocations):
    monkeypatch.setattr(relocator, "TOLERATED_BYTES", 1)  # Its entries are far smaller than 1 MiB.
    (node,) = await start(cluster)
    await fill(node)
    async with node.client() as client:
        consumer = await Consumer.on(client, "q", prefetch=BATCH - 1)
        while figures(cluster, "q")["messages"]:
            await client.pause(10)
            await consumer.ack_all()
            await client.pause(1)
    assert (consumer.bodies, relocations) == (BODIES, [])


@story()
async def test_messages_that_are_larger_than_they_seem_are_looked_at_once(
    cluster, monkeypatch, relocations
):
    """The machine knows only the mean size of the headers in a run."""
    (node,) = await start(cluster)
    async with node.client() as client:
        publisher = await Publisher.on(client)
        for _ in range(BATCHES):
            publisher.send("q", FEW[0], headers={"large": "." * 100_000})
            publisher.send("q", *[b"small"] * 20)
            await publisher.confirmed()
        consumer = await Consumer.on(client, "q")
        await consumer.received(21 * BATCHES)
        for delivery in consumer.deliveries:
            if delivery.body == b"small":
                client.channel.basic_ack(delivery.tag)
        [replica], reads = cluster.replicas("q").values(), []
        read = replica.operations_at
        replica.operations_at = lambda index: reads.append(index) or read(index)
        for _ in range(5):
            await client.get("q", consumer.on_message)
            await client.pause(10)
    assert (len(reads), relocations) == (BATCHES, [])


def test_a_holder_reads_what_it_still_has_from_the_copy_and_nothing_else():
    replicas, messages = Replicas(), [(b"", b"", b"%d" % number) for number in range(4)]
    [delivery] = replicas.apply(op.Subscribe(1, 0, False), op.Credit(1, 9, 99), enqueue([1] * 4))
    ids = range(delivery.first, delivery.first + 4)
    relocate = op.Relocate([*ids[1:]], 1, pack_amqp091(messages[1:]), {})
    replicas.apply(op.Settle(1, op.Outcome.DONE, [(ids[0], 2)]))  # The copy was made before this.
    replicas.apply(relocate)
    replicas.restore_twin()

    def read(start, count):
        piece = op.Delivery(1, ids[start], count, count, 0, 0, 0)
        return replicas.twin.attach_bodies(piece, {3: [relocate]}.get, "ann").messages

    assert [read(2, 2), read(3, 1), read(0, 1), read(1, 2)] == [messages[2:], messages[3:], [], []]
    assert [*replicas.twin.snapshot()[1]] == [3]
    replicas.apply(op.Settle(1, op.Outcome.DONE, [(ids[2], 2)]))
    state, live = replicas.twin.snapshot()
    assert not live and b"relocated" not in state


def test_the_scenario_kills_nodes_in_the_middle_of_a_relocation(relocations):
    scenario = replace(discover()["stragglers"], without=[*FAULTS])
    for seed in (1, 2):
        result = run_scenario(seed, "stragglers", scenario)
        assert result.failures == []
        assert "is killed during a relocation" in result.timeline.tail(10_000)
    assert len(relocations) > 3
