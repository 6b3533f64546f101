"""Backs up and restores classic queues, quorum queues and delayed exchanges."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import astuple

from broker.auth.rights import ResourceKind
from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.backups import BeginRestore, Piece, Progress, QueuedRun, State
from broker.formats.bcc import split_bcc
from broker.formats.properties import inspect_properties
from broker.formats.validation import require_well_formed
from broker.model.errors import InvalidRequestError, MalformedDataError, UnavailableError
from broker.model.message import Message
from broker.model.restore_mark import RestoreMark
from broker.pacing import paced
from broker.queues.backups import Part, call_all, unpack
from broker.queues.base import MESSAGE_OVERHEAD_BYTES
from broker.queues.delays import delay_queue_record
from broker.queues.directory import QueueDirectory
from broker.queues.fifo import operations as op
from broker.queues.fifo.capture import KEYS_PER_ITEM, SEEN_KEYS, QueueCapture
from broker.queues.fifo.deduplication import RECORD_BYTES
from broker.queues.fifo.delayed_messages import DelayedMessages
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.machine import QueueMachine
from raft.replica import Replica

MAX_RUN_MESSAGES = 1 << 17  # Far more than one entry of published messages has.


class QueueBackups:
    """The `BackupKind` of classic and quorum queues."""

    name = "queue"
    resource: ResourceKind = "queue"

    def __init__(self, catalog: CatalogView, queues: QueueDirectory) -> None:
        self._catalog, self._queues = catalog, queues

    def records(self) -> Iterable[QueueRecord]:
        return filter(_is_saved, list(self._catalog.now.queues.values()))

    def find(self, vhost: str, name: str) -> QueueRecord | None:
        record = self._catalog.now.vhost(vhost).queues.get(name)
        return record if record and _is_saved(record) else None

    def capture(self, replica: Replica) -> QueueCapture:
        assert isinstance(replica.machine, QueueMachine)
        return QueueCapture(replica.machine, replica.log, replica.state.time_ms)

    async def open(self, vhost: str, name: str, creates: bool) -> "QueueRestore | None":
        if (record := self.find(vhost, name)) is None:
            return None
        queue = self._queues.open(record)
        assert isinstance(queue, FifoQueueHandle)
        return QueueRestore(queue)


def _is_saved(record: QueueRecord) -> bool:
    """An exclusive queue belongs to a connection, which no restore brings back."""
    return record.type in ("classic", "quorum") and record.owner is None


class DelayedBackups(QueueBackups):
    """The `BackupKind` of the messages that wait in delayed exchanges."""

    name = "delayed"
    resource: ResourceKind = "exchange"

    def records(self) -> Iterable[QueueRecord]:
        return map(delay_queue_record, list(self._catalog.now.delayed_exchanges.values()))

    def find(self, vhost: str, name: str) -> QueueRecord | None:
        exchange = self._catalog.now.vhost(vhost).exchanges.get(name)
        return delay_queue_record(exchange.record) if exchange and exchange.record.group else None


class QueueRestore:
    """Checks the parts of a backup, and turns each into one operation of a queue."""

    def __init__(self, queue: FifoQueueHandle) -> None:
        self._queue, self._is_delayed = queue, isinstance(queue, DelayedMessages)
        self._piece: Piece | None = None  # The last that was decoded, and its messages.
        self._messages: list[Message] = []

    async def begin(self, request: BeginRestore) -> Progress:
        begin = op.BeginRestore(request.source, request.may_merge, request.is_trial)
        return Progress(self._position_in(await self._queue.call(begin)))

    async def load(self, source: int, position: int, parts: Sequence[Part]) -> None:
        operations = [
            self._operation(RestoreMark(source, number), part)
            async for number, part in paced(enumerate(parts, position))
        ]
        results = await call_all(self._queue, operations, op.CheckRestore(source))
        if self._position_in(results[-1]) >= position + len(parts):
            return
        if any(isinstance(result, op.Overflowed) for result in results):
            raise UnavailableError(f"the disk of {self._queue.record} has no room for more")
        raise InvalidRequestError(f"{self._queue.record} lacks the parts that come before these")

    def _position_in(self, result: op.NumberResult | op.Denied) -> int:
        if isinstance(result, op.Denied):
            raise InvalidRequestError(f"{self._queue.record} {result.reason}")
        return result.value

    def _operation(self, mark: RestoreMark, part: Part) -> tuple[Any, int]:
        match part:
            case QueuedRun() as run, Piece() as piece:
                return self._restore_messages(mark, run, self._messages_of(run, piece))
            case State(name, data), None if name == SEEN_KEYS:
                if not len(data) % RECORD_BYTES and len(data) <= KEYS_PER_ITEM * RECORD_BYTES:
                    return op.RestoreKeys(mark, data), len(data)
        raise MalformedDataError(f"part {mark.position} is nothing that a queue can hold")

    def _messages_of(self, run: QueuedRun, piece: Piece) -> list[Message]:
        if piece is not self._piece:
            self._piece, self._messages = piece, unpack(piece.content, list[Message])
        start = run.first - piece.first
        if not (
            0 < run.count <= MAX_RUN_MESSAGES and 0 <= start <= len(self._messages) - run.count
        ):
            raise MalformedDataError("a piece lacks the messages of its run")
        require_well_formed(messages := self._messages[start : start + run.count])
        return messages

    def _restore_messages(
        self, mark: RestoreMark, run: QueuedRun, messages: list[Message]
    ) -> tuple[op.RestoreMessages, int]:
        """The messages of a run have the same priority, expiration and BCC header."""
        metadata, bcc = inspect_properties(messages[0][1]), b""
        if metadata.expiration and not metadata.expiration.removeprefix(b"+").isdigit():
            raise MalformedDataError("a message's expiration is not a number")
        is_due = run.death == op.DeadLetterReason.DUE
        if is_due > self._is_delayed or (self._is_delayed and not is_due and run.due_ms is None):
            raise MalformedDataError(
                "only a delayed exchange holds delayed messages, and no others"
            )
        if metadata.may_have_cc and not self._is_delayed:
            bcc = split_bcc(messages[0][1])[1]
            messages = [(to, split_bcc(properties)[0], body) for to, properties, body in messages]
        enqueue, size_bytes = self._queue.enqueue_operation(messages, metadata)
        restore = op.RestoreMessages(*astuple(enqueue))
        restore.part, restore.persistent, restore.keys, restore.bcc = mark, run.persistent, b"", bcc
        restore.stored_ms, restore.due_ms = run.stored_ms, run.due_ms
        restore.returns, restore.failures = run.returns, run.failures
        restore.death = op.DeadLetterReason(run.death) if run.death else None
        return restore, size_bytes + MESSAGE_OVERHEAD_BYTES * len(messages)
