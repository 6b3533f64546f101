"""The messages that no consumer holds, and what limits and time do to them."""

from heapq import heapify, heappop, heappush

from msgspec import Struct, field

from broker.queues.fifo.backlog import Backlog, RunSource
from broker.queues.fifo.delay_index import DelayIndex
from broker.queues.fifo.forwarding_backlogs import ForwardingBacklogs
from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.rules import QueueRules
from broker.queues.fifo.runs import MessageRun

RUNS_PER_ENTRY = 2000  # More is left to the next entry, so that no apply stalls the node.
MAX_DUE = 2000  # While this many wait to be forwarded, the rest stay packed in the delay index.
UNLIMITED = 1 << 62


class MessageCounters(Struct, array_like=True):
    """Counts what has happened to a queue's messages since it was created."""

    published: int = 0
    delivered: int = 0
    redelivered: int = 0
    acknowledged: int = 0
    deduplicated: int = 0
    dead_lettered: int = 0


class DelayedRetries(Struct, array_like=True, dict=True):
    """Holds requeued messages until their retry delay is over."""

    heap: list[tuple[int, int, MessageRun]] = []  # By the time when each is due, then by id.
    count: int = 0
    body_bytes: int = 0
    transient_count = transient_bytes = 0  # They are not stored: see `recount`.

    def push(self, run: MessageRun, due_ms: int) -> None:
        heappush(self.heap, (due_ms, run.first, run))
        self._count(run, 1)

    def pop(self) -> MessageRun:
        run = heappop(self.heap)[2]
        self._count(run, -1)
        return run

    def _count(self, run: MessageRun, step: int) -> None:
        self.count += step * run.count
        self.body_bytes += step * run.body_bytes
        if not run.persistent:
            self.transient_count += step * run.count
            self.transient_bytes += step * run.body_bytes

    def recount(self) -> None:
        self.count = self.body_bytes = self.transient_count = self.transient_bytes = 0
        for _, _, run in self.heap:
            self._count(run, 1)

    def drop_transient(self) -> None:
        self.heap = [item for item in self.heap if item[2].persistent]
        heapify(self.heap)
        self.recount()


