"""What clients leave in a cluster of the earlier release, and what they must find afterwards.

Each story is a generator in three parts. A checkpoint may follow the first, and move its state to
snapshots and segments. The second stays in the WAL. Then all nodes are killed, and the third part
runs on today's code, with every clock DOWNTIME_S later.
"""

import random
from functools import partial

import pika
import pytest

from tests.contract.support import bodies, eventually, receive
from tests.contract.wire import declare, drain, fetch, publish, ready, refused
from tests.upgrade.releases import PATIENCE_S

DOWNTIME_S = 2 * 3600
HOUR_MS, MONTH_MS = 3_600_000, 30 * 86_400_000

send = partial(publish, delivery_mode=2)
take = partial(receive, timeout=PATIENCE_S)
soon = partial(eventually, timeout=PATIENCE_S)


def messages(count, seed):
    """Distinct bodies. One in fifty spans several frames."""
    chance = random.Random(seed)
    return [chance.randbytes(300_000 if n % 50 == 49 else 200) for n in range(count)]


def backlog(kind, name, site):
    sent = messages(120, name)
    channel = site.channel(1)
    send(channel, declare(channel, name, kind), *sent[:80])
    assert [fetch(channel, name, auto_ack=True)[2] for _ in range(10)] == sent[:10]
    yield
    send(channel, name, *sent[80:])
    assert [fetch(channel, name, auto_ack=True)[2] for _ in range(10)] == sent[10:20]
    soon(lambda: site.depths(name) == (100, 0))
    yield
    channel = site.channel(2)
    send(channel, name, b"new")
    assert bodies(take(channel, name, 101)) == [*sent[20:], b"new"]
    soon(lambda: site.depths(name) == (0, 0))


def quorum_queue(site):
    yield from backlog("quorum", "quorum", site)
    assert sorted(site.queue("quorum")["voters"]) == ["n1", "n2", "n3"]


def classic_queue(site):
    yield from backlog("classic", "classic", site)
    assert site.queue("classic")["members"] == ["n2"]


def mirrored_classic_queue(site):
    site.put("policies/%2F/mirror", pattern="^mirrored$", definition={"ha-mode": "all"})
    yield from backlog("classic", "mirrored", site)
    assert sorted(site.queue("mirrored")["members"]) == ["n1", "n2", "n3"]


def what_is_not_durable_is_dropped(site):
    channel = site.channel()
    declare(channel, "mixed")
    channel.queue_declare("exclusive", exclusive=True)
    for body in (b"early", b"late"):
        send(channel, "mixed", body)
        publish(channel, "mixed", b"transient", delivery_mode=1)
        yield
    assert drain(site.channel(), "mixed") == [b"early", b"late"]
    soon(lambda: "exclusive" not in [queue["name"] for queue in site.get("queues")])


def message_properties(site):
    properties = {
        "content_type": "text/plain",
        "correlation_id": "c",
        "reply_to": "r",
        "timestamp": 1_700_000_000,
        "headers": {"text": "é", "number": -7, "table": {"list": [1, "two"]}},
    }
    channel = site.channel()
    channel.queue_bind(declare(channel, "described", "quorum"), "amq.topic", "described.*")
    for key in ("described.early", "described.late"):
        send(channel, key, b"", exchange="amq.topic", **properties)
        yield
    got = take(site.channel(), "described", 2)
    assert [(method.exchange, method.routing_key) for method, _, _ in got] == [
        ("amq.topic", "described.early"),
        ("amq.topic", "described.late"),
    ]
    for _, found, _ in got:
        assert {name: getattr(found, name) for name in properties} == properties


def priorities(site):
    channel = site.channel()
    queues = (
        declare(channel, "ranked", "quorum"),
        declare(channel, "ranked.classic", max_priority=9),
    )
    for when in (b"early", b"late"):
        for queue in queues:
            for priority in (1, 9, 5):
                send(channel, queue, b"%d %s" % (priority, when), priority=priority)
        yield
    expected = [b"%d %s" % (n, when) for n in (9, 5, 1) for when in (b"early", b"late")]
    assert [drain(site.channel(), queue) for queue in queues] == [expected, expected]


