"""Creating, finding and deleting streams and super streams."""

from collections.abc import Mapping

import trio

from broker.amqp.fields import Table
from broker.catalog.vhost import Exchange
from broker.session.link import ClientLink
from broker.stream_protocol import commands as c
from broker.stream_protocol import wire
from broker.stream_protocol.atlas import Atlas
from broker.stream_protocol.lookup import find_stream, holds, record_of
from broker.stream_protocol.wire import Code, RefusalError
from broker.streams import super_streams
from broker.streams.handle import Stream
from broker.streams.super_streams import Partition, is_stream, partitions_of, stream_declaration

LEADER_WAIT_S = 3  # An election takes less, and clients give up on a stream without a leader.
LEADER_CHECK_S = 0.02
NO_LEADER = 0xFFFF

_NUMBERS = (
    "max-length",
    "max-length-bytes",
    "stream-max-segment-size-bytes",
    "stream-filter-size-bytes",
    "initial-cluster-size",
    "non-voters",
)
_TEXTS = ("max-age", "queue-leader-locator", "stream-compaction-key", "stream-dialect")


def queue_arguments(given: Mapping[str, str]) -> Table:
    """A number that is none stays text, for the declaration's check to refuse."""
    return {
        f"x-{key}": int(value) if key in _NUMBERS and _is_number(value) else value
        for key, value in given.items()
        if key in _NUMBERS or key in _TEXTS
    }


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19


class Managing:
    """Answers one connection's requests to create, locate and delete streams and super streams."""

    def __init__(self, link: ClientLink, atlas: Atlas, is_secure: bool) -> None:
        self._link, self._atlas, self._is_secure = link, atlas, is_secure
        self._catalog, self._topology = link.broker.services.catalog, link.broker.topology

    async def create(self, request: c.Create) -> None:
        link, arguments = self._link, queue_arguments(request.arguments)
        link.access.require("configure", "queue", request.stream)
        declaration = stream_declaration(link.vhost, request.stream, arguments)
        # As in RabbitMQ, a stream that exists with other arguments fails its precondition.
        if not (await self._topology.declare_queue(declaration)).is_new:
            raise RefusalError(Code.STREAM_ALREADY_EXISTS)

    async def delete(self, request: c.Delete) -> None:
        stream: Stream = await find_stream(self._link, request.stream, "configure")
        await self._topology.delete_queue(stream, if_unused=False, if_empty=False)

    async def metadata(self, request: c.Metadata) -> bytes:
        """The response has no code of its own."""
        link, atlas = self._link, self._atlas
        names = dict.fromkeys(request.streams)
        is_current = all(record_of(link, name) for name in names) or await self._catalog.catch_up()
        records = [record for name in names if (record := record_of(link, name))]
        with trio.move_on_after(LEADER_WAIT_S):
            while not all(atlas.leader_of(record.group) for record in records):
                await trio.sleep(LEADER_CHECK_S)
        endpoints = atlas.endpoints(self._is_secure)
        references: dict[str, int] = {}

        def refer_to(node: str) -> bytes:
            return references.setdefault(node, len(references)).to_bytes(2)

        streams = []
        for name in names:
            code, nodes = self._locate(name, is_current, endpoints)
            leader, *replicas = [refer_to(node) for node in nodes] or [NO_LEADER.to_bytes(2)]
            streams.append(wire.text(name) + code.to_bytes(2) + leader + wire.array(replicas))
        brokers = [
            refer_to(node) + wire.text(endpoints[node].host) + endpoints[node].port.to_bytes(4)
            for node in references
        ]
        return wire.array(brokers) + wire.array(streams)

    def _locate(
        self, name: str, is_current: bool, reachable: Mapping[str, object]
    ) -> tuple[Code, list[str]]:
        """The leader comes first. Any node can stand in for one that takes no clients."""
        if not holds(self._link, name, "read", "write", "configure"):
            return Code.ACCESS_REFUSED, []
        if (record := record_of(self._link, name)) is None:
            return Code.STREAM_DOES_NOT_EXIST if is_current else Code.STREAM_NOT_AVAILABLE, []
        if (leader := self._atlas.leader_of(record.group)) is None:
            return Code.STREAM_NOT_AVAILABLE, []
        leader = leader if leader in reachable else self._link.owner.node
        replicas = self._atlas.replicas_of(record.group)
        return Code.OK, [leader, *[n for n in replicas if n != leader and n in reachable]]

    # Super streams

    async def create_super_stream(self, request: c.CreateSuperStream) -> None:
        if len(request.partitions) != len(request.binding_keys):
            raise RefusalError(Code.PRECONDITION_FAILED, "each partition needs one binding key")
        partitions = list(map(Partition, request.partitions, request.binding_keys))
        link, arguments = self._link, queue_arguments(request.arguments)
        if not await super_streams.create(
            link.broker, link.access, request.super_stream, partitions, arguments
        ):
            raise RefusalError(Code.STREAM_ALREADY_EXISTS)

    async def delete_super_stream(self, request: c.DeleteSuperStream) -> None:
        link = self._link
        if not await super_streams.delete(link.broker, link.access, request.super_stream):
            raise RefusalError(Code.STREAM_DOES_NOT_EXIST)

    async def route(self, request: c.Route) -> bytes:
        exchange = await self._find_exchange(request.super_stream)
        destinations = exchange.matcher.match([request.routing_key], b"\0\0")
        vhost = self._catalog.now.vhost(self._link.vhost)
        return wire.texts([each.name for each in destinations if is_stream(vhost, each)])

    async def partitions(self, request: c.Partitions) -> bytes:
        exchange = await self._find_exchange(request.super_stream)
        return wire.texts(partitions_of(self._catalog.now.vhost(self._link.vhost), exchange))

    async def _find_exchange(self, name: str) -> Exchange:
        if not holds(self._link, name, "read", "write", "configure", kind="exchange"):
            raise RefusalError(Code.ACCESS_REFUSED, f"no access to super stream '{name}'")
        if not (exchange := await super_streams.find(self._catalog, self._link.vhost, name)):
            raise RefusalError(Code.STREAM_DOES_NOT_EXIST)
        return exchange
