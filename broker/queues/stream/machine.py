"""A stream's replicated state: offsets, segments, retention, and its producers and consumers."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any, TypeVar, assert_never

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from broker.model.actor import CLUSTER
from broker.model.restore_mark import ANOTHER_SOURCE, RestoreMark
from broker.queues.stream import operations as op
from broker.queues.stream.groups import ConsumerGroup, Member
from broker.queues.stream.index import NO_EFFECT, OffsetIndex
from broker.queues.stream.rules import StreamRules, offset_base
from raft.machine import ApplyContext, EntryReader
from storage.ranges import IndexRanges

# The limit on positions, on stored offsets and on producers. Beyond it, the one that was written
# longest ago is forgotten.
MAX_NAMES = 10_000
ID_BYTES = 8

T = TypeVar("T")


class ProducerState(Struct, array_like=True, gc=False):
    """The latest claim on a producer's name, and the highest id stored under it."""

    claim: int
    sequence: int | None = None  # The highest id that was stored.


class StreamState(Struct):
    """Everything that a stream's replicas agree on, as it is written to a snapshot."""

    rules: StreamRules = StreamRules()
    metadata_index: int = 0  # Of the rules; 0 until the first leader has set them.
    index: OffsetIndex = field(default_factory=OffsetIndex)
    compacted_offset: int = 0
    positions: dict[str, int] = {}
    consumers: dict[str, dict[int, bool]] = {}  # By node and number: whether it is exclusive.
    is_closed: bool = False
    producers: dict[str, ProducerState] = {}
    claims: int = 0
    offsets: dict[str, int] = {}
    groups: dict[str, ConsumerGroup] = {}
    copied_offset: int = 0  # The next offset as the last `AppendAt` left it.
    restore: RestoreMark | None = None
    fingerprint: bytes = b""  # Of the source of that restore. Only its client reads it.


def _remember(names: dict[str, T], name: str, value: T) -> None:
    names.pop(name, None)
    names[name] = value
    if len(names) > MAX_NAMES:
        del names[next(iter(names))]


