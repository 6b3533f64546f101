"""Forwards one queue's dead letters, or a delayed exchange's due messages, target by target.

A new letter goes straight to its targets. If one refuses it or is slow to answer, the letter is
parked in that target's line, and so are later ones until the line is empty. Each line is retried
by itself with one attempt at a time, so a stuck target holds up no other.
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
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.retry_queues import NO_ROUTE, UNCHECKED, UNPARK_REACH
from broker.queues.fifo.rules import QueueRules
from cluster.interface import RaftGroups
from raft.replica import Replica
from storage.errors import ShortageError, StorageError

PATIENCE_S = 0.5  # How long new letters wait for a target, or for the metadata leader.
RETRY_S = 1.0
SCAN_PAUSE_S = 0.1  # After a batch of unroutable letters that still are.
RESCAN_S = 60  # Even if nothing has changed: a former leader may have parked by an older view.
BATCHES_PER_ROUND = UNPARK_REACH // DEAD_LETTER_BATCH  # So one `Unpark` covers any attempt.


@dataclass
class _Retry:
    """The progress of one line."""

    attempt: ForwardAttempt | None = None
    window: int = 1  # How many letters to try next. It follows what the target has accepted.
    due_s: float = 0


@dataclass
class _Scan:
    """The progress of a pass over the letters that have no route."""

    basis: tuple[int, QueueRules] | None = None  # The metadata index and rules when it began.
    began_s: float = -inf
    position: int | None = None  # None between passes.
    due_s: float = 0


class DeadLetterForwarder:
    """Decides where each of one queue's letters goes, and when, for one term of leadership."""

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
        self._retries: dict[int, _Retry] = {}  # By line.
        self._scan = _Scan()
        self._is_running = False
        self._news = trio.Event()

    @property
    def is_leader(self) -> bool:
        """Any other replica's rules and lines may be out of date, or never change again."""
        return self._replica.leadership is self._leadership

    @property
    def _is_active(self) -> bool:
        return self.is_leader and not (self._machine.state.is_closed or self._source.is_gone)

    @property
    def _rules(self) -> QueueRules:
        """A former leader finishes the letters in its hands by the policies that it knows."""
        if self.is_leader:
            return self._machine.state.rules
        exists = record_of(self._catalog.now, self._replica.id) is not None
        return self._queue.rules if exists else QueueRules()

    def wake(self) -> None:
        if not self._is_running and self._is_active:
            self._is_running = True
            self._nursery.start_soon(self._run)
        elif self._source.may_take:
            self._signal_news()

    def _signal_news(self) -> None:
        self._news.set()

    async def _run(self) -> None:
        source = self._source
        source.follow_upgrade()
        while self._is_active and (source.may_take or source.lines or self._retries):
            self._news = trio.Event()
            # Rerouted letters are older than new ones, so they reach their new lines first.
            has_rerouted = await self._scan_unroutable() | await self._retry_lines()
            if not has_rerouted and self._is_active and source.may_take:
                await self._forward_new()
            elif not has_rerouted:
                with trio.move_on_at(self._next_due_s()):
                    await self._news.wait()
            source.follow_upgrade()
        source.give_back()
        self._is_running = False

    def _next_due_s(self) -> float:
        times_s = [retry.due_s for retry in self._retries.values()]
        if NO_ROUTE in self._source.lines:
            times_s.append(self._scan.due_s)
        return min(times_s, default=0)

    # Routing

    async def _route(
        self, letters: list[OutgoingDeadLetter], line: int | None
    ) -> dict[OutgoingDeadLetter, list[int]]:
        """Find their targets. Returns the line to wait in for each that has no route yet."""
        # Letters that must arrive are like confirmed publishes: old bindings could skip a queue.
        while self._is_active and self._rules.dead_letter_at_least_once:
            if await self._catalog.refresh():
                break
            await trio.sleep(RETRY_S)
        self._router.route(self._queue.record, letters, self._rules)
        unroutable = [letter for letter in letters if letter.is_unroutable]
        if not unroutable:
            return {}
        # A delayed message may be dropped, unless a target has failed to store it before.
        is_just_due = line in (None, UNCHECKED) and letters[0].death is op.DeadLetterReason.DUE
        if self._rules.dead_letter_at_least_once and not is_just_due:
            return {letter: [NO_ROUTE] for letter in unroutable}
        with trio.move_on_after(PATIENCE_S):  # This node may not know of every binding yet.
            if await self._catalog.catch_up():
                self._router.route(self._queue.record, letters, self._rules)
                return {}
        return {letter: [UNCHECKED] for letter in unroutable}

    # New letters

    async def _forward_new(self) -> None:
        batches, unroutable = await self._take_and_route()
        if not (self.is_leader or await self._may_finish_as_former_leader()):
            for batch in batches:
                batch.hold.withdraw()
            return
        must_arrive = self._rules.dead_letter_at_least_once
        tried = await self._try_at_once([letter for batch in batches for letter in batch.letters])
        for batch in batches:
            waiting = {}
            for letter in batch.letters:
                lines = unroutable.get(letter) or letter.unserved()
                if not must_arrive:  # No target may get it twice, even if it is rerouted later.
                    letter.served = [target.record.group for target in letter.targets]
                    lines = [name for name in lines if name not in tried]
                if lines:
                    waiting[letter] = lines
            await self._source.settle(batch, waiting)

    async def _take_and_route(
        self,
    ) -> tuple[list[DeadLetterBatch], dict[OutgoingDeadLetter, list[int]]]:
        batches: list[DeadLetterBatch] = []
        unroutable: dict[OutgoingDeadLetter, list[int]] = {}
        size_bytes = 0
        # While lines are being emptied, new letters must not join them faster than that.
        for _ in range(1 if self._retries else BATCHES_PER_ROUND):
            batches.append(batch := await self._source.take())
            unroutable |= await self._route(batch.letters, None)
            size_bytes += sum(delivery.size_bytes for delivery in batch.deliveries)
            has_more = batch.deliveries and batch.deliveries[-1].remaining
            if not (has_more and self._is_active and size_bytes < DEAD_LETTER_BATCH_BYTES):
                break
        return batches, unroutable

    async def _may_finish_as_former_leader(self) -> bool:
        """The queue drops at-most-once letters that are given back, so these are still sent."""
        return await self._catalog.catch_up() and not self._rules.dead_letter_at_least_once

    async def _try_at_once(self, letters: list[OutgoingDeadLetter]) -> dict[int, ForwardAttempt]:
        """Send to the targets that have no line, and wait a moment for their answers."""
        by_target: dict[RouteTarget, list[OutgoingDeadLetter]] = {}
        for letter in letters:
            for target in letter.targets:
                by_target.setdefault(target, []).append(letter)
        attempts = {}
        for target, addressed in by_target.items():
            name = target.record.group
            if name not in self._source.lines and name not in self._retries:
                attempts[name] = ForwardAttempt(target, addressed, self._signal_news)
        with trio.move_on_after(PATIENCE_S):
            while not all(attempt.is_done for attempt in attempts.values()):
                self._news = trio.Event()
                await self._news.wait()
        for name, attempt in attempts.items():
            if len(attempt.confirmed) < len(attempt.letters):
                self._retries[name] = _Retry(attempt)
        return attempts

    # Parked letters

    def _read(self, name: int, start: int, count: int) -> list[OutgoingDeadLetter]:
        """Nothing if they cannot be read now."""
        try:
            return self._source.read(name, start, count) if self._is_active else []
        except ShortageError:
            return []
        except StorageError as error:
            self._groups.fail(self._replica, error)
            return []

    async def _retry_lines(self) -> bool:
        """Give each line its turn, if that is due. Returns whether any letter was rerouted."""
        lines = self._source.lines
        self._retries |= {n: _Retry() for n in lines if n not in self._retries and n != NO_ROUTE}
        await self._source.unpark(self._end_attempts())
        has_rerouted = False
        for name, retry in list(self._retries.items()):
            if name not in self._source.lines and retry.attempt is None:
                del self._retries[name]
            elif retry.due_s <= trio.current_time():
                retry.due_s = trio.current_time() + RETRY_S
                has_rerouted |= await self._retry(name, retry)
                await trio.lowlevel.checkpoint()
        return has_rerouted

    def _end_attempts(self) -> list[op.Unpark]:
        """A target that accepted anything is tried again at once, and any other after a pause."""
        unparks = []
        for name, retry in self._retries.items():
            if (attempt := retry.attempt) and attempt.is_done:
                retry.attempt, retry.window = None, max(1, 2 * len(attempt.confirmed))
                if attempt.confirmed or not self._rules.dead_letter_at_least_once:
                    retry.due_s = 0
                else:
                    retry.due_s = trio.current_time() + RETRY_S
                if attempt.confirmed and name in self._source.lines:
                    unparks.append(op.Unpark(name, 0, [(e.id, []) for e in attempt.confirmed]))
        return unparks

    async def _retry(self, name: int, retry: _Retry) -> bool:
        """Routes are looked up anew each time, even while the target leaves an attempt open."""
        must_arrive = self._rules.dead_letter_at_least_once
        count = retry.window if must_arrive or retry.attempt else DEAD_LETTER_BATCH
        letters = self._read(name, 0, count)
        if await self._reroute(name, 0, letters):
            retry.window, retry.due_s = DEAD_LETTER_BATCH, 0
            return True
        target = _target_of(letters[0], name) if letters else None
        if target is None or retry.attempt:
            retry.window = 1
            return False
        if not must_arrive:  # Forget them first, or a new leader might send them again.
            await self._source.unpark([op.Unpark(name, 0, [(each.id, []) for each in letters])])
        if self._is_active:
            retry.attempt = ForwardAttempt(target, letters, self._signal_news)
        return False

    async def _reroute(self, name: int, start: int, letters: list[OutgoingDeadLetter]) -> int:
        """Move those that no longer belong in their line. Returns how many there were."""
        unroutable = await self._route(letters, name)
        moves = []
        for letter in letters:
            lines = unroutable.get(letter) or letter.unserved()
            if name not in lines and not _target_of(letter, name):
                moves.append((letter.id, lines))
                for target in letter.targets:
                    if not target.record.group:  # A direct reply is never stored, so has no line.
                        ForwardAttempt(target, [letter], self._signal_news)
        if moves and self._is_active:
            await self._source.unpark([op.Unpark(name, start, moves)])
        return len(moves)

    async def _scan_unroutable(self) -> bool:
        """Any of them may get a route, so all are looked at after each change of the metadata."""
        scan, now_s = self._scan, trio.current_time()
        if NO_ROUTE not in self._source.lines:
            self._scan = _Scan()
            return False
        basis = self._catalog.applied_index, self._rules
        if scan.position is None and (basis != scan.basis or now_s >= scan.began_s + RESCAN_S):
            scan = self._scan = _Scan(basis, now_s, position=0)
        if scan.position is None:
            scan.due_s = now_s + RETRY_S
        if scan.position is None or now_s < scan.due_s:
            return False
        letters = self._read(NO_ROUTE, scan.position, DEAD_LETTER_BATCH)
        moved = await self._reroute(NO_ROUTE, scan.position, letters)
        await trio.lowlevel.checkpoint()
        scan.position += len(letters) - moved
        scan.due_s = 0 if moved else trio.current_time() + SCAN_PAUSE_S
        line = self._source.lines.get(NO_ROUTE)
        if line is None or scan.position >= line.count:
            scan.position = None
        return moved > 0


def _target_of(letter: OutgoingDeadLetter, group: int) -> RouteTarget | None:
    return next((target for target in letter.targets if target.record.group == group), None)
