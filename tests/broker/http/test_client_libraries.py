"""What the typed clients of RabbitMQ's API require: they refuse a whole answer for one field."""

import pytest

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.broker.http.support import start

PEER = {"name": str, "peer_host": str, "peer_port": int}
QUEUE = {"name": str, "vhost": str}
# The fields without a default in rabbitmq-http-api-rs and NServiceBus.RabbitMQ, by route.
REQUIRED = {
    "overview": {"rabbitmq_version": str, "disable_stats": bool},
    "nodes": {
        **dict.fromkeys(("uptime", "run_queue", "processors", "fd_total", "proc_total"), int),
        **dict.fromkeys(("mem_alarm", "disk_free_alarm", "being_drained"), bool),
        **dict.fromkeys(("name", "os_pid", "rates_mode"), str),
        "mem_limit": int,
        "disk_free_limit": int,
        "enabled_plugins": list,
    },
    "nodes/n2/memory": {
        "memory": {"binary": int, "strategy": str, "total": {"rss": int, "erlang": int}}
    },
    "auth/attempts/n1": {"protocol": str, "auth_attempts": int, "auth_attempts_failed": int},
    "feature-flags": dict.fromkeys(("name", "state", "desc", "doc_url", "stability"), str),
    "connections": {"node": str, "user": str, "connected_at": int, "client_properties": dict},
    "channels": {
        **dict.fromkeys(("number", "consumer_count", "prefetch_count"), int),
        **dict.fromkeys(("messages_unacknowledged", "messages_unconfirmed"), int),
        "connection_details": PEER,
        "state": str,
        "confirm": bool,
    },
    "consumers": {
        **dict.fromkeys(("active", "ack_required", "exclusive"), bool),
        "consumer_timeout": int,
        "prefetch_count": int,
        "arguments": dict,
        "queue": QUEUE,
        "channel_details": {**PEER, "number": int, "connection_name": str, "user": str},
    },
    "queues/detailed": {**QUEUE, "type": str, "exclusive": bool, "arguments": dict},
    "stream/publishers": {
        **dict.fromkeys(("publisher_id", "published", "confirmed", "errored"), int),
        "connection_details": PEER,
        "queue": QUEUE,
        "reference": str,
    },
    "stream/consumers": {
        **dict.fromkeys(("subscription_id", "credits", "consumed", "offset", "offset_lag"), int),
        "connection_details": PEER,
        "queue": QUEUE,
        "properties": dict,
    },
}


def types_in(value, required):
    if not isinstance(required, dict):
        return type(value)
    return {key: types_in(value.get(key), each) for key, each in required.items()}


@pytest.mark.parametrize("workers", [1, 3])
@story()
async def test_every_row_has_the_fields_that_clients_require(cluster, workers):
    api, _ = await start(cluster, 2, workers=workers)
    _, n2 = cluster.nodes
    await n2.declare("orders", "quorum")
    await n2.declare("log", "stream")
    async with n2.client() as client, n2.stream_client() as streaming:
        await Consumer.on(client, "orders")
        await Consumer.on(client, "log", prefetch=1)
        await streaming.declare_publisher(1, "log")
        await streaming.subscribe(1, "log")
        for path, required in REQUIRED.items():
            answer = await api.get(path)
            rows = answer if isinstance(answer, list) else [answer]
            assert rows, path
            assert [types_in(row, required) for row in rows] == [required] * len(rows), path

        [connection] = await api.get("stream/connections")
        for things in "publishers", "consumers":
            [row] = await api.get(f"stream/connections/%2F/{connection['name']}/{things}")
            assert row["connection_details"]["peer_port"] == connection["peer_port"]


@story()
async def test_the_metadata_is_described_like_a_queue_when_it_is_critical(cluster):
    api, _ = await start(cluster, 2)
    answer = await api("GET", "health/checks/node-is-quorum-critical")
    [group] = answer.json["queues"]
    assert (answer.status, group.keys()) == (503, {"name", "readable_name", "virtual_host", "type"})


@story()
async def test_the_delivery_limit_follows_policies_and_is_known_without_a_leader(cluster):
    api, *_ = await start(cluster, 3)
    n1, n2, n3 = cluster.nodes
    await n1.declare("orders", "quorum")
    await n1.declare("endless", "quorum", delivery_limit=-1)
    await n1.declare("plain", "classic")

    async def limits():
        return [each.get("delivery_limit") for each in await api.get("queues")]

    assert await limits() == ["unlimited", 20, None]
    await api.set_policy("nsb", "^orders$", {"delivery-limit": 100_000})
    n2.crash()
    n3.crash()
    assert await limits() == ["unlimited", 100_000, None]
