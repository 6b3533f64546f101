"""Forwards one queue's dead letters, or a delayed exchange's due messages, target by target.

A new message goes straight to its targets. If one refuses it or is slow to answer, the message
joins that target's backlog, and so do later ones until that is empty. Each backlog has its
own attempt, one at a time, so a stuck target holds up no other.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from math import inf

import trio

from broker.catalog.view import CatalogView
from broker.pacing import paced
from broker.queues.base import RouteTarget
from broker.queues.delays import record_of
from broker.queues.fifo import operations as op
from broker.queues.fifo.checkout import DEAD_LETTER_BATCH, DEAD_LETTER_BATCH_BYTES
from broker.queues.fifo.dead_letter_routing import DeadLetterRouter, OutgoingDeadLetter
from broker.queues.fifo.dead_letter_source import DeadLetterBatch, DeadLetterSource
from broker.queues.fifo.forward_attempt import (
    ForwardAttempt,
    OutgoingBatch,
    batches_by_target,
    start_attempts,
)
from broker.queues.fifo.forwarding_backlogs import NO_ROUTE, REMOVAL_SEARCH_LIMIT, UNCHECKED
from broker.queues.fifo.forwarding_budget import ForwardingBudget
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
MAX_COPIES_PER_ROUND = 100_000  # Of dead letters, counted once for each target.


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
        budget: ForwardingBudget,
        groups: RaftGroups,
        catalog: CatalogView,
        nursery: trio.Nursery,
    ) -> None:
        self._queue, self._router, self._groups = queue, router, groups
        self._catalog, self._nursery, self._budget = catalog, nursery, budget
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
                async with self._round(source.new_bytes()):
                    if self._is_active:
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

    @asynccontextmanager
    async def _round(self, size_bytes: int) -> AsyncIterator[None]:
        """Wait until that much may be read and routed."""
        await self._await_current_bindings()
        async with self._budget.round(size_bytes):
            yield

    # Routing

    async def _await_current_bindings(self) -> None:
        """Wait for current bindings if forwarding is at-least-once.

        Stale bindings could skip a queue.
        """
        while self._is_active and self._rules.dead_letter_at_least_once:
            if await self._catalog.refresh():
                break
            await trio.sleep(RETRY_S)

    async def _route(
        self, dead_letters: list[OutgoingDeadLetter], backlog: int | None
    ) -> dict[OutgoingDeadLetter, list[int]]:
        """Fill in the targets. Returns the backlog for each message that has no route yet."""
        await self._await_current_bindings()
        await self._router.route(self._queue.record, dead_letters, self._rules)
        unroutable = [letter for letter in dead_letters if letter.is_unroutable]
        if not unroutable:
            return {}
        # A delayed message may be dropped, unless a target has failed to store it before.
        is_just_due = (
            backlog in (None, UNCHECKED) and dead_letters[0].death is op.DeadLetterReason.DUE
        )
        if self._rules.dead_letter_at_least_once and not is_just_due:
            return {letter: [NO_ROUTE] for letter in unroutable}
        has_caught_up = False  # This node may not know of every binding yet.
        with trio.move_on_after(FIRST_ATTEMPT_WAIT_S):
            has_caught_up = await self._catalog.catch_up()
        if not has_caught_up:
            return {letter: [UNCHECKED] for letter in unroutable}
        await self._router.route(self._queue.record, dead_letters, self._rules)
        return {}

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
            async for letter in paced(batch.dead_letters):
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
        size_bytes = copies = 0
        # While backlogs are being emptied, new messages must not refill them faster.
        for _ in range(1 if self._retries else BATCHES_PER_ROUND):
            batches.append(batch := await self._source.take())
            unroutable |= await self._route(batch.dead_letters, None)
            size_bytes += sum(delivery.size_bytes for delivery in batch.deliveries)
            has_more = batch.deliveries and batch.deliveries[-1].remaining
            copies += sum([len(letter.targets) for letter in batch.dead_letters])
            has_room = size_bytes < DEAD_LETTER_BATCH_BYTES and copies < MAX_COPIES_PER_ROUND
            if not (has_more and has_room and self._is_active):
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
        """Send to the targets that have no backlog, and wait briefly for their confirms.

        A target for which the budget has no room in that time is not tried.
        """
        batches, attempts = await batches_by_target(dead_letters), dict[int, ForwardAttempt]()
        for target in list(batches):
            name = target.record.group
            if not name:  # A direct reply is never stored, so it cannot wait.
                self._attempt(target, batches.pop(target))
            elif name in self._source.backlogs or name in self._retries:
                del batches[target]
        with trio.move_on_after(FIRST_ATTEMPT_WAIT_S):
            await start_attempts(batches, self._budget, self._wake_loop, attempts)
            for attempt in attempts.values():
                while not attempt.is_done:
                    self._wakeup = trio.Event()
                    await self._wakeup.wait()
        for name, attempt in attempts.items():
            if len(attempt.confirmed) < attempt.count:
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
                if not self._budget.is_full:
                    has_rerouted |= await self._retry(name, retry)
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
                    removals.append(_removal(name, attempt.confirmed))
        return removals

    async def _retry(self, name: int, retry: _RetryProgress) -> bool:
        """Start the next attempt on one backlog, and return whether messages were rerouted.

        Routes are looked up each time, even while an attempt is unanswered.
        """
        must_arrive = self._rules.dead_letter_at_least_once
        count = retry.window if must_arrive or retry.attempt else DEAD_LETTER_BATCH
        async with self._round(self._source.backlog_bytes(name, 0, count)):
            return await self._reroute_or_send(name, retry, self._read(name, 0, count))

    async def _reroute_or_send(
        self, name: int, retry: _RetryProgress, dead_letters: list[OutgoingDeadLetter]
    ) -> bool:
        if await self._reroute(name, 0, dead_letters):
            retry.window, retry.due_s = DEAD_LETTER_BATCH, 0
            return True
        target = _target_of(dead_letters[0], name) if dead_letters else None
        if target is None or retry.attempt:
            retry.window = 1
            return False
        if self._budget.is_full or self._budget.is_full_for(name):
            return False
        if not self._rules.dead_letter_at_least_once:
            # Remove them first, or a new leader might send them again.
            await self._source.move([_removal(name, [each.id for each in dead_letters])])
        if self._is_active:
            retry.attempt = self._attempt(target, OutgoingBatch(dead_letters))
        return False

    def _attempt(self, target: RouteTarget, batch: OutgoingBatch) -> ForwardAttempt:
        return ForwardAttempt(target, batch, self._budget, self._wake_loop)

    async def _reroute(self, name: int, start: int, dead_letters: list[OutgoingDeadLetter]) -> int:
        """Move the messages that no longer belong in this backlog, and return their number."""
        unroutable = await self._route(dead_letters, name)
        moves = []
        async for letter in paced(dead_letters):
            names = unroutable.get(letter) or letter.unconfirmed_targets()
            if name not in names and not _target_of(letter, name):
                moves.append((letter.id, names))
                for target in letter.targets:
                    # A direct reply is never stored, so it is not retried.
                    if not target.record.group:
                        self._attempt(target, OutgoingBatch([letter]))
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
        part = NO_ROUTE, scan.position, DEAD_LETTER_BATCH
        async with self._round(self._source.backlog_bytes(*part)):
            dead_letters = self._read(*part)
            moved = await self._reroute(NO_ROUTE, scan.position, dead_letters)
        scan.position += len(dead_letters) - moved
        scan.due_s = 0 if moved else trio.current_time() + SCAN_PAUSE_S
        backlog = self._source.backlogs.get(NO_ROUTE)
        if backlog is None or scan.position >= backlog.count:
            scan.position = None
        return moved > 0


def _removal(name: int, ids: list[int]) -> op.MoveFromForwardingBacklog:
    return op.MoveFromForwardingBacklog(name, 0, [(each, []) for each in ids])


def _target_of(letter: OutgoingDeadLetter, group: int) -> RouteTarget | None:
    return next((target for target in letter.targets if target.record.group == group), None)
