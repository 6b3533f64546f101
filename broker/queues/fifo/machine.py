"""The replicated state of one queue. It reads nothing but its own state and each entry."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, get_args

from msgspec.structs import replace

from broker.model.actor import CLUSTER
from broker.model.message import Message, Outcome
from broker.queues.fifo import operations as op
from broker.queues.fifo.annotations import MAX_QUEUE_BYTES
from broker.queues.fifo.backlog import Backlog
from broker.queues.fifo.bodies import BodyCache, QueueMessageReader
from broker.queues.fifo.checkout import Checkout
from broker.queues.fifo.contents import why_not_empty
from broker.queues.fifo.deduplication import SeenKeys, split_keys
from broker.queues.fifo.figures import figures_of
from broker.queues.fifo.forwarding_backlogs import ForwardingBacklogs, WaitingDeadLetter
from broker.queues.fifo.holders import Holder, Holders, HoldersState
from broker.queues.fifo.live_messages import LiveMessages, live_entries
from broker.queues.fifo.moves import Moves, MovesState
from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.restoring import RestoreProgress, put_back
from broker.queues.fifo.rules import DeduplicationRule, QueueRules
from broker.queues.fifo.runs import POSITION_BITS, MessageRun, unpack_delays
from broker.queues.fifo.snapshots import StoredQueue, decode_snapshot, encode_snapshot
from broker.queues.fifo.state import DelayedRetries, QueueState
from broker.queues.fifo.transfers import SenderState, Transfers
from raft.machine import LEADER, ApplyContext, EntryReader
from storage.ranges import IndexRanges

_CLAIM_LOST = op.Denied("has a newer claim of this sender")


class QueueMachine:
    """Applies a classic or quorum queue's operations, and reads the messages that it refers to."""

    def __init__(self, bodies: BodyCache) -> None:
        self._bodies = bodies
        self.closed_by = CLUSTER  # The leader deletes a closed queue in this name.
        self._position = 0  # Of the next message in the entry being applied.
        self._adopt(StoredQueue(QueueState(), HoldersState(), b""))

    def _adopt(self, stored: StoredQueue) -> None:
        self.state = stored.state
        if self.state.rules.is_classic:  # To any other queue, all messages are persistent.
            self.state.ready.recount_transient()
            self.state.retries.recount()
        self.holders = Holders(stored.holders)
        self.forwarding = stored.backlogs or ForwardingBacklogs()
        self.reader = QueueMessageReader(self._bodies, stored.relocated)
        self.reader.annotations = stored.annotations or self.reader.annotations
        self._seen = SeenKeys(stored.seen_keys)
        self.transfers = stored.transfers or Transfers()
        self.moves = Moves(stored.moves or MovesState(), self.state, self.holders)
        self._restore = RestoreProgress(stored.restore)
        self._checkout = Checkout(self.state, self.holders)

    def apply(self, context: ApplyContext, operation: op.Operation) -> op.Notice | None:
        if self.state.is_closed:
            return op.Closed()
        return _HANDLERS[type(operation)](self, context, operation)

    def finish_entry(self, context: ApplyContext) -> None:
        """Finish an entry.

        Checkout runs after every entry, so replicas agree however they batch entries.
        """
        self._position = 0
        state = self.state
        if state.is_closed:
            return
        self._catch_up(context)
        self._checkout.finish_entry(context)
        if state.rules.expires_ms is not None:
            expiry_ms = self._queue_expiry_ms()
            state.is_closed = expiry_ms is not None and context.time_ms >= expiry_ms

    def _catch_up(self, context: ApplyContext) -> None:
        """Release the messages that are due, deliver ready ones, and enforce the length limits."""
        state, checkout = self.state, self._checkout
        if state.retries.count or state.delay_index.count:
            state.release_due(context.time_ms)
        if state.ready.count:
            checkout.dispatch(context)
        # What a consumer is about to take does not count against the limits.
        if state.ready.count and not (checkout.is_exhausted(context) and checkout.is_unfinished):
            state.drop_overflow()

    def _queue_expiry_ms(self) -> int | None:
        expires_ms = self.state.rules.expires_ms
        if expires_ms is None or self.holders.subscribers:
            return None
        return self.state.last_used_ms + expires_ms

    def suspend_expiry(self) -> None:
        """Keep an outage from counting as disuse. The next `Configure` starts the period again."""
        self.state.rules = replace(self.state.rules, expires_ms=None)

    def next_deadline_ms(self) -> int | None:
        """When the machine next needs an entry, even if no client sends one."""
        if self.state.ready.count and self._checkout.is_unfinished:
            return 0
        deadlines_ms = self.state.deadlines_ms()
        if (expiry_ms := self._queue_expiry_ms()) is not None:
            deadlines_ms.append(expiry_ms)
        return min(deadlines_ms) if deadlines_ms else None

    # Enqueueing

    def _enqueue(self, context: ApplyContext, enqueue: op.Enqueue) -> op.Notice | None:
        state, rules = self.state, self.state.rules
        run = MessageRun(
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
        if type(enqueue) is op.RestoreMessages:
            if self._restore.take(enqueue.part):
                state.last_used_ms = context.time_ms
                put_back(state, run, enqueue)
            return None
        if enqueue.delays:
            state.delay_index.add(run, unpack_delays(enqueue.delays))
            state.totals.published += count
            return None
        if type(enqueue) is op.EnqueueOnce:
            return self._enqueue_once(context, enqueue, run)
        if enqueue.keys and rules.deduplication:
            accepted = self._admit_deduplicated(
                context, run, split_keys(enqueue.keys), rules.deduplication
            )
        else:
            accepted = self._admit(context, run)
        return op.Overflowed(accepted) if accepted < count else None

    def _admit(self, context: ApplyContext, run: MessageRun, is_transfer: bool = False) -> int:
        """Store as much of the run as the limits allow, and return how many messages that was."""
        state, count = self.state, run.count
        if state.rules.overflow == "drop-head":
            state.ready.push(run)
            state.totals.published += count
            return count
        self._checkout.dispatch(context)
        while run.count and (fitting := state.count_fitting(run, self.forwarding)):
            state.ready.push(run.split_off(fitting))
            self._checkout.allow(fitting)
            self._checkout.dispatch(context)  # Consumers may make room for the rest.
        accepted = count - run.count
        state.totals.published += accepted
        self._refuse(run, is_transfer)
        return accepted

    def _refuse(self, run: MessageRun, is_transfer: bool) -> None:
        """A refused transfer stays in its source, so a dead letter would be a second copy."""
        if run.count and self.state.rules.overflow == "reject-publish-dlx" and not is_transfer:
            self.state.dead_letter(run, DeadLetterReason.MAXLEN)

    def _admit_deduplicated(
        self,
        context: ApplyContext,
        run: MessageRun,
        keys: list[bytes],
        rule: DeduplicationRule,
        is_transfer: bool = False,
    ) -> int:
        """Like `_admit`, but skip duplicates, which count as accepted.

        A refused message leaves no key, so it can be resent.
        """
        done, now_ms = 0, context.time_ms
        while run.count:
            new = self._seen.count_new(keys, done, rule, now_ms)
            if not new:
                run.split_off(1)
                self.state.totals.deduplicated += 1
                done += 1
                continue
            accepted = self._admit(context, run.split_off(new), is_transfer)
            self._seen.remember(keys[done : done + accepted], run.persistent, rule, now_ms)
            done += accepted
            if accepted < new:
                self._refuse(run, is_transfer)
                break
        return done

    # Messages from another queue

    def _enqueue_once(
        self, context: ApplyContext, enqueue: op.EnqueueOnce, run: MessageRun
    ) -> op.Notice | None:
        """Repeats count as accepted. A refused message leaves no id, so it can be resent."""
        if (sender := self.transfers.holder_of(enqueue.sender, enqueue.claim)) is None:
            return _CLAIM_LOST
        done, keys, rule = 0, split_keys(enqueue.keys), self.state.rules.deduplication
        for repeats, new in sender.sort_out(enqueue.ids):
            if repeats:
                run.split_off(repeats)
                done += repeats
                continue
            part = run.split_off(count := sum([size for _, size in new]))
            if keys and rule:
                its_keys = keys[done : done + count]
                accepted = self._admit_deduplicated(context, part, its_keys, rule, is_transfer=True)
            else:
                accepted = self._admit(context, part, is_transfer=True)
            sender.remember_first(new, accepted)
            done += accepted
            if accepted < count:
                return op.Overflowed(done)
        return None

    def _forget_transferred(
        self, context: ApplyContext, forget: op.ForgetTransferred
    ) -> op.Denied | None:
        if (sender := self.transfers.holder_of(forget.sender, forget.claim)) is None:
            return _CLAIM_LOST
        for first, count in forget.ranges:
            sender.forget(first, count)
        return None

    def _count_transferred(
        self, context: ApplyContext, question: op.CountTransferred
    ) -> op.NumberResult:
        sender = self.transfers.senders.get(question.sender, SenderState())
        stored, _ = next(sender.sort_out([(question.first, question.count, True)]))
        return op.NumberResult(stored)

    def _apply_to_moves(
        self, context: ApplyContext, operation: op.MoveOperation
    ) -> op.Notice | None:
        return self.moves.apply(context, operation)

    def _identify(self, context: ApplyContext, identify: op.Identify) -> op.NumberResult:
        return op.NumberResult(self.transfers.identify(identify.proposed))

    def _claim_transfer(self, context: ApplyContext, claim: op.ClaimTransfer) -> op.NumberResult:
        return op.NumberResult(self.transfers.claim(claim.sender))

    # Restoring a backup

    def _begin_restore(self, context: ApplyContext, begin: op.BeginRestore) -> op.Notice:
        return self._restore.begin(begin, self.message_count)

    def _restore_keys(self, context: ApplyContext, restore: op.RestoreKeys) -> None:
        if self._restore.take(restore.part) and (rule := self.state.rules.deduplication):
            self._seen.restore(restore.records, rule)

    def _check_restore(self, context: ApplyContext, check: op.CheckRestore) -> op.Notice:
        return self._restore.check(check.source)

    # Gets and dead letters

    def _get(self, context: ApplyContext, get: op.Get) -> op.Delivery | None:
        self.state.last_used_ms = context.time_ms
        self._catch_up(context)
        return self._checkout.get(context, get.holder)

    def _get_with_bcc(self, context: ApplyContext, get: op.GetWithBcc) -> op.DeliveryWithBcc | None:
        delivery = self._get(context, get)
        return op.DeliveryWithBcc(delivery) if delivery else None

    def _take_dead_letters(self, context: ApplyContext, take: op.TakeDeadLetters) -> op.DeadLetters:
        return self._checkout.take_dead_letters(context, take.holder)

    def _add_to_backlogs(
        self, context: ApplyContext, operation: op.AddToForwardingBacklogs
    ) -> None:
        holder = self.holders.by_key.get((context.node, operation.holder))
        if holder is None:  # Its node was abandoned, which released its dead letters.
            return
        for message_id, names, served in operation.dead_letters:
            if run := holder.remove_messages(message_id, 1):
                assert run.death is not None
                self.state.count_forwarding(run, -1)
                self.forwarding.add(
                    WaitingDeadLetter(message_id, run.body_bytes, run.death, served), names
                )
        self.holders.drop_if_unused(holder)

    def _move_from_backlog(
        self, context: ApplyContext, operation: op.MoveFromForwardingBacklog
    ) -> None:
        self.forwarding.move(operation.backlog, operation.start, dict(operation.dead_letters))

    # Consumers

    def _subscribe(self, context: ApplyContext, subscribe: op.Subscribe) -> op.Denied | None:
        others = self.holders.ranking.highest(1)  # An exclusive consumer is the only one.
        if others and (others[0].exclusive or subscribe.exclusive):
            return op.Denied("in exclusive use")
        self.holders.subscribe(
            Holder(context.node, subscribe.holder, True, subscribe.priority, subscribe.exclusive)
        )
        if self.state.rules.single_active_consumer:
            self.holders.choose_active_consumer()
        return None

    def _credit(self, context: ApplyContext, credit: op.Credit) -> None:
        holders = self.holders
        holder = holders.subscribers.get((context.node, credit.holder))
        if holder is None:
            return
        holder.credit += credit.messages
        holder.credit_bytes += credit.size_bytes
        if credit.at_once:
            if self._checkout.may_receive(holder):
                self._checkout.deliver(context, holder, credit.messages)
            holder.credit = 0
            holders.round_robin.remove(holder)
            holders.watchers.add(holder.key)
        else:
            if holders.watchers.by_node:
                holders.watchers.remove(holder.key)
            if holder.has_credit:
                holders.round_robin.add(holder)

    def _settle(self, context: ApplyContext, settle: op.Settle) -> None:
        holder = self.holders.by_key.get((context.node, settle.holder))
        if holder is None:  # Its node was abandoned, which requeued its messages.
            return
        state = self.state
        for first, count in settle.ranges:
            run = holder.remove_messages(first, count)
            if run is None:
                continue
            self.holders.count_unacked(run, -1)
            if run.death is not None:
                state.count_forwarding(run, -1)
            elif settle.outcome is Outcome.DONE:
                state.totals.acknowledged += count
            elif settle.outcome is Outcome.REJECT:
                state.dead_letter(run, DeadLetterReason.REJECTED)
            else:
                state.take_back(run, settle.outcome is Outcome.REQUEUE, context.time_ms)
        self.holders.drop_if_unused(holder)

    def _annotate(self, context: ApplyContext, annotate: op.Annotate) -> None:
        holder = self.holders.by_key.get((context.node, annotate.holder))
        if holder and holder.has(annotate.first, annotate.count):
            added = self.reader.annotations
            added.add(annotate.first, annotate.count, annotate.annotations)
            if added.size_bytes > MAX_QUEUE_BYTES:
                added.shrink(live_entries(self.state, self.holders, self.forwarding))

    def _cancel(self, context: ApplyContext, cancel: op.Cancel) -> None:
        if holder := self.holders.by_key.get((context.node, cancel.holder)):
            self._unsubscribe(context, holder)
            self.holders.drop_if_unused(holder)

    def _unsubscribe(self, context: ApplyContext, holder: Holder) -> None:
        if holder.is_subscribed:
            self.holders.unsubscribe(holder)
            self.state.last_used_ms = context.time_ms
            self.state.is_closed |= self.state.rules.auto_delete and not self.holders.subscribers

    def _release(self, context: ApplyContext, release: op.Release) -> None:
        if holder := self.holders.by_key.get((context.node, release.holder)):
            self._remove_holder(context, holder, release.has_failed)

    def _remove_holder(self, context: ApplyContext, holder: Holder, has_failed: bool) -> None:
        self._unsubscribe(context, holder)
        self.holders.remove(holder)
        for run in holder.runs():
            self.holders.count_unacked(run, -1)
            self.state.take_back(run, has_failed, context.time_ms)

    def dependents(self) -> Iterable[str]:
        return self.holders.nodes()

    def abandon(self, context: ApplyContext, node: str) -> None:
        if holders := [holder for holder in self.holders.by_key.values() if holder.node == node]:
            for holder in holders:
                self._remove_holder(context, holder, has_failed=False)
            context.tell(node, op.HoldersDropped())

    # The queue as a whole

    def _counts(self, context: ApplyContext) -> op.Counts:
        self.state.last_used_ms = context.time_ms
        self._catch_up(context)
        return op.Counts(self.state.ready.count, len(self.holders.subscribers))

    def _count(self, context: ApplyContext, _: op.Count) -> op.Counts:
        return self._counts(context)

    def _count_dead_letters(self, context: ApplyContext, _: op.CountDeadLetters) -> op.NumberResult:
        return op.NumberResult(self.figures()["messages_dlx"])

    def _purge(self, context: ApplyContext, _: op.Purge) -> op.Counts:
        counts = self._counts(context)
        state = self.state
        counts.messages += state.retries.count
        state.ready, state.retries, state.dead = Backlog(), DelayedRetries(), Backlog()
        self._seen, self.forwarding = SeenKeys(), ForwardingBacklogs()
        self._restore = RestoreProgress()
        return counts

    def _close(self, context: ApplyContext, close: op.Close) -> op.Counts | op.Denied:
        counts = self._counts(context)
        counts.messages += self.state.retries.count
        if close.if_unused and counts.consumers:
            return op.Denied("in use")
        is_strict = close.is_strict and context.version >= op.STRICT_CLOSE_VERSION
        if close.if_empty and is_strict and (reason := why_not_empty(self.figures())):
            return op.Denied(reason)
        if close.if_empty and counts.messages:
            return op.Denied("not empty")
        self.state.is_closed, self.closed_by = True, close.actor or CLUSTER
        return counts

    def _configure(self, context: ApplyContext, configure: op.Configure) -> None:
        state = self.state
        if configure.metadata_index >= state.rules_index:
            if configure.rules.expires_ms != state.rules.expires_ms:
                state.last_used_ms = context.time_ms
            if configure.rules.deduplication is None:
                self._seen = SeenKeys()
            if context.version >= op.ALTERATION_VERSION:
                self._adapt_to(configure.rules)
            state.rules, state.rules_index = configure.rules, configure.metadata_index

    def _adapt_to(self, rules: QueueRules) -> None:
        """Prepare the messages for the rules of a queue that was changed in place."""
        state, old = self.state, self.state.rules
        if (rules.default_priority, rules.max_priority) != (old.default_priority, old.max_priority):
            # Later messages without a priority must not overtake those that wait.
            lowest = rules.default_priority if rules.default_priority > old.default_priority else 0
            state.ready.clamp_priorities(lowest, rules.max_priority)
        if rules.is_classic and not old.is_classic:
            state.ready.recount_transient()
            state.retries.recount()
        before, after = old.deduplication, rules.deduplication
        if before and after and before.header != after.header:
            self._seen = SeenKeys()  # A value of the old header says nothing about the new one.

    def _drop_transient(self, context: ApplyContext, _: op.DropTransient) -> None:
        # A leader with an old catalog may not know that this has become a quorum queue.
        if context.version >= op.ALTERATION_VERSION and not self.state.rules.is_classic:
            return
        for node in dict.fromkeys(node for node, _ in self.holders.by_key if node != LEADER):
            self.abandon(context, node)
        self.state.ready.drop_transient()
        self.state.retries.drop_transient()
        self._seen.drop_transient()

    def _relocate(self, context: ApplyContext, relocate: op.Relocate) -> None:
        self.reader.relocate(relocate.ids, context.index)

    def _tick(self, context: ApplyContext, _: op.Tick) -> None:
        """Do nothing. The entry advances the time, and `finish_entry` acts on that."""

    # Reading messages, statistics and snapshots

    def attach_bodies(self, body: op.Notice, read: EntryReader, node: str) -> op.Notice:
        if isinstance(body, op.Delivery):
            return self._with_messages(body, read, node)
        if isinstance(body, op.DeadLetters):
            return op.DeadLetters(
                [self._with_messages(each, read, node, show_bcc=True) for each in body.deliveries]
            )
        if isinstance(body, op.DeliveryWithBcc):
            return op.DeliveryWithBcc(self._with_messages(body.delivery, read, node, show_bcc=True))
        return body

    def _with_messages(
        self, delivery: op.Delivery, read: EntryReader, node: str, show_bcc: bool = False
    ) -> op.Delivery:
        """Add the messages to a delivery. It stays empty unless its holder still has them all."""
        holder = self.holders.by_key.get((node, delivery.holder))
        if holder is None or not holder.has(delivery.first, delivery.count):
            return delivery
        messages = self.reader.messages(read, delivery.first, delivery.count, show_bcc)
        return replace(delivery, messages=messages)

    @property
    def message_count(self) -> int:
        """Of every kind, with the dead letters that wait to be forwarded."""
        figures = self.figures()
        return figures["messages"] + figures["messages_dlx"]

    def seen_keys(self) -> bytes:
        return self._seen.pack()

    def live_messages(self) -> LiveMessages:
        return LiveMessages(self.state, self.holders, self.forwarding, self.reader.relocated)

    def peek(
        self, skip: int, count: int, max_bytes: int, read: EntryReader
    ) -> list[tuple[Message, bool]]:
        """Ready messages in order, each with whether it is redelivered. It changes nothing."""
        runs = self.state.ready.in_order(not self.state.rules.is_classic, skip)
        return self.reader.first_of(runs, count, max_bytes, read)

    def ready_ids(self, skip: int) -> Iterator[int]:
        """The ids of the messages that `peek` returns."""
        for run in self.state.ready.in_order(not self.state.rules.is_classic, skip):
            yield from range(run.first, run.first + run.count)

    def oldest_run(self) -> MessageRun | None:
        """Of the messages that are next to leave, or unacknowledged."""
        heads = (source.head for source in self.state.ready.sources() if source.head)
        return min((*heads, *self.holders.oldest_runs()), key=attrgetter("first"), default=None)

    def figures(self) -> dict[str, int]:
        return figures_of(self.state, self.holders, self.forwarding)

    def snapshot(self) -> tuple[bytes, IndexRanges]:
        live = self.reader.entries_holding(live_entries(self.state, self.holders, self.forwarding))
        backlogs = self.forwarding if self.forwarding.count else None
        stored = StoredQueue(
            self.state, self.holders.state(), self._seen.pack(), backlogs, self.reader.relocated
        )
        if self.transfers.identity or self.transfers.claims:
            stored.transfers = self.transfers
        stored.moves = self.moves.stored if self.moves.stored.last_id else None
        stored.restore = self._restore.mark
        if (annotations := self.reader.annotations).by_entry:
            annotations.keep_only(live_entries(self.state, self.holders, self.forwarding))
            stored.annotations = annotations if annotations.by_entry else None
        return encode_snapshot(stored), live

    def restore(self, state: bytes) -> None:
        self._adopt(decode_snapshot(state))


_HANDLERS: dict[type, Callable[[QueueMachine, ApplyContext, Any], op.Notice | None]] = {
    op.Enqueue: QueueMachine._enqueue,
    op.RefuseEnqueue: lambda *_: op.Overflowed(accepted=0),
    op.Subscribe: QueueMachine._subscribe,
    op.Credit: QueueMachine._credit,
    op.Settle: QueueMachine._settle,
    op.Annotate: QueueMachine._annotate,
    op.Cancel: QueueMachine._cancel,
    op.Release: QueueMachine._release,
    op.Get: QueueMachine._get,
    op.TakeDeadLetters: QueueMachine._take_dead_letters,
    op.Count: QueueMachine._count,
    op.CountDeadLetters: QueueMachine._count_dead_letters,
    op.Purge: QueueMachine._purge,
    op.Close: QueueMachine._close,
    op.Configure: QueueMachine._configure,
    op.DropTransient: QueueMachine._drop_transient,
    op.Tick: QueueMachine._tick,
    op.EnqueueWithBcc: QueueMachine._enqueue,
    op.GetWithBcc: QueueMachine._get_with_bcc,
    op.AddToForwardingBacklogs: QueueMachine._add_to_backlogs,
    op.MoveFromForwardingBacklog: QueueMachine._move_from_backlog,
    op.Relocate: QueueMachine._relocate,
    op.BeginRestore: QueueMachine._begin_restore,
    op.RestoreMessages: QueueMachine._enqueue,
    op.RestoreKeys: QueueMachine._restore_keys,
    op.CheckRestore: QueueMachine._check_restore,
    op.Identify: QueueMachine._identify,
    op.ClaimTransfer: QueueMachine._claim_transfer,
    op.EnqueueOnce: QueueMachine._enqueue,
    op.ForgetTransferred: QueueMachine._forget_transferred,
    op.CountTransferred: QueueMachine._count_transferred,
    **dict.fromkeys(get_args(op.MoveOperation), QueueMachine._apply_to_moves),
}
