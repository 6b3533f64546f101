"""Where a shovel resumes in a stream: at a position in the catalog, or at the end of its copy."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Self

import trio
from structlog.typing import FilteringBoundLogger

from broker.bridges.amqp091.ends import ChannelDestination, QueueSource
from broker.bridges.ends import Deliveries, Destination, Source
from broker.bridges.errors import RemoteError, background_tasks
from broker.bridges.transfer import Rewrite
from broker.bridges.uri import BrokerUri
from broker.catalog.bridges import BridgeParameter, StoreShovelPosition, StreamPosition
from broker.catalog.view import CatalogView
from broker.formats.properties import read_headers
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.message import Message
from broker.queues.stream.batches import OFFSET_HEADER, TIME_HEADER
from broker.queues.stream.consumer_arguments import OFFSET, TIMES
from broker.queues.stream.copies import copy_message, runs_of

STORE_EVERY_S = 1
WARN_EVERY_S = 60
MAX_OFFSET = 1 << 62
NOT_A_STREAM = -1  # In place of an offset, for a queue whose messages once came from a stream.


def _number_in(headers: dict[str, object], name: str) -> int | None:
    value = headers.get(name)
    return value if isinstance(value, int) and 0 <= value <= MAX_OFFSET else None


def _offset_of(message: Message) -> int | None:
    if OFFSET_HEADER.encode() in (properties := message[1]):
        with suppress(BrokerError):  # A later message's headers will be readable.
            return _number_in(read_headers(properties), OFFSET_HEADER)
    return None


def positions_of(messages: list[Message]) -> tuple[list[int], list[int | None]]:
    """The offsets of a stream's deliveries, and their times if the broker gives them."""
    headers = [read_headers(properties) for _, properties, _ in messages]
    offsets = [at for each in headers if (at := _number_in(each, OFFSET_HEADER)) is not None]
    if len(offsets) < len(messages):
        raise RemoteError("only a stream's offsets can be kept, but a message has no offset")
    return offsets, [_number_in(each, TIME_HEADER) for each in headers]


class PositionKeeper:
    """Starts a shovel's consumer after what it has moved, and stores how far it gets.

    Other brokers do not say whether a queue is a stream. It counts as one if its messages carry
    offsets.
    """

    def __init__(
        self,
        catalog: CatalogView,
        shovel: BridgeParameter,
        source: QueueSource,
        uris: list[BrokerUri],
    ) -> None:
        self._catalog, self._shovel, self._source = catalog, shovel, source
        request = source.request
        self._name = repr((source.uri.vhost, request.queue, request.arguments.get(OFFSET)))
        self._identity = source.facts.identity if source.facts else None
        self._cluster = repr(source.cluster_name)
        self._hosts = repr(sorted({str(uri.address) for uri in uris}))
        self._stored: StreamPosition | None = None
        self._offset: int | None = None
        self._advanced = trio.Event()

    async def resume(self, prefetch: int) -> None:
        source, position = (
            self._source,
            self._catalog.now.bridges.positions.get(self._shovel.serial),
        )
        arguments, facts = source.request.arguments, source.facts
        if position and self._is_in_source(position):
            self._stored, self._offset = position, position.offset
            if facts and position.offset > facts.next_offset:  # Its cluster has been rebuilt.
                self._offset = 0
        elif facts and arguments.get(OFFSET, "next") == "next":
            # "next" must not be taken anew after a failure, or messages would be skipped.
            self._offset = 0 if position and OFFSET not in arguments else facts.next_offset
        await self._store()
        if self._offset not in (None, NOT_A_STREAM):
            arguments[OFFSET] = self._offset
        try:
            await source.start(prefetch)
        except RemoteError as error:
            if not facts and self._offset is not None and OFFSET in error.detail:
                self._offset = NOT_A_STREAM
                await self._store()
            raise

    def _is_in_source(self, position: StreamPosition) -> bool:
        """A cluster can be renamed, and each node of an unnamed RabbitMQ gives its own name."""
        is_same_cluster = position.hosts == self._hosts or position.cluster_name == self._cluster
        is_same_stream = position.source == self._name and position.identity in (
            None,
            self._identity,
        )
        return is_same_cluster and is_same_stream

    def advance(self, acknowledged: list[Deliveries]) -> None:
        offset = _offset_of(acknowledged[-1].messages[-1])
        if self._offset != NOT_A_STREAM and offset is not None:
            self._offset = offset + 1
            self._advanced.set()

    @asynccontextmanager
    async def storing(self) -> AsyncIterator[None]:
        """Store the position from time to time during the block, and at its end."""
        try:
            async with background_tasks() as tasks:
                tasks.start_soon(self._store_forever)
                yield
        except BrokerError:
            await self._store()
            raise
        await self._store()

    async def _store_forever(self) -> None:
        while True:
            await self._advanced.wait()
            self._advanced = trio.Event()
            await self._store()
            await trio.sleep(STORE_EVERY_S)

    async def _store(self) -> None:
        if self._offset is None:
            return
        position = StreamPosition(
            self._name, self._offset, self._cluster, self._hosts, self._identity
        )
        if position != self._stored:
            shovel = self._shovel
            change = StoreShovelPosition(shovel.vhost, shovel.name, shovel.serial, position)
            await self._catalog.change(change)
            self._stored = position


