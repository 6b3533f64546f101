"""The connections, channels and consumers of the whole cluster, in the API's shapes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec import Struct

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import to_json
from broker.broker import Broker
from broker.pacing import paced
from broker.queues.handle import FifoQueue
from broker.queues.machine import QueueMachine
from broker.session.base import ClientConnection
from broker.session.channel import Channel
from broker.session.connection import Connection
from broker.session.consuming import Consumer
from broker.session.server import ClientServer
from broker.stream_protocol.connection import StreamConnection
from broker.tls.sockets import describe_security
from cluster.messenger import Procedure

TIMEOUT_S = 0.4
STREAM_PROTOCOL = "stream"

Json = dict[str, Any]


class Scope(Struct):
    """Which clients are meant. None stands for any."""

    vhosts: list[str] | None = None
    user: str | None = None
    connection: str | None = None
    queue: str | None = None

    def includes(self, connection: ClientConnection) -> bool:
        link = connection.link
        return (
            bool(link.vhost)
            and (self.vhosts is None or link.vhost in self.vhosts)
            and self.user in (None, link.user)
            and self.connection in (None, link.name)
        )


class _Closing(Struct):
    scope: Scope
    reason: str


CONNECTIONS = Procedure("list-connections", Scope, list[Json])
CHANNELS = Procedure("list-channels", Scope, list[Json])
CONSUMERS = Procedure("list-consumers", Scope, list[Json])
PUBLISHERS = Procedure("list-stream-publishers", Scope, list[Json])
ACTIVE_HOLDERS = Procedure("active-holders", list[int], list[tuple[int, str, int]])
CLOSE = Procedure("close-connections", _Closing, int)


async def list_clients(
    broker: Broker, procedure: Procedure[Scope, list[Json]], scope: Scope
) -> list[Json]:
    answers = await broker.services.cluster.messenger.call_all(procedure, scope, TIMEOUT_S)
    return [item for node in sorted(answers) for item in answers[node]]


async def list_consumers(broker: Broker, scope: Scope) -> list[Json]:
    """Only a queue's leader knows which of its single active consumers is the one."""
    consumers = await list_clients(broker, CONSUMERS, scope)
    candidates = [
        (consumer, holder) for consumer in consumers if (holder := consumer.pop("holder"))
    ]
    if groups := sorted({holder[0] for _, holder in candidates}):
        answers = await broker.services.cluster.messenger.call_all(
            ACTIVE_HOLDERS, groups, TIMEOUT_S
        )
        active = {holder for answer in answers.values() for holder in answer}
        for consumer, holder in candidates:
            consumer["active"] = tuple(holder) in active
            consumer["activity_status"] = "single_active" if consumer["active"] else "waiting"
    return consumers


async def close_connections(broker: Broker, scope: Scope, reason: str) -> int:
    messenger = broker.services.cluster.messenger
    return sum((await messenger.call_all(CLOSE, _Closing(scope, reason), TIMEOUT_S)).values())


class ClientReporter:
    """Answers for this node's clients."""

    def __init__(self, broker: Broker, server: ClientServer) -> None:
        self._server, self._cluster = server, broker.services.cluster
        serve = self._cluster.messenger.serve
        serve(CONNECTIONS, lambda scope: self._list(scope, lambda c: iter([_connection_json(c)])))
        serve(CHANNELS, lambda scope: self._list(scope, _channels_json))
        serve(CONSUMERS, lambda scope: self._list(scope, lambda c: _consumers_json(c, scope.queue)))
        serve(
            PUBLISHERS,
            lambda scope: self._list(scope, partial(_publishers_json, queue=scope.queue)),
        )
        serve(ACTIVE_HOLDERS, self._active_holders)
        serve(CLOSE, self._close)

    async def _list(
        self, scope: Scope, describe: Callable[[ClientConnection], Iterator[Json]]
    ) -> list[Json]:
        connections = [each for each in self._server.connections if scope.includes(each)]
        items = (item for connection in connections for item in describe(connection))
        return [to_json(item) async for item in paced(items, per_turn=50)]

    async def _active_holders(self, groups: list[int]) -> list[tuple[int, str, int]]:
        replicas = [self._cluster.host.groups.get(group) for group in groups]
        return [
            (replica.id, *replica.machine.holders.active)
            for replica in replicas
            if replica and replica.is_established and isinstance(replica.machine, QueueMachine)
            if replica.machine.holders.active
        ]

    async def _close(self, closing: _Closing) -> int:
        connections = [each for each in self._server.connections if closing.scope.includes(each)]
        for connection in connections:
            connection.fail(AmqpError(Reply.CONNECTION_FORCED, closing.reason))
        return len(connections)


def _ends(connection: ClientConnection) -> Json:
    """From its name, which is "client:port -> server:port"."""
    client, server = (end.rpartition(":") for end in connection.link.name.split(" -> "))
    return {
        "peer_host": client[0].strip("[]"),
        "peer_port": int(client[2]),
        "host": server[0].strip("[]"),
        "port": int(server[2]),
    }


