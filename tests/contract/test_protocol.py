"""Connections, framing, reply codes, confirms, acknowledgements and transactions."""

import random
import struct
import time

import pytest
from pika.spec import Basic, Channel, Confirm, Connection, Exchange, Queue, Tx

from tests.contract.support import bodies, eventually, receive
from tests.contract.wire import (
    BODY,
    GREETING,
    HEARTBEAT,
    METHOD,
    Wire,
    declare,
    drain,
    fetch,
    field,
    frame,
    header,
    message,
    method,
    publish,
    pump,
    ready,
    refused,
    sized,
    subscribe,
)

both_kinds = pytest.mark.parametrize("kind", ["classic", "quorum"])


@pytest.fixture
def wire():
    with Wire() as opened:
        yield opened


@pytest.fixture
def queue(channel, name):
    return declare(channel, name)


# Handshake


def test_start_advertises_what_clients_look_for(wire):
    start = wire.login()
    assert (start.version_major, start.version_minor) == (0, 9)
    assert {"PLAIN", "AMQPLAIN"} <= set(start.mechanisms.decode().split())
    assert b"en_US" in start.locales
    assert start.server_properties["product"] and start.server_properties["version"]
    offered = {key for key, on in start.server_properties["capabilities"].items() if on is True}
    assert offered >= {
        "authentication_failure_close",
        "basic.nack",
        "connection.blocked",
        "consumer_cancel_notify",
        "consumer_priorities",
        "direct_reply_to",
        "exchange_exchange_bindings",
        "per_consumer_qos",
        "publisher_confirms",
    }
    tune = wire.expect(Connection.Tune)
    assert tune.frame_max >= 131072 and tune.channel_max >= 2047 and tune.heartbeat > 0


def test_amqplain_login_and_orderly_close(wire):
    user = wire.url.credentials
    login = field("LOGIN", b"S" + sized(user.username.encode()))
    password = field("PASSWORD", b"S" + sized(user.password.encode()))
    wire.open(mechanism="AMQPLAIN", response=login + password)
    wire.call(0, Connection.Close(200, "bye", 0, 0))


def test_wrong_password_is_403(wire):
    wire.login(response=f"\0{wire.url.credentials.username}\0wrong")
    close = wire.expect(Connection.Close)
    assert close.reply_code == 403 and close.reply_text.startswith("ACCESS_REFUSED")


def test_unknown_vhost_is_530(wire, name):
    wire.login()
    tune = wire.expect(Connection.Tune)
    wire.send(method(0, Connection.TuneOk(tune.channel_max, tune.frame_max, 0)))
    wire.send(method(0, Connection.Open(name)))
    close = wire.expect(Connection.Close)
    assert close.reply_code == 530 and close.reply_text.startswith("NOT_ALLOWED")


def test_unsupported_protocol_header_is_answered_with_a_supported_one(wire):
    wire.send(b"AMQP\x00\x00\x07\x07")
    assert wire.input.read(8) in (GREETING, b"AMQP\x03\x01\x00\x00")  # 0-9-1, or 1.0 with SASL
    assert wire.read() is None


def test_heartbeats_flow_both_ways_and_keep_an_idle_connection_open(wire):
    wire.open(heartbeat=1)
    until = time.monotonic() + 3.5
    while time.monotonic() < until:
        wire.send(frame(HEARTBEAT, 0, b""))
        assert wire.read() == (HEARTBEAT, 0, b"")
    wire.call(2, Channel.Open())


def test_silent_client_is_dropped_and_its_message_requeued(wire, channel, queue):
    publish(channel, queue, b"held")
    wire.open(heartbeat=1).call(1, Basic.Get(queue=queue))
    got, _, body = fetch(channel, queue)
    assert (body, got.redelivered) == (b"held", True)


# Framing


@pytest.mark.parametrize("size", [0, 8184, 8185, 3_000_000])
def test_bodies_arrive_whole_within_the_negotiated_frame_max(wire, channel, queue, size):
    body = random.Random(size).randbytes(size)
    publish(channel, queue, body)
    wire.open(frame_max=8192).call(1, Basic.Get(queue=queue, no_ack=True))
    _, pieces = wire.content()
    assert b"".join(pieces) == body
    assert all(0 < len(piece) <= 8192 - 8 for piece in pieces)
    wire.call(1, Channel.Close(200, "", 0, 0))


def test_content_frames_of_two_channels_may_interleave(wire, channel, queue):
    first, second = message(1, queue, b"a" * 30, chunk=10), message(2, queue, b"b" * 30, chunk=10)
    wire.open(channels=2).send(*(one + two for one, two in zip(first, second, strict=True)))
    assert sorted(bodies(receive(channel, queue, 2))) == [b"a" * 30, b"b" * 30]