class StreamMachine:
    """Applies a stream's operations: appends, retention, de-duplication and subscriptions."""

    def __init__(self) -> None:
        self.state = StreamState()
        self.closed_by = CLUSTER  # The leader deletes a closed stream in this name.

    def apply(self, context: ApplyContext, operation: op.Operation) -> op.Notice | None:
        state = self.state
        if state.is_closed:
            return op.Closed()
        state.index.enter(context.index)
        match operation:
            case op.Append(batch):
                state.index.append(batch.unpack_sizes(), context.time_ms, state.rules.segment_bytes)
            case op.AppendDeduplicated():
                return self._append_deduplicated(context, operation)
            case op.AppendAt():
                return self._append_at(context, operation)
            case op.BeginRestore():
                return self._begin_restore(operation)
            case op.AdvanceRestore(mark, fingerprint):
                return self._advance_restore(mark, fingerprint)
            case op.RestoreNames():
                self._restore_names(operation)
            case op.ClaimProducerName(name):
                state.claims += 1
                _remember(
                    state.producers, name, ProducerState(state.claims, self._sequence_of(name))
                )
                return op.NumberResult(state.claims)
            case op.QuerySequence(name):
                return op.NumberResult(self._sequence_of(name))
            case op.StoreOffset(name, offset):
                _remember(state.offsets, name, offset)
            case op.QueryOffset(name):
                return op.NumberResult(state.offsets.get(name))
            case op.ResolveOffset(start):
                return self.resolve(start, context.time_ms)
            case op.ConsumerStopped(consumer, name):
                if group := state.groups.get(name):
                    group.on_stopped(context, (context.node, consumer))
            case op.Subscribe():
                return self._subscribe(context, operation)
            case op.Unsubscribe():
                self._unsubscribe(context, operation)
            case op.StorePosition(name, offset):
                _remember(state.positions, name, offset)
            case op.Rewrite():
                state.index.rewrite(operation)
            case op.Compacted(end_offset):
                state.compacted_offset = max(state.compacted_offset, end_offset)
            case op.Configure():
                self._configure(operation)
            case op.Describe():
                return self._describe()
            case op.Close():
                return self._close(operation)
            case op.Tick():
                pass
            case _:
                assert_never(operation)
        return None

    def _configure(self, operation: op.Configure) -> None:
        state = self.state
        if operation.metadata_index >= state.metadata_index:
            dialect = (state.rules if state.metadata_index else operation.rules).dialect
            state.rules = replace(operation.rules, dialect=dialect)
            state.metadata_index = operation.metadata_index

    def _describe(self) -> op.Description:
        index, dialect = self.state.index, self.state.rules.dialect
        ends = index.next_offset, index.entry, index.first_offset, index.last_batch_offset
        return op.Description(index.count, self.consumer_count, dialect, *ends)

    def _close(self, operation: op.Close) -> op.Notice:
        if operation.if_unused and self.state.consumers:
            return op.Denied("in use")
        if operation.if_empty and self.state.index.count:
            return op.Denied("not empty")
        self.state.is_closed, self.closed_by = True, operation.actor or CLUSTER
        return self._describe()

    # Named producers

    def _sequence_of(self, name: str) -> int | None:
        producer = self.state.producers.get(name)
        return producer.sequence if producer else None

    def _append_deduplicated(
        self, context: ApplyContext, operation: op.AppendDeduplicated
    ) -> op.Denied | None:
        state, batch = self.state, operation.batch
        producer = state.producers.get(operation.producer) or ProducerState(operation.claim)
        if operation.claim < producer.claim:
            state.index.note_repeats(batch.count)
            return op.Denied("has a newer producer of this name")

        def id_at(position: int) -> int:
            return int.from_bytes(operation.ids[ID_BYTES * position : ID_BYTES * (position + 1)])

        sequence = -1 if producer.sequence is None else producer.sequence
        repeats = bisect_right(range(batch.count), sequence, key=id_at)
        state.index.note_repeats(repeats)
        if sizes := batch.unpack_sizes()[repeats:]:
            state.index.append(sizes, context.time_ms, state.rules.segment_bytes)
            newest = ProducerState(operation.claim, id_at(batch.count - 1))
            _remember(state.producers, operation.producer, newest)
        return None

    # Copies of another stream

    def _append_at(self, context: ApplyContext, append: op.AppendAt) -> op.Denied | None:
        state, index = self.state, self.state.index
        offset = append.offset - offset_base(state.rules.dialect)
        refusal = self._copy_refusal(offset + append.skip, append.gap, append.batch.count)
        if refusal or offset + append.batch.count <= index.next_offset:
            index.note_repeats(NO_EFFECT)
            return refusal
        index.note_repeats(0)
        start = max(append.skip, index.next_offset - offset)
        index.next_offset = offset + start
        if sizes := append.batch.unpack_sizes()[start:]:
            # Seeks search the blocks by time, so their times must not fall.
            time_ms = max(index.newest_ms, append.stored_ms(context.time_ms))
            index.append(sizes, time_ms, state.rules.segment_bytes)
        state.copied_offset = index.next_offset
        return None

    def _copy_refusal(self, offset: int, gap: int, count: int) -> op.Denied | None:
        """Refuse whenever a message could be mistaken for a repeat, and so be lost."""
        state = self.state
        if state.index.next_offset != state.copied_offset:
            return op.Denied("holds messages that were published to it")
        if offset - gap > state.copied_offset:
            return op.Denied("lacks the messages that come before these")
        if offset < 0 and count:
            return op.Denied("has no offset 0, since its dialect is lavinmq")
        return None

    def _begin_restore(self, begin: op.BeginRestore) -> op.Notice:
        state = self.state
        if state.restore and state.restore.source == begin.source:
            return op.RestoreBegun(state.restore.position, state.copied_offset, state.fingerprint)
        if state.index.next_offset:
            return op.Denied("already holds messages, whose offsets are taken")
        if not begin.is_trial:
            state.restore, state.fingerprint = RestoreMark(begin.source), b""
        return op.RestoreBegun(0, 0)

    def _advance_restore(self, mark: RestoreMark, fingerprint: bytes) -> op.Notice:
        state = self.state
        if state.restore is None or state.restore.source != mark.source:
            return op.Denied(ANOTHER_SOURCE)
        state.restore = RestoreMark(mark.source, max(mark.position, state.restore.position))
        state.fingerprint = fingerprint or state.fingerprint
        return op.NumberResult(state.restore.position)

    def _restore_names(self, names: op.RestoreNames) -> None:
        """A client that has got further meanwhile keeps what it has stored."""
        state, base = self.state, offset_base(self.state.rules.dialect)
        for name, offset in names.positions.items():
            _remember(state.positions, name, max(offset - base, state.positions.get(name, 0)))
        for name, offset in names.offsets.items():
            _remember(state.offsets, name, max(offset, state.offsets.get(name, 0)))
        for name, sequence in names.sequences.items():
            producer = state.producers.get(name) or ProducerState(claim=0)
            producer.sequence = max(sequence, producer.sequence or 0)
            _remember(state.producers, name, producer)

    # Retention

    def finish_entry(self, context: ApplyContext) -> None:
        index = self.state.index
        index.leave()
        if index.closed and (expired := self.expired_segments(self.state.rules, context.time_ms)):
            index.drop_oldest(expired)

    def expired_segments(self, rules: StreamRules, now_ms: int) -> int:
        """A segment goes if it is too old, or if the stream reaches a limit without it."""
        index = self.state.index
        count, size_bytes = index.count, index.size_bytes
        for kept_from, segment in enumerate(index.closed):
            count, size_bytes = count - segment.count, size_bytes - segment.size_bytes
            if not (
                (rules.max_length is not None and count >= rules.max_length)
                or (rules.max_length_bytes is not None and size_bytes >= rules.max_length_bytes)
                or (rules.max_age_ms is not None and now_ms - segment.newest_ms >= rules.max_age_ms)
            ):
                return kept_from
        return len(index.closed)

    def next_deadline_ms(self) -> int | None:
        """When the oldest segment expires."""
        max_age_ms, closed = self.state.rules.max_age_ms, self.state.index.closed
        return closed[0].newest_ms + max_age_ms if closed and max_age_ms is not None else None

    @property
    def needs_compaction(self) -> bool:
        state, closed = self.state, self.state.index.closed
        is_dirty = bool(closed) and closed[-1].end_offset > state.compacted_offset
        return state.rules.is_compacted and is_dirty and not state.is_closed

    # Consumers

    @property
    def consumer_count(self) -> int:
        return sum(map(len, self.state.consumers.values()))

    def _subscribe(self, context: ApplyContext, operation: op.Subscribe) -> op.Notice:
        consumers, name = self.state.consumers, operation.tracked_as
        # An exclusive consumer is the only one.
        is_taken = self.consumer_count == 1 and any(
            True in own.values() for own in consumers.values()
        )
        if is_taken or (operation.exclusive and consumers):
            return op.Denied("in exclusive use")
        consumers.setdefault(context.node, {})[operation.consumer] = operation.exclusive
        start = operation.start
        if name is not None and name in self.state.positions:
            start = op.StartPoint(op.StartKind.OFFSET, self.state.positions[name])
        position = self.resolve(start, context.time_ms)
        if name is not None and not position.not_before_ms:
            _remember(self.state.positions, name, position.offset)
        if membership := operation.membership:
            fresh = ConsumerGroup(membership.partition)
            group = self.state.groups.setdefault(membership.group, fresh)
            group.join(context, (context.node, operation.consumer))
        return position

    def resolve(self, start: op.StartPoint, now_ms: int) -> op.Position:
        """Turn a start point into a position. An offset out of range means the nearer end."""
        index, number = self.state.index, start.number
        if start.origin in (op.StartKind.TIME_MS, op.StartKind.AGE_MS):
            time_ms = number if start.origin is op.StartKind.TIME_MS else max(0, now_ms - number)
            if block := index.block_since(time_ms):
                return op.Position(block.first_offset, time_ms, index.entry)
            return op.Position(index.next_offset, 0, index.entry)
        offset = {
            op.StartKind.FIRST: 0,
            op.StartKind.NEXT: index.next_offset,
            op.StartKind.LAST_BATCH: index.last_batch_offset,
            op.StartKind.LAST_SEGMENT: index.active_offset,
            op.StartKind.OFFSET: number,
            op.StartKind.BEFORE_END: index.next_offset - number,
        }[start.origin]
        return op.Position(max(index.first_offset, min(offset, index.next_offset)), 0, index.entry)

    def _unsubscribe(self, context: ApplyContext, operation: op.Unsubscribe) -> None:
        of_node = self.state.consumers.get(context.node, {})
        of_node.pop(operation.consumer, None)
        if not of_node:
            self.state.consumers.pop(context.node, None)
        if operation.group in self.state.groups:
            self._leave(context, operation.group, [(context.node, operation.consumer)])

    def _leave(self, context: ApplyContext, name: str, leaving: list[Member]) -> None:
        group = self.state.groups[name]
        group.leave(context, leaving)
        if not group.members:
            del self.state.groups[name]

    def dependents(self) -> Iterable[str]:
        return self.state.consumers

    def abandon(self, context: ApplyContext, node: str) -> None:
        if self.state.consumers.pop(node, None):
            context.tell(node, op.ConsumersDropped())
        for name, group in list(self.state.groups.items()):
            self._leave(context, name, [member for member in group.members if member[0] == node])

    # Statistics and snapshots

    def attach_bodies(self, body: Any, read: EntryReader, node: str) -> Any:
        return body

    def figures(self) -> dict[str, int]:
        state, index = self.state, self.state.index
        base = offset_base(state.rules.dialect)
        return {
            "messages": index.count,
            "messages_ready": index.count,
            "messages_unacknowledged": 0,
            "message_bytes": index.size_bytes,
            "total_published": index.next_offset,
            "consumers": self.consumer_count,
            "tracked_consumers": len(state.positions),
            "segments": len(index.closed) + bool(index.active),
            "max_segment_bytes": state.rules.segment_bytes,
            "active_segment_bytes": index.active_bytes,
            "first_offset": base + index.first_offset,
            "active_segment_offset": base + index.active_offset,
            "next_offset": base + index.next_offset,
            "committed_offset": base + index.next_offset - 1,
        }

    def snapshot(self) -> tuple[bytes, IndexRanges]:
        return msgpack.encode(self.state), self.state.index.live_entries()

    def restore(self, state: bytes) -> None:
        self.state = msgpack.decode(state, type=StreamState)
