"""Forwards one queue's dead letters, or a delayed exchange's due messages, target by target.

A new message goes straight to its targets. If one refuses it or is slow to answer, the message
joins that target's backlog, and so do later ones until that is empty. Each backlog has its
own attempt, one at a time, so a stuck target holds up no other.
"""

from dataclasses import dataclass
from math import inf

import trio

from broker.catalog.view import CatalogView
from broker.queues.base import RouteTarget
from broker.queues.delays import record_of
from broker.queues.fifo import operations as op
from broker.queues.fifo.checkout import DEAD_LETTER_BATCH, DEAD_LETTER_BATCH_BYTES
from broker.queues.fifo.dead_letter_routing import DeadLetterRouter, OutgoingDeadLetter
from broker.queues.fifo.dead_letter_source import DeadLetterBatch, DeadLetterSource
from broker.queues.fifo.forward_attempt import ForwardAttempt
from broker.queues.fifo.forwarding_backlogs import NO_ROUTE, REMOVAL_SEARCH_LIMIT, UNCHECKED
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.rules import QueueRules
from cluster.interface import RaftGroups
from raft.replica import Replica
from storage.errors import ShortageError, StorageError

FIRST_ATTEMPT_WAIT_S = 0.5  # How long new messages wait for a target, or for the metadata leader.
RETRY_S = 1.0
SCAN_PAUSE_S = 0.1  # The pause after a batch in which every message is still unroutable.
RESCAN_S = 60  # Rescan even without a change, since a former leader may have used older bindings.
BATCHES_PER_ROUND = REMOVAL_SEARCH_LIMIT // DEAD_LETTER_BATCH  # One removal covers an attempt.


@dataclass
class _RetryProgress:
    """Tracks the attempts to empty one backlog."""

    attempt: ForwardAttempt | None = None
    window: int = 1  # How many messages to try next. It adapts to what the target accepts.
    due_s: float = 0


@dataclass
class _UnroutableScan:
    """Tracks one pass over the dead letters that have no route."""

    basis: tuple[int, QueueRules] | None = None  # The metadata index and rules when it began.
    began_s: float = -inf
    position: int | None = None  # None between passes.
    due_s: float = 0