def test_frames_may_be_split_at_any_byte(wire, queue):
    wire.open().call(1, Confirm.Select())
    data = b"".join(message(1, queue, b"\xce\x01split", chunk=4))
    for byte in data:
        wire.send(bytes([byte]))
        time.sleep(0.002)  # gives each byte its own TCP segment
    assert wire.confirms(1) == {1: True}
    wire.call(1, Basic.Get(queue=queue, no_ack=True))
    assert b"".join(wire.content()[1]) == b"\xce\x01split"


@both_kinds
def test_every_field_type_keeps_its_type_and_value(wire, channel, name, kind):
    values = [
        b"t\x01",
        b"b" + struct.pack(">b", -128),
        b"B" + struct.pack(">B", 255),
        b"s" + struct.pack(">h", -32768),
        b"u" + struct.pack(">H", 65535),
        b"I" + struct.pack(">i", -(2**31)),
        b"i" + struct.pack(">I", 2**32 - 1),
        b"l" + struct.pack(">q", -(2**63)),
        b"f" + struct.pack(">f", 1.5),
        b"d" + struct.pack(">d", -0.1),
        b"D" + struct.pack(">BI", 2, 31415),
        b"S" + sized(b"not utf-8: \xff"),
        b"x" + sized(b"\x00\xce"),
        b"T" + struct.pack(">Q", 1_700_000_000),
        b"V",
        b"A" + sized(b"t\x00" + b"S" + sized(b"item") + b"A" + sized(b"")),
        b"F" + sized(field("inner", b"u\x00\x07")),
    ]
    entries = [field(f"type-{chr(value[0])}", value) for value in values]
    declare(channel, name, kind)
    wire.open().call(1, Confirm.Select())
    wire.send(*message(1, name, b"", b"\x20\x00" + sized(b"".join(entries))))
    wire.confirms(1)
    # A quorum queue adds a header on redelivery, which must not disturb the others.
    for no_ack in (False, True):
        wire.call(1, Basic.Get(queue=name, no_ack=no_ack))
        properties, _ = wire.content()
        assert [entry for entry in entries if entry not in properties] == []
        wire.call(1, Channel.Close(200, "", 0, 0))
        wire.call(1, Channel.Open())
        eventually(lambda taken=no_ack: taken or ready(channel, name))


@both_kinds
def test_all_properties_round_trip_and_absent_ones_stay_absent(channel, name, kind):
    sent = {
        "content_type": "application/json",
        "content_encoding": "gzip",
        "headers": {"text": "h\u00e9llo", "nested": {"list": [1, "two", None]}},
        "delivery_mode": 2,
        "priority": 4,
        "correlation_id": "c-1",
        "reply_to": "answers",
        "expiration": "600000",
        "message_id": "m-1",
        "timestamp": 1_700_000_000,
        "type": "order.created",
        "user_id": "guest",
        "app_id": "shop",
    }
    declare(channel, name, kind)
    publish(channel, name, b"full", **sent)
    publish(channel, name, b"bare")
    (_, full, _), (_, bare, _) = receive(channel, name, 2)
    assert {key: getattr(full, key) for key in sent} == sent
    assert [key for key in sent if getattr(bare, key)] == []


# Reply codes

CHANNEL_ERRORS = {
    "passive declare of a missing queue": (404, lambda q: Queue.Declare(0, f"{q}.x", True)),
    "consume from a missing queue": (404, lambda q: Basic.Consume(queue=f"{q}.x")),
    "bind to a missing exchange": (404, lambda q: Queue.Bind(queue=q, exchange=f"{q}.x")),
    "reserved queue name": (403, lambda q: Queue.Declare(queue=f"amq.{q}", durable=True)),
    "reserved exchange name": (403, lambda q: Exchange.Declare(exchange=f"amq.{q}")),
    "bind to the default exchange": (403, lambda q: Queue.Bind(queue=q, exchange="")),
    "redeclare with other durability": (406, lambda q: Queue.Declare(queue=q, durable=False)),
    "ack of an unknown tag": (406, lambda q: Basic.Ack(7)),
    "commit without tx.select": (406, lambda q: Tx.Commit()),
}
PREFIXES = {403: "ACCESS_REFUSED", 404: "NOT_FOUND", 406: "PRECONDITION_FAILED"}


@pytest.mark.parametrize("mistake", CHANNEL_ERRORS)
def test_channel_error_names_the_method_and_spares_the_connection(wire, queue, mistake):
    code, request = CHANNEL_ERRORS[mistake]
    wire.open(channels=2).send(method(1, request(queue)))
    close = wire.expect(Channel.Close, channel=1)
    assert close.reply_code == code and close.reply_text.startswith(PREFIXES[code])
    assert close.class_id << 16 | close.method_id == request(queue).INDEX
    wire.send(method(1, Channel.CloseOk()))
    wire.call(2, Basic.Qos())
    wire.call(1, Channel.Open())


