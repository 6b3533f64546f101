"""The replicated state of one queue. It reads nothing but its own state and each entry."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct, field, msgpack
from msgspec.structs import asdict, replace

from broker.queues import operations as op
from broker.queues.backlog import Backlog, Source
from broker.queues.bodies import BodyCache
from broker.queues.holders import Holder, Holders, HoldersState
from broker.queues.operations import Death, Outcome
from broker.queues.rules import Rules
from broker.queues.runs import POSITION_BITS, Run
from raft.machine import Context, EntryReader
from storage.ranges import IndexRanges

SHED_RUNS_PER_ENTRY = 2000  # More is left to the next entry, so that no apply stalls the node.
DEAD_LETTER_BATCH = 1000
DEAD_LETTER_BATCH_BYTES = 1 << 20
UNLIMITED = 1 << 62


class Totals(Struct, array_like=True):
    published: int = 0
    delivered: int = 0
    redelivered: int = 0
    acknowledged: int = 0


class QueueState(Struct):
    rules: Rules = Rules()
    rules_index: int = 0
    ready: Backlog = field(default_factory=Backlog)
    dead: Backlog = field(default_factory=Backlog)
    holders: HoldersState = field(default_factory=HoldersState)
    totals: Totals = field(default_factory=Totals)
    last_used_ms: int = 0
    is_closed: bool = False


class QueueMachine:
    def __init__(self, bodies: BodyCache) -> None:
        self._bodies, self._cache_key = bodies, object()
        self._position = 0  # Of the next message in the entry being applied.
        self._adopt(QueueState())

    def _adopt(self, state: QueueState) -> None:
        self.state = state
        self.holders = Holders(state.holders)
        state.holders = HoldersState()

    def apply(self, context: Context, operation: op.Operation) -> op.Notice | None:
        if self.state.is_closed:
            return op.Closed()
        return _HANDLERS[type(operation)](self, context, operation)

    def conclude(self, context: Context) -> None:
        """Checkout follows every entry, so replicas agree however entries were grouped."""
        self._position = 0
        state = self.state
        if state.is_closed:
            return
        if state.ready.count:
            self._dispatch(context)
            self._shed_excess()
        if state.rules.expires_ms is not None:
            lapse_ms = self._lapse_ms()
            state.is_closed = lapse_ms is not None and context.time_ms >= lapse_ms

    # Arriving

    def _enqueue(self, context: Context, enqueue: op.Enqueue) -> op.Overflowed | None:
        state, rules = self.state, self.state.rules
        run = Run(
            context.index << POSITION_BITS | self._position,
            enqueue.sizes,
            enqueue.overhead_bytes,
            context.time_ms,
            enqueue.ttl_ms,
            enqueue.persistent,
            rules.lane_of(enqueue.priority),
        )
        count = run.count
        self._position += count
        if rules.overflow == "drop-head":
            state.ready.push(run)
            state.totals.published += count
            return None
        self._dispatch(context)
        while run.count and (fitting := self._room_for(run)):
            state.ready.push(run.split_off(fitting))
            self._dispatch(context)  # Consumers may make room for the rest.
        accepted = count - run.count
        state.totals.published += accepted
        if run.count and rules.overflow == "reject-publish-dlx":
            self._kill(run, Death.MAXLEN)
        return op.Overflowed(accepted) if accepted < count else None

    def _room(self) -> tuple[int, int]:
        """In messages and in bytes, negative when over the limit."""
        rules, ready = self.state.rules, self.state.ready
        max_length = UNLIMITED if rules.max_length is None else rules.max_length
        max_bytes = UNLIMITED if rules.max_length_bytes is None else rules.max_length_bytes
        return max_length - ready.count, max_bytes - ready.body_bytes

    def _room_for(self, run: Run) -> int:
        count, size_bytes = self._room()
        if self.state.rules.dead_letter_at_least_once:  # Or stuck dead letters would be unbounded.
            count -= self.state.dead.count
            size_bytes -= self.state.dead.body_bytes
        return run.count_within(max(0, count), size_bytes)

    # Dying

    def _kill(self, run: Run, death: Death) -> None:
        if self.state.rules.dead_letter_exchange is not None:
            self.state.dead.bury(run, death)

    def _is_over_limit(self) -> bool:
        return self.state.rules.overflow == "drop-head" and min(self._room()) < 0

    def _shed_excess(self) -> None:
        ready = self.state.ready
        for _ in range(SHED_RUNS_PER_ENTRY):
            if not self._is_over_limit():
                return
            room, room_bytes = self._room()
            source = ready.least_valued()
            assert source.head is not None
            too_big = source.head.count_within(UNLIMITED, -room_bytes - 1) + 1
            count = max(-room, too_big if room_bytes < 0 else 0)
            self._kill(ready.take(source, count), Death.MAXLEN)

    def _first_to_expire(self) -> tuple[int, Source] | None:
        first: tuple[int, Source] | None = None
        for source, head in self.state.ready.heads():
            deadline_ms = head.deadline_ms(self.state.rules.message_ttl_ms)
            if deadline_ms is not None and (first is None or deadline_ms < first[0]):
                first = deadline_ms, source
        return first

    def _next_live(self, context: Context) -> Source | None:
        """Where the next message to deliver is, after removing expired ones from the front."""
        ready = self.state.ready
        for _ in range(SHED_RUNS_PER_ENTRY):
            if not ready.count:
                return None
            first = self._first_to_expire()
            if first is None or first[0] >= context.time_ms:
                return ready.front(returns_go_first=not self.state.rules.is_classic)
            self._kill(ready.take(first[1], UNLIMITED), Death.EXPIRED)
        return None

    def _lapse_ms(self) -> int | None:
        expires_ms = self.state.rules.expires_ms
        if expires_ms is None or self.holders.subscribers:
            return None
        return self.state.last_used_ms + expires_ms

    def next_deadline_ms(self) -> int | None:
        """When the machine next needs an entry, even if no client sends one."""
        deadlines = [self._lapse_ms()]
        if self.state.ready.count:
            first = self._first_to_expire()
            deadlines += [first[0] + 1 if first else None, 0 if self._is_over_limit() else None]
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    # Leaving

    def _eligible(self, holders: list[Holder]) -> list[Holder]:
        if not self.state.rules.single_active_consumer:
            return holders
        sole = self.holders.sole_consumer()
        return [holder for holder in holders if holder is sole]

    def _takers(self) -> list[Holder]:
        if not self.state.rules.single_active_consumer:
            return self.holders.first_line()
        sole = self.holders.sole_consumer()
        return [sole] if sole and sole.has_credit else []

    def _dispatch(self, context: Context) -> None:
        while self._next_live(context):
            takers = self._takers()
            if not takers:
                for holder in self._eligible([*self.holders.watching.values()]):
                    del self.holders.watching[holder.key]
                    context.tell(holder.node, op.Available(holder.number))
                return
            ready_count = self.state.ready.count
            share = -(-ready_count // len(takers))
            for holder in takers[:ready_count]:
                self._deliver(context, holder, share)
                if not self.state.ready.count:
                    return

    def _deliver(self, context: Context, holder: Holder, share: int) -> None:
        while share > 0 and holder.has_credit and (source := self._next_live(context)):
            count = min(share, holder.credit)
            delivery = self._check_out(self.state.ready, source, holder, count, holder.credit_bytes)
            share -= delivery.count
            holder.credit -= delivery.count
            holder.credit_bytes -= delivery.size_bytes
            context.tell(holder.node, delivery)
        self.holders.leave_line(holder)
        self.holders.line_up(holder)

    def _check_out(
        self, backlog: Backlog, source: Source, holder: Holder, max_count: int, max_bytes: int
    ) -> op.Delivery:
        """At least one message, however large."""
        head, totals = source.head, self.state.totals
        assert head is not None
        count = max(1, head.count_within(max_count, max_bytes, head.overhead_bytes))
        bytes_before = backlog.body_bytes
        run = backlog.take(source, count)
        holder.hold(run)
        if run.death is None:
            totals.delivered += count
            totals.redelivered += count if run.returns else 0
        size_bytes = bytes_before - backlog.body_bytes + count * run.overhead_bytes
        return op.Delivery(
            holder.number, run.first, count, size_bytes, run.returns, backlog.count, run.death
        )

    def _get(self, context: Context, get: op.Get) -> op.Delivery | None:
        self.state.last_used_ms = context.time_ms
        self._dispatch(context)
        self._shed_excess()
        if source := self._next_live(context):
            holder = self.holders.ensure(context.node, get.holder)
            return self._check_out(self.state.ready, source, holder, 1, 0)
        return None

    def _take_dead_letters(self, context: Context, take: op.TakeDeadLetters) -> op.DeadLetters:
        dead, deliveries = self.state.dead, []
        count, size_bytes = DEAD_LETTER_BATCH, DEAD_LETTER_BATCH_BYTES
        while dead.count and count > 0 and size_bytes > 0:
            holder = self.holders.ensure(context.node, take.holder)
            deliveries.append(self._check_out(dead, dead.front(), holder, count, size_bytes))
            count -= deliveries[-1].count
            size_bytes -= deliveries[-1].size_bytes
        return op.DeadLetters(deliveries)

    # Consumers

    def _subscribe(self, context: Context, subscribe: op.Subscribe) -> op.Denied | None:
        other = next(iter(self.holders.subscribers.values()), None)
        if other and (other.exclusive or subscribe.exclusive):
            return op.Denied("in exclusive use")
        self.holders.subscribe(
            Holder(context.node, subscribe.holder, True, subscribe.priority, subscribe.exclusive)
        )
        if self.state.rules.single_active_consumer:
            self.holders.sole_consumer()
        return None

    def _credit(self, context: Context, credit: op.Credit) -> None:
        holders = self.holders
        holder = holders.subscribers.get((context.node, credit.holder))
        if holder is None:
            return
        holder.credit += credit.messages
        holder.credit_bytes += credit.size_bytes
        if credit.at_once:
            if self._eligible([holder]):
                self._deliver(context, holder, credit.messages)
            holder.credit = 0
            holders.leave_line(holder)
            holders.watching[holder.key] = holder
        else:
            holders.watching.pop(holder.key, None)
            holders.line_up(holder)

    def _settle(self, context: Context, settle: op.Settle) -> None:
        holder = self.holders.by_key.get((context.node, settle.holder))
        if holder is None:  # It was given up on, and its messages are no longer its to settle.
            return
        for first, count in settle.ranges:
            run = holder.let_go(first, count)
            if run is None:
                continue
            if settle.outcome is Outcome.REQUEUE:
                self._take_back(run)
            elif settle.outcome is Outcome.REJECT:
                self._kill(run, Death.REJECTED)
            elif run.death is None:
                self.state.totals.acknowledged += count
        self.holders.drop_if_spent(holder)

    def _take_back(self, run: Run) -> None:
        rules = self.state.rules
        if run.death is not None:  # It may or may not have been forwarded.
            if rules.dead_letter_at_least_once:
                self.state.dead.give_back(run, to_its_place=False)
            return
        run.returns += 1
        if rules.delivery_limit is not None and run.returns > rules.delivery_limit:
            self._kill(run, Death.DELIVERY_LIMIT)
        else:
            self.state.ready.give_back(run, to_its_place=rules.is_classic)

    def _cancel(self, context: Context, cancel: op.Cancel) -> None:
        if holder := self.holders.by_key.get((context.node, cancel.holder)):
            self._unsubscribe(context, holder)
            self.holders.drop_if_spent(holder)

    def _unsubscribe(self, context: Context, holder: Holder) -> None:
        if holder.is_subscribed:
            self.holders.unsubscribe(holder)
            self.state.last_used_ms = context.time_ms
            self.state.is_closed |= self.state.rules.auto_delete and not self.holders.subscribers

    def _release(self, context: Context, release: op.Release) -> None:
        if holder := self.holders.by_key.get((context.node, release.holder)):
            self._dismiss(context, holder)

    def _dismiss(self, context: Context, holder: Holder) -> None:
        self._unsubscribe(context, holder)
        del self.holders.by_key[holder.key]
        for run in holder.runs():
            self._take_back(run)

    def dependents(self) -> Iterable[str]:
        return self.holders.nodes()

    def abandon(self, context: Context, node: str) -> None:
        if holders := [holder for holder in self.holders.by_key.values() if holder.node == node]:
            for holder in holders:
                self._dismiss(context, holder)
            context.tell(node, op.Revoked())

    # The queue as a whole

    def _counts(self, context: Context) -> op.Counts:
        self.state.last_used_ms = context.time_ms
        self._dispatch(context)
        self._shed_excess()
        return op.Counts(self.state.ready.count, len(self.holders.subscribers))

    def _count(self, context: Context, _: op.Count) -> op.Counts:
        return self._counts(context)

    def _purge(self, context: Context, _: op.Purge) -> op.Counts:
        counts = self._counts(context)
        self.state.ready, self.state.dead = Backlog(), Backlog()
        return counts

    def _close(self, context: Context, close: op.Close) -> op.Counts | op.Denied:
        counts = self._counts(context)
        if close.if_unused and counts.consumers:
            return op.Denied("in use")
        if close.if_empty and counts.messages:
            return op.Denied("not empty")
        self.state.is_closed = True
        return counts

    def _configure(self, context: Context, configure: op.Configure) -> None:
        state = self.state
        if configure.metadata_index >= state.rules_index:
            if configure.rules.expires_ms != state.rules.expires_ms:
                state.last_used_ms = context.time_ms
            state.rules, state.rules_index = configure.rules, configure.metadata_index

    def _drop_transient(self, context: Context, _: op.DropTransient) -> None:
        for node in self.dependents():
            self.abandon(context, node)
        self.state.ready.drop_transient()

    def _tick(self, context: Context, _: op.Tick) -> None:
        """Time has passed, and `conclude` acts on it."""

    # For the host

    def attach(self, body: op.Notice, read: EntryReader, node: str) -> op.Notice:
        if isinstance(body, op.Delivery):
            return self._with_messages(body, read, node)
        if isinstance(body, op.DeadLetters):
            return op.DeadLetters([self._with_messages(d, read, node) for d in body.deliveries])
        return body

    def _with_messages(self, delivery: op.Delivery, read: EntryReader, node: str) -> op.Delivery:
        """A delivery that has been taken back meanwhile goes out empty."""
        if (node, delivery.holder) not in self.holders.by_key:
            return delivery
        messages = self._bodies.messages(self._cache_key, read, delivery.first, delivery.count)
        return replace(delivery, messages=messages)

    def figures(self) -> dict[str, int]:
        """Named as in the HTTP API."""
        ready, dead, totals = self.state.ready, self.state.dead, self.state.totals
        held = [run for holder in self.holders.by_key.values() for run in holder.runs()]
        unacked = [run for run in held if run.death is None]
        unacked_count = sum(run.count for run in unacked)
        unacked_bytes = sum(run.body_bytes for run in unacked)
        return {
            "messages": ready.count + unacked_count,
            "messages_ready": ready.count,
            "messages_unacknowledged": unacked_count,
            "messages_dlx": dead.count + sum(run.count for run in held) - unacked_count,
            "message_bytes": ready.body_bytes + unacked_bytes,
            "message_bytes_ready": ready.body_bytes,
            "message_bytes_unacknowledged": unacked_bytes,
            "consumers": len(self.holders.subscribers),
            **{f"total_{name}": total for name, total in asdict(totals).items()},
        }

    def snapshot(self) -> tuple[bytes, IndexRanges]:
        state = replace(self.state, holders=self.holders.state())
        entries = state.ready.entries() + state.dead.entries()
        for holder in self.holders.by_key.values():
            entries += holder.held
        return msgpack.encode(state), IndexRanges.from_sorted(sorted(entries))

    def restore(self, state: bytes) -> None:
        self._adopt(msgpack.decode(state, type=QueueState))


_HANDLERS: dict[type, Callable[[QueueMachine, Context, Any], op.Notice | None]] = {
    op.Enqueue: QueueMachine._enqueue,
    op.Subscribe: QueueMachine._subscribe,
    op.Credit: QueueMachine._credit,
    op.Settle: QueueMachine._settle,
    op.Cancel: QueueMachine._cancel,
    op.Release: QueueMachine._release,
    op.Get: QueueMachine._get,
    op.TakeDeadLetters: QueueMachine._take_dead_letters,
    op.Count: QueueMachine._count,
    op.Purge: QueueMachine._purge,
    op.Close: QueueMachine._close,
    op.Configure: QueueMachine._configure,
    op.DropTransient: QueueMachine._drop_transient,
    op.Tick: QueueMachine._tick,
}
