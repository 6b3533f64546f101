"""Backups and restores of simulated clusters. Each deletes what it saved, and restores it."""

import pytest
import trio
from msgspec import msgpack
from msgspec.structs import replace

from broker.cli.api import RefusalError
from broker.cli.backups import restoring
from broker.cli.backups.order import Listed, sources_first
from broker.core import captures
from broker.formats import backups as records
from broker.formats.stream_entries import entry_of
from broker.model.errors import FatalError
from chaos.sim.backups import SimulatedBackups
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from chaos.stream_client import publish_frame, sub_batch
from tests.broker.http.support import Api
from tests.broker.protocols.stream import support as stream_protocol
from tests.broker.queues.stream.support import FIRST, SMALL_STORE, TRACKED, bodies, figures, read


class StoppedError(Exception):
    pass


def interrupt_at(backups, ending, count):
    routes = []

    def on_request(route):
        routes.extend([route] * route.endswith(ending))
        if len(routes) == count:
            backups.on_request = lambda _: None
            raise StoppedError

    backups.on_request = on_request


async def publish_singly(node, queue, numbers, size=0, **properties):
    async with node.client() as client:
        publisher = await Publisher.on(client)
        for body in bodies(numbers, size):
            publisher.send(queue, body, **properties)
            await publisher.confirmed()


async def look_at(node, queue, **options):
    """All that a consumer gets at once."""
    async with node.client() as client:
        consumer = await Consumer.on(client, queue, 1000, **options)
        await client.pause(0.5)
        await client.close()
    return consumer.deliveries


def copied(results):
    return sum(each.copied_bytes for each in results)


@story()
async def test_a_queue_keeps_its_order_priorities_counts_and_keys(cluster, tmp_path):
    n1, n2, _ = await cluster.start(workers=2)
    backups = SimulatedBackups(cluster, tmp_path)
    await n1.declare("orders", message_deduplication=True)
    await n1.declare("local", "classic", max_priority=5)
    await n1.publish("local", b"low", delivery_mode=1, user_id="admin", app_id="till")
    await n1.publish("local", b"high", priority=5, headers={"floor": 1})
    for number in range(6):
        await n1.publish("orders", b"%d" % number, message_id=str(number))
    async with n2.client() as client:
        consumer = await Consumer.on(client, "orders", 3)
        await consumer.received(3)
        client.channel.basic_ack(1)
        client.channel.basic_reject(2, requeue=True)
        await consumer.received(5)
        await backups.backup()
        await client.pause(1)
        assert consumer.bodies == bodies([0, 1, 2, 1, 3])
    local = await look_at(n1, "local")
    await n1.delete("orders")
    await n1.delete("local")

    await backups.restore()

    await n1.publish("orders", b"a repeat", message_id="0")
    orders = await look_at(n2, "orders")
    assert [int(each.body) for each in orders] == [1, 2, 3, 4, 5]
    assert [each.redelivered for each in orders] == [True, True, True, False, False]
    assert orders[0].properties.headers["x-delivery-count"] == 1
    restored = await look_at(n2, "local")
    assert [(each.body, each.properties) for each in restored] == [
        (each.body, each.properties) for each in local
    ]
    assert [each.body for each in restored] == [b"high", b"low"]
    assert not any(worker.captures.held for node in cluster.nodes for worker in node.workers)


