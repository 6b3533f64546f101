"""Copies messages into a stream with the offsets and times that they have in another.

A client packs them into one ordinary message, and publishes that to a reserved routing key of the
default exchange. Its confirm says that all of them are stored, now or earlier.
"""

from collections.abc import Iterable
from functools import partial
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, msgpack

from broker.catalog.vhost import VHost
from broker.formats.address import address
from broker.formats.properties import NO_PROPERTIES
from broker.formats.validation import require_well_formed
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.message import Message, MessageMetadata
from broker.queues.base import PublishReceipt
from broker.queues.directory import QueueDirectory
from broker.queues.stream import operations as op
from broker.queues.stream.batches import batch_of, without_position
from broker.queues.stream.handle import StreamHandle

KEY_PREFIX = "amq.leveret.copy."
MAX_COPIED = 2048  # The messages, and the runs, in one publish.

Number = Annotated[int, Meta(ge=0, le=1 << 62)]


class CopiedRun(Struct, array_like=True):
    """Messages with consecutive offsets that were stored at one time."""

    offset: Number  # Of the first, as clients see it.
    gap: Number  # So many offsets before it are known to have no message.
    time_ms: Number | None  # None for now.
    messages: list[Message]


_decode_runs = msgpack.Decoder(Annotated[list[CopiedRun], Meta(max_length=MAX_COPIED)]).decode


def runs_of(
    offsets: Iterable[int],
    times_ms: Iterable[int | None],
    messages: Iterable[Message],
    next_offset: int,
) -> list[CopiedRun]:
    """Group a stream's deliveries. `next_offset` follows the last message that was copied."""
    runs: list[CopiedRun] = []
    for offset, time_ms, (to, properties, body) in zip(offsets, times_ms, messages, strict=True):
        if not runs or offset != next_offset or time_ms != runs[-1].time_ms:
            runs.append(CopiedRun(offset, max(0, offset - next_offset), time_ms, []))
        runs[-1].messages.append((to, without_position(properties), body))
        next_offset = offset + 1
    return runs


def copy_message(stream: str, runs: list[CopiedRun]) -> Message:
    """The message to publish, with confirms and as mandatory."""
    return address("", KEY_PREFIX + stream), NO_PROPERTIES, msgpack.encode(runs)


def copy_target(queues: QueueDirectory, vhost: VHost, routing_key: str) -> "CopyTarget | None":
    """Where a key of the default exchange leads, if it is the reserved key of a stream."""
    if routing_key.startswith(KEY_PREFIX):
        record = vhost.queues.get(routing_key.removeprefix(KEY_PREFIX))
        if record and isinstance(stream := queues.open(record), StreamHandle):
            return CopyTarget(stream)
    return None


class CopyTarget:
    """Unpacks what is published to a stream's reserved key, and appends it at its offsets."""

    def __init__(self, stream: StreamHandle) -> None:
        self.record, self._stream = stream.record, stream

    def publish(
        self,
        messages: list[Message],
        size_bytes: int,
        metadata: MessageMetadata,
        receipt: PublishReceipt,
    ) -> None:
        stream, count = self._stream, len(messages)
        # Each append can lower the number that is accepted. The extra answer is given below.
        appends, readable = self._appends(messages)
        whole = PublishReceipt(count, len(appends) + 1, lambda done: receipt.resolve(done.accepted))

        def on_result(position: int, refusal: object) -> None:
            whole.resolve(count if refusal is None else position)

        for position, append in appends:
            stream.append(append, partial(on_result, position), len(append.batch.payload))
        whole.resolve(readable)

    def _appends(self, messages: list[Message]) -> tuple[list[tuple[int, op.AppendAt]], int]:
        """The appends with the position of their publish, and how many publishes they cover."""
        stream, appends = self._stream, list[tuple[int, op.AppendAt]]()
        if stream.outage() or not stream.takes_copies:
            return appends, 0
        for position, (_, _, body) in enumerate(messages):
            try:
                runs = _read_runs(body)
            except (BrokerError, DecodeError, RecursionError):
                return appends, position
            for run in runs:
                batch = batch_of(run.messages, stream.key_header)
                appends.append((position, op.AppendAt(batch, run.offset, run.gap, run.time_ms)))
        return appends, len(messages)


def _read_runs(body: bytes) -> list[CopiedRun]:
    runs: list[CopiedRun] = _decode_runs(body)
    if sum(len(run.messages) for run in runs) > MAX_COPIED:
        raise InvalidRequestError(f"one publish may copy at most {MAX_COPIED} messages")
    for run in runs:
        require_well_formed(run.messages)
    return runs
