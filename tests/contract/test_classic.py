"""Classic queues: one home node, temporary lifetimes, and lazy mode."""

import random

import pika
import pytest
from pika.spec import Basic, Queue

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


def passive_code(connection, queue):
    """The reply code to a passive declare: 405 while another connection owns the queue."""
    try:
        return 200 if exists(connection, queue) else 404
    except pika.exceptions.ChannelClosedByBroker as error:
        return error.reply_code


def test_queue_without_a_type_is_classic(channel, name):
    channel.queue_declare(name, durable=True)
    declare(channel, name, "classic")
    with refused(406):
        declare(channel, name, "quorum")


def test_server_named_queues_are_unique_and_usable(channel):
    first, second = (channel.queue_declare("", exclusive=True).method.queue for _ in range(2))
    assert first != second and first.startswith("amq.gen-")
    publish(channel, first, b"x")
    assert (drain(channel, first), drain(channel, second)) == ([b"x"], [])


def test_empty_queue_name_means_the_last_one_declared_on_the_channel(name):
    with Wire() as wire:
        wire.open().call(1, Queue.Declare(exclusive=True))
        wire.call(1, Queue.Bind(exchange="amq.direct", routing_key=name))
        wire.call(1, Basic.Consume(no_ack=True))
        wire.send(*message(1, name, b"x", exchange="amq.direct"))
        assert wire.expect(Basic.Deliver).routing_key == name


def test_other_connections_may_only_publish_to_an_exclusive_queue(connect, channel, name):
    channel.queue_declare(name, exclusive=True)
    other = connect(1)
    eventually(lambda: passive_code(other, name) == 405)
    for use in [
        lambda c: c.queue_declare(name, exclusive=True),
        lambda c: c.queue_bind(name, "amq.direct", name),
        lambda c: c.basic_get(name),
        lambda c: subscribe(c, name),
        lambda c: c.queue_purge(name),
        lambda c: c.queue_delete(name),
    ]:
        with refused(405):
            use(other.channel())
    publish(other.channel(), name, b"reply")
    assert fetch(channel, name)[2] == b"reply"


def test_exclusive_queue_outlives_its_channel_but_not_its_connection(connect, channel, name):
    owner = channel.connection
    channel.queue_declare(name, durable=True, exclusive=True)
    channel.close()
    assert exists(owner, name)
    other = connect(1)
    eventually(lambda: passive_code(other, name) == 405)
    owner.close()
    eventually(lambda: passive_code(other, name) == 404)


def test_exclusive_queue_goes_when_its_socket_drops(connect, name):
    other = connect(0)
    with Wire(1) as wire:
        wire.open().call(1, Queue.Declare(queue=name, exclusive=True))
        eventually(lambda: passive_code(other, name) == 405)
    eventually(lambda: passive_code(other, name) == 404)


def test_auto_delete_queue_goes_with_its_last_consumer_on_any_node(connect, channel, name):
    channel.queue_declare(name, durable=True, auto_delete=True)
    publish(channel, name, b"a get is not a consumer")
    drain(channel, name)
    remote = reach(connect(1), name)
    subscribe(remote, name)
    channel.basic_cancel(channel.basic_consume(name, lambda *_: None))
    assert exists(channel.connection, name)
    remote.connection.close()
    eventually(lambda: not exists(channel.connection, name))


def test_transient_queue_outlives_the_connection_that_declared_it(connect, channel, name):
    channel.queue_declare(name, durable=False)
    publish(channel, name, b"transient", delivery_mode=1)
    publish(channel, name, b"persistent", delivery_mode=2)
    channel.connection.close()
    assert drain(reach(connect(1), name), name) == [b"transient", b"persistent"]


def test_lazy_queue_keeps_order_across_sizes_and_delivery_modes(connect, channel, name):
    declare(channel, name, queue_mode="lazy")
    sent = [random.Random(i).randbytes([10, 5000, 200_000][i % 3]) for i in range(60)]
    for i, body in enumerate(sent):
        publish(channel, name, body, delivery_mode=1 + i % 2)
    assert ready(channel, name) == 60
    assert bodies(receive(reach(connect(1), name), name, 60)) == sent


def test_requeued_message_resumes_its_original_position(channel, name):
    publish(channel, declare(channel, name), b"1", b"2", b"3", b"4")
    tags = [fetch(channel, name)[0].delivery_tag for _ in range(3)]
    for tag in (tags[2], tags[0], tags[1]):
        channel.basic_reject(tag, requeue=True)
    eventually(lambda: ready(channel, name) == 4)
    got = receive(channel, name, 4)
    assert bodies(got) == [b"1", b"2", b"3", b"4"]
    assert [m.redelivered for m, _, _ in got] == [True, True, True, False]


def test_every_operation_works_away_from_the_home_node(connect, channel, name):
    declare(channel, name)
    sender, taker = reach(connect(1), name), reach(connect(2), name)
    publish(sender, name, b"1", b"2", b"3", b"4")
    taker.basic_qos(prefetch_count=1)
    got = subscribe(taker, name)
    pump(taker.connection, lambda: got)
    taker.basic_ack(1)
    pump(taker.connection, lambda: len(got) == 2)
    counts = sender.queue_declare(name, passive=True).method
    assert (bodies(got), counts.message_count, counts.consumer_count) == ([b"1", b"2"], 2, 1)
    assert sender.queue_purge(name).method.message_count == 2
    taker.connection.close()
    eventually(lambda: ready(sender, name) == 1)
    assert sender.queue_delete(name).method.message_count == 1
    eventually(lambda: not exists(channel.connection, name))


@pytest.mark.parametrize("guard", ["if_empty", "if_unused"])
def test_guarded_delete_is_406_until_the_guard_holds(channel, name, guard):
    declare(channel, name)
    if guard == "if_empty":
        publish(channel, name, b"x")
    else:
        subscribe(channel, name)
    with refused(406):
        channel.connection.channel().queue_delete(name, **{guard: True})
    drain(channel, name)
    for tag in channel.consumer_tags:
        channel.basic_cancel(tag)
    channel.queue_delete(name, **{guard: True})
    assert not exists(channel.connection, name)