@story()
async def test_times_run_on_for_delays_retries_and_ttls_and_dead_letters_still_leave(
    cluster, tmp_path
):
    [node] = await cluster.start(1)
    api, backups = Api(node), SimulatedBackups(cluster, tmp_path)
    delayed = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    await api.ok("PUT", "exchanges/%2F/later", delayed)
    await api.ok("PUT", "exchanges/%2F/dead", {"type": "direct"})
    safely = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
    await node.declare("expiring", dead_letter_exchange="dead", **safely)
    await node.declare("retrying", delayed_retry_type="all", delayed_retry_min=30_000)
    await node.declare("due")
    await api.ok("POST", "bindings/%2F/e/later/q/due", {})
    await node.publish("expiring", b"unroutable", expiration="1", headers={"BCC": ["hidden"]})
    await node.publish("expiring", b"short-lived", expiration="30000", headers={"BCC": ["hidden"]})
    await node.publish("retrying", b"retried")
    await look_at(node, "retrying")
    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("", b"delayed", exchange="later", headers={"x-delay": 30_000})
        await publisher.confirmed()
    await trio.sleep(5)
    assert sum(each.queue.messages for each in await backups.backup()) == 4
    await api.ok("DELETE", "exchanges/%2F/later")
    for queue in ("expiring", "retrying", "due"):
        await node.delete(queue)
    await trio.sleep(15)

    await backups.restore()

    await node.declare("graveyard")
    await api.ok("POST", "bindings/%2F/e/dead/q/graveyard", {"routing_key": "hidden"})
    [peeked] = await api.get("queues/%2F/expiring/messages")
    assert "BCC" not in peeked["properties"]["headers"]
    await trio.sleep(7)
    drained = [await node.drain(queue) for queue in ("graveyard", "retrying", "due")]
    assert drained == [[b"unroutable"], [], []]
    await trio.sleep(5)
    drained = [await node.drain(queue) for queue in ("graveyard", "retrying", "due")]
    assert drained == [[b"short-lived"], [b"retried"], [b"delayed"]]


@story()
async def test_a_stream_keeps_its_offsets_formats_times_and_names(cluster, tmp_path):
    [node] = await cluster.start(1)
    backups = SimulatedBackups(cluster, tmp_path)
    await node.declare("log", "stream", stream_max_segment_size_bytes=300, max_length=30)
    packed = sub_batch([stream_protocol.data(body) for body in bodies(range(40), 20)], 4)
    await stream_protocol.write(node, publish_frame(0, [(7, packed)]), 1, name="till")
    await trio.sleep(10)
    await node.publish("log", *bodies(range(40, 45), 100))
    await stream_protocol.write(node, publish_frame(0, [(1, entry_of(b"not AMQP 1.0"))]), 1)
    async with node.stream_client() as client:
        client.store_offset("billing", "log", 41)
        await client.query_offset("billing", "log")
    await read(node, 1, {**TRACKED, "x-stream-offset": 42}, consumer_tag="audit")

    async def contents():
        seen = await look_at(node, "log", arguments={**FIRST, "x-stream-times": True})
        return [(each.body, each.properties) for each in seen], await stream_protocol.read(node)

    before = await contents()
    assert 0 < figures(cluster)["first_offset"] < 40  # Retention has cut the sub-batch.
    await backups.backup()
    await node.delete("log")
    await trio.sleep(10)

    await backups.restore()

    assert await contents() == before
    assert await read(node, 1, TRACKED, consumer_tag="audit") == [42]
    async with node.stream_client() as client:
        assert await client.query_offset("billing", "log") == 41
        assert await client.query_sequence("till", "log") == 7


@story()
async def test_a_compacted_stream_keeps_its_gaps_and_its_dialect(cluster, tmp_path):
    n1, n2 = await cluster.start(2, each=[{"stream_dialect": "lavinmq"}, {}])
    backups = SimulatedBackups(cluster, tmp_path)
    small = {
        "stream_max_segment_size_bytes": 600,
        "initial_cluster_size": 1,
        "queue_leader_locator": "client-local",
    }
    await n1.declare("log", "stream", stream_compaction_key="key", **small)

    async def publish(numbers):
        async with n1.client() as client:
            publisher = await Publisher.on(client)
            for number in numbers:
                publisher.send("log", b"%d" % number, headers={"key": 0 if number % 3 else number})
            await publisher.confirmed()

    await publish(range(1, 20))
    await backups.backup()
    await publish(range(20, 60))
    await trio.sleep(5)
    before = await look_at(n1, "log", arguments=FIRST)
    await backups.backup()
    await n1.delete("log")
    n1.settings = replace(n1.settings, stream_dialect="rabbitmq")
    n1.restart()
    await cluster.ready(n1, n2)

    await backups.restore()

    after = await look_at(n2, "log", arguments=FIRST)
    # The segments end at other offsets now, so compaction may have got further.
    assert {*range(3, 60, 3), 59} <= {int(each.body) for each in after}
    assert {each.body for each in after} <= {each.body for each in before} and len(before) < 40
    assert all(each.properties.headers["x-stream-offset"] == int(each.body) for each in after)
    assert (await Api(n2).get("queues/%2F/log"))["arguments"]["x-stream-dialect"] == "lavinmq"


