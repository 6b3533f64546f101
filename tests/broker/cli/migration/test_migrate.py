"""`leveret migrate` between two real brokers."""

import asyncio
import signal
import sys
from collections import Counter

import pika
import pytest
import rstream

from broker.cli.migration import mover, reader
from broker.cli.migration.mover import PREFETCH
from broker.cli.migration.old_cluster import OldCluster
from broker.formats.address import address
from broker.formats.properties import NO_PROPERTIES
from broker.queues.stream.copies import KEY_PREFIX, copy_message, runs_of
from chaos.clusters.base import wait_for
from tests.broker.cli.migration import signalled
from tests.broker.cli.migration.support import VHOST
from tests.broker.cli.support import leveret, one_line_error

pytestmark = pytest.mark.timeout(300)


def test_a_dry_run_and_a_refusal_change_nothing(move):
    old = move.old
    old.declare("jobs", "classic", message_ttl=600_000)
    old.declare("mirrored", "classic")
    old.declare("events", "stream")
    old.publish("jobs", range(30), size=1000)
    old.publish("events", range(5))
    owner = old.channel()
    owner.queue_declare("replies", exclusive=True)
    before = move.new.api("GET", "definitions")

    rows, text = move.finish("--dry-run")
    assert {name: row["messages"] for name, row in rows.items()} == {
        "jobs": 30,
        "mirrored": 0,
        "events": 5,
    }
    assert 30_000 <= rows["jobs"]["bytes"] <= 40_000
    assert "35 messages would move" in text
    assert "only one copy:\n  - queue 'jobs'" in text
    assert "TTL starts again when it arrives in: queue 'jobs'" in text
    assert "queue 'replies' in vhost 'shop/eu', with 0 messages: it is exclusive" in text
    assert "nothing was changed" in one_line_error(move.run(stdin="n\n"))
    assert move.new.api("GET", "definitions") == before
    assert old.count("jobs") == 30


def test_an_operator_policy_replicates_a_queue_that_brings_its_own_policy(move):
    old, new = move.old, move.new
    old.declare("emails", "classic")
    old.publish("emails", range(3))
    old.api("PUT", "policies/{}/cap", {"pattern": "^emails$", "definition": {"max-length": 9}})
    assert "An operator policy with `ha-mode`" in move.finish("--dry-run")[1]

    mirrored = {"ha-mode": "exactly", "ha-params": 3}
    new.api("PUT", "vhosts/{}")
    new.api("PUT", "operator-policies/{}/copies", {"pattern": "^emails$", "definition": mirrored})
    move.finish()
    queue = new.api("GET", "queues/{}/emails")
    assert queue["effective_policy_definition"] == mirrored | {"max-length": 9}