class GapReporter:
    """Logs jumps in the offsets of another broker's stream, which may hide messages."""

    def __init__(self, log: FilteringBoundLogger) -> None:
        self._log, self._skipped, self._quiet_until_s = log, 0, -inf
        self._next_offset: int | None = None

    def check(self, rewrite: Rewrite, deliveries: list[Deliveries]) -> list[Deliveries]:
        first = self._next_offset or _offset_of(deliveries[0].messages[0])
        last = _offset_of(deliveries[-1].messages[-1])
        self._next_offset = None if last is None else last + 1
        if first is not None and last is not None:
            count = sum([len(run.messages) for run in deliveries])
            self._skipped += max(0, last + 1 - first - count)
        if self._skipped and trio.current_time() >= self._quiet_until_s:
            self._log.warning(
                "the source stream has skipped offsets",
                count=self._skipped,
                before=last,
                cause="stored offsets, retention, a filter, or compressed sub-batches",
            )
            self._skipped, self._quiet_until_s = 0, trio.current_time() + WARN_EVERY_S
        return rewrite(deliveries)


class OffsetCopier:
    """Packs a stream's deliveries so that another stream stores them at the same offsets."""

    def __init__(self, stream: str, next_offset: int) -> None:
        self._stream, self._next_offset = stream, next_offset

    @classmethod
    def between(cls, source: Source, destination: Destination, stream: str) -> Self:
        """It also makes the source start where the copy ends. Raises InvalidRequestError."""
        copy = destination.facts if isinstance(destination, ChannelDestination) else None
        if copy is None or not copy.is_stream:
            raise InvalidRequestError("'dest-keep-offsets' needs a stream of Leveret to write to")
        if not isinstance(source, QueueSource) or (source.facts and not source.facts.is_stream):
            raise InvalidRequestError("'dest-keep-offsets' needs a stream to read from")
        if source.facts and source.facts.next_offset < copy.next_offset:
            raise InvalidRequestError(
                f"the destination is at offset {copy.next_offset}, and the source only at "
                f"{source.facts.next_offset}, so it is not a copy of this source"
            )
        arguments = source.request.arguments
        if copy.next_offset or OFFSET not in arguments:
            arguments[OFFSET] = copy.next_offset
        if source.facts:
            arguments[TIMES] = True
        return cls(stream, copy.next_offset)

    def pack(self, rewrite: Rewrite, deliveries: list[Deliveries]) -> list[Deliveries]:
        messages = [message for run in rewrite(deliveries) for message in run.messages]
        offsets, times_ms = positions_of(messages)
        packed = copy_message(self._stream, runs_of(offsets, times_ms, messages, self._next_offset))
        self._next_offset = offsets[-1] + 1
        return [Deliveries(deliveries[0].first_tag, False, [packed], len(packed[2]))]
