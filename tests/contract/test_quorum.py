"""Quorum queues on a healthy cluster: every node serves the same queue."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pika.spec import Basic, Confirm

from tests.contract.support import bodies, eventually, receive
from tests.contract.wire import (
    Wire,
    declare,
    drain,
    exists,
    fetch,
    message,
    publish,
    pump,
    reach,
    ready,
    refused,
    subscribe,
)

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def queue(channel, name):
    return declare(channel, name, "quorum")


def numbered(count, prefix=b""):
    return [b"%s%d" % (prefix, i) for i in range(count)]


def failures(properties):
    return (properties.headers or {}).get("x-delivery-count", 0)


@pytest.mark.parametrize(("sender", "taker"), [(0, 1), (1, 2), (2, 0)])
def test_pipelined_messages_keep_their_order_between_any_nodes(connect, queue, sender, taker):
    sent = numbered(1000)
    reach(connect(sender), queue)
    with Wire(sender) as wire:
        wire.open().call(1, Confirm.Select())
        wire.send(*(part for body in sent for part in message(1, queue, body)))
        assert all(wire.confirms(len(sent)).values())
    got = receive(reach(connect(taker), queue), queue, len(sent))
    assert bodies(got) == sent
    assert not any(m.redelivered or failures(properties) for m, properties, _ in got)


def test_confirmed_message_can_be_fetched_at_once_on_another_node(connect, queue):
    channels = [reach(connect(node), queue) for node in range(3)]
    for i, body in enumerate(numbered(30)):
        publish(channels[i % 3], queue, body)
        assert channels[(i + 1) % 3].basic_get(queue, auto_ack=True)[2] == body


def test_simultaneous_declares_on_all_nodes_make_one_queue(connect, name):
    channels = [connect(node).channel() for node in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda channel: declare(channel, name, "quorum"), channels))
    for node, body in enumerate(numbered(3)):
        publish(reach(connect(node), name), name, body)
    assert drain(channels[0], name) == numbered(3)


def test_each_rejection_raises_the_delivery_count(channel, queue):
    publish(channel, queue, b"x", headers={"mine": 1})
    for attempt in range(3):
        got, properties, _ = fetch(channel, queue)
        assert (got.redelivered, failures(properties)) == (attempt > 0, attempt)
        assert properties.headers["mine"] == 1
        channel.basic_reject(got.delivery_tag, requeue=True)


def test_dropped_socket_returns_deliveries_in_order_ahead_of_the_rest(connect, channel, queue):
    publish(reach(connect(1), queue), queue, *numbered(5))
    with Wire(1) as wire:
        wire.open().call(1, Basic.Qos(prefetch_count=3))
        wire.call(1, Basic.Consume(queue=queue))
        for _ in range(3):
            wire.expect(Basic.Deliver)
            wire.content()
    eventually(lambda: ready(channel, queue) == 5)
    got = receive(reach(connect(2), queue), queue, 5)
    assert bodies(got) == numbered(5)
    assert [(m.redelivered, failures(p)) for m, p, _ in got] == [(True, 1)] * 3 + [(False, 0)] * 2


def test_nack_requeues_or_discards(channel, queue):
    publish(channel, queue, b"discard", b"keep")
    channel.basic_nack(fetch(channel, queue)[0].delivery_tag, requeue=False)
    channel.basic_nack(fetch(channel, queue)[0].delivery_tag, requeue=True)
    got, _, body = fetch(channel, queue)
    assert (body, got.redelivered, ready(channel, queue)) == (b"keep", True, 0)


def test_cancel_keeps_deliveries_acknowledgeable(connect, channel, queue):
    publish(channel, queue, b"acked late", b"abandoned")
    taker = reach(connect(1), queue)
    receive(taker, queue, 2, ack=False)
    assert ready(channel, queue) == 0
    taker.basic_ack(1)
    taker.close()
    assert fetch(channel, queue)[2] == b"abandoned"
    assert ready(channel, queue) == 0


def test_competing_consumers_on_all_nodes_share_without_duplicates(connect, channel, queue):
    takers = [reach(connect(node), queue) for node in range(3)]
    for taker in takers:
        taker.basic_qos(prefetch_count=10)
    shares = [subscribe(taker, queue) for taker in takers]
    publish(channel, queue, *numbered(30))
    for taker, share in zip(takers, shares, strict=True):
        pump(taker.connection, lambda share=share: len(share) == 10)
        assert bodies(share) == sorted(bodies(share), key=int)
    assert sorted((body for share in shares for body in bodies(share)), key=int) == numbered(30)


def test_declare_counts_ready_messages_and_consumers_on_every_node(connect, channel, queue):
    publish(channel, queue, *numbered(5))
    taker = reach(connect(1), queue)
    taker.basic_qos(prefetch_count=2)
    got = subscribe(taker, queue)
    pump(taker.connection, lambda: len(got) == 2)
    for node, passive in [(0, True), (1, False), (2, True)]:
        asker = reach(connect(node), queue)
        ok = asker.queue_declare(queue, passive, durable=True, arguments=QUORUM).method
        assert (ok.queue, ok.message_count, ok.consumer_count) == (queue, 3, 1)


def test_purge_counts_ready_messages_and_spares_unacknowledged_ones(connect, channel, queue):
    publish(channel, queue, *numbered(4))
    held, _, _ = fetch(channel, queue)
    assert reach(connect(1), queue).queue_purge(queue).method.message_count == 3
    channel.basic_reject(held.delivery_tag, requeue=True)
    assert fetch(channel, queue)[2] == b"0"
    assert ready(channel, queue) == 0


def test_delete_counts_messages_and_a_new_queue_of_that_name_starts_empty(connect, channel, queue):
    publish(channel, queue, *numbered(3))
    other = reach(connect(1), queue)
    assert other.queue_delete(queue).method.message_count == 3
    assert other.queue_delete(queue).method.message_count == 0
    eventually(lambda: not exists(channel.connection, queue))
    fresh = reach(connect(0), declare(other, queue, "quorum"))
    publish(fresh, queue, b"new")
    assert drain(fresh, queue) == [b"new"]


@pytest.mark.parametrize(
    "flags",
    [{"durable": False}, {"exclusive": True}, {"auto_delete": True}],
    ids=lambda flags: next(iter(flags)),
)
def test_quorum_queue_cannot_be_temporary(channel, name, flags):
    with refused(406):
        channel.queue_declare(name, arguments=QUORUM, **{"durable": True, **flags})
    assert not exists(channel.connection, name)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("classic", {}), ("quorum", {"max_length": 5})],
    ids=["type", "argument"],
)
def test_redeclare_that_differs_is_406_on_any_node(connect, queue, kind, arguments):
    other = reach(connect(1), queue)
    with refused(406):
        declare(other, queue, kind, **arguments)


def test_unknown_queue_type_is_406(channel, name):
    with refused(406):
        declare(channel, name, "bottomless")
