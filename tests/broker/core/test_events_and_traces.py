"""The event exchange and the trace exchange: what they carry, for whom, and at what cost."""

from contextlib import asynccontextmanager

import pytest
import trio

from broker.core.internal_publisher import InternalPublisher
from broker.core.tracing import Tracer
from broker.formats.tables import NESTING_MAX, Int32, encode_table
from chaos.client import connect_as
from chaos.mqtt_client import MqttClient
from chaos.sim import clients
from chaos.sim.cluster import LOGIN
from chaos.sim.node import CLIENTS_IP
from chaos.sim.story import story
from cluster.network import Address
from tests.broker.core.front_ends import Amqp091, Stomp, StreamProtocol
from tests.broker.http.support import Api, start

EVENTS, TRACES = "amq.rabbitmq.event", "amq.rabbitmq.trace"
DROPPED = "the broker's own messages are being dropped"


class Listener:
    """A queue that is bound to one of the two exchanges."""

    def __init__(self, api, vhost):
        self._api, self._vhost = api, vhost

    @classmethod
    async def on(cls, api, exchange, *keys, vhost="%2F", **arguments):
        body = {"durable": True, "arguments": {"x-queue-type": "quorum", **arguments}}
        await api.ok("PUT", f"queues/{vhost}/listener", body)
        for key in keys:
            await api.ok("POST", f"bindings/{vhost}/e/{exchange}/q/listener", {"routing_key": key})
        await (listener := cls(api, vhost)).take()
        return listener

    async def take(self):
        """The key, the headers and the body of each message since the last call."""
        await trio.sleep(1)
        request = {"ackmode": "ack_requeue_false", "count": 1000}
        found = await self._api.ok("POST", f"queues/{self._vhost}/listener/get", request)
        return [(m["routing_key"], m["properties"]["headers"], m["payload"]) for m in found]

    async def keys(self, header=None):
        taken = await self.take()
        return [(key, headers.get(header)) if header else key for key, headers, _ in taken]


@asynccontextmanager
async def mqtt_client(cluster, client_id):
    network, address = cluster.network.host(CLIENTS_IP), Address(cluster.nodes[0].ip, 1883)
    async with connect_as(MqttClient, network, address, LOGIN, 10) as client:
        await client.connect(client_id)
        yield client


async def trace(api, is_on=True):
    await api.ok("PUT", "vhosts/%2F", {"tracing": is_on})


def deepest_table():
    table = {}
    for _ in range(NESTING_MAX - 1):
        table = {"deeper": table}
    return table


# Events


@story()
async def test_each_change_is_published_once_whichever_worker_makes_it(cluster):
    nodes = await cluster.start(3, workers=2)
    events = await Listener.on(Api(nodes[0]), EVENTS, "queue.*")
    names = [f"q{number}" for number in range(6)]
    for name, node in zip(names, nodes * 2, strict=True):
        await node.declare(name)
    assert await events.keys("name") == [("queue.created", name) for name in names]

    nodes[1].restart()  # It applies its own changes again.
    await cluster.ready(nodes[1])
    await Api(nodes[1]).ok("DELETE", "queues/%2F/q0/contents")
    await nodes[1].delete("q0")
    [purged, deleted] = await events.take()
    assert (purged[0], deleted[0]) == ("queue.purged", "queue.deleted")
    expected = {"vhost": "/", "type": "rabbit_quorum_queue", "user_who_performed_action": LOGIN[0]}
    assert deleted[1].items() >= expected.items()


@story()
async def test_the_end_of_a_failed_nodes_temporary_queue_is_published_once(cluster):
    nodes = await cluster.start(3)
    events = await Listener.on(Api(nodes[0]), EVENTS, "queue.deleted")
    await Api(nodes[2]).ok("PUT", "queues/%2F/fleeting", {"durable": False})
    nodes[2].crash()
    await trio.sleep(10)
    assert await events.keys("name") == [("queue.deleted", "fleeting")]


