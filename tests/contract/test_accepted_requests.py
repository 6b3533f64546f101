"""Odd requests that RabbitMQ accepts, and that some clients therefore send."""

import pika
import pytest
from pika import spec

from tests.contract.support import bodies, receive
from tests.contract.wire import (
    Wire,
    declare,
    fetch,
    method,
    publish,
    refused,
)

TRACE = "amq.rabbitmq.trace"


@pytest.mark.parametrize("kind", ["classic", "quorum", "stream"])
def test_delete_ok_precedes_the_cancel_of_the_channels_own_consumer(channel, name, kind):
    """AMQPStorm depends on this order."""
    declare(channel, name, kind)
    with Wire() as wire:
        wire.open().call(1, spec.Basic.Qos(prefetch_count=1))
        wire.call(1, spec.Basic.Consume(queue=name, consumer_tag="own"))
        wire.send(method(1, spec.Queue.Delete(queue=name)))
        wire.expect(spec.Queue.DeleteOk)
        assert wire.expect(spec.Basic.Cancel).consumer_tag == "own"


def test_the_trace_exchange_can_be_bound_and_not_published_to(channel, name):
    channel.exchange_declare(TRACE, "topic", durable=True, internal=True)
    channel.queue_bind(declare(channel, name), TRACE, "publish.#")
    with refused(403):
        publish(channel, "publish.forged", b"m", exchange=TRACE)


def test_a_redeclared_exchange_may_differ_in_all_arguments_but_its_alternate(channel, name):
    for arguments in ({"x-owner": "a"}, {"x-owner": "b"}, None):
        channel.exchange_declare(name, arguments=arguments)
    with refused(406):
        channel.exchange_declare(name, arguments={"alternate-exchange": "amq.fanout"})


def test_an_exclusive_queue_may_be_redeclared_as_durable(channel, name):
    for durable in (False, True):
        channel.queue_declare(name, durable=durable, exclusive=True)


def test_a_queue_of_the_type_undefined_is_classic(api, channel, name):
    declare(channel, name, "undefined")
    assert api("GET", f"queues/%2F/{name}").json()["type"] == "classic"


def test_limits_that_are_not_numbers_are_ignored(channel, name):
    publish(
        channel, declare(channel, name, "quorum", delivery_limit="0", consumer_timeout="1"), b"m"
    )
    channel.basic_reject(fetch(channel, name)[0].delivery_tag)
    odd = {"x-consumer-timeout": "1", "x-priority": 2**63 - 1}
    assert bodies(receive(channel, name, 1, arguments=odd)) == [b"m"]


def test_a_streams_consumer_may_send_bytes_and_numbers_for_text(channel, name):
    publish(channel, declare(channel, name, "stream"), b"m", expiration="+60000")
    odd = {"x-stream-offset": b"first", "x-stream-filter": 5, "x-stream-match-unfiltered": "no"}
    assert bodies(receive(channel, name, 1, arguments=odd)) == [b"m"]


def test_a_client_may_greet_with_amqp_0_9():
    with Wire() as wire:
        wire.send(b"AMQP\x01\x01\x00\x09")
        assert wire.expect(spec.Connection.Start).version_minor == 9


def test_only_creating_a_queue_needs_the_rights_for_its_dead_letters(api, connect, channel, name):
    own = rf"(?x) ^ \Q{name}\E $"
    api("PUT", f"users/{name}", json={"password": "p", "tags": ""})
    api("PUT", f"permissions/%2F/{name}", json=dict.fromkeys(["configure", "write", "read"], own))
    limited = connect(credentials=pika.PlainCredentials(name, "p"))
    with refused(403):
        declare(limited.channel(), name, dead_letter_exchange="amq.fanout")
    declare(channel, name, dead_letter_exchange="amq.fanout")
    declare(limited.channel(), name, dead_letter_exchange="amq.fanout")
    api("DELETE", f"users/{name}")
