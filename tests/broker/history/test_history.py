"""The history as the API serves it, from any node and through faults."""

from itertools import groupby

import trio

from broker.history.sampler import CHANGES
from chaos.sim.story import story
from tests.broker.diagnosis.support import findings
from tests.broker.http.support import Api, start
from tests.sim.test_idleness import WakeUps

MINUTES = {
    f"{prefix}_{part}": value
    for prefix in ("lengths", "msg_rates", "node_stats")
    for part, value in (("age", 300), ("incr", 5))
}


def course(details):
    """The values that the samples went through, the oldest first."""
    return [value for value, _ in groupby(each["sample"] for each in details["samples"][::-1])]


async def courses(api, **options):
    overview = await api.get("overview", **MINUTES, **options)
    depth, published = overview["queue_totals"], overview["message_stats"]
    return course(depth["messages_details"]), course(published["publish_details"])


@story()
async def test_samples_have_rabbitmqs_shape(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("jobs")
    await node.publish("jobs", *[b"job"] * 6)
    await trio.sleep(20)
    await node.drain("jobs")
    await trio.sleep(10)
    await node.publish("jobs", b"just now")

    queue = await api.get("queues/%2F/jobs", lengths_age=60, lengths_incr=5)
    details, now_ms = queue["messages_ready_details"], node.parts.cluster.clock.now_ms()
    newest_ms = now_ms - now_ms % 5000 + 5000
    assert [each["timestamp"] for each in details["samples"]] == [
        newest_ms - 5000 * n for n in range(13)
    ]
    assert course(details) == [0, 6, 0, 1]
    assert (details["avg"], details["avg_rate"]) == ((4 * 6 + 1) / 13, 1 / 60)
    assert "samples" not in queue["message_stats"]["ack_details"]

    [listed], [vhost] = await api.get("queues", **MINUTES), await api.get("vhosts", **MINUTES)
    for each in (listed, vhost, await api.get("vhosts/%2F", **MINUTES)):
        assert course(each["message_stats"]["ack_details"]) == [0, 6]
        assert each["message_stats"]["ack_details"]["avg_rate"] == 6 / 300
    overview = await api.get("overview", **MINUTES)
    assert course(overview["message_stats"]["get_details"]) == [0, 6]
    assert course(overview["churn_rates"]["queue_declared_details"]) == [0, 1]
    assert "samples" not in str(await api.get("queues")) + str(await api.get("vhosts"))

    for age, incr in ((0, 5), (60, 0), (-60, 5), (86_400, 5)):
        answer = await api("GET", "queues", lengths_age=age, lengths_incr=incr)
        assert answer.status == 400 and f"age {age}, incr {incr}" in answer.reason
    assert "samples" not in str(await api.get("queues", lengths_age="1h", lengths_incr=5))
    assert cluster.timeline.find("must both be whole numbers")


@story()
async def test_the_history_outlives_a_dead_node_and_a_rolling_restart(cluster):
    apis, (n1, _, n3) = await start(cluster, 3, workers=2), cluster.nodes
    await n1.declare("orders")
    await n3.declare("local", "classic")
    await trio.sleep(6)
    await n1.publish("orders", *[b"order"] * 5)
    await trio.sleep(6)
    await n1.publish("local", *[b"note"] * 2)
    n3.memory_used_bytes = 50 << 20
    await trio.sleep(6)
    for api in apis:
        assert await courses(api) == ([0, 5, 7], [0, 5, 7])

    n3.crash()
    await trio.sleep(6)
    local = await apis[0].get("queues/%2F/local", **MINUTES)
    assert (local["state"], course(local["messages_details"])) == ("down", [0, 2])
    dead = await apis[1].get("nodes/n3", **MINUTES)
    assert course(dead["mem_used_details"]) == [0, 100 << 20]

    for node in cluster.nodes[::-1]:
        node.restart()
        await cluster.ready(node)
        api = Api(node)
        await trio.sleep(6)
    await n1.delete("local")
    await trio.sleep(6)
    await n1.publish("orders", b"one more")
    await trio.sleep(6)
    for api in map(Api, cluster.nodes):
        assert await courses(api) == ([0, 5, 7, 5, 6], [0, 5, 7, 8])
        confirms = (await api.get("overview", **MINUTES))["message_stats"]["confirm_details"]
        assert course(confirms) == [0, 5, 7, 8]


@story()
async def test_a_queue_that_is_forced_online_keeps_its_history(cluster):
    (api, *_), (n1, _, n3) = await start(cluster, 3), cluster.nodes
    await n1.declare("orders", quorum_initial_group_size=2)
    await api.ok("PUT", "queues/quorum/%2F/orders/replicas", {"nodes": ["n1", "n3"]})
    await n1.publish("orders", b"1", b"2")
    await trio.sleep(10)
    n3.crash()
    await trio.sleep(10)
    [finding] = [each for each in await findings(api) if each["kind"] == "queue_unavailable"]
    assert "`leveret ctl force_queue_online QUEUE`" in finding["advice"]
    await api.ok("POST", "queues/%2F/orders/force-online", {"node": "n1"})
    await trio.sleep(10)
    await n1.publish("orders", b"3")
    await trio.sleep(10)
    assert await courses(api) == ([0, 2, 3], [0, 2, 3])
    queue = await api.get("queues/%2F/orders", **MINUTES)
    assert [each["sample"] for each in queue["messages_details"]["samples"]].count(2) > 3


@story()
async def test_what_no_node_has_seen_is_left_out(cluster):
    _, [node] = await start(cluster), cluster.nodes
    await node.declare("orders")
    await node.publish("orders", b"1", b"2")
    await trio.sleep(20)
    node.restart()
    await cluster.ready()
    api = Api(node)
    await trio.sleep(20)
    assert await courses(api) == ([2], [0])
    queue = await api.get("queues/%2F/orders", **MINUTES)
    assert len(queue["messages_details"]["samples"]) == 5


@story()
async def test_users_get_the_history_of_their_vhosts_and_deletions_free_it(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await api.ok("PUT", "vhosts/shop")
    await api.ok("PUT", "queues/shop/orders", {})
    message = {"routing_key": "orders", "payload": "paid"}
    await api.ok("POST", "exchanges/shop/amq.default/publish", message)
    ann = await api.add_user("ann", "management")
    await trio.sleep(10)
    assert await courses(api) == ([0, 1], [0, 1])
    assert await courses(api, auth=ann) == ([0], [0])
    await api.ok("DELETE", "vhosts/shop")
    await trio.sleep(10)
    assert node.parts.history.queues.size_bytes == node.parts.history.vhosts.size_bytes == 0


@story()
async def test_an_idle_cluster_sends_nothing_for_its_history_and_wakes_no_more(
    cluster, monkeypatch
):
    async def wake_ups():
        await trio.sleep(15.1)
        trio.lowlevel.add_instrument(counter := WakeUps())
        await trio.sleep(20)
        trio.lowlevel.remove_instrument(counter)
        return counter.count

    nodes = await cluster.start(3)
    for number in range(5):
        await nodes[0].declare(f"q{number}")
    without_history = await wake_ups()
    for node in nodes:
        Api(node)
    await trio.sleep(10)
    sent, size_bytes = [], nodes[0].parts.history.queues.size_bytes
    for node in nodes:
        messenger = node.parts.cluster.messenger
        tell = messenger.tell
        monkeypatch.setattr(messenger, "tell", lambda *a, tell=tell: (sent.append(a[1]), tell(*a)))
    assert await wake_ups() <= without_history + 2
    assert CHANGES not in sent
    assert nodes[0].parts.history.queues.size_bytes == size_bytes == 5 * 64
