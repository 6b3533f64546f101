"""Creating, finding and deleting streams and super streams."""

from collections.abc import Mapping

import trio

from broker.core.stream_session import StreamSession
from broker.core.super_streams import Partition
from broker.formats.tables import Table
from broker.model.errors import AccessRefusedError, InvalidRequestError
from broker.model.queue_options import argument_values
from broker.pacing import paced
from broker.protocols.stream import commands as c
from broker.protocols.stream import wire
from broker.protocols.stream.locator import StreamLocator
from broker.protocols.stream.wire import RefusalError, ResponseCode
from broker.queues.stream.coordinator import StreamCoordinator

LEADER_WAIT_S = 3  # An election takes less, and clients give up on a stream without a leader.
LEADER_CHECK_S = 0.02
NO_LEADER = 0xFFFF


def queue_arguments(given: Mapping[str, str]) -> Table:
    """A value that should be a number and is not stays text, so that its check refuses it."""
    known = argument_values("stream")
    return {
        name: int(value) if known[name].type == "integer" and _is_number(value) else value
        for key, value in given.items()
        if (name := f"x-{key}") in known
    }


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 20


class TopologyCommands:
    """Answers one connection's requests to create, locate and delete streams and super streams."""

    def __init__(
        self,
        streams: StreamSession,
        coordinator: StreamCoordinator,
        locator: StreamLocator,
        is_secure: bool,
    ) -> None:
        self._streams, self._coordinator = streams, coordinator
        self._locator, self._is_secure = locator, is_secure

    async def create(self, request: c.Create) -> None:
        if not await self._streams.create(request.stream, queue_arguments(request.arguments)):
            raise RefusalError(ResponseCode.STREAM_ALREADY_EXISTS)

    async def metadata(self, request: c.Metadata) -> bytes:
        """The response has no code of its own."""
        names = list(dict.fromkeys(request.streams))
        records, is_certain = await self._streams.look_for(names)
        with trio.move_on_after(LEADER_WAIT_S):
            async for record in paced(records):
                while not self._coordinator.leader_of(record):
                    await trio.sleep(LEADER_CHECK_S)
        endpoints = self._locator.endpoints(self._is_secure)
        references: dict[str, int] = {}

        def refer_to(node: str) -> bytes:
            return references.setdefault(node, len(references)).to_bytes(2)

        streams = []
        async for name in paced(names):
            code, nodes = await self._locate(name, is_certain, endpoints)
            leader, *replicas = [refer_to(node) for node in nodes] or [NO_LEADER.to_bytes(2)]
            streams.append(wire.text(name) + code.to_bytes(2) + leader + wire.array(replicas))
        brokers = [
            refer_to(node) + wire.text(endpoints[node].host) + endpoints[node].port.to_bytes(4)
            for node in references
        ]
        return wire.array(brokers) + wire.array(streams)

    async def _locate(
        self, name: str, is_certain: bool, reachable: Mapping[str, object]
    ) -> tuple[ResponseCode, list[str]]:
        """The leader comes first. This node stands in for a leader that takes no clients."""
        try:
            record = await self._streams.inspect(name)
        except AccessRefusedError:
            return ResponseCode.ACCESS_REFUSED, []
        if record is None and is_certain:
            return ResponseCode.STREAM_DOES_NOT_EXIST, []
        if record is None or (leader := self._coordinator.leader_of(record)) is None:
            return ResponseCode.STREAM_NOT_AVAILABLE, []
        leader = leader if leader in reachable else self._locator.node
        replicas = self._coordinator.replicas_of(record)
        return ResponseCode.OK, [leader, *[n for n in replicas if n != leader and n in reachable]]

    async def create_super_stream(self, request: c.CreateSuperStream) -> None:
        if len(request.partitions) != len(request.binding_keys):
            raise InvalidRequestError("each partition needs one binding key")
        partitions = list(map(Partition, request.partitions, request.binding_keys))
        arguments = queue_arguments(request.arguments)
        if not await self._streams.create_super_stream(request.super_stream, partitions, arguments):
            raise RefusalError(ResponseCode.STREAM_ALREADY_EXISTS)

    async def delete_super_stream(self, request: c.DeleteSuperStream) -> None:
        if not await self._streams.delete_super_stream(request.super_stream):
            raise RefusalError(ResponseCode.STREAM_DOES_NOT_EXIST)
