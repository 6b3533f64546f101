"""Dead-lettering, expiry, length limits, priorities and consumer options."""

import datetime
import time

import pika
import pytest

from tests.contract.support import bodies, eventually, receive
from tests.contract.wire import (
    confirming,
    declare,
    drain,
    exists,
    fetch,
    publish,
    pump,
    reach,
    ready,
    refused,
    subscribe,
)

REPLY_TO = "amq.rabbitmq.reply-to"


@pytest.fixture(params=["classic", "quorum"])
def kind(request):
    return request.param


@pytest.fixture
def dead(channel, name):
    """A queue for dead letters; pass **to(dead) when declaring their source."""
    return declare(channel, f"{name}.dead")


def to(queue):
    return {"dead_letter_exchange": "", "dead_letter_routing_key": queue}


def deaths(properties):
    return [(d["queue"], d["reason"], d["count"]) for d in properties.headers["x-death"]]


def reject(channel, queue, requeue=False):
    channel.basic_reject(fetch(channel, queue)[0].delivery_tag, requeue)


def accepted(channel, queue, body):
    try:
        publish(channel, queue, body)
    except pika.exceptions.NackError:
        return False
    return True


# Dead-lettering


def test_rejected_message_keeps_its_key_and_records_its_death(channel, name, kind, dead):
    channel.exchange_declare(f"{name}.dlx")
    channel.queue_bind(dead, f"{name}.dlx", name)
    declare(channel, name, kind, dead_letter_exchange=f"{name}.dlx")
    channel.queue_bind(name, "amq.direct", name)
    publish(channel, name, b"x", exchange="amq.direct", message_id="m", headers={"mine": 1})
    reject(channel, name)
    got, properties, body = fetch(channel, dead)
    assert (got.exchange, got.routing_key, got.redelivered) == (f"{name}.dlx", name, False)
    assert (body, properties.message_id, properties.headers["mine"]) == (b"x", "m", 1)
    assert deaths(properties) == [(name, "rejected", 1)]
    death = properties.headers["x-death"][0]
    assert (death["exchange"], death["routing-keys"]) == ("amq.direct", [name])
    assert isinstance(death["time"], datetime.datetime)
    for which in ("first", "last"):
        keys = [f"x-{which}-death-{part}" for part in ("queue", "reason", "exchange")]
        assert [properties.headers[key] for key in keys] == [name, "rejected", "amq.direct"]


def test_retry_loop_counts_deaths_per_queue_newest_first(channel, name, kind):
    wait = declare(channel, f"{name}.wait", kind, message_ttl=20, **to(name))
    publish(channel, declare(channel, name, kind, **to(wait)), b"x")
    for _ in range(2):
        reject(channel, name)
    _, properties, _ = fetch(channel, name)
    assert deaths(properties) == [(wait, "expired", 2), (name, "rejected", 2)]
    assert properties.headers["x-first-death-queue"] == name
    assert properties.headers["x-last-death-queue"] == wait


def test_dead_letter_cycle_without_a_rejection_is_cut(channel, name, kind, dead):
    channel.exchange_declare(name, "fanout")
    declare(channel, name, kind, message_ttl=20, dead_letter_exchange=name)
    for queue in (name, dead):
        channel.queue_bind(queue, name)
    publish(channel, name, b"x")
    assert bodies(receive(channel, dead, 1, linger=0.3)) == [b"x"]
    assert ready(channel, name) == 0


def test_missing_dead_letter_exchange_drops_the_message_quietly(channel, name, kind):
    declare(channel, name, kind, dead_letter_exchange=f"{name}.missing")
    publish(channel, name, b"dropped", b"next")
    reject(channel, name)
    assert drain(channel, name) == [b"next"]


AT_LEAST_ONCE = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}


def test_at_least_once_dead_lettering_moves_every_message(channel, name):
    target = declare(channel, f"{name}.target", "quorum")
    declare(channel, name, "quorum", **AT_LEAST_ONCE, **to(target))
    sent = [b"%02d" % i for i in range(50)]
    publish(channel, name, *sent)
    receive(channel, name, 50, ack=False)
    channel.basic_nack(50, multiple=True, requeue=False)
    got = receive(channel, target, 50)
    assert sorted(bodies(got)) == sent
    assert deaths(got[0][1]) == [(name, "rejected", 1)]


@pytest.mark.beyond
def test_at_least_once_dead_letter_arrives_soon_after_its_target_appears(channel, name):
    declare(channel, name, "quorum", **AT_LEAST_ONCE, **to(f"{name}.late"))
    publish(channel, name, b"x")
    reject(channel, name)
    channel.connection.sleep(0.5)
    assert fetch(channel, declare(channel, f"{name}.late", "quorum"))[2] == b"x"