def _identity(connection: ClientConnection) -> Json:
    link = connection.link
    return {
        "node": link.owner.node,
        "vhost": link.vhost,
        "user": link.user,
        "state": "blocked" if connection.is_blocked else "running",
    }


def _connection_json(connection: ClientConnection) -> Json:
    link = connection.link
    return {
        "name": link.name,
        **_identity(connection),
        **_ends(connection),
        "type": "network",
        **_protocol_json(connection),
        **describe_security(link.socket),
        "auth_mechanism": link.mechanism,
        "connected_at": link.connected_at_ms,
        "frame_max": link.frame_max,
        "timeout": connection.heartbeat_s,
        "recv_oct": link.received_bytes,
        "send_oct": link.sent_bytes,
        "send_pend": link.writer.backlog_bytes,
        "client_properties": link.client_properties,
        "user_provided_name": link.client_properties.get("connection_name"),
    }


def _protocol_json(connection: ClientConnection) -> Json:
    if not isinstance(connection, Connection):
        return {"protocol": STREAM_PROTOCOL, "channels": 0, "channel_max": 0}
    counts = {"channels": len(connection.channels), "channel_max": connection.tuning.channel_max}
    return {"protocol": "AMQP 0-9-1", **counts}


def _channel_name(connection: ClientConnection, channel: Channel) -> str:
    return f"{connection.link.name} ({channel.number})"


def channels_of(connection: ClientConnection) -> list[Channel]:
    return list(connection.channels.values()) if isinstance(connection, Connection) else []


def _channels_json(connection: ClientConnection) -> Iterator[Json]:
    for channel in channels_of(connection):
        publishing, consuming = channel.publishing, channel.consuming
        yield {
            "name": _channel_name(connection, channel),
            "number": channel.number,
            **_identity(connection),
            "connection_details": {"name": connection.link.name, **_ends(connection)},
            "confirm": publishing.confirms is not None,
            "transactional": publishing.transaction is not None,
            "consumer_count": len(consuming.consumers),
            "prefetch_count": consuming.prefetch,
            "global_prefetch_count": consuming.shared_prefetch,
            "messages_unacknowledged": sum(span.count for span in consuming.unacked.spans),
            "messages_uncommitted": sum(len(p.messages) for p in publishing.transaction or ()),
        }


def _publishers_json(connection: ClientConnection, queue: str | None) -> Iterator[Json]:
    if not isinstance(connection, StreamConnection):
        return
    for publisher in list(connection.publishing.publishers.values()):
        record = publisher.stream.record
        if queue in (None, record.name):
            yield {
                "queue": {"name": record.name, "vhost": record.vhost},
                "publisher_id": publisher.id,
                "reference": publisher.name,
                "published": publisher.published,
                "confirmed": publisher.confirmed,
                "connection_details": _details(connection),
            }


def _details(connection: ClientConnection) -> Json:
    return {"name": connection.link.name, **_identity(connection), **_ends(connection)}


def _feeds_json(connection: StreamConnection, queue: str | None) -> Iterator[Json]:
    """The connection stands in for a channel."""
    channel = {**_details(connection), "number": 0, "connection_name": connection.link.name}
    for feed in list(connection.consuming.feeds.values()):
        record = feed.stream.record
        if queue in (None, record.name):
            yield {
                "consumer_tag": feed.tag,
                "queue": {"name": record.name, "vhost": record.vhost},
                "channel_details": channel,
                "ack_required": False,
                "exclusive": False,
                "prefetch_count": 0,
                "arguments": feed.properties,
                "active": feed.is_active,
                "activity_status": feed.activity_status,
                "holder": None,
            }


def _consumers_json(connection: ClientConnection, queue: str | None) -> Iterator[Json]:
    if isinstance(connection, StreamConnection):
        yield from _feeds_json(connection, queue)
    for channel in channels_of(connection):
        for consumer in list(channel.consuming.consumers.values()):
            record, options = consumer.queue.record, consumer.options
            if queue not in (None, record.name):
                continue
            yield {
                "consumer_tag": options.tag,
                "queue": {"name": record.name, "vhost": record.vhost},
                "channel_details": {
                    "name": _channel_name(connection, channel),
                    "number": channel.number,
                    "connection_name": connection.link.name,
                    **_identity(connection),
                    **_ends(connection),
                },
                "ack_required": not options.no_ack,
                "exclusive": options.exclusive,
                "prefetch_count": options.prefetch,
                "arguments": options.arguments,
                "active": True,
                "activity_status": "up",
                "holder": _holder_in_line(consumer, connection.link.owner.node),
            }


def _holder_in_line(consumer: Consumer, node: str) -> tuple[int, str, int] | None:
    """How its queue knows it, if that queue has a single active consumer."""
    queue = consumer.queue
    if not (isinstance(queue, FifoQueue) and queue.rules.single_active_consumer):
        return None
    numbers = (n for n, each in queue.subscriptions.items() if each is consumer.subscription)
    return queue.record.group, node, next(numbers, 0)
