"""The metrics under RabbitMQ's names: each node reports its own part, and the sums are right."""

import re
import tracemalloc
from collections import Counter
from contextlib import AsyncExitStack

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from broker.http import local_queues, rabbitmq_metrics
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, OffsetType
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.http.support import Api, definitions, start
from tests.broker.protocols.stream.support import numbered, send
from tests.paths import DOCS
from tests.work import LINES_PER_SLICE, measuring_turns

PORT = 15692


async def get(api, path="/metrics", auth=None, **options):
    return await api("GET", path, port=PORT, auth=auth, **options)


async def scrape(api, path="/metrics", **query):
    """The samples, by their name without its prefix and then their labels' values."""
    answer = await get(api, path, **query)
    assert answer.status == 200, answer
    samples = [
        ((sample.name.removeprefix("rabbitmq_"), *sample.labels.values()), sample.value)
        for family in text_string_to_metric_families(answer.body.decode())
        for sample in family.samples
    ]
    assert len(dict(samples)) == len(samples), "Prometheus refuses a series that comes twice"
    return dict(samples)


async def sums(apis, path="/metrics"):
    """What `sum(NAME)` gives over all nodes."""
    totals = Counter()
    for api in apis:
        for (name, *_), value in (await scrape(api, path)).items():
            totals[name] += value
    return totals


def subset(found, expected):
    return {name: found[name] for name in expected if name in found}


@pytest.mark.parametrize("workers", [1, 3])
@story()
async def test_sums_over_the_nodes_count_everything_once(cluster, workers):
    apis = await start(cluster, 3, workers=workers, prometheus_port=PORT)
    n1, n2, n3 = cluster.nodes
    await n1.declare("jobs")
    await n2.declare("local", "classic")
    await n3.declare("gone")
    await n3.declare("gone")
    await n1.delete("gone")
    async with n2.client() as sender, n3.client() as taker, n3.client() as idle:
        publisher = await Publisher.on(sender)
        publisher.send("jobs", *[b"x" * 50] * 5)
        publisher.send("local", *[b"x" * 2000] * 3)
        publisher.send("nowhere", b"x" * 100)
        await publisher.confirmed()
        consumer = await Consumer.on(taker, "jobs", prefetch=2)
        await consumer.received(2)
        await consumer.ack_all()
        await consumer.received(4)
        taker.channel.basic_nack(consumer.deliveries[-1].tag, requeue=True)
        await consumer.received(5)
        assert await idle.get("local", consumer.on_message)
        await trio.sleep(1)
        expected = {
            "identity_info": 3,
            "queues": 2,
            "queues_declared_total": 4,
            "queues_created_total": 3,
            "queues_deleted_total": 1,
            "queue_messages": 6,
            "queue_messages_ready": 3,
            "queue_messages_unacked": 3,
            "queue_messages_bytes": 3 * 50 + 3 * 2000,
            "queue_messages_persistent": 6,
            "queue_consumers": 1,
            "auth_attempts_succeeded_total": 8,
            "connections": 3,
            "connections_opened_total": 8,
            "connections_closed_total": 5,
            "channels": 3,
            "channels_opened_total": 8,
            "channels_closed_total": 5,
            "global_publishers": 1,
            "global_consumers": 1,
            "global_messages_received_total": 9,
            "global_messages_received_confirm_total": 9,
            "global_messages_routed_total": 8,
            "global_messages_confirmed_total": 9,
            "global_messages_unroutable_dropped_total": 1,
            "channel_messages_unroutable_dropped_total": 1,
            "channel_messages_unroutable_returned_total": 0,
            "global_messages_delivered_total": 6,
            "global_messages_delivered_consume_manual_ack_total": 5,
            "global_messages_delivered_get_manual_ack_total": 1,
            "global_messages_redelivered_total": 1,
            "global_messages_acknowledged_total": 2,
            "queue_messages_published_total": 8,
            "queue_messages_acked_total": 2,
            "message_size_bytes_sum": 5 * 50 + 3 * 2000 + 100,
            "erlang_vm_dist_node_state": 6 * 3,
        }
        for path in ("/metrics", "/metrics/per-object"):
            assert subset(await sums(apis, path), expected) == expected
        sizes = await scrape(apis[1])
        buckets = [sizes["message_size_bytes_bucket", le, "amqp091"] for le in ("100.0", "1e+06")]
        assert buckets == [6, 9]
        assert sizes["raft_commit_latency_seconds", "quorum_queues"] > 0
    await trio.sleep(1)
    left = dict.fromkeys(("connections", "channels", "global_publishers", "global_consumers"), 0)
    assert subset(await sums(apis), left) == left