@pytest.mark.parametrize(("arguments", "limit"), [({"delivery_limit": 2}, 2), ({}, 20)])
def test_delivery_limit_allows_that_many_redeliveries(channel, name, dead, arguments, limit):
    publish(channel, declare(channel, name, "quorum", **arguments, **to(dead)), b"poison")
    for _ in range(limit + 1):
        reject(channel, name, requeue=True)
    assert deaths(fetch(channel, dead)[1]) == [(name, "delivery_limit", 1)]
    assert ready(channel, name) == 0


# Expiry


def test_queue_ttl_expires_messages_on_time_without_any_consumer(channel, name, kind, dead):
    declare(channel, name, kind, message_ttl=400, **to(dead))
    start = time.monotonic()
    publish(channel, name, b"x", expiration="600000")
    assert deaths(fetch(channel, dead)[1]) == [(name, "expired", 1)]
    assert time.monotonic() - start > 0.35
    assert ready(channel, name) == 0


def test_message_ttl_is_dropped_from_the_dead_letter(channel, name, kind, dead):
    declare(channel, name, kind, message_ttl=600_000, **to(dead))
    publish(channel, name, b"brief", expiration="50")
    publish(channel, name, b"lasting")
    _, properties, body = fetch(channel, dead)
    assert (body, properties.expiration) == (b"brief", None)
    assert properties.headers["x-death"][0]["original-expiration"] == "50"
    assert drain(channel, name) == [b"lasting"]


def test_expired_message_behind_a_live_one_is_never_delivered(channel, name, kind):
    publish(channel, declare(channel, name, kind), b"first")
    publish(channel, name, b"stale", expiration="20")
    publish(channel, name, b"last")
    channel.connection.sleep(0.2)
    assert bodies(receive(channel, name, 2)) == [b"first", b"last"]


def test_queue_expires_only_once_it_has_no_consumer(channel, name, kind):
    tag = channel.basic_consume(declare(channel, name, kind, expires=1000), lambda *_: None)
    channel.connection.sleep(1.5)
    assert exists(channel.connection, name)
    channel.basic_cancel(tag)

    def gone():  # probes with a publish, because a passive declare renews the lease
        try:
            channel.basic_publish("", name, b"", mandatory=True)
        except pika.exceptions.UnroutableError:
            return True
        except pika.exceptions.NackError:
            pass
        return False

    eventually(gone, timeout=15)


# Length limits


@pytest.mark.parametrize("limit", ["max_length", "max_length_bytes"])
def test_overflow_drops_the_oldest_by_default(channel, name, kind, dead, limit):
    declare(channel, name, kind, **{limit: 2 if limit == "max_length" else 8}, **to(dead))
    publish(channel, name, b"1111", b"2222", b"3333", b"4444", headers={"not": "counted"})
    dropped = receive(channel, dead, 2)
    assert bodies(dropped) == [b"1111", b"2222"]
    assert deaths(dropped[0][1]) == [(name, "maxlen", 1)]
    assert drain(channel, name) == [b"3333", b"4444"]


def test_unacknowledged_messages_do_not_count_towards_the_limit(channel, name, kind):
    publish(channel, declare(channel, name, kind, max_length=2), b"held")
    fetch(channel, name)
    publish(channel, name, b"a", b"b")
    assert drain(channel, name) == [b"a", b"b"]


@pytest.mark.parametrize("limit", ["max_length", "max_length_bytes"])
def test_reject_publish_nacks_until_there_is_room_again(channel, name, kind, limit):
    declare(channel, name, kind, overflow="reject-publish", **{limit: 3})
    kept = [body for body in (b"%d" % i for i in range(10)) if accepted(channel, name, body)]
    assert kept[:3] == [b"0", b"1", b"2"]
    assert len(kept) <= (3 if kind == "classic" else 6)  # a quorum queue may overshoot a little
    assert drain(channel, name) == kept
    eventually(lambda: accepted(channel, name, b"+"))


def test_reject_publish_dlx_dead_letters_the_newcomer(channel, name, dead):
    declare(channel, name, max_length=1, overflow="reject-publish-dlx", **to(dead))
    assert accepted(channel, name, b"old") and not accepted(channel, name, b"new")
    _, properties, body = fetch(channel, dead)
    assert (body, deaths(properties)) == (b"new", [(name, "maxlen", 1)])
    assert drain(channel, name) == [b"old"]


