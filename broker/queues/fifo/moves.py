"""The moves and replays that take messages out of a queue, as part of its replicated state.

The queue's leader carries a move out, one *batch* at a time. The queue sets the batch aside and
numbers its messages. The destination remembers the numbers that it has stored, so any later leader
can ask how far the batch got. Only then do its messages leave, or return to their places.

A former leader may still be at work. So each operation names its leader's *epoch*, and once a newer
epoch has been seen, those of older ones are denied.
"""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from broker.queues.fifo import operations as op
from broker.queues.fifo.extraction import extract, restore
from broker.queues.fifo.holders import Holders
from broker.queues.fifo.runs import POSITION_BITS, MessageRun
from broker.queues.fifo.state import QueueState
from raft.machine import LEADER, ApplyContext

MAX_UNFINISHED = 16
FINISHED_KEPT = 16
MAX_REFUSALS = 100

NO_SUCH_MESSAGE = op.Denied("has no ready message at that position")
OTHER_MESSAGE = op.Denied("has another message at that position by now")
SUPERSEDED = op.Denied("has a newer leader for this move, or the move has ended")


class BatchPart(Struct, array_like=True):
    """The messages of a batch that go to one queue."""

    queue: str
    first_number: int  # They are numbered from here, in their order.
    ranges: list[op.IdSpan]

    @property
    def count(self) -> int:
        return sum(count for _, count in self.ranges)


class Move(Struct):
    """One move or replay, and how far it has got."""

    id: int
    request: op.StartMove
    started_ms: int
    ids: tuple[int, int]  # The lowest id that it may take, and the one after the highest.
    ready_at_start: int
    moved: int = 0
    refusals: dict[str, str] = {}  # By destination, why it gets no more messages.
    epoch: op.Epoch = (0, 0)
    batch: list[BatchPart] = []
    batch_group: int = 0  # A queue that is forced online has a new group, and may reuse numbers.
    is_cancelled: bool = False
    is_done: bool = False

    def report(self) -> op.MoveReport:
        counts = self.ready_at_start, self.moved, sum(part.count for part in self.batch)
        flags = self.is_cancelled, self.is_done
        destination, refusals = self.request.destination, dict(self.refusals)
        return op.MoveReport(self.id, destination, self.started_ms, *counts, refusals, *flags)


class MovesState(Struct):
    """A queue's moves, oldest first, as a snapshot stores them."""

    by_id: dict[int, Move] = {}
    last_id: int = 0
    next_number: int = 1
    # When the first move began. It tells this queue from one of another cluster that had the same
    # group, and whose numbers a stream has brought along in a backup.
    since_ms: int = 0