@story()
async def test_a_queues_figures_move_with_its_leader_and_no_counter_falls(cluster):
    await start(cluster, 3, workers=2, prometheus_port=PORT)
    await cluster.nodes[0].declare("jobs")
    first = await cluster.leader("jobs")
    other = cluster.others(first)[0]
    await other.publish("jobs", b"one", b"two", timestamp=1_700_000_000)
    found = await scrape(Api(other), "/metrics/per-object")
    assert found["queue_info", "/", "jobs", "rabbit_quorum_queue", "follower"] == 1
    assert ("queue_messages", "/", "jobs") not in found
    term = found["raft_term", "/", "jobs"]

    first.crash()
    api = Api(await cluster.leader("jobs", but=first))
    await trio.sleep(2)
    found = await scrape(api, "/metrics/per-object")
    assert found["queue_messages", "/", "jobs"] == 2
    assert found["queue_head_message_timestamp", "/", "jobs"] == 1_700_000_000
    assert found["queue_consumer_utilisation", "/", "jobs"] == 0
    assert found["raft_term", "/", "jobs"] > term
    assert found["raft_commit_index", "/", "jobs"] == found["raft_last_written_index", "/", "jobs"]
    assert found["unreachable_cluster_peers_count",] == 1
    first.start()
    await cluster.ready()
    totals = await sums(map(Api, cluster.nodes))
    assert (totals["queue_messages_published_total"], totals["queue_messages"]) == (2, 2)
    assert (await scrape(Api(first)))["queues_created_total",] == 0


@story()
async def test_stream_clients_are_counted_under_their_protocol(cluster):
    [api], [node] = await start(cluster, prometheus_port=PORT), cluster.nodes
    await node.declare("log", "stream")
    async with node.stream_client() as client:
        await client.declare_publisher(0, "log")
        await send(client, numbered(1, 2, 3), 3)
        await client.subscribe(0, "log", OffsetType.FIRST, {})
        await client.code_of(CommandKey.DELETE, wire.text("missing"))
        await client.pause(1)
        found = await scrape(api)
    expected = {
        ("global_publishers", "stream"): 1,
        ("global_consumers", "stream"): 1,
        ("global_messages_received_total", "stream"): 3,
        ("global_messages_received_total", "amqp091"): 0,
        ("global_messages_confirmed_total", "stream"): 3,
        ("global_messages_delivered_total", "stream", "rabbit_stream_queue"): 3,
        ("global_stream_error_stream_does_not_exist_total", "stream"): 1,
        ("stream_segments",): 1,
    }
    assert subset(found, expected) == expected
    async with node.client() as client:
        consumer = await Consumer.on(client, "log", 1, arguments={"x-stream-offset": "first"})
        await consumer.received(1)
        found = await scrape(api, "/metrics/per-object")
    assert found["stream_consumer_max_offset_lag", "/", "log"] == 2
    assert found["queue_consumer_capacity", "/", "log"] == 1
    assert found["global_publishers", "stream"] == found["global_consumers", "stream"] == 0


@story()
async def test_alarms_show_on_the_node_that_has_them(cluster):
    apis = await start(cluster, 2, prometheus_port=PORT)
    cluster.nodes[1].memory_used_bytes = 1 << 40
    await trio.sleep(2)
    assert [(await scrape(api))["alarms_memory_used_watermark",] for api in apis] == [0, 1]


@story()
async def test_open_files_rise_with_clients_until_the_alarm(cluster, monkeypatch):
    monkeypatch.setattr("chaos.sim.node.DESCRIPTOR_LIMIT", 8)
    [node] = await cluster.start(1, prometheus_port=PORT)
    async with AsyncExitStack() as stack:
        for clients in range(5):
            found = await scrape(Api(node))
            assert found["process_max_fds",] - found["process_open_fds",] == 4 - clients
            assert found["alarms_file_descriptor_limit",] == (clients == 4)
            if clients < 4:
                await stack.enter_async_context(node.client())