@pytest.mark.parametrize("front_end", [Amqp091, StreamProtocol, Stomp])
@story()
async def test_a_clients_events_come_in_pairs_and_in_order(cluster, front_end):
    [node] = await cluster.start(1, protocols=("stomp",))
    await node.declare("log", "stream")
    await node.publish("log", b"first")
    events = await Listener.on(Api(node), EVENTS, "#")
    await front_end(cluster, LOGIN).read("log")
    inner = ["consumer.created", "consumer.deleted"]
    if front_end is Amqp091:
        inner = ["channel.created", *inner, "channel.closed"]
    taken = await events.take()
    keys = ["user.authentication.success", "connection.created", *inner, "connection.closed"]
    assert [key for key, _, _ in taken] == keys
    assert taken[1][1]["name"] == taken[-1][1]["name"] and " -> " in taken[1][1]["name"]


@story()
async def test_a_client_cannot_hide_an_event_behind_a_large_or_deep_table(cluster):
    [node] = await cluster.start(1)
    events = await Listener.on(api := Api(node), EVENTS, "queue.created", "consumer.created")
    await api.ok("PUT", "queues/%2F/deep", {"arguments": deepest_table()})
    async with node.client() as client:
        await clients.Consumer.on(client, "deep", arguments={"large": "x" * 100_000})
    assert [(key, h["omitted"], "arguments" in h) for key, h, _ in await events.take()] == [
        ("queue.created", "arguments", False),
        ("consumer.created", "arguments", False),
    ]


@story()
async def test_alarms_are_published_while_publishers_are_blocked(cluster):
    first, second, _ = await start(cluster, 3, workers=2)
    events = await Listener.on(first, EVENTS, "alarm.*")
    for limit_bytes, key in ((1 << 60, "alarm.set"), (1, "alarm.cleared")):
        await second.ok("PUT", "nodes/n2/settings", {"disk_free_limit_bytes": limit_bytes})
        [(found, headers, _)] = await events.take()
        assert (found, headers["node"], headers["source"]) == (key, "n2", "disk")


@story()
async def test_a_shovels_events_hold_no_password(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "users/ann", {"password": "unspoken"})
    events = await Listener.on(api, EVENTS, "shovel.#", "parameter.*")
    ends = {"src-uri": "amqp://", "src-queue": "a", "dest-queue": "b"}
    node_uri = f"amqp://ann:unspoken@{cluster.nodes[0].amqp_address}"  # Ann lacks the rights.
    taken = []
    for uri in ("amqp://", node_uri):
        await api.ok("PUT", "parameters/shovel/%2F/s", {"value": ends | {"dest-uri": uri}})
        taken += await events.take()
        await api.ok("DELETE", "parameters/shovel/%2F/s")
        taken += await events.take()
    assert [headers.get("status", key) for key, headers, _ in taken] == [
        each
        for status in ("running", "terminated")
        for each in (
            "parameter.set",
            "starting",
            status,
            "parameter.cleared",
            "shovel.worker.removed",
        )
    ]
    assert "unspoken" not in str(taken) + str(await api.get("audit"))


@pytest.mark.parametrize("is_open", [False, True])
@story()
async def test_binding_the_event_exchange_needs_a_tag_unless_it_is_open(cluster, is_open):
    [api] = await start(cluster, open_events=is_open)
    await api.ok("PUT", "queues/%2F/mine", {})
    for tag, status in (("management", 201 if is_open else 401), ("monitoring", 201)):
        login = await api.add_user(tag, tag)
        for destination in ("q/mine", "e/amq.topic"):
            answer = await api("POST", f"bindings/%2F/e/{EVENTS}/{destination}", {}, auth=login)
            assert answer.status == status
    forged = {"routing_key": "user.deleted", "payload": "", "properties": {}}
    assert "internal" in (await api("POST", f"exchanges/%2F/{EVENTS}/publish", forged)).reason