def unacknowledged_messages(site):
    channel, held = site.channel(), []
    declare(channel, "held", "quorum")
    for count, when in enumerate((b"early", b"late"), 1):
        send(channel, "held", b"held " + when, b"acked " + when)
        held.append(fetch(channel, "held")[2])
        channel.basic_ack(fetch(channel, "held")[0].delivery_tag)
        soon(lambda count=count: site.depths("held") == (0, count))
        if when == b"late":
            send(channel, "held", b"fresh")
        yield
    soon(lambda: site.depths("held") == (3, 0))
    got = [(body, method.redelivered) for method, _, body in take(site.channel(), "held", 3)]
    assert got == [(held[0], True), (held[1], True), (b"fresh", False)]


def delivery_counts(site):
    def fail_once(channel):
        method, properties, _ = fetch(channel, "poison")
        channel.basic_reject(method.delivery_tag, requeue=True)
        return (properties.headers or {}).get("x-delivery-count", 0)

    channel = site.channel()
    declare(channel, "poison.dead", "quorum")
    declare(channel, "poison", "quorum", delivery_limit=2, **dead_letters_to("poison.dead"))
    send(channel, "poison", b"bad")
    for failures in (0, 1):
        assert fail_once(channel) == failures
        soon(lambda: site.depths("poison") == (1, 0))
        yield
    channel = site.channel()
    assert fail_once(channel) == 2
    [(_, properties, body)] = take(channel, "poison.dead", 1)
    assert (body, properties.headers["x-first-death-reason"]) == (b"bad", "delivery_limit")


def dead_letters_to(queue):
    return {
        "dead_letter_exchange": "",
        "dead_letter_routing_key": queue,
        "dead_letter_strategy": "at-least-once",
        "overflow": "reject-publish",
    }


def reject(channel, queue, body):
    send(channel, queue, body)
    channel.basic_reject(fetch(channel, queue)[0].delivery_tag, requeue=False)


def dead_letters_that_have_arrived(site):
    channel = site.channel()
    declare(channel, "jobs.dead", "quorum")
    declare(channel, "jobs", "quorum", **dead_letters_to("jobs.dead"))
    for count, body in enumerate((b"early", b"late"), 1):
        reject(channel, "jobs", body)
        soon(lambda count=count: ready(channel, "jobs.dead") == count)
        yield
    got = take(site.channel(), "jobs.dead", 2)[:2]  # At least once: the last may be repeated.
    assert bodies(got) == [b"early", b"late"]
    for _, properties, _ in got:
        [death] = properties.headers["x-death"]
        assert (death["queue"], death["reason"], death["count"]) == ("jobs", "rejected", 1)


def dead_letters_that_wait_for_their_target(site):
    channel = site.channel()
    declare(channel, "stuck", "quorum", **dead_letters_to("stuck.dead"))
    for body in (b"early", b"late"):
        reject(channel, "stuck", body)
        soon(lambda: site.depths("stuck") == (0, 0))
        yield
    declare(channel := site.channel(), "stuck.dead", "quorum")
    assert set(bodies(take(channel, "stuck.dead", 2))) == {b"early", b"late"}


def times_to_live(site):
    channel = site.channel()
    declare(channel, "perishable.dead", "quorum")
    declare(channel, "perishable", "quorum", **dead_letters_to("perishable.dead"))
    declare(channel, "lasting", "quorum", message_ttl=MONTH_MS)
    for body in (b"early", b"late"):
        send(channel, "perishable", body, expiration=str(HOUR_MS))
        send(channel, "lasting", body)
        assert ready(channel, "perishable.dead") == 0
        yield
    channel = site.channel()
    assert set(bodies(take(channel, "perishable.dead", 2))) == {b"early", b"late"}
    assert drain(channel, "lasting") == [b"early", b"late"]