class QueueState(Struct):
    """Keeps a queue's rules and waiting messages, and applies limits and time to them."""

    rules: QueueRules = QueueRules()
    rules_index: int = 0
    ready: Backlog = field(default_factory=Backlog)
    retries: DelayedRetries = field(default_factory=DelayedRetries)
    delay_index: DelayIndex = field(default_factory=DelayIndex, name="timetable")
    dead: Backlog = field(default_factory=Backlog)  # All that the leader has to forward.
    forwarding_count: int = 0  # Dead letters that a leader has taken, and not settled yet.
    forwarding_bytes: int = 0
    totals: MessageCounters = field(default_factory=MessageCounters)
    last_used_ms: int = 0
    is_closed: bool = False

    def dead_letter(self, run: MessageRun, death: DeadLetterReason) -> None:
        if self.rules.dead_letter_exchange is not None:
            self.totals.dead_lettered += run.count
            self.dead.push_dead_letters(run, death)

    def count_forwarding(self, run: MessageRun, step: int) -> None:
        self.forwarding_count += step * run.count
        self.forwarding_bytes += step * run.body_bytes

    def take_back(self, run: MessageRun, has_failed: bool, now_ms: int) -> None:
        rules = self.rules
        if run.death is not None:  # It may or may not have been forwarded.
            self.count_forwarding(run, -1)
            if rules.dead_letter_at_least_once:
                self.dead.give_back(run, in_original_order=False)
            return
        run.returns += 1
        run.failures += has_failed
        if rules.delivery_limit is not None and run.failures > rules.delivery_limit:
            self.dead_letter(run, DeadLetterReason.DELIVERY_LIMIT)
        elif rules.retry and (delay_ms := rules.retry.delay_ms(has_failed, run.failures)):
            self.retries.push(run, now_ms + delay_ms)
        else:
            self.ready.give_back(run, in_original_order=rules.is_classic)

    # Length limits

    def _free_capacity(self) -> tuple[int, int]:
        """Return the capacity left in messages and in bytes, which is negative over the limit."""
        rules, ready, retries = self.rules, self.ready, self.retries
        max_length = UNLIMITED if rules.max_length is None else rules.max_length
        max_bytes = UNLIMITED if rules.max_length_bytes is None else rules.max_length_bytes
        return (
            max_length - ready.count - retries.count,
            max_bytes - ready.body_bytes - retries.body_bytes,
        )

    def count_fitting(self, run: MessageRun, backlogs: ForwardingBacklogs) -> int:
        count, size_bytes = self._free_capacity()
        if self.rules.dead_letter_at_least_once:  # Or stuck dead letters would be unbounded.
            count -= self.dead.count + self.forwarding_count + backlogs.count
            size_bytes -= self.dead.body_bytes + self.forwarding_bytes + backlogs.size_bytes
        return run.count_within(max(0, count), size_bytes)

    def _must_drop_head(self) -> bool:
        return (
            self.ready.count > 0
            and self.rules.overflow == "drop-head"
            and min(self._free_capacity()) < 0
        )

    def drop_overflow(self) -> None:
        ready = self.ready
        for _ in range(RUNS_PER_ENTRY):
            if not self._must_drop_head():
                return
            room, room_bytes = self._free_capacity()
            source = ready.lowest_priority()
            assert source.head is not None
            too_big = source.head.count_within(UNLIMITED, -room_bytes - 1) + 1
            count = max(-room, too_big if room_bytes < 0 else 0)
            self.dead_letter(ready.take(source, count), DeadLetterReason.MAXLEN)

    # Time

    def _first_to_expire(self) -> tuple[int, RunSource] | None:
        first: tuple[int, RunSource] | None = None
        queue_ttl_ms = self.rules.message_ttl_ms
        for source in self.ready.sources():
            head = source.head
            if head is None or (head.ttl_ms is None and queue_ttl_ms is None):
                continue
            deadline_ms = head.deadline_ms(queue_ttl_ms)
            if deadline_ms is not None and (first is None or deadline_ms < first[0]):
                first = deadline_ms, source
        return first

    def next_live(self, now_ms: int) -> RunSource | None:
        """Where the next message to deliver is, after removing expired ones from the front."""
        ready = self.ready
        for _ in range(RUNS_PER_ENTRY):
            if not ready.count:
                return None
            first = self._first_to_expire()
            if first is None or first[0] >= now_ms:
                return ready.front(returns_go_first=not self.rules.is_classic)
            self.dead_letter(ready.take(first[1], UNLIMITED), DeadLetterReason.EXPIRED)
        return None

    def release_due(self, now_ms: int) -> None:
        """Make ready the retries that are due, and pass due delayed messages on for forwarding."""
        heap = self.retries.heap
        for _ in range(RUNS_PER_ENTRY):
            if not heap or heap[0][0] > now_ms:
                break
            self.ready.give_back(self.retries.pop(), in_original_order=self.rules.is_classic)
        while (due_ms := self._next_delayed_due_ms()) is not None and due_ms <= now_ms:
            for run in self.delay_index.take_due(now_ms):
                self.dead.push(run)

    def _next_delayed_due_ms(self) -> int | None:
        return self.delay_index.next_due_ms if self.dead.count < MAX_DUE else None

    def deadlines_ms(self) -> list[int]:
        deadlines = []
        if self.ready.count:
            if first := self._first_to_expire():
                deadlines.append(first[0] + 1)
            if self._must_drop_head():
                deadlines.append(0)
        if self.retries.count:
            deadlines.append(self.retries.heap[0][0])
        if self.delay_index.count and (due_ms := self._next_delayed_due_ms()) is not None:
            deadlines.append(due_ms)
        return deadlines
