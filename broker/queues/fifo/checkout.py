"""Assigns a queue's messages to the consumers that have credit."""

from broker.queues.fifo import operations as op
from broker.queues.fifo.backlog import Backlog, RunSource
from broker.queues.fifo.holders import Holder, Holders
from broker.queues.fifo.state import QueueState
from raft.machine import ApplyContext

DEAD_LETTER_BATCH = 500
DEAD_LETTER_BATCH_BYTES = 1 << 20
DEAD_LETTER_BATCH_RUNS = 100  # Each run may have to be read from a different log entry.


class Checkout:
    """Assigns ready messages to consumers and gets, and dead letters to the forwarder."""

    def __init__(self, state: QueueState, holders: Holders) -> None:
        self._state, self._holders = state, holders

    def may_receive(self, holder: Holder) -> bool:
        is_shared = not self._state.rules.single_active_consumer
        return is_shared or holder is self._holders.choose_active_consumer()

    def _eligible_consumers(self) -> list[Holder]:
        if not self._state.rules.single_active_consumer:
            return self._holders.highest_priority_consumers()
        active = self._holders.choose_active_consumer()
        return [active] if active and active.has_credit else []

    def dispatch(self, context: ApplyContext) -> None:
        state = self._state
        while state.next_live(context.time_ms):
            consumers = self._eligible_consumers()
            if not consumers:
                self._tell_watchers(context)
                return
            ready_count = state.ready.count
            share = -(-ready_count // len(consumers))
            for holder in consumers[:ready_count]:
                self.deliver(context, holder, share)
                if not state.ready.count:
                    return

    def _tell_watchers(self, context: ApplyContext) -> None:
        watching = self._holders.watching
        for holder in [holder for holder in watching.values() if self.may_receive(holder)]:
            del watching[holder.key]
            context.tell(holder.node, op.Available(holder.number))

    def deliver(self, context: ApplyContext, holder: Holder, share: int) -> None:
        state = self._state
        while share > 0 and holder.has_credit and (source := state.next_live(context.time_ms)):
            count = min(share, holder.credit)
            delivery = self._check_out(state.ready, source, holder, count, holder.credit_bytes)
            share -= delivery.count
            holder.credit -= delivery.count
            holder.credit_bytes -= delivery.size_bytes
            context.tell(holder.node, delivery)
        self._holders.remove_from_round_robin(holder)
        self._holders.add_to_round_robin(holder)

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
        count = max(1, head.count_within(max_count, max_bytes, head.overhead_bytes))
        bytes_before = backlog.body_bytes
        run = backlog.take(source, count)
        holder.hold(run)
        if run.death is None:
            totals.delivered += count
            totals.redelivered += count if run.returns else 0
        else:
            self._state.count_forwarding(run, 1)
        size_bytes = bytes_before - backlog.body_bytes + count * run.overhead_bytes
        history = run.returns, run.failures
        return op.Delivery(
            holder.number, run.first, count, size_bytes, *history, backlog.count, run.death
        )