@story()
async def test_a_policymaker_cannot_read_events_through_a_shovel(cluster):
    [api] = await start(cluster)
    source = {"src-uri": "amqp://", "src-exchange": EVENTS, "src-exchange-key": "#"}
    shovel = {"value": source | {"dest-uri": "amqp://", "dest-queue": "mine"}}
    login = await api.add_user("ann", "policymaker")
    await api.ok("PUT", "parameters/shovel/%2F/s", shovel, auth=login)
    await trio.sleep(1)
    [status] = await api.get("shovels")
    assert "needs the tag monitoring" in status["reason"]


@story()
async def test_the_event_exchange_follows_its_setting_and_its_bindings_are_exported(cluster):
    [api] = await start(cluster, event_vhost="watch")
    await api.ok("PUT", "vhosts/watch")
    await Listener.on(api, EVENTS, "user.created", vhost="watch")
    exported = await api.get("definitions")
    assert (exported["exchanges"], len(exported["bindings"])) == ([], 1)
    await api.ok("DELETE", "vhosts/watch")
    await api.ok("POST", "definitions", exported)
    await api.ok("PUT", "users/ann", {"password": "secret"})
    assert await Listener(api, "watch").keys("name") == [("user.created", "ann")]


@story()
async def test_neither_can_be_used_before_the_upgrade_is_complete(cluster):
    [api] = await start(cluster, hold_upgrade=True)
    await api.ok("PUT", "queues/%2F/mine", {})
    for request in (
        ("POST", f"bindings/%2F/e/{EVENTS}/q/mine", {}),
        ("PUT", "vhosts/%2F", {"tracing": True}),
    ):
        assert "must wait until every node is upgraded" in (await api(*request)).reason
    assert EVENTS.encode() not in cluster.nodes[0].parts.catalog.now.snapshot()


# Traces


@story()
async def test_publishes_and_deliveries_are_traced_on_every_node_until_it_is_switched_off(cluster):
    n1, n2, n3 = await cluster.start(3, workers=2)
    await n1.declare("orders")
    traces = await Listener.on(api := Api(n1), TRACES, "#")
    await n2.publish("orders", b"unseen")
    assert await n3.drain("orders") == [b"unseen"]
    await trace(api)
    n2.restart()
    await cluster.ready(n2)
    async with n2.client() as client:
        publisher = await clients.Publisher.on(client)
        publisher.send("orders", b"one", headers={"h": 1, "CC": ["c"], "BCC": ["b"]}, priority=3)
        publisher.send("nowhere", b"two", exchange="amq.topic")
        await publisher.confirmed()
        consumer = await clients.Consumer.on(client, "orders")
        await consumer.received(1)
    await trio.sleep(1)
    assert await n3.drain("orders") == [b"one"]

    taken = await traces.take()
    assert [(key, headers["node"], body) for key, headers, body in taken] == [
        ("publish.", "n2", "one"),
        ("publish.amq.topic", "n2", "two"),
        ("deliver.orders", "n2", "one"),
        ("deliver.orders", "n3", "one"),
    ]
    published = taken[0][1]
    assert " -> " in published.pop("connection")
    assert published == {
        "exchange_name": "",
        "routing_keys": ["orders", "c", "b"],
        "properties": {"headers": {"h": 1, "CC": ["c"]}, "delivery_mode": 2, "priority": 3},
        "routed_queues": ["orders"],
        "node": "n2",
        "vhost": "/",
        "channel": 1,
        "user": LOGIN[0],
    }
    assert taken[1][1]["routed_queues"] == []
    assert [headers["redelivered"] for _, headers, _ in taken[2:]] == [0, 1]
    assert await traces.take() == []  # Taking traces has made none.
    await trace(api, False)
    await n2.publish("orders", b"unseen")
    assert await traces.take() == []