def test_invalid_arguments_are_406(channel, name, kind):
    for arguments in [
        {"message_ttl": -1},
        {"expires": 0},
        {"max_length": "ten"},
        {"overflow": "spill"},
        {"dead_letter_routing_key": "without an exchange"},
    ]:
        with refused(406):
            declare(channel.connection.channel(), name, kind, **arguments)
    assert not exists(channel.connection, name)


# Message priorities


def order_of(channel, queue, priorities):
    """Publish one message per priority; returns their positions in the order of delivery."""
    for position, priority in enumerate(priorities):
        publish(channel, queue, b"%d" % position, priority=priority)
    return [int(body) for body in bodies(receive(channel, queue, len(priorities)))]


def test_classic_priorities_are_capped_and_default_to_zero(channel, name):
    declare(channel, name, max_priority=5)
    assert order_of(channel, name, [None, 1, 5, 200, 0, 3, 5]) == [2, 3, 6, 5, 1, 0, 4]


def test_classic_queue_without_max_priority_ignores_priorities(channel, name):
    assert order_of(channel, declare(channel, name), [1, 9, 5]) == [0, 1, 2]


@pytest.mark.beyond
def test_quorum_priorities_are_strict_capped_at_31_and_default_to_4(channel, name):
    declare(channel, name, "quorum")
    priorities = [3, None, 0, 31, 5, 200, 4, 30, 31, 5]
    assert order_of(channel, name, priorities) == [3, 5, 8, 7, 4, 9, 1, 6, 0, 2]


def test_quorum_returns_come_back_in_return_order_whatever_their_priority(channel, name):
    declare(channel, name, "quorum")
    for priority in (9, 1):
        publish(channel, name, b"%d" % priority, priority=priority)
    assert bodies(receive(channel, name, 2, ack=False)) == [b"9", b"1"]
    for waiting, tag in enumerate((2, 1), 1):
        channel.basic_reject(tag, requeue=True)
        eventually(lambda waiting=waiting: ready(channel, name) == waiting)
    assert drain(channel, name) == [b"1", b"9"]


# Consumer options


def test_single_active_consumer_hands_over_with_its_unacknowledged(connect, channel, name, kind):
    declare(channel, name, kind, single_active_consumer=True)
    first, second = reach(connect(1), name), reach(connect(2), name)
    active, waiting = subscribe(first, name), subscribe(second, name)
    publish(channel, name, b"a", b"b", b"c")
    pump(first.connection, lambda: len(active) == 3)
    first.basic_ack(1)
    first.close()
    pump(second.connection, lambda: len(waiting) >= 2)
    assert [(body, m.redelivered) for m, _, body in waiting] == [(b"b", True), (b"c", True)]


def test_lower_priority_consumer_gets_only_what_the_higher_cannot_take(channel, name, kind):
    declare(channel, name, kind)
    channel.basic_qos(prefetch_count=3)
    low = subscribe(channel, name)
    high = subscribe(channel, name, arguments={"x-priority": 10})
    publish(channel, name, b"1", b"2", b"3", b"4")
    pump(channel.connection, lambda: len(low) + len(high) == 4)
    assert (bodies(high), bodies(low)) == ([b"1", b"2", b"3"], [b"4"])


def test_exclusive_consumer_must_be_and_stay_the_only_one(connect, channel, name):
    other = reach(connect(1), declare(channel, name)).connection
    tag = channel.basic_consume(name, lambda *_: None, exclusive=True)
    with refused(403):
        subscribe(other.channel(), name)
    channel.basic_cancel(tag)
    subscribe(other.channel(), name)
    with refused(403):
        subscribe(channel, name, exclusive=True)


def test_direct_reply_to_reaches_the_caller_from_another_node(connect, channel, name, kind):
    server = reach(connect(1), declare(channel, name, kind))
    replies = subscribe(channel, REPLY_TO, auto_ack=True)
    publish(channel, name, b"ping", reply_to=REPLY_TO, correlation_id="7")
    _, request, _ = fetch(server, name, auto_ack=True)
    assert request.reply_to.startswith(f"{REPLY_TO}.")
    publish(server, request.reply_to, b"pong", correlation_id=request.correlation_id)
    _, reply, body = pump(channel.connection, lambda: replies)[0]
    assert (body, reply.correlation_id) == (b"pong", "7")


def test_direct_reply_to_needs_a_no_ack_consumer_first(connect, name):
    connection = connect()
    with refused(406):
        subscribe(connection.channel(), REPLY_TO, auto_ack=False)
    with refused(406):
        publish(confirming(connection), name, b"ping", reply_to=REPLY_TO)