@story()
async def test_the_detailed_route_gives_only_what_it_is_asked_for(cluster):
    [api], [node] = await start(cluster, prometheus_port=PORT), cluster.nodes
    odd = 'a"} 9\\b'
    await node.declare(odd)
    await node.publish(odd, b"", b"")
    await api.ok("PUT", "vhosts/shop")
    await api.ok("PUT", "queues/shop/orders", {})
    await api.ok("POST", "bindings/shop/e/amq.topic/q/orders", {"routing_key": "#"})

    async def detailed(**query):
        found = await scrape(api, "/metrics/detailed", **query)
        return {key: value for key, value in found.items() if "_info" not in key[0]}

    assert await detailed() == {}
    assert await detailed(family="queue_coarse_metrics", vhost="/") == {
        ("detailed_queue_messages_ready", "/", odd): 2,
        ("detailed_queue_messages_unacked", "/", odd): 0,
        ("detailed_queue_messages", "/", odd): 2,
    }
    orders = {("detailed_queue_consumers", "shop", "orders"): 0}
    assert await detailed(family="queue_consumer_count", queue="^ord") == orders
    assert await detailed(family="queue_consumer_count", vhost=["shop", "missing"]) == orders
    assert await detailed(family="queue_consumer_count", vhost="missing") == {}
    found = await detailed(family=["queue_metrics", "queue_consumer_count", "exchange_bindings"])
    assert found["cluster_exchange_bindings", "shop", "amq.topic", "topic"] == 1
    assert subset(found, orders) == orders

    unknown = await get(api, "/metrics/detailed", family="x\nup 0")
    assert unknown.body.endswith(b'# Leveret has no metrics for family="x\\nup 0"\n')
    for queue, cause in (("(", "invalid pattern"), (["a", "b"], "only once")):
        refusal = await get(api, "/metrics/detailed", queue=queue)
        assert refusal.status == 400 and cause in refusal.reason
    for path in ("/metrics/everything", "/api/overview", "/"):
        assert (await get(api, path)).status == 404


@story()
async def test_settings_move_the_path_list_each_queue_and_ask_for_a_login(cluster):
    settings = {"prometheus_path": "/m", "prometheus_per_object": True, "prometheus_login": True}
    [api], [node] = await start(cluster, prometheus_port=PORT, **settings), cluster.nodes
    await node.declare("jobs")
    for auth in (None, await api.add_user("ann", "management")):
        for path in ("/m", "/m/detailed"):
            assert (await get(api, path, auth)).status == 401
    monitor = await api.add_user("bob", "monitoring")
    assert (await scrape(api, "/m", auth=monitor))["queue_messages", "/", "jobs"] == 0
    assert (await get(api, "/metrics", monitor)).status == 404


@story()
async def test_a_scrape_fails_rather_than_leave_out_a_workers_queues(cluster, monkeypatch):
    monkeypatch.setattr(local_queues, "TIMEOUT_S", 0.2)
    [api], [node] = await start(cluster, workers=2, prometheus_port=PORT), cluster.nodes
    for name in "ab":
        await node.declare(name)
    node.pause_worker(1)
    refusal = await get(api)
    assert refusal.status == 503 and "workers does not answer" in refusal.reason


@story()
async def test_scrapes_of_many_queues_make_no_long_turn_and_reserve_their_memory(cluster):
    [api] = await start(cluster, prometheus_port=PORT)
    await api.ok("POST", "definitions", {"queues": definitions(range(count := 1000))["queues"]})
    await trio.sleep(3)
    with measuring_turns() as work:
        async with trio.open_nursery() as nursery:
            for path in ["/metrics", "/metrics/per-object"] * 3:
                nursery.start_soon(get, api, path)
    assert work.longest_turn < 2 * LINES_PER_SLICE < work.lines / 2

    held_bytes = []

    async def note_memory(_piece):
        held_bytes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        answer = await get(api, "/metrics/per-object", on_piece=note_memory)
    finally:
        tracemalloc.stop()
    assert held_bytes[0] < count * rabbitmq_metrics.LISTED_BYTES
    assert answer.body.count(b"\nrabbitmq_queue_messages{") == count


@story()
async def test_the_manual_has_every_metric(cluster):
    [api] = await start(cluster, prometheus_port=PORT)
    manual = (DOCS / "rabbitmq-metrics.md").read_text()
    patterns = [each.replace("*", ".+") for each in re.findall(r"`(\w[\w*]{4,})`", manual)]
    text = b"".join([(await get(api, path)).body for path in ("/metrics", "/metrics/per-object")])
    names = re.findall(r"# TYPE (?:rabbitmq_)?(\w+)", text.decode())
    assert [name for name in names if not re.fullmatch("|".join(patterns), name)] == []