PUBLISH = method(1, Basic.Publish(routing_key="nowhere"))
CONNECTION_ERRORS = {
    "bad frame end": (501, frame(METHOD, 1, b"\x00\x5a\x00\x0a", end=b"\x00")),
    "frame above frame_max": (501, PUBLISH + header(1, 9000) + frame(BODY, 1, bytes(9000))),
    "method on an unopened channel": (504, method(5, Basic.Qos())),
    "opening an open channel": (504, method(1, Channel.Open())),
    "body without a publish": (505, frame(BODY, 1, b"stray")),
    "method instead of content": (505, PUBLISH + method(1, Basic.Qos())),
    "immediate flag": (540, b"".join(message(1, "nowhere", b"x", immediate=True))),
}


@pytest.mark.parametrize("mistake", CONNECTION_ERRORS)
def test_connection_error(wire, mistake):
    code, data = CONNECTION_ERRORS[mistake]
    wire.open(frame_max=8192).send(data)
    assert wire.expect(Connection.Close, channel=0).reply_code == code


def test_one_channel_more_than_channel_max_is_530(wire):
    wire.open(channels=3, channel_max=3).send(method(4, Channel.Open()))
    assert wire.expect(Connection.Close, channel=0).reply_code == 530


def test_reused_consumer_tag_is_530(wire, queue):
    wire.open().call(1, Basic.Consume(queue=queue, consumer_tag="twice"))
    wire.send(method(1, Basic.Consume(queue=queue, consumer_tag="twice")))
    assert wire.expect(Connection.Close).reply_code == 530


@pytest.mark.parametrize("properties", [{"user_id": "someone-else"}, {"expiration": "soon"}])
def test_publish_with_an_invalid_property_is_406(channel, queue, properties):
    with refused(406):
        publish(channel, queue, b"x", **properties)


def test_publish_to_a_missing_exchange_is_404_and_later_frames_are_ignored(
    wire, channel, queue, name
):
    wire.open().send(*message(1, "", b"x", exchange=f"{name}.x"), *message(1, queue, b"late"))
    assert wire.expect(Channel.Close).reply_code == 404
    wire.send(method(1, Channel.CloseOk()))
    wire.call(1, Channel.Open())
    assert drain(channel, queue) == []


def test_nowait_methods_take_effect_in_order_without_replies(wire, name):
    requests = [
        Exchange.Declare(exchange=name, type="fanout", nowait=True),
        Queue.Declare(queue=name, durable=True, nowait=True),
        Queue.Bind(queue=name, exchange=name, nowait=True),
        Basic.Consume(queue=name, consumer_tag="quiet", no_ack=True, nowait=True),
    ]
    wire.open().send(*(method(1, r) for r in requests), *message(1, "k", b"x", exchange=name))
    got = wire.expect(Basic.Deliver)
    assert (got.consumer_tag, got.exchange, got.routing_key) == ("quiet", name, "k")


# Publisher confirms


@both_kinds
def test_pipelined_publishes_are_each_confirmed_once_counting_from_select(
    wire, channel, name, kind
):
    declare(channel, name, kind)
    wire.open().send(*message(1, name, b"before"))
    wire.call(1, Confirm.Select())
    keys = [name if i % 5 else f"{name}.unroutable" for i in range(500)]
    wire.send(*(part for key in keys for part in message(1, key, b"x")))
    assert wire.confirms(500) == dict.fromkeys(range(1, 501), True)
    assert ready(channel, name) == 401


def test_unroutable_mandatory_message_is_returned_before_its_ack(wire, name):
    properties = b"\x80\x00\x0atext/plain"
    wire.open().call(1, Confirm.Select())
    wire.send(*message(1, name, b"lost", properties, exchange="amq.direct", mandatory=True))
    back = wire.expect(Basic.Return)
    assert (back.reply_code, back.reply_text) == (312, "NO_ROUTE")
    assert (back.exchange, back.routing_key) == ("amq.direct", name)
    assert wire.content() == (properties, [b"lost"])
    assert wire.confirms(1) == {1: True}


# Consuming and acknowledging


def test_get_reports_what_is_left_and_shares_tags_with_consumers(channel, queue):
    assert channel.basic_get(queue) == (None, None, None)
    publish(channel, queue, b"a", b"b", b"c")
    got, _, body = channel.basic_get(queue)
    assert (body, got.delivery_tag, got.message_count, got.redelivered) == (b"a", 1, 2, False)
    assert (got.exchange, got.routing_key) == ("", queue)
    assert [m.delivery_tag for m, _, _ in receive(channel, queue, 2)] == [2, 3]


