"""Messages for many queues: held once, forwarded once, and handed over in slices."""

import pytest
import trio

from broker.core import fan_out
from chaos.sim.clients import Publisher, declare
from chaos.sim.story import story
from storage.limits import KIB, MIB
from tests.broker.small_nodes import peak_of, start_small
from tests.work import LINES_PER_SLICE, measuring_turns


async def bind_queues(node, count, kind="classic"):
    queues = [f"{kind}{number}" for number in range(count)]
    async with node.client() as client:
        for queue in queues:
            await declare(client, queue, kind, {})
            await client.call(client.channel.queue_bind, queue, "amq.fanout", "")
    return queues


async def fan_out_from(node, *bodies, **properties):
    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("", *bodies, exchange="amq.fanout", **properties)
        await publisher.confirmed()


def count_sent_bytes(node):
    links, sent = node.parts.cluster.messenger.links, [0]
    send = links.send

    def counting(name, *parts):
        sent[0] += sum(map(len, parts))
        send(name, *parts)

    links.send = counting
    return sent


@story()
async def test_a_message_for_many_queues_crosses_a_link_once(cluster, monkeypatch):
    away, home, _ = await start_small(cluster, monkeypatch, 3)
    queues, body = await bind_queues(home, 36), cluster.random.randbytes(MIB)
    sent_bytes = count_sent_bytes(away)
    with peak_of(lambda: home.parts.cluster.storage.store.pending_bytes) as unsynced:
        await fan_out_from(away, body)
    assert MIB < sent_bytes[0] < 1.1 * MIB and not cluster.timeline.find("link down")
    assert unsynced[0] < home.parts.memory.most_unsynced_bytes + 1.1 * MIB < 4 * MIB
    assert [await home.drain(queue) for queue in queues] == [[body]] * len(queues)
    assert home.parts.cluster.raft.leader_router.payloads.held_bytes == 0


@story()
async def test_a_held_upgrade_sends_each_queue_its_own_copy(cluster):
    away, home, _ = await cluster.start(3, hold_upgrade=True)
    away.parts.cluster.raft.leader_router.use_version(1)
    queues, body = await bind_queues(home, 4), cluster.random.randbytes(100 * KIB)
    sent_bytes = count_sent_bytes(away)
    await fan_out_from(away, body)
    assert sent_bytes[0] > 4 * len(body)
    assert [await home.drain(queue) for queue in queues] == [[body]] * len(queues)


@story()
async def test_queues_of_all_types_and_a_new_leader_get_a_shared_message_once(cluster):
    publishing, leading, other = await cluster.start(3)
    await bind_queues(leading, 2, "quorum")
    await bind_queues(leading, 1, "stream")
    await bind_queues(publishing, 1)
    body = cluster.random.randbytes(200 * KIB)
    cluster.partition([leading], [publishing, other])
    await fan_out_from(publishing, body)
    cluster.heal()
    for queue in ("quorum0", "quorum1", "classic0"):
        assert await publishing.drain(queue) == [body]
    assert cluster.replicas("stream0")[publishing].machine.figures()["messages"] == 1


@story()
async def test_a_slow_follower_holds_a_bounded_amount_for_all_queues(cluster, monkeypatch):
    leading, _, slow = await start_small(cluster, monkeypatch, 3)
    await bind_queues(leading, 30, "quorum")
    slow.hang_disk()
    await fan_out_from(leading, bytes(MIB))
    held_bytes = slow.parts.cluster.storage.store.pending_bytes
    slow.release_disk()
    assert MIB < held_bytes < 3 * (slow.parts.memory.most_unsynced_bytes + MIB) < 12 * MIB
    await trio.sleep(5)
    for number in range(30):
        assert cluster.replicas(f"quorum{number}")[slow].machine.figures()["messages"] == 1


async def burst_with_distinct_expirations(node, count):
    async with node.client() as client:
        publisher = await Publisher.on(client)
        for number in range(count):
            publisher.send("", b"%d" % number, exchange="amq.fanout", expiration=f"{9**9 + number}")
        with measuring_turns() as work:
            await publisher.confirmed()
    return work


@story()
async def test_a_burst_to_a_wide_fan_out_is_handed_over_in_slices_and_in_order(cluster):
    (node,) = await cluster.start(1)
    queues = await bind_queues(node, 60)
    with peak_of(lambda: sum(len(q._unconfirmed) for q in node.parts.queues._open.values())) as ops:
        work = await burst_with_distinct_expirations(node, 150)
    assert work.longest_turn < 4 * LINES_PER_SLICE < work.lines / 3
    assert ops[0] * fan_out.OPERATION_COST_BYTES < 1.2 * fan_out.MAX_COPIES_BYTES
    for queue in queues[::59]:
        assert await node.drain(queue) == [b"%d" % number for number in range(150)]


@story()
async def test_many_distinct_messages_in_one_read_are_split_over_turns(cluster):
    (node,) = await cluster.start(1)
    await bind_queues(node, 1)
    work = await burst_with_distinct_expirations(node, 3000)
    assert work.longest_turn < 4 * LINES_PER_SLICE < work.lines / 2


@pytest.mark.parametrize("is_transaction", [False, True])
@story()
async def test_later_requests_see_a_fan_out_that_took_many_turns(
    cluster, monkeypatch, is_transaction
):
    monkeypatch.setattr(fan_out, "MAX_COPIES_BYTES", 2000)
    (node,) = await cluster.start(1)
    queues = await bind_queues(node, 10)
    async with node.client() as client:
        if is_transaction:
            await client.call(client.channel.tx_select)
        client.channel.basic_publish("amq.fanout", "", b"first")
        client.channel.basic_publish("", queues[-1], b"second")
        if is_transaction:
            await client.call(client.channel.tx_commit)
        declared = await client.call(client.channel.queue_declare, queues[-1], passive=True)
    assert declared.message_count == 2 and await node.drain(queues[-1]) == [b"first", b"second"]


@story()
async def test_a_fan_out_that_is_cut_short_is_not_confirmed_and_frees_its_memory(
    cluster, monkeypatch
):
    monkeypatch.setattr(fan_out, "MAX_COPIES_BYTES", 5000)
    (node,) = await cluster.start(1)
    queues = await bind_queues(node, 10)
    node.hang_disk()
    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("", bytes(100 * KIB), exchange="amq.fanout")
        await client.pause(1)
        await node.parts.clients.close_all("closed by an operator")
        node.release_disk()
        await trio.sleep(1)
    assert not publisher.acked and await node.drain(queues[-1]) == []
    assert not any(share.used_bytes for share in node.parts.memory.shares)
    assert node.parts.cluster.raft.leader_router.payloads.held_bytes == 0
