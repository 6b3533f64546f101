"""Figures, health and metrics, also while a node is down."""

import re

import trio
from prometheus_client.parser import text_string_to_metric_families

from chaos.sim.story import story
from tests.broker.http.support import start
from tests.paths import DOCS

PAGES = ("http-api.md", "backup-format.md", "monitoring.md")
REFERENCE = "".join((DOCS / page).read_text() for page in PAGES)


async def scrape(api, **options):
    families = text_string_to_metric_families(
        (await api("GET", "/metrics", **options)).body.decode()
    )
    return {
        (sample.name.removeprefix("leveret_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@story()
async def test_a_frozen_node_is_waited_for_once(cluster):
    api, *_ = await start(cluster, 3, silence_timeout_s=60)
    for node in cluster.nodes:
        await node.declare(f"on-{node.name}", "classic")
    await cluster.nodes[0].declare("log", "stream")
    cluster.nodes[2].pause()
    for path in ("overview", "nodes", "queues", "vhosts", "connections", "consumers", "/metrics"):
        with trio.fail_after(0.7):  # On the simulator's clock.
            assert (await api("GET", path)).status == 200
    states = await api.get("queues", name="on-", columns="state")
    assert [each["state"] for each in states] == ["running", "running", "down"]


@story()
async def test_rates_follow_the_traffic_and_fall_to_zero(cluster):
    _, api, _ = await start(cluster, 3)
    await cluster.nodes[0].declare("jobs")
    for _ in range(8):
        await cluster.nodes[0].publish("jobs", *[b""] * 20)
        await trio.sleep(1)
    for path in ("queues/%2F/jobs", "vhosts/%2F", "overview"):
        stats = (await api.get(path))["message_stats"]
        assert stats["publish"] == 160
        assert 12 < stats["publish_details"]["rate"] < 24
    await trio.sleep(6)
    assert (await api.get("queues/%2F/jobs"))["message_stats"]["publish_details"] == {"rate": 0}


@story()
async def test_queues_sort_by_a_figure_across_pages(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    for name, depth in [("a", 2), ("b", 10), ("c", 1)]:
        await node.declare(name)
        await node.publish(name, *[b""] * depth)
    page = await api.get("queues", sort="messages", sort_reverse="true", page=1, page_size=2)
    assert [queue["name"] for queue in page["items"]] == ["b", "a"]
    assert (await api("GET", "queues", page=3, page_size=2)).status == 400


@story()
async def test_only_one_of_single_active_consumers_is_shown_active(cluster):
    api, *_ = await start(cluster, 3)
    await cluster.nodes[0].declare("jobs", single_active_consumer=True)
    async with cluster.nodes[1].client() as first, cluster.nodes[2].client() as second:
        for client in (first, second):
            await client.call(client.channel.basic_consume, "jobs", lambda *_: None)
        details = (await api.get("queues/%2F/jobs"))["consumer_details"]
    shown = {each["channel_details"]["node"]: each["activity_status"] for each in details}
    assert shown == {"n2": "single_active", "n3": "waiting"}


@story()
async def test_checks_and_metrics_notice_a_lost_node_and_an_alarm(cluster):
    api, *_ = await start(cluster, 3)
    await cluster.nodes[0].declare("jobs")
    await cluster.nodes[0].publish("jobs", b"one")
    checks = ["health/checks/node-is-quorum-critical", "health/checks/alarms", "aliveness-test/%2F"]
    assert [(await api("GET", check)).status for check in checks] == [200] * 3
    assert (await scrape(api))["groups_at_risk",] == 0
    assert (await api("GET", "health/checks/port-listener/1")).json["missing"] == 1
    cluster.nodes[2].crash()
    await trio.sleep(3)
    await cluster.nodes[0].publish("jobs", b"two")
    cluster.nodes[1].memory_used_bytes = 1 << 40
    await trio.sleep(1)
    assert [(await api("GET", check)).status for check in checks] == [503] * 3
    assert (await api.get("healthchecks/node/n3"))["status"] == "failed"
    assert [queue["name"] for queue in await api.get("queues")] == ["jobs"]
    assert (await api.get("nodes/n1"))["partitions"] == ["n3"]
    metrics = await scrape(api)
    assert (metrics["groups_at_risk",], metrics["peer_reachable", "n3"]) == (2, 0)
    assert metrics["queue_replica_lag_entries", "jobs", "quorum", "/", "n3"] > 0
    assert metrics["confirm_latency_seconds_count",] == 2
    assert metrics["fsync_latency_seconds_count",] > 0


@story()
async def test_names_stay_text_in_metrics_and_strangers_get_only_totals(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    name = 'a"} 9\\b'
    await node.declare(name)
    await node.publish(name, b"", b"")
    assert (await scrape(api))["queue_messages", name, "quorum", "/"] == 2
    for auth in (None, await api.add_user("ann", "management")):
        metrics = await scrape(api, auth=auth)
        assert metrics["queue_messages",] == 2
        assert not any(name in key for key in metrics)


@story()
async def test_the_reference_has_every_series_and_route(cluster):
    [api] = await start(cluster)
    series = re.findall(r"# TYPE leveret_(\w+)", (await api("GET", "/metrics")).body.decode())
    assert [name for name in series if f"`{name}`" not in REFERENCE] == []
    words = {word for route in api.routes for word in route.path.split("/") if "{" not in word}
    assert sorted(word for word in words if word not in REFERENCE) == []