def test_empty_consumer_tag_gets_a_unique_generated_one(wire, queue):
    wire.open()
    tags = {wire.call(1, Basic.Consume(queue=queue)).consumer_tag for _ in range(2)}
    assert len(tags) == 2 and "" not in tags


@pytest.mark.parametrize(("tag", "left"), [(3, [b"4"]), (0, [])])
def test_ack_multiple_covers_all_up_to_the_tag_and_zero_means_all(channel, queue, tag, left):
    publish(channel, queue, b"1", b"2", b"3", b"4", b"end")
    taker = channel.connection.channel()
    for _ in range(4):
        taker.basic_get(queue)
    taker.basic_ack(tag, multiple=True)
    taker.close()
    eventually(lambda: ready(channel, queue) == len(left) + 1)
    assert drain(channel, queue) == [*left, b"end"]


def test_nack_multiple_requeues_only_what_is_still_unacknowledged(channel, queue):
    publish(channel, queue, b"1", b"2", b"3", b"4")
    receive(channel, queue, 4, ack=False)
    channel.basic_ack(2)
    channel.basic_nack(3, multiple=True, requeue=True)
    eventually(lambda: ready(channel, queue) == 2)
    assert drain(channel, queue) == [b"1", b"3"]


def test_second_ack_of_a_delivery_is_406(channel, queue):
    publish(channel, queue, b"x")
    channel.basic_ack(fetch(channel, queue)[0].delivery_tag)
    with refused(406):
        channel.basic_ack(1)
        ready(channel, queue)


@both_kinds
def test_prefetch_limits_each_consumer_and_an_ack_frees_a_slot(channel, name, kind):
    publish(channel, declare(channel, name, kind), *[b"x"] * 10)
    channel.basic_qos(prefetch_count=2)
    first, second = subscribe(channel, name), subscribe(channel, name)
    pump(channel.connection, lambda: len(first) == len(second) == 2)
    assert ready(channel, name) == 6
    channel.basic_ack(second[0][0].delivery_tag)
    pump(channel.connection, lambda: len(second) == 3)
    assert (len(first), ready(channel, name)) == (2, 5)


@both_kinds
def test_no_ack_consumer_ignores_prefetch_and_leaves_nothing_behind(channel, name, kind):
    publish(channel, declare(channel, name, kind), *[b"x"] * 10)
    taker = channel.connection.channel()
    receive(taker, name, 10, ack=False, prefetch=1, auto_ack=True)
    taker.close()
    assert drain(channel, name) == []


def test_recover_redelivers_under_new_tags(channel, queue):
    publish(channel, queue, b"a", b"b")
    got = subscribe(channel, queue)
    pump(channel.connection, lambda: len(got) == 2)
    channel.basic_recover(requeue=True)
    pump(channel.connection, lambda: len(got) == 4)
    again = [(m.delivery_tag, m.redelivered, body) for m, _, body in got[2:]]
    assert again == [(3, True, b"a"), (4, True, b"b")]


@both_kinds
def test_deleting_a_queue_cancels_its_consumers_but_not_their_channel(wire, channel, name, kind):
    declare(channel, name, kind)
    wire.open().call(1, Basic.Consume(queue=name, consumer_tag="watcher"))
    channel.queue_delete(name)
    assert wire.expect(Basic.Cancel).consumer_tag == "watcher"
    assert wire.call(1, Basic.Cancel("watcher")).consumer_tag == "watcher"


# Transactions


@both_kinds
def test_publishes_appear_on_commit_and_never_after_rollback(channel, name, kind):
    declare(channel, name, kind)
    tx = channel.connection.channel()
    tx.tx_select()
    publish(tx, name, b"dropped")
    tx.tx_rollback()
    publish(tx, name, b"a", b"b")
    assert ready(tx, name) == 0
    tx.tx_commit()
    assert drain(channel, name) == [b"a", b"b"]


def test_rolled_back_ack_leaves_the_delivery_unacknowledged(channel, queue):
    publish(channel, queue, b"committed", b"rolled back")
    tx = channel.connection.channel()
    tx.tx_select()
    tx.basic_ack(fetch(tx, queue)[0].delivery_tag)
    tx.tx_commit()
    tx.basic_ack(fetch(tx, queue)[0].delivery_tag)
    tx.tx_rollback()
    assert ready(tx, queue) == 0
    tx.close()
    assert fetch(channel, queue)[2] == b"rolled back"
    assert ready(channel, queue) == 0


def test_transactions_and_confirms_exclude_each_other(channel):
    tx = channel.connection.channel()
    tx.tx_select()
    with refused(406):
        tx.confirm_delivery()
    with refused(406):
        channel.tx_select()
