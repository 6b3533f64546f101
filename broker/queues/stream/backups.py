"""Backs up and restores streams."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from broker.auth.rights import ResourceKind
from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats import stream_entries
from broker.formats.backups import (
    MAX_FINGERPRINT_BYTES,
    SOURCE_FINGERPRINT,
    STREAM_NAMES,
    BeginRestore,
    Piece,
    Progress,
    Run,
    State,
    StreamBatch,
    StreamNames,
)
from broker.formats.validation import require_well_formed
from broker.model.errors import InvalidRequestError, MalformedDataError
from broker.model.message import Message, MessageFormat
from broker.model.restore_mark import RestoreMark
from broker.pacing import paced
from broker.queues.backups import Part, call_all, unpack
from broker.queues.directory import QueueDirectory
from broker.queues.stream import operations as op
from broker.queues.stream.batches import batch_of, entry_batch
from broker.queues.stream.capture import NAMES_PER_ITEM, StreamCapture
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.machine import StreamMachine
from broker.queues.stream.rules import offset_base
from raft.replica import Replica


class StreamBackups:
    """The `BackupKind` of streams."""

    name = "stream"
    resource: ResourceKind = "queue"

    def __init__(self, catalog: CatalogView, queues: QueueDirectory) -> None:
        self._catalog, self._queues = catalog, queues

    def records(self) -> Iterable[QueueRecord]:
        return [each for each in self._catalog.now.queues.values() if each.type == self.name]

    def find(self, vhost: str, name: str) -> QueueRecord | None:
        record = self._catalog.now.vhost(vhost).queues.get(name)
        return record if record and record.type == self.name else None

    def capture(self, replica: Replica) -> StreamCapture:
        assert isinstance(replica.machine, StreamMachine)
        return StreamCapture(replica.machine.state, replica.log)

    async def open(self, vhost: str, name: str, creates: bool) -> "StreamRestore | None":
        if (record := self.find(vhost, name)) is None:
            return None
        stream = self._queues.open(record)
        assert isinstance(stream, StreamHandle)
        return StreamRestore(stream)


class StreamRestore:
    """Checks the parts of a backup, and appends their messages at their offsets.

    A stream drops the offsets that it has, so its mark only says where to continue.
    """

    def __init__(self, stream: StreamHandle) -> None:
        self._stream = stream

    async def begin(self, request: BeginRestore) -> Progress:
        begin = op.BeginRestore(request.source, request.is_trial)
        begun: op.RestoreBegun = self._accepted(await self._stream.call(begin))
        stream: op.Description = await self._stream.call(op.Describe())
        next_offset = offset_base(stream.dialect) + begun.copied_offset
        return Progress(begun.position, next_offset, begun.fingerprint)

    async def load(self, source: int, position: int, parts: Sequence[Part]) -> None:
        stream = self._stream
        each_operation = (each for part in parts for each in self._operations(source, part))
        operations = [each async for each in paced(each_operation)]
        if (
            self._accepted(await stream.call(op.AdvanceRestore(RestoreMark(source)))).value
            < position
        ):
            raise InvalidRequestError(f"{stream.record} lacks the parts that come before these")
        for result in await call_all(stream, operations, op.Tick()):
            self._accepted(result)
        self._accepted(
            await stream.call(op.AdvanceRestore(RestoreMark(source, position + len(parts))))
        )

    def _accepted(self, result: Any) -> Any:
        if isinstance(result, op.Denied):
            raise InvalidRequestError(f"{self._stream.record} {result.reason}")
        return result

    def _operations(self, source: int, part: Part) -> Iterator[tuple[op.Operation, int]]:
        """The mark shows that all earlier parts are stored, so any missing offset is a gap."""
        match part:
            case Run(first, count), Piece() as piece:
                for saved in unpack(piece.content, list[StreamBatch]):
                    if first <= (start := saved.offset + saved.skip) < first + count:
                        batch = self._batch_of(saved)
                        append = op.AppendAt(batch, saved.offset, start, saved.time_ms, saved.skip)
                        yield append, len(batch.payload)
            case Run(first, 0), None:
                yield op.AppendAt(batch_of([], None), first, first), 0
            case State(name, data), None if name == STREAM_NAMES:
                names = unpack(data, StreamNames)
                tables = names.positions, names.offsets, names.sequences
                if sum(map(len, tables)) > NAMES_PER_ITEM:
                    raise MalformedDataError(f"a part may have at most {NAMES_PER_ITEM} names")
                yield op.RestoreNames(*tables), len(data)
            case State(name, data), None if name == SOURCE_FINGERPRINT:
                if len(data) > MAX_FINGERPRINT_BYTES:
                    raise MalformedDataError(
                        f"a fingerprint has over {MAX_FINGERPRINT_BYTES} bytes"
                    )
                yield op.AdvanceRestore(RestoreMark(source), data), len(data)
            case _:
                raise MalformedDataError("a part is nothing that a stream can hold")

    def _batch_of(self, saved: StreamBatch) -> op.Batch:
        key_header = self._stream.key_header
        if saved.wire_format == MessageFormat.AMQP_0_9_1 and not saved.skip:
            require_well_formed(messages := unpack(saved.payload, list[Message]))
            return batch_of(messages, key_header)
        entries, count = _entries_of(saved), len(saved.sizes) // 4
        if key_header is not None and not len(entries) == len(saved.keys) == count:
            raise InvalidRequestError(
                f"{self._stream.record} is compacted, and the stream that was saved was not"
            )
        keys = [] if key_header is None else saved.keys
        return entry_batch(
            entries, struct.unpack(f"<{count}I", saved.sizes), keys, saved.filter_values
        )


def _entries_of(saved: StreamBatch) -> list[memoryview]:
    count, entries, found = len(saved.sizes) // 4, [], 0
    try:
        for _, messages, entry in stream_entries.walk(memoryview(saved.payload), 0, count):
            entries.append(entry)
            found += messages
            stream_entries.require_well_formed(entry)
    except (struct.error, ValueError):
        found = -1
    if not (
        saved.wire_format == MessageFormat.STREAM_ENTRIES
        and saved.skip < count == found
        and len(saved.sizes) == 4 * count
        and len(saved.filter_values) in (0, count)
        and len(saved.payload) == sum(map(len, entries))
    ):
        raise MalformedDataError("a stream's batch is malformed, or has an unknown format")
    return entries