@story()
async def test_a_second_run_copies_only_what_is_new_or_damaged(cluster, tmp_path):
    [node] = await cluster.start(1)
    backups = SimulatedBackups(cluster, tmp_path)
    for queue, kind in (("jobs", "quorum"), ("log", "stream"), ("brief", "quorum")):
        await node.declare(queue, kind)
        await node.publish(queue, *bodies(range(20), 1000))
    assert copied(await backups.backup()) > 60_000
    assert copied(await backups.backup()) == 0

    await node.delete("brief")
    async with node.client() as client:
        await (await Consumer.on(client, "jobs", 2)).received(2)
        client.channel.basic_ack(1)
        await client.close()
    for queue in ("jobs", "log"):
        await node.publish(queue, *bodies([20], 1000))
    assert 2000 < copied(await backups.backup()) < 2200
    assert len([each for each in tmp_path.iterdir() if each.is_dir()]) == 2

    largest = max(tmp_path.glob("*/*.pieces"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])
    assert 19_000 < copied(await backups.backup()) < 22_000
    await node.delete("jobs")
    await node.delete("log")
    await backups.restore()
    assert await node.drain("jobs") == bodies(range(1, 21), 1000)
    assert await read(node, 21) == list(range(21))


@story()
async def test_a_capture_holds_one_point_while_the_queue_moves_on(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(captures, "TRANSFER_BYTES", 1)
    cluster.limits = SMALL_STORE
    [node] = await cluster.start(1)
    client = SimulatedBackups(cluster, tmp_path).client
    await node.declare("jobs", expires=100_000)
    await publish_singly(node, "jobs", range(30), 4000)
    subject = records.Subject("queue", "jobs")
    captured = await client.post("backup/{}/capture", "/", subject, records.Captured)
    request = records.CaptureRequest(subject, captured.id)
    for _ in range(3):
        await node.drain("jobs")
        await node.publish("jobs", *bodies(range(50), 4000))
        await trio.sleep(5)

    found = []
    for run in await client.post("backup/{}/list", "/", request, list[records.Item]):
        request.runs = [records.Run(run.first, run.count, run.stamp)]
        [piece] = await client.post("backup/{}/read", "/", request, list[records.Piece])
        found += [body for _, _, body in msgpack.decode(piece.content)]
    assert found == bodies(range(30), 4000)

    await trio.sleep(80)
    await client.post("backup/{}/capture", "/", subject, records.Captured)
    await trio.sleep(20)
    assert "jobs" not in node.parts.catalog.now.vhost("/").queues  # A backup is no use of it.
    await trio.sleep(captures.IDLE_S)
    assert not node.parts.captures.held


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@story()
async def test_both_continue_after_an_interruption_and_through_a_crash(
    cluster, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(captures, "TRANSFER_BYTES", 1)
    monkeypatch.setattr(restoring, "MAX_ITEMS", 2)
    await cluster.start()
    backups, routes = SimulatedBackups(cluster, tmp_path), []
    await cluster["n1"].declare("log", kind, stream_max_segment_size_bytes=1)
    await publish_singly(cluster["n1"], "log", range(20), 1000)

    def restart_the_leader_once(route):
        routes.append(route)
        if route.endswith(("read", "load")) and routes.count(route) == 2:
            cluster.leader_of("log").restart()

    interrupt_at(backups, "read", 11)
    with pytest.raises(StoppedError):
        await backups.backup()
    with pytest.raises(FatalError, match="not a complete backup"):
        await backups.restore()
    backups.on_request = restart_the_leader_once
    assert 10_000 < copied(await backups.backup()) < 11_000
    await cluster.ready(*cluster.nodes)
    await cluster["n1"].delete("log")

    interrupt_at(backups, "load", 4)
    with pytest.raises(StoppedError):
        await backups.restore()
    backups.on_request = restart_the_leader_once
    assert [each.result for each in await backups.restore()] == ["continued"]
    assert [each.result for each in await backups.restore()] == ["restored earlier"]
    await cluster.ready(*cluster.nodes)
    found = await look_at(cluster["n2"], "log", arguments=FIRST if kind == "stream" else {})
    assert [each.body for each in found] == bodies(range(20), 1000)


@story()
async def test_a_restore_merges_only_on_request_and_can_take_one_queue(cluster, tmp_path):
    [node] = await cluster.start(1)
    api, backups = Api(node), SimulatedBackups(cluster, tmp_path)
    for queue, kind in (("jobs", "quorum"), ("other", "quorum"), ("log", "stream")):
        await node.declare(queue, kind)
        await node.publish(queue, b"old")
    await api.ok("PUT", "exchanges/%2F/work", {"type": "fanout"})
    await api.ok("POST", "bindings/%2F/e/work/q/jobs", {})
    await backups.backup()
    await api.ok("DELETE", "exchanges/%2F/work")
    await node.delete("other")

    with pytest.raises(
        FatalError, match=r"'jobs'.* already holds 1 .*--merge \(nothing was changed"
    ):
        await backups.restore("jobs")
    with pytest.raises(FatalError, match=r"'log'.* offsets are taken; delete it first"):
        await backups.restore(may_merge=True)
    with pytest.raises(FatalError, match="the backup has no queue 'jbos'"):
        await backups.restore("jbos")
    await backups.restore("jobs", may_merge=True)
    assert [each["name"] for each in await api.get("queues")] == ["jobs", "log"]
    assert len(await api.get("exchanges/%2F/work/bindings/source")) == 1
    assert await node.drain("jobs") == [b"old", b"old"]

    await api.ok("DELETE", "queues/%2F/jobs/contents")
    await backups.restore("jobs")
    assert await node.drain("jobs") == [b"old"]
    await node.declare("other", "stream")
    with pytest.raises(FatalError, match="of a type that cannot hold what was saved"):
        await backups.restore("other")


@story()
async def test_the_callers_rights_count_and_their_own_login_is_restored_last(cluster, tmp_path):
    [node] = await cluster.start(1)
    api, backups = Api(node), SimulatedBackups(cluster, tmp_path)
    await api.ok("PUT", "vhosts/shop")
    await api.ok("PUT", "queues/shop/jobs", {})
    await api.ok(
        "POST", "exchanges/shop/amq.default/publish", {"routing_key": "jobs", "payload": ""}
    )
    for name, tags, refusal in (
        ("ann", "monitoring", "administrator"),
        ("bob", "administrator", "read access to queue 'jobs'"),
    ):
        backups.login = await api.add_user(name, tags)
        with pytest.raises(RefusalError, match=refusal):
            await backups.backup()
    await api.add_user("bob", "administrator", "shop", configure="", write="")
    await backups.backup()
    with pytest.raises(FatalError, match="configure access to queue 'jobs'"):
        await backups.restore(may_merge=True)

    await api.ok("DELETE", "vhosts/shop")
    await api.ok("PUT", "users/bob", {"password": "changed", "tags": "administrator"})
    backups.login = "bob", "changed"
    await backups.restore()
    assert len(await api.get("queues/shop/jobs/messages", auth=("bob", "secret"))) == 1
    assert (await api.get("permissions/shop/bob"))["write"] == ""


@story()
async def test_a_queue_that_stays_away_fails_the_backup_unless_it_is_skipped(cluster, tmp_path):
    n1, _, n3 = await cluster.start()
    backups = SimulatedBackups(cluster, tmp_path, patience_s=5)
    await n1.declare("jobs")
    await n3.declare("local", "classic")
    n3.crash()
    with pytest.raises(FatalError, match=r"home node 'n3' of queue 'local'.*--skip"):
        await backups.backup()
    assert [each.queue.name for each in await backups.backup([("/", "local")])] == ["jobs"]


@story()
async def test_malformed_parts_are_refused_and_an_upgrade_must_be_final(cluster, tmp_path):
    [node] = await cluster.start(1, hold_upgrade=True)
    api, backups = Api(node), SimulatedBackups(cluster, tmp_path)
    await node.declare("queue")
    await node.declare("stream", "stream")
    await backups.backup()
    with pytest.raises(FatalError, match="finalize_upgrade"):
        await backups.restore()
    await api.ok("POST", "upgrade/finalize")
    await trio.sleep(2)

    def stream_piece(*fields):
        return msgpack.encode([records.StreamBatch(0, 0, *fields)])

    good, run, one = (b"\0\0", b"\0\0", b""), records.QueuedRun(0, 1, 0), b"\1\0\0\0"
    for kind, item, content in [
        ("queue", run, b"\xc1"),
        ("queue", run, msgpack.encode([])),
        ("queue", run, msgpack.encode([(b"", b"\0\0", b"")])),
        ("queue", run, msgpack.encode([(b"\0\0", b"\1\0\1x", b"")])),
        ("queue", records.QueuedRun(0, 1, 0, death=5), msgpack.encode([good])),
        ("queue", records.State("seen-keys", b"short"), None),
        ("queue", records.Run(0, 1, 0), msgpack.encode([good])),
        ("stream", records.Run(0, 1, 0), stream_piece(1, msgpack.encode([(b"\0\0", b"", b"")]))),
        ("stream", records.Run(0, 1, 0), stream_piece(2, b"\0\0\0\5cut", 0, one)),
        ("stream", records.Run(0, 1, 0), stream_piece(2, entry_of(b"x") * 2, 0, one)),
        ("stream", records.Run(0, 1, 0), stream_piece(9, entry_of(b"x"), 0, one)),
        ("stream", records.State("unknown", b""), None),
    ]:
        subject = records.Subject(kind, kind)
        await backups.client.post(
            "restore/{}/begin", "/", records.BeginRestore(subject, 1), records.Progress
        )
        pieces = [] if content is None else [records.Piece(0, 1, 0, content)]
        load = records.Load(subject, 1, 0, [(item, 0 if pieces else None)], pieces)
        assert (await api("POST", "restore/%2F/load", msgpack.encode(load))).status == 400, load
    assert [each["messages"] for each in await api.get("queues")] == [0, 0]


def test_a_queue_is_saved_before_those_that_it_forwards_to():
    def queue(name, exchange=None, key=None, kind="queue"):
        return Listed(
            vhost="/",
            kind=kind,
            name=name,
            dead_letter_exchange=exchange,
            dead_letter_routing_key=key,
        )

    def binding(source, kind, destination):
        return {
            "vhost": "/",
            "source": source,
            "destination_type": kind,
            "destination": destination,
        }

    listed = [
        queue("d"),
        queue("c", "", "d"),
        queue("later", kind="delayed"),
        queue("a", "x"),
        queue("b", "later"),
    ]
    bindings = [
        binding("y", "exchange", "z"),
        binding("z", "queue", "b"),
        binding("later", "queue", "c"),
    ]
    exchanges = [{"vhost": "/", "name": "x", "arguments": {"alternate-exchange": "y"}}]
    for order in (listed, listed[::-1]):
        found = sources_first(order, {"bindings": bindings, "exchanges": exchanges})
        assert [each.name for each in found] == ["a", "b", "later", "c", "d"]
