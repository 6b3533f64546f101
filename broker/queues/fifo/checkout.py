"""Assigns a queue's messages to the consumers that have credit."""

from broker.queues.fifo import operations as op
from broker.queues.fifo.backlog import Backlog, RunSource
from broker.queues.fifo.holders import Holder, Holders
from broker.queues.fifo.state import RUNS_PER_ENTRY, QueueState
from raft.machine import ApplyContext

DEAD_LETTER_BATCH = 500
DEAD_LETTER_BATCH_BYTES = 1 << 20
DEAD_LETTER_BATCH_RUNS = 100  # Each run may have to be read from a different log entry.


class Checkout:
    """Assigns ready messages to consumers and gets, and dead letters to the forwarder."""

    def __init__(self, state: QueueState, holders: Holders) -> None:
        self._state, self._holders = state, holders
        self._ready_before = state.ready.count  # When the entry began.
        self._runs = 0  # The runs delivered so far in this entry.

    def may_receive(self, holder: Holder) -> bool:
        is_shared = not self._state.rules.single_active_consumer
        return is_shared or holder is self._holders.choose_active_consumer()

    def _next_consumers(self, count: int) -> list[Holder]:
        if not self._state.rules.single_active_consumer:
            return self._holders.round_robin.highest(count)
        active = self._holders.choose_active_consumer()
        return [active] if active and active.has_credit else []

    @property
    def is_unfinished(self) -> bool:
        """Whether a consumer has credit for a message that is ready."""
        if not (self._holders.round_robin.priorities and self._state.ready.count):
            return False
        if not self._state.rules.single_active_consumer:
            return True
        active = self._holders.rightful_active_consumer()
        return active is not None and active.has_credit

    def is_exhausted(self, context: ApplyContext) -> bool:
        """Whether further deliveries must wait for the next entry."""
        return self._runs >= RUNS_PER_ENTRY and context.version >= op.BOUNDED_CHECKOUT_VERSION

    def allow(self, count: int) -> None:
        """Let this entry deliver that many more runs."""
        self._runs -= count

    def dispatch(self, context: ApplyContext) -> None:
        state = self._state
        while state.next_live(context.time_ms):
            consumers = self._next_consumers(state.ready.count)
            if not consumers:
                if self._holders.watchers.by_node and context.version < op.BOUNDED_CHECKOUT_VERSION:
                    self._tell_watchers(context, None)
                return
            share = -(-state.ready.count // len(consumers))
            for holder in consumers:
                if self.is_exhausted(context):
                    return
                self.deliver(context, holder, share)
                if not state.ready.count:
                    return

    def finish_entry(self, context: ApplyContext) -> None:
        """Send `Available` to watching consumers if messages are still ready.

        On each node, one consumer is told for each message that this entry added, and at least one.

        `idle_consumers.py` explains why that strands no message.
        """
        count, watchers = self._state.ready.count, self._holders.watchers
        if count and watchers.by_node and context.version >= op.BOUNDED_CHECKOUT_VERSION:
            self._tell_watchers(context, max(1, count - self._ready_before))
        self._ready_before, self._runs = count, 0

    def _tell_watchers(self, context: ApplyContext, most_per_node: int | None) -> None:
        holders = self._holders
        if self._state.rules.single_active_consumer:
            active = holders.choose_active_consumer()
            keys = [active.key] if active else []
        else:
            keys = holders.watchers.keys(most_per_node)
        for node, number in filter(holders.watchers.remove, keys):
            context.tell(node, op.Available(number))

    def deliver(self, context: ApplyContext, holder: Holder, share: int) -> None:
        state = self._state
        while share > 0 and holder.has_credit and not self.is_exhausted(context):
            source = state.next_live(context.time_ms)
            if source is None:
                if state.ready.count:  # Expiring messages has used up this entry's work.
                    self._runs += RUNS_PER_ENTRY
                break
            count = min(share, holder.credit)
            delivery = self._check_out(state.ready, source, holder, count, holder.credit_bytes)
            self._runs += 1
            share -= delivery.count
            holder.credit -= delivery.count
            holder.credit_bytes -= delivery.size_bytes
            context.tell(holder.node, delivery)
        if holder.has_credit:
            self._holders.round_robin.move_to_end(holder)
        else:
            self._holders.round_robin.remove(holder)

    def get(self, context: ApplyContext, number: int) -> op.Delivery | None:
        if source := self._state.next_live(context.time_ms):
            holder = self._holders.ensure(context.node, number)
            return self._check_out(self._state.ready, source, holder, 1, 0)
        return None

    def take_dead_letters(self, context: ApplyContext, number: int) -> op.DeadLetters:
        dead, count, size_bytes = self._state.dead, DEAD_LETTER_BATCH, DEAD_LETTER_BATCH_BYTES
        deliveries: list[op.Delivery] = []
        while dead.count and min(count, size_bytes, DEAD_LETTER_BATCH_RUNS - len(deliveries)) > 0:
            holder = self._holders.ensure(context.node, number)
            deliveries.append(self._check_out(dead, dead.front(), holder, count, size_bytes))
            count -= deliveries[-1].count
            size_bytes -= deliveries[-1].size_bytes
        return op.DeadLetters(deliveries)

    def _check_out(
        self, backlog: Backlog, source: RunSource, holder: Holder, max_count: int, max_bytes: int
    ) -> op.Delivery:
        """Move messages from the backlog to the holder: at least one, however large."""
        head, totals = source.head, self._state.totals
        assert head is not None
        count = head.count
        if count > 1:
            count = max(1, head.count_within(max_count, max_bytes, head.overhead_bytes))
        bytes_before = backlog.body_bytes
        run = backlog.take(source, count)
        body_bytes = bytes_before - backlog.body_bytes
        holder.hold(run)
        if run.death is None:
            self._holders.unacked_count += count
            self._holders.unacked_bytes += body_bytes
            if not run.persistent:
                self._holders.transient_count += count
                self._holders.transient_bytes += body_bytes
            totals.delivered += count
            totals.redelivered += count if run.returns else 0
        else:
            self._state.count_forwarding(run, 1)
        size_bytes = body_bytes + count * run.overhead_bytes
        history = run.returns, run.failures
        return op.Delivery(
            holder.number, run.first, count, size_bytes, *history, backlog.count, run.death
        )