def delayed_messages(site):
    channel, arguments = site.channel(), {"x-delayed-type": "direct"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    channel.queue_bind(declare(channel, "due", "quorum"), "later", "key")
    for body in (b"early", b"late"):
        send(channel, "key", b"not yet due", exchange="later", headers={"x-delay": MONTH_MS})
        send(channel, "key", body, exchange="later", headers={"x-delay": HOUR_MS})
        assert ready(channel, "due") == 0
        yield
    assert set(bodies(take(site.channel(), "due", 2, linger=0.5))) == {b"early", b"late"}


def delayed_retries(site):
    channel = site.channel()
    declare(channel, "retried", "quorum", delayed_retry_type="all", delayed_retry_min=HOUR_MS)
    for body in (b"early", b"late"):
        send(channel, "retried", body)
        channel.basic_reject(fetch(channel, "retried")[0].delivery_tag, requeue=True)
        assert drain(channel, "retried") == []
        yield
    assert bodies(take(site.channel(), "retried", 2)) == [b"early", b"late"]


def deduplication_keys(site):
    channel = site.channel()
    declare(channel, "unique", "quorum", message_deduplication=True)
    early = [f"early {number}" for number in range(200)]  # Too many for an inline snapshot.
    for keys in (early, ["late"]):
        for key in keys:
            send(channel, "unique", key.encode(), message_id=key)
        yield
    channel = site.channel()
    for key in (early[0], early[-1], "late", "new"):
        send(channel, "unique", key.encode(), message_id=key)
    expected = [key.encode() for key in (*early, "late", "new")]
    assert bodies(take(channel, "unique", len(expected))) == expected


def stream_with_a_tracked_consumer(site):
    sent, channel = messages(120, "stream"), site.channel()
    declare(channel, "events", "stream", stream_max_segment_size_bytes=5000, max_age="7D")
    tracked = {"x-stream-offset": "first", "x-stream-automatic-offset-tracking": True}

    def lags():
        return {c["consumer_tag"]: c["offset_lag"] for c in site.get("stream/consumers/%2F/events")}

    for tag, first, end in (("early", 0, 80), ("late", 80, 110)):
        send(channel, "events", *sent[first:end])
        take(channel, "events", end, consumer_tag=tag, arguments=tracked)
        soon(lambda tag=tag: lags().get(tag) == 0)
        yield
    send(channel := site.channel(1), "events", *sent[110:])
    for tag, first in (("early", 80), ("late", 110), ("new", 0)):
        got = take(channel, "events", len(sent) - first, consumer_tag=tag, arguments=tracked)
        assert bodies(got) == sent[first:]
        assert [each.headers["x-stream-offset"] for _, each, _ in got] == [*range(first, len(sent))]


def trimmed_and_compacted_streams(site):
    def read(channel, stream, count):
        got = take(channel, stream, count, arguments={"x-stream-offset": "first"})
        return {properties.headers["x-stream-offset"]: body for _, properties, body in got}

    def offsets_held(stream):
        return sum(each["messages"] for each in site.get(f"stream/segments/%2F/{stream}"))

    channel, sent = site.channel(), [bytes([number]) * 1000 for number in range(40)]
    declare(channel, "trimmed", "stream", stream_max_segment_size_bytes=3000, max_length=10)
    declare(channel, "latest", "stream", stream_max_segment_size_bytes=1, stream_compaction_key="k")
    for numbers in (range(20), range(20, 40)):
        for number in numbers:
            send(channel, "trimmed", sent[number])
            send(channel, "latest", sent[number], headers={"k": "once" if number == 3 else "often"})
        soon(lambda: offsets_held("latest") <= 3)
        first_offset = site.queue("trimmed")["first_offset"]
        yield
    channel = site.channel(2)
    assert 20 < first_offset <= 30
    kept = read(channel, "trimmed", 40 - first_offset)
    assert kept == {offset: sent[offset] for offset in range(first_offset, 40)}
    latest = read(channel, "latest", offsets_held("latest"))
    assert {3, 39} <= latest.keys() <= {3, 38, 39}
    assert all(body == sent[offset] for offset, body in latest.items())


def exchanges_and_bindings(site):
    channel = site.channel()
    for when in ("early", "late"):
        channel.exchange_declare(f"{when}.spare", "fanout", durable=True)
        arguments = {"alternate-exchange": f"{when}.spare"}
        channel.exchange_declare(f"{when}.topic", "topic", durable=True, arguments=arguments)
        channel.exchange_declare(f"{when}.headers", "headers", durable=True)
        channel.exchange_bind(f"{when}.headers", f"{when}.topic", "sales.#")
        wanted = {"x-match": "all", "region": "eu"}
        channel.queue_bind(declare(channel, f"{when}.eu"), f"{when}.headers", arguments=wanted)
        channel.queue_bind(declare(channel, f"{when}.rest", "quorum"), f"{when}.spare")
        channel.queue_delete(declare(channel, f"{when}.deleted", "quorum"))
        yield
    channel = site.channel(2)
    for when in ("early", "late"):
        for key, region in (("sales.a.b", "eu"), ("sales.a.b", "us"), ("other", "asia")):
            send(
                channel, key, region.encode(), exchange=f"{when}.topic", headers={"region": region}
            )
        assert [drain(channel, f"{when}.{end}") for end in ("eu", "rest")] == [[b"eu"], [b"asia"]]
        with refused(404):
            ready(site.channel(), f"{when}.deleted")


def users_and_vhosts(site):
    for name in ("early", "late"):
        site.put(f"vhosts/{name}", description=f"Made {name}", default_queue_type="quorum")
        site.put(f"vhost-limits/{name}/max-queues", value=1)
        site.put(f"users/{name}", password=f"{name}-secret", tags="monitoring")
        site.put(f"user-limits/{name}/max-channels", value=50)
        site.put(f"permissions/{name}/{name}", configure="^own", write=".*", read="^own")
        site.put(f"topic-permissions/{name}/{name}", exchange="amq.topic", write="^ok", read="")
        channel = site.channel(login=(name, f"{name}-secret"), vhost=name)
        channel.queue_declare("own", durable=True)
        send(channel, "own", name.encode())
        yield
    for name in ("early", "late"):
        log_in = partial(site.channel, 1, login=(name, f"{name}-secret"), vhost=name)
        assert drain(log_in(), "own") == [name.encode()]
        assert site.get(f"queues/{name}/own")["type"] == "quorum"
        send(log_in(), "ok", b"", exchange="amq.topic")
        with refused(403):
            send(log_in(), "forbidden", b"", exchange="amq.topic")
        with refused(403):
            declare(log_in(), "foreign")
        with refused(406):
            declare(log_in(), "own.second")
        with pytest.raises(pika.exceptions.ProbableAuthenticationError):
            log_in(login=(name, "wrong"))
        with pytest.raises(pika.exceptions.ProbableAccessDeniedError):
            log_in(vhost="/")


def policies(site):
    channel = site.channel()
    for name in ("early", "late"):
        limit = {"max-length": 5, "overflow": "reject-publish"}
        site.put(f"policies/%2F/{name}", pattern=f"^capped.{name}", definition=limit)
        cap = {"max-length": 2}
        site.put(f"operator-policies/%2F/{name}", pattern=f"^capped.{name}", definition=cap)
        send(channel, declare(channel, f"capped.{name}", "quorum"), b"old")
        yield
    channel = site.channel()
    for name in ("early", "late"):
        send(channel, f"capped.{name}", b"new")
        with pytest.raises(pika.exceptions.NackError):
            send(channel, f"capped.{name}", b"too many")
        assert drain(channel, f"capped.{name}") == [b"old", b"new"]


STORIES = (
    quorum_queue,
    classic_queue,
    mirrored_classic_queue,
    what_is_not_durable_is_dropped,
    message_properties,
    priorities,
    unacknowledged_messages,
    delivery_counts,
    dead_letters_that_have_arrived,
    dead_letters_that_wait_for_their_target,
    times_to_live,
    delayed_messages,
    delayed_retries,
    deduplication_keys,
    stream_with_a_tracked_consumer,
    trimmed_and_compacted_streams,
    exchanges_and_bindings,
    users_and_vhosts,
    policies,
)