class Moves:
    """Applies the operations of moves. A batch waits in a holder that belongs to no node."""

    def __init__(self, stored: MovesState, state: QueueState, holders: Holders) -> None:
        self.stored, self._state, self._holders = stored, state, holders
        self.has_unfinished = any(self.runnable())

    def runnable(self) -> Iterator[Move]:
        """The oldest unfinished move to each destination. Two at once would mix up the order."""
        destinations: set[str | None] = set()
        for move in self.stored.by_id.values():
            if not (move.is_done or move.request.destination in destinations):
                destinations.add(move.request.destination)
                yield move

    def apply(self, context: ApplyContext, operation: op.MoveOperation) -> op.Notice | None:
        result = self._apply(context, operation)
        self.has_unfinished = any(self.runnable())
        return result

    def _apply(self, context: ApplyContext, operation: op.MoveOperation) -> op.Notice | None:
        match operation:
            case op.StartMove():
                return self._start(context, operation)
            case op.RemoveMessage():
                return self._remove(operation.position)
            case op.CancelMove():
                if (move := self.stored.by_id.get(operation.move)) and not move.is_done:
                    move.is_cancelled, move.is_done = True, not move.batch
                return self._reports()
            case op.DescribeMoves():
                return self._reports()
        move = self.stored.by_id.get(operation.move)
        if move is None or move.is_done or operation.epoch < move.epoch:
            return SUPERSEDED
        move.epoch, self._state.last_used_ms = operation.epoch, context.time_ms
        if isinstance(operation, op.TakeMoveBatch):
            self._take(move, operation)
        elif isinstance(operation, op.FinishMoveBatch):
            self._finish(move, operation)
        return None

    def _reports(self) -> op.MoveReports:
        reports = [move.report() for move in self.stored.by_id.values()]
        return op.MoveReports(reports, self._state.ready.count)

    # An operator's requests

    def _start(self, context: ApplyContext, request: op.StartMove) -> op.Notice:
        stored = self.stored
        finished = [move.id for move in stored.by_id.values() if move.is_done]
        if len(stored.by_id) - len(finished) >= MAX_UNFINISHED:
            return op.Denied(f"has {MAX_UNFINISHED} unfinished moves already")
        # Later messages stay, or a replayed message that dies again would circle for ever.
        ids = 0, (context.index + 1) << POSITION_BITS
        if request.position:
            if isinstance(run := self._find(request.position), op.Denied):
                return run
            ids = run.first, run.first + 1
        for each in finished[:-FINISHED_KEPT]:
            del stored.by_id[each]
        stored.last_id += 1
        stored.since_ms = stored.since_ms or context.time_ms
        ready = self._state.ready.count
        stored.by_id[stored.last_id] = Move(stored.last_id, request, context.time_ms, ids, ready)
        return self._reports()

    def _find(self, position: op.MessagePosition) -> MessageRun | op.Denied:
        """A run that starts with the message."""
        state = self._state
        run = next(state.ready.in_order(not state.rules.is_classic, position.offset), None)
        if run is None:
            return NO_SUCH_MESSAGE
        return run if position.message_id in (None, run.first) else OTHER_MESSAGE

    def _remove(self, position: op.MessagePosition) -> op.Denied | None:
        if isinstance(run := self._find(position), op.Denied):
            return run
        extract(self._state.ready, None if run.returns else run.priority, [(run.first, 1)])
        return None

    # The leader's steps

    def _take(self, move: Move, take: op.TakeMoveBatch) -> None:
        """Set aside those of the messages that no consumer has taken meanwhile."""
        if move.batch:
            return
        names = [name for name, spans in take.parts.items() for _ in spans]
        wanted = [span for spans in take.parts.values() for span in spans]
        parts: dict[str, BatchPart] = {}
        for name, runs in zip(names, extract(self._state.ready, take.lane, wanted), strict=True):
            for run in runs:
                self._holders.ensure(LEADER, move.id).hold(run)
                self._holders.count_unacked(run, 1)
                parts.setdefault(name, BatchPart(name, 0, [])).ranges.append((run.first, run.count))
        move.batch, move.batch_group = [*parts.values()], take.epoch[0]
        for part in move.batch:
            part.first_number = self.stored.next_number
            self.stored.next_number += part.count

    def _finish(self, move: Move, finish: op.FinishMoveBatch) -> None:
        if [part.first_number for part in move.batch] != [*finish.stored]:
            return  # It is about an earlier batch.
        refused = [run for part in move.batch for run in self._release(move, part, finish.stored)]
        restore(self._state.ready, refused, self._state.rules.is_classic)
        move.moved += sum(finish.stored.values())
        move.batch = []
        move.refusals.update(islice(finish.refusals.items(), MAX_REFUSALS - len(move.refusals)))
        # A queue that has refused a message must get no later one, whoever leads by then.
        is_refusal_lost = bool(refused) and not finish.refusals.keys() <= move.refusals.keys()
        is_refused = is_refusal_lost or move.request.destination in move.refusals
        is_complete = finish.is_last or move.moved >= move.request.count
        move.is_done = is_complete or is_refused or move.is_cancelled

    def _release(self, move: Move, part: BatchPart, stored: dict[int, int]) -> Iterator[MessageRun]:
        """Drop the messages that the destination has stored, and yield the others."""
        holder, left = self._holders.by_key[LEADER, move.id], stored[part.first_number]
        for first, count in part.ranges:
            run = holder.remove_messages(first, count)
            assert run is not None
            self._holders.count_unacked(run, -1)
            if left < count:
                run.split_off(left)
                yield run
            left = max(0, left - count)
        self._holders.drop_if_unused(holder)