@story()
async def test_http_and_mqtt_are_traced(cluster):
    [api] = await start(cluster, protocols=("mqtt",))
    traces = await Listener.on(api, TRACES, "#")
    await trace(api)
    await api.ok("PUT", f"queues/%2F/{(longest := 'q' * 255)}", {})
    message = {"routing_key": longest, "payload": "by HTTP", "properties": {}}
    await api.ok("POST", "exchanges/%2F/amq.default/publish", message)
    await api.ok("POST", f"queues/%2F/{longest}/get", {"ackmode": "ack_requeue_false"})
    assert await traces.keys() == ["publish.", f"deliver.{longest}"[:255]]

    for qos in (0, 1):
        async with mqtt_client(cluster, "till") as client:
            await client.subscribe(("a/b", qos))
            await client.publish("a/b", b"paid", qos)
            await client.take()
        assert [(key, h["routing_keys"], body) for key, h, body in await traces.take()] == [
            ("publish.amq.topic", ["a.b"], "paid"),
            (f"deliver.mqtt-subscription-tillqos{qos}", ["a.b"], "paid"),
        ]


@story()
async def test_a_message_whose_headers_are_too_deep_for_a_trace_is_traced_without_them(cluster):
    [api] = await start(cluster)
    traces = await Listener.on(api, TRACES, "#")
    await trace(api)
    message = {
        "routing_key": "",
        "payload": "deep",
        "properties": {"headers": deepest_table()["deeper"]},
    }
    await api.ok("POST", "exchanges/%2F/amq.topic/publish", message)
    assert [(h["properties"], body) for _, h, body in await traces.take()] == [({}, "deep")]


@story()
async def test_a_full_trace_queue_refuses_no_publish_and_is_logged(cluster):
    [node] = await cluster.start(1)
    await node.declare("orders")
    limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
    await Listener.on(api := Api(node), TRACES, "#", **limit)
    await trace(api)
    for _ in range(5):
        await node.publish("orders", b"paid")
    assert len(await node.drain("orders")) == 5
    assert len(cluster.timeline.find(DROPPED)) == 1


@story()
async def test_traces_that_wait_for_their_queue_take_bounded_memory(cluster, monkeypatch):
    [node] = await cluster.start(1)
    await node.declare("orders")
    await Listener.on(api := Api(node), TRACES, "#")
    await trace(api)
    queue = await node.parts.topology.find_queue("/", "listener")
    receipts = []
    monkeypatch.setattr(queue, "publish", lambda *arguments: receipts.append(arguments[-1]))
    monkeypatch.setattr(InternalPublisher, "_limit_bytes", 100_000)
    for _ in range(50):
        await node.publish("orders", b"x" * 20_000)
    share = node.parts.memory.unconfirmed
    assert cluster.timeline.find(DROPPED) and 200_000 < share.used_bytes < 300_000
    while receipts:
        receipts.pop().resolve(1)
        await trio.sleep(0.1)
    assert share.used_bytes == 0


@story()
async def test_nothing_is_done_while_nothing_is_bound_or_traced(cluster, monkeypatch):
    [node] = await cluster.start(1)
    calls, api = [], Api(node)
    monkeypatch.setattr(InternalPublisher, "submit", lambda *_: calls.append("submit"))
    monkeypatch.setattr(Tracer, "trace", lambda *_: calls.append("trace"))

    async def use():
        await node.declare("orders")
        await node.publish("orders", b"paid")
        await node.drain("orders")
        await node.delete("orders")

    await trace(api)
    await use()
    await trace(api, False)
    await Listener.on(api, TRACES, "#")
    await use()
    assert not calls
    await trace(api)
    await use()
    assert calls == ["trace", "trace"]


def test_a_traces_numbers_have_rabbitmqs_type_if_they_fit():
    assert encode_table({"n": Int32(3)}) == b"\1nI\0\0\0\3"
    assert encode_table({"n": Int32(1 << 31)}) == encode_table({"n": 1 << 31})