def test_messages_keep_their_order_addresses_and_properties(move, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ITEMS", 20)
    old, new = move.old, move.new
    for queue, kind in (("orders", "quorum"), ("copies", "classic")):
        old.declare(queue, kind)
        old.api("POST", "bindings/{}/e/amq.topic/q/" + queue, {"routing_key": f"{queue}.*"})
    old.declare("urgent", "classic", max_priority=5)
    old.declare("temporary", "classic", auto_delete=True)
    old.publish("temporary", range(50))
    sent = pika.BasicProperties(
        content_type="text/plain",
        headers={"CC": ["copies.de"], "nested": {"list": [1, "two", None]}},
        delivery_mode=2,
        expiration="3600000",
        message_id="m1",
        timestamp=1_700_000_000,
        user_id="guest",
    )
    channel = old.channel()
    channel.confirm_delivery()
    bodies = [b"", b"\xff" * (3 << 20), b"last"]
    for body in bodies:
        channel.basic_publish("amq.topic", "orders.de", body, sent)
    for number, priority in enumerate([1, 5, 1, 3]):
        channel.basic_publish("", "urgent", str(number), pika.BasicProperties(priority=priority))

    rows, text = move.finish()
    assert {name: (row["moved"], row["left"]) for name, row in rows.items()} == {
        "orders": (3, 0),
        "copies": (3, 0),
        "urgent": (4, 0),
        "temporary": (50, 0),
    }
    assert "Not taken" not in text
    assert [old.count(queue) for queue in rows] == [0] * 4  # The auto-delete queue is still there.
    for queue in ("orders", "copies"):
        found = new.read(queue)
        assert [body for _, _, body in found] == bodies
        for method, properties, _ in found:
            assert (method.exchange, method.routing_key) == ("amq.topic", "orders.de")
            assert vars(properties) == vars(sent) and not method.redelivered
    new.channel().basic_publish("", "urgent", "4", pika.BasicProperties(priority=4))
    move.wait_for_messages("urgent", 5)
    assert new.numbers("urgent") == [1, 4, 3, 0, 2]
    assert new.numbers("temporary") == list(range(50))


def test_it_names_what_it_cannot_take_and_a_later_run_takes_it(move):
    old, new = move.old, move.new
    old.declare("held")
    old.declare("single", single_active_consumer=True)
    old.declare("other-type", "stream")
    for queue in ("held", "single", "other-type"):
        old.publish(queue, range(5))
    new.api("PUT", "vhosts/{}")
    new.declare("other-type")
    uri = "amqp:///shop%2Feu"
    shovel = {"src-uri": uri, "src-queue": "a", "dest-uri": uri, "dest-queue": "b"}
    old.api("PUT", "parameters/shovel/{}/onward", {"value": shovel})
    holder = old.channel()
    holder.basic_get("held")
    holder.basic_qos(prefetch_count=2)
    holder.basic_consume("single", lambda *_: None)

    rows, text = move.finish(status=1)
    assert [rows["held"][column] for column in ("moved", "left", "unacknowledged")] == [4, 0, 1]
    assert "queue 'held' in vhost 'shop/eu': 1 unacknowledged message" in text
    assert "single active consumer" in rows["single"]["problem"] and rows["single"]["left"] == 3
    assert "cannot hold what was saved" in rows["other-type"]["problem"]
    assert "2 queues could not be moved whole" in text
    assert "leveret ctl start_bridges" in text
    assert [each["state"] for each in new.api("GET", "shovels/{}")] == ["stopped"]

    holder.connection.close()
    new.api("DELETE", "queues/{}/other-type")
    rows, text = move.finish()
    assert [rows[queue]["moved"] for queue in ("held", "single", "other-type")] == [1, 5, 5]
    assert new.numbers("held") == [1, 2, 3, 4, 0]
    assert new.numbers("single") == list(range(5))


def test_an_entry_that_leveret_lacks_is_left_out_with_all_that_needs_it(move, monkeypatch):
    old, get = move.old, OldCluster.get

    async def with_a_random_exchange(cluster, route, **query):
        answer = await get(cluster, route, **query)
        for each in answer["exchanges"] if route == "definitions" else ():
            each["type"] = "x-random" if each["name"] == "dice" else each["type"]
        return answer

    if not old.is_rabbitmq:  # Leveret exports nothing that it cannot import.
        monkeypatch.setattr(OldCluster, "get", with_a_random_exchange)
    old.declare("jobs")
    old.publish("jobs", range(3))
    old.api("PUT", "exchanges/{}/dice", {"type": "x-random" if old.is_rabbitmq else "fanout"})
    old.api("POST", "bindings/{}/e/dice/q/jobs", {"routing_key": ""})
    rows, text = move.finish(status=1)
    assert rows["jobs"]["moved"] == 3 and "2 definitions left out" in text
    not_taken = text.partition("Not taken:")[2]
    assert "exchanges (name 'dice'" in not_taken and "bindings (source 'dice'" in not_taken


def stream_login(side):
    return {"host": side.node.host, "username": "guest", "password": "guest", "vhost": VHOST}


async def write_with_stored_offsets(side, numbers):
    """In RabbitMQ, each stored offset takes an offset of its own, which leaves a gap."""
    async with (
        rstream.Producer(**stream_login(side)) as producer,
        rstream.Consumer(**stream_login(side)) as consumer,
    ):
        for number in numbers:
            message = rstream.AMQPMessage(body=str(number).encode())
            message.publishing_id = number
            await producer.send_wait("events", message, "till")
            await consumer.store_offset("events", "billing", number)
            await asyncio.sleep(0.05)


async def stored_names(side):
    async with (
        rstream.Producer(**stream_login(side)) as producer,
        rstream.Consumer(**stream_login(side)) as consumer,
    ):
        client = await producer.default_client
        sequence = await client.query_publisher_sequence("events", "till")
        return await consumer.query_offset("events", "billing"), sequence


@pytest.mark.parametrize("options", [[], ["--from-stream", "none"]], ids=["chunks", "amqp"])
def test_a_stream_keeps_its_offsets_and_stays_as_it_is(move, options):
    old, new = move.old, move.new
    move.addresses += options
    old.declare("events", "stream")
    old.declare("empty", "stream")
    asyncio.run(write_with_stored_offsets(old, range(1, 6)))
    assert move.finish()[0]["events"]["moved"] == 5
    asyncio.run(write_with_stored_offsets(old, range(6, 9)))
    rows, _ = move.finish()
    assert [(row["moved"], row["left"]) for row in (rows["events"], rows["empty"])] == [
        (3, 0),
        (0, 0),
    ]
    assert new.offsets("events", 8) == (offsets := old.offsets("events", 8))
    if old.is_rabbitmq:
        assert max(offsets) > 7
        assert asyncio.run(stored_names(new)) == (8, 8)

    new.publish("events", [100])
    assert move.finish()[0]["events"]["moved"] == 0
    old.publish("events", [9])
    row = move.finish(status=1)[0]["events"]
    assert "holds messages that were published to it" in row["problem"] and row["left"]


@pytest.mark.parametrize("options", [[], ["--from-stream", "none"]], ids=["chunks", "amqp"])
def test_a_stream_that_was_declared_anew_is_not_taken_for_the_old_one(move, options, monkeypatch):
    monkeypatch.setattr(mover, "ATTEMPTS", 1)
    old, new = move.old, move.new
    move.addresses += options
    lengths = {"longer": 9, "as-long": 5}
    for stream in lengths:
        old.declare(stream, "stream")
        old.publish(stream, range(5))
    move.finish()
    for stream, length in lengths.items():
        old.api("DELETE", "queues/{}/" + stream)
        old.declare(stream, "stream")
        old.publish(stream, range(100, 100 + length))

    assert move.finish("--dry-run")[1].count("deleted and declared anew") == 2
    rows, _ = move.finish(status=1)
    for stream in lengths:
        assert "deleted and declared anew" in rows[stream]["problem"]
        assert new.count(stream) == 5
        new.api("DELETE", "queues/{}/" + stream)
    move.finish()
    for stream, length in lengths.items():
        assert new.offsets(stream, length) == old.offsets(stream, length)


@pytest.mark.parametrize(("offsets", "sign"), [([0], "ends before"), ([0, 9], "has no message at")])
def test_a_new_stream_is_noticed_although_it_lacks_the_copys_last_offset(
    move, offsets, sign, monkeypatch
):
    monkeypatch.setattr(mover, "ATTEMPTS", 1)
    if (old := move.old).is_rabbitmq:
        pytest.skip("only Leveret lets a client choose offsets")
    old.declare("events", "stream")
    old.publish("events", range(5))
    move.finish()
    old.api("DELETE", "queues/{}/events")
    old.declare("events", "stream")
    messages = [(address("", "events"), NO_PROPERTIES, b"new")] * len(offsets)
    _, _, runs = copy_message("events", runs_of(offsets, [None] * len(offsets), messages, 0))
    (channel := old.channel()).confirm_delivery()
    channel.basic_publish("", KEY_PREFIX + "events", runs)
    assert f"it {sign} offset 4" in move.finish(status=1)[0]["events"]["problem"]


def test_a_stream_whose_retention_has_passed_its_copy_goes_on(move):
    old, new = move.old, move.new
    old.declare("events", "stream", max_length_bytes=20_000, stream_max_segment_size_bytes=10_000)
    old.publish("events", [0])
    move.finish()
    for number in range(1, 11):
        old.publish("events", [number], size=8000)
    wait_for(lambda: min(old.offsets("events", 1)) > 1, "retention", 60)
    last = move.finish()[0]["events"]["next_offset"] - 1
    assert int(new.read("events", 1, **{"x-stream-offset": last})[0][2]) == 10


async def write_as_stream_clients_do(side):
    """Over AMQP, RabbitMQ skips the sub-batch, and closes the connection over the last entry."""
    batch = [rstream.AMQPMessage(body=str(number).encode()) for number in range(3000)]
    async with rstream.Producer(**stream_login(side)) as producer:
        await producer.send_sub_entry("events", batch, rstream.CompressionType.Gzip)
        await producer.send_wait("events", b"not AMQP 1.0")


async def read_as_stream_client(side, count, **options):
    found = []
    async with rstream.Consumer(**stream_login(side)) as consumer:
        await consumer.subscribe(
            "events",
            lambda data, about: found.append((about.offset, about.timestamp, data)),
            **options,
        )
        async with asyncio.timeout(30):
            while len(found) < count:
                await asyncio.sleep(0.05)
    return found


def test_a_streams_entries_and_times_are_copied_as_they_are(move):
    old, new = move.old, move.new
    old.declare("events", "stream")
    channel = old.channel()
    channel.confirm_delivery()
    old.api("POST", "bindings/{}/e/amq.topic/q/events", {"routing_key": "#"})
    for colour in ("red", "blue"):
        headers = {"x-stream-filter-value": colour, "number": 7}
        sent = pika.BasicProperties("text/plain", None, headers, 2, message_id=colour, type="paint")
        channel.basic_publish("amq.topic", "paint", colour, sent)

    def over_amqp(side):
        found = side.read("events", 2, **{"x-stream-offset": "first"})
        return [(each.exchange, each.routing_key, vars(props), body) for each, props, body in found]

    expected = over_amqp(old)
    asyncio.run(write_as_stream_clients_do(old))
    assert move.finish()[0]["events"]["moved"] == 3003
    assert over_amqp(new) == expected
    entries = asyncio.run(read_as_stream_client(old, 3003))
    assert asyncio.run(read_as_stream_client(new, 3003)) == entries
    only_blue = rstream.FilterConfiguration(["blue"], lambda _: True)
    assert asyncio.run(read_as_stream_client(new, 1, filter_input=only_blue)) == entries[1:2]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_migration_that_ends_half_way_is_finished_by_the_next(move, how):
    old, new, total = move.old, move.new, 5 * PREFETCH
    queues = {"quorum": "quorum", "classic": "classic", "events": "stream"}
    for queue, kind in queues.items():
        old.declare(queue, kind)
        old.publish(queue, range(total), size=500)

    def end_during(queue):
        process = move.start(program=[sys.executable, "-m", signalled.__name__, queue, str(how)])
        assert process.wait(120) == (-how if how == signal.SIGKILL else 1), move.output()
        assert 0 < new.count(queue) < total

    end_during("quorum")
    end_during("events")
    move.finish()
    for queue in ("quorum", "classic"):
        assert old.count(queue) == 0
        counts = Counter(numbers := new.numbers(queue))
        assert list(counts) == list(range(total))  # By their first appearance.
        assert len(numbers) - total <= (PREFETCH if how == signal.SIGKILL else 0)
    copied = new.offsets("events", total)
    assert {offset: int(body) for offset, body in copied.items()} == {n: n for n in range(total)}
    assert new.count("events") == total


def test_following_moves_what_arrives_and_shows_who_is_connected(move):
    old, new = move.old, move.new
    old.declare("orders")
    old.declare("events", "stream")
    old.declare("quiet")
    straggler = old.channel("old invoicing")
    straggler.basic_consume("quiet", lambda *_: None)
    process = move.start("--follow")
    move.wait_for_output("('old invoicing') in vhost 'shop/eu'")
    old.declare("late")
    for first in (0, 10):
        for queue in ("orders", "events", "late"):
            old.publish(queue, range(first, first + 10))
        for queue in ("orders", "events", "late"):
            move.wait_for_messages(queue, first + 10)
    assert any("\tquiet\t" in line and "[127." in line for line in move.output().splitlines())
    straggler.connection.close()
    move.wait_for_output("Nothing is left, and no client is connected")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0, move.output()
    assert "Moved 60 messages" in move.output()
    assert new.numbers("orders") == new.numbers("late") == list(range(20))


def test_wrong_addresses_and_logins_are_named_before_anything_changes(move):
    old, new = move.old.node, move.new.node
    move.old.declare("events", "stream")
    old.api("PUT", "cluster-name", {"name": "the old one"})

    def error(source, *options):
        result = leveret("migrate", "--yes", "--url", new.http_url, "--from", source, *options)
        assert "s3cret" not in result.output
        return one_line_error(result)

    assert "are the same cluster" in error(new.http_url)
    assert "password in --from" in error(old.http_url.replace("//", "//guest:s3cret@"))
    assert "--from names" in error(f"http://{old.host}:15999")
    assert "--from names" in error(f"amqp://guest:s3cret@{old.host}")
    for tags in ("", "monitoring"):
        old.api("PUT", "users/clerk", {"password": "s3cret", "tags": tags})
        refusal = error(old.http_url.replace("//", "//clerk:s3cret@"))
        assert f"{old.http_url} refused 'clerk'" in refusal and "password in --from" in refusal
    old.api("DELETE", "users/clerk")
    assert "--from-amqp: the URI is not valid" in error(old.http_url, "--from-amqp", "s3cret")
    for amqp in (f"amqp://{old.host}:15999", f"amqp://guest:s3cret@{old.host}"):
        assert "--from-amqp names" in error(old.http_url, "--from-amqp", amqp)
    for stream in (f"{old.host}:15999", f"{old.host}:5672", f"{new.host}:5552"):
        assert "--from-stream names" in error(old.http_url, "--from-stream", stream)
    assert [each["name"] for each in new.api("GET", "vhosts")] == ["/"]
    move.new.api("PUT", "vhosts/{}")
    assert "is another cluster than" in error(old.http_url, "--from-amqp", new.amqp_url)
    move.old.api("DELETE", "permissions/{}/guest")
    assert "permissions in every vhost" in error(old.http_url)