class DeadLetterForwarder:
    """Forwards one queue's dead letters and retries those that fail, for one term of leadership."""

    def __init__(
        self,
        queue: FifoQueueHandle,
        replica: Replica,
        machine: QueueMachine,
        router: DeadLetterRouter,
        groups: RaftGroups,
        catalog: CatalogView,
        nursery: trio.Nursery,
    ) -> None:
        self._queue, self._router, self._groups = queue, router, groups
        self._catalog, self._nursery = catalog, nursery
        self._replica, self._leadership, self._machine = replica, replica.leadership, machine
        self._source = DeadLetterSource(queue, replica, machine)
        self._retries: dict[int, _RetryProgress] = {}  # By backlog.
        self._scan = _UnroutableScan()
        self._is_running = False
        self._wakeup = trio.Event()

    @property
    def is_leader(self) -> bool:
        """Whether the term continues.

        After it, this replica's rules and backlogs may be stale.
        """
        return self._replica.leadership is self._leadership

    @property
    def _is_active(self) -> bool:
        return self.is_leader and not (self._machine.state.is_closed or self._source.is_gone)

    @property
    def _rules(self) -> QueueRules:
        """The queue's rules. A former leader takes them from the catalog, to finish its batch."""
        if self.is_leader:
            return self._machine.state.rules
        exists = record_of(self._catalog.now, self._replica.id) is not None
        return self._queue.rules if exists else QueueRules()

    def wake(self) -> None:
        if not self._is_running and self._is_active:
            self._is_running = True
            self._nursery.start_soon(self._run)
        elif self._source.may_take:
            self._wake_loop()

    def _wake_loop(self) -> None:
        self._wakeup.set()

    async def _run(self) -> None:
        source = self._source
        source.follow_upgrade()
        while self._is_active and (source.may_take or source.backlogs or self._retries):
            self._wakeup = trio.Event()
            # Rerouted messages are older than new ones, so they must reach their backlogs
            # first.
            has_rerouted = await self._scan_unroutable() | await self._retry_due_queues()
            if not has_rerouted and self._is_active and source.may_take:
                await self._forward_new()
            elif not has_rerouted:
                with trio.move_on_at(self._next_due_s()):
                    await self._wakeup.wait()
            source.follow_upgrade()
        source.give_back()
        self._is_running = False

    def _next_due_s(self) -> float:
        times_s = [retry.due_s for retry in self._retries.values()]
        if NO_ROUTE in self._source.backlogs:
            times_s.append(self._scan.due_s)
        return min(times_s, default=0)

    # Routing

    async def _route(
        self, dead_letters: list[OutgoingDeadLetter], backlog: int | None
    ) -> dict[OutgoingDeadLetter, list[int]]:
        """Fill in the targets. Returns the backlog for each message that has no route yet."""
        # At-least-once forwarding needs current bindings, since stale ones could skip a queue.
        while self._is_active and self._rules.dead_letter_at_least_once:
            if await self._catalog.refresh():
                break
            await trio.sleep(RETRY_S)
        self._router.route(self._queue.record, dead_letters, self._rules)
        unroutable = [letter for letter in dead_letters if letter.is_unroutable]
        if not unroutable:
            return {}
        # A delayed message may be dropped, unless a target has failed to store it before.
        is_just_due = (
            backlog in (None, UNCHECKED) and dead_letters[0].death is op.DeadLetterReason.DUE
        )
        if self._rules.dead_letter_at_least_once and not is_just_due:
            return {letter: [NO_ROUTE] for letter in unroutable}
        with trio.move_on_after(
            FIRST_ATTEMPT_WAIT_S
        ):  # This node may not know of every binding yet.
            if await self._catalog.catch_up():
                self._router.route(self._queue.record, dead_letters, self._rules)
                return {}
        return {letter: [UNCHECKED] for letter in unroutable}

    # New dead letters

    async def _forward_new(self) -> None:
        batches, unroutable = await self._take_and_route()
        if not (self.is_leader or await self._may_finish_as_former_leader()):
            for batch in batches:
                batch.holder.withdraw()
            return
        must_arrive = self._rules.dead_letter_at_least_once
        tried = await self._try_at_once(
            [letter for batch in batches for letter in batch.dead_letters]
        )
        for batch in batches:
            waiting = {}
            for letter in batch.dead_letters:
                names = unroutable.get(letter) or letter.unconfirmed_targets()
                if not must_arrive:  # No target may get it twice, even if it is rerouted later.
                    letter.confirmed_by = [target.record.group for target in letter.targets]
                    names = [name for name in names if name not in tried]
                if names:
                    waiting[letter] = names
            await self._source.settle(batch, waiting)

    async def _take_and_route(
        self,
    ) -> tuple[list[DeadLetterBatch], dict[OutgoingDeadLetter, list[int]]]:
        batches: list[DeadLetterBatch] = []
        unroutable: dict[OutgoingDeadLetter, list[int]] = {}
        size_bytes = 0
        # While backlogs are being emptied, new messages must not refill them faster.
        for _ in range(1 if self._retries else BATCHES_PER_ROUND):
            batches.append(batch := await self._source.take())
            unroutable |= await self._route(batch.dead_letters, None)
            size_bytes += sum(delivery.size_bytes for delivery in batch.deliveries)
            has_more = batch.deliveries and batch.deliveries[-1].remaining
            if not (has_more and self._is_active and size_bytes < DEAD_LETTER_BATCH_BYTES):
                break
        return batches, unroutable

    async def _may_finish_as_former_leader(self) -> bool:
        """Whether to send the batch anyway.

        The queue drops at-most-once dead letters that are released, so those are still sent.
        """
        return await self._catalog.catch_up() and not self._rules.dead_letter_at_least_once

    async def _try_at_once(
        self, dead_letters: list[OutgoingDeadLetter]
    ) -> dict[int, ForwardAttempt]:
        """Send to the targets that have no backlog, and wait briefly for their confirms."""
        by_target: dict[RouteTarget, list[OutgoingDeadLetter]] = {}
        for letter in dead_letters:
            for target in letter.targets:
                by_target.setdefault(target, []).append(letter)
        attempts = {}
        for target, addressed in by_target.items():
            name = target.record.group
            if name not in self._source.backlogs and name not in self._retries:
                attempts[name] = ForwardAttempt(target, addressed, self._wake_loop)
        with trio.move_on_after(FIRST_ATTEMPT_WAIT_S):
            while not all(attempt.is_done for attempt in attempts.values()):
                self._wakeup = trio.Event()
                await self._wakeup.wait()
        for name, attempt in attempts.items():
            if len(attempt.confirmed) < len(attempt.dead_letters):
                self._retries[name] = _RetryProgress(attempt)
        return attempts

    # Backlogs

    def _read(self, name: int, start: int, count: int) -> list[OutgoingDeadLetter]:
        """Read from a backlog. Returns no messages if they cannot be read now."""
        try:
            return self._source.read(name, start, count) if self._is_active else []
        except ShortageError:
            return []
        except StorageError as error:
            self._groups.fail(self._replica, error)
            return []

    async def _retry_due_queues(self) -> bool:
        """Retry each backlog that is due. Returns whether any message was rerouted."""
        names = self._source.backlogs
        self._retries |= {
            n: _RetryProgress() for n in names if n not in self._retries and n != NO_ROUTE
        }
        await self._source.move(self._end_attempts())
        has_rerouted = False
        for name, retry in list(self._retries.items()):
            if name not in self._source.backlogs and retry.attempt is None:
                del self._retries[name]
            elif retry.due_s <= trio.current_time():
                retry.due_s = trio.current_time() + RETRY_S
                has_rerouted |= await self._retry(name, retry)
                await trio.lowlevel.checkpoint()
        return has_rerouted

    def _end_attempts(self) -> list[op.MoveFromForwardingBacklog]:
        """Return the operations that remove what finished attempts have stored.

        A target that accepted anything is tried again at once, and any other after a pause.
        """
        removals = []
        for name, retry in self._retries.items():
            if (attempt := retry.attempt) and attempt.is_done:
                retry.attempt, retry.window = None, max(1, 2 * len(attempt.confirmed))
                if attempt.confirmed or not self._rules.dead_letter_at_least_once:
                    retry.due_s = 0
                else:
                    retry.due_s = trio.current_time() + RETRY_S
                if attempt.confirmed and name in self._source.backlogs:
                    removals.append(
                        op.MoveFromForwardingBacklog(
                            name, 0, [(e.id, []) for e in attempt.confirmed]
                        )
                    )
        return removals

    async def _retry(self, name: int, retry: _RetryProgress) -> bool:
        """Start the next attempt on one backlog, and return whether messages were rerouted.

        Routes are looked up each time, even while an attempt is unanswered.
        """
        must_arrive = self._rules.dead_letter_at_least_once
        count = retry.window if must_arrive or retry.attempt else DEAD_LETTER_BATCH
        dead_letters = self._read(name, 0, count)
        if await self._reroute(name, 0, dead_letters):
            retry.window, retry.due_s = DEAD_LETTER_BATCH, 0
            return True
        target = _target_of(dead_letters[0], name) if dead_letters else None
        if target is None or retry.attempt:
            retry.window = 1
            return False
        if not must_arrive:  # Remove them first, or a new leader might send them again.
            await self._source.move(
                [op.MoveFromForwardingBacklog(name, 0, [(each.id, []) for each in dead_letters])]
            )
        if self._is_active:
            retry.attempt = ForwardAttempt(target, dead_letters, self._wake_loop)
        return False

    async def _reroute(self, name: int, start: int, dead_letters: list[OutgoingDeadLetter]) -> int:
        """Move the messages that no longer belong in this backlog, and return their number."""
        unroutable = await self._route(dead_letters, name)
        moves = []
        for letter in dead_letters:
            names = unroutable.get(letter) or letter.unconfirmed_targets()
            if name not in names and not _target_of(letter, name):
                moves.append((letter.id, names))
                for target in letter.targets:
                    # A direct reply is never stored, so it is not retried.
                    if not target.record.group:
                        ForwardAttempt(target, [letter], self._wake_loop)
        if moves and self._is_active:
            await self._source.move([op.MoveFromForwardingBacklog(name, start, moves)])
        return len(moves)

    async def _scan_unroutable(self) -> bool:
        """Look for routes for the unroutable messages.

        Any change of the metadata starts a new pass, since it may give any of them a route.
        """
        scan, now_s = self._scan, trio.current_time()
        if NO_ROUTE not in self._source.backlogs:
            self._scan = _UnroutableScan()
            return False
        basis = self._catalog.applied_index, self._rules
        if scan.position is None and (basis != scan.basis or now_s >= scan.began_s + RESCAN_S):
            scan = self._scan = _UnroutableScan(basis, now_s, position=0)
        if scan.position is None:
            scan.due_s = now_s + RETRY_S
        if scan.position is None or now_s < scan.due_s:
            return False
        dead_letters = self._read(NO_ROUTE, scan.position, DEAD_LETTER_BATCH)
        moved = await self._reroute(NO_ROUTE, scan.position, dead_letters)
        await trio.lowlevel.checkpoint()
        scan.position += len(dead_letters) - moved
        scan.due_s = 0 if moved else trio.current_time() + SCAN_PAUSE_S
        backlog = self._source.backlogs.get(NO_ROUTE)
        if backlog is None or scan.position >= backlog.count:
            scan.position = None
        return moved > 0


def _target_of(letter: OutgoingDeadLetter, group: int) -> RouteTarget | None:
    return next((target for target in letter.targets if target.record.group == group), None)
