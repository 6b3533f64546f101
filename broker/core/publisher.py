"""Routes a client's messages to queues, and confirms each once all of its queues have it."""

from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from enum import Enum, auto
from math import inf
from operator import call
from typing import Any, Protocol

import trio

from broker.auth.access import UnansweredError
from broker.catalog.view import CatalogView
from broker.core.client_reporter import ClientReporter
from broker.core.counters import PublishCounts
from broker.core.fan_out import MESSAGE_COST_BYTES, FanOut, cost_of, memory_for
from broker.core.flow_control import WAITING_FOR_CONFIRMS, PublishWindow
from broker.core.guard import Guard
from broker.core.run_splitter import MAX_RUNS, PublishBatch, PublishRun, RunSplitter
from broker.model.errors import InvalidRequestError, NotFoundError, UnavailableError
from broker.model.message import Message, MessageMetadata
from broker.queues.base import CALL_TIMEOUT_S, PublishReceipt, RouteTarget
from raft.turns import current_turn

MAX_TRANSACTION_BYTES = 256 << 20
COMMIT_STEP_BYTES = 1 << 20
ROOM_TIMEOUT_S = 5  # For a caller that cannot be blocked.
ROUTE_COST_BYTES = 8  # For each queue of a run in a transaction.

_UNREAD = MessageMetadata(persistent=False)


class CatalogCheck(Enum):
    """What this node has done, since a publish arrived, to learn of the latest bindings."""

    NOT_MADE = auto()
    CAUGHT_UP = auto()
    FAILED = auto()  # The majority is out of reach.


class _Wait(Enum):
    """What the rest of a batch must wait for."""

    CATALOG = auto()
    RIGHTS = auto()
    ROOM = auto()
    TURN = auto()


class ConfirmListener(Protocol):
    """Tells a client which of its messages are safe."""

    def expect(self, count: int) -> Callable[[int], None]:
        """The client's next `count` messages are on their way.

        The result is called once, with how many of the first of them are stored.
        """


class Publisher:
    """Publishes one client's messages in order, with confirms, in transactions or with neither."""

    def __init__(
        self,
        splitter: RunSplitter,
        catalog: CatalogView,
        window: PublishWindow,
        guard: Guard,
        on_unroutable: Callable[[list[Message]], None],
        counts: PublishCounts,
        reporter: ClientReporter,
    ) -> None:
        self._reporter, self._traced_vhosts = reporter, reporter.tracer.vhosts
        self.confirms: ConfirmListener | None = None
        self.transaction: deque[PublishRun] | None = None
        self._splitter, self._catalog, self.window = splitter, catalog, window
        self._on_unroutable = guard(on_unroutable)
        self._counts, self._has_published = counts, False
        # `_confirm(f, n)` calls the front end's `f(n)` under the guard.
        self._confirm: Callable[[Callable[[int], None], int], None] = guard(call)
        self._transaction_bytes = 0  # The size of the open transaction's messages.
        self._staged_bytes = 0  # The memory that the open transaction takes.
        self._wanted_bytes = 0  # The memory needed by the runs that last waited for room.
        self._in_flight = 0
        self._refused = 0
        self._settled = trio.lowlevel.ParkingLot()

    def confirm_to(self, listener: ConfirmListener) -> None:
        if self.transaction is not None:
            raise InvalidRequestError("cannot switch from tx to confirm mode")
        self.confirms = listener

    def confine_to(self, queue: RouteTarget) -> None:
        """Send all further messages to this queue alone. They must name it as their routing key."""
        self._splitter.only_queue = queue

    # Publishing

    def publish(
        self, batch: PublishBatch, check: CatalogCheck, is_admitted: bool
    ) -> Coroutine[Any, Any, CatalogCheck] | None:
        """Returns None once every message is on its way to its queues, unroutable or nacked.

        Otherwise it returns a coroutine, which the caller must await before its next request. The
        coroutine returns the catalog check that was made, which also holds for every publish that
        arrived before this call. `is_admitted` means that the caller has just found room for the
        batch in the publish window.
        """
        wait = self._publish_some(batch, check, free_operations=1 if is_admitted else 0)
        return self._publish_rest(batch, check, wait) if wait else None

    async def _publish_rest(
        self, batch: PublishBatch, check: CatalogCheck, wait: _Wait | FanOut | None
    ) -> CatalogCheck:
        while wait:
            if isinstance(wait, FanOut):
                await wait.finish()
            elif wait is _Wait.CATALOG:
                has_caught_up = await self._catalog.catch_up_unless_cut_off()
                check = CatalogCheck.CAUGHT_UP if has_caught_up else CatalogCheck.FAILED
            elif wait is _Wait.RIGHTS:
                await self._splitter.ask_rights(batch)
            elif wait is _Wait.ROOM:
                await self.window.wait_for_room(self._wanted_bytes)
            if current_turn().is_over():
                await current_turn().wait()
            wait = self._publish_some(batch, check, inf if wait is _Wait.ROOM else 0)
        return check

    def _publish_some(
        self, batch: PublishBatch, check: CatalogCheck, free_operations: float
    ) -> _Wait | FanOut | None:
        """Publish what can go now, and remove it from the batch.

        The publish window is not checked if the first runs need at most `free_operations` enqueue
        operations, because the caller has already found room for those.
        """
        while batch.messages:
            try:
                runs = self._route(batch, check)
            except UnansweredError:
                return _Wait.RIGHTS
            if runs is None:
                return _Wait.CATALOG
            if self.transaction is None and not self._has_room(runs, free_operations):
                return _Wait.ROOM
            batch.remove(runs)
            self._count_received(runs)
            if self._traced_vhosts:
                self._reporter.trace_publishes(runs)
            if self.transaction is not None:
                self._stage(self.transaction, runs)
            elif fan_out := self._send(runs):
                return fan_out
            if batch.messages and current_turn().is_over():
                return _Wait.TURN
            free_operations = 0
        return None

    def _count_received(self, runs: list[PublishRun]) -> None:
        counts = self._counts
        if not self._has_published:
            self._has_published = True
            counts.publishers += 1
        for messages, size_bytes, metadata, _, _, _ in runs:
            count = len(messages)
            # The properties of a run are alike, so the first stand for all.
            other_bytes = count * (len(messages[0][1]) + len(metadata.bcc))
            counts.note_received(count, max(0, size_bytes - other_bytes))
            if self.confirms:
                counts.received_confirm += count

    def close(self) -> None:
        self.discard_transaction()
        self._counts.publishers -= self._has_published
        self._has_published = False

    def _route(self, batch: PublishBatch, check: CatalogCheck) -> list[PublishRun] | None:
        """The batch's first runs, or None if the catalog must be checked first.

        That is so if a message has no route, or needs a confirm while this node has no lease.
        """
        catalog = self._catalog
        is_promised = self.confirms is not None or self.transaction is not None
        is_stale = is_promised and check is not CatalogCheck.CAUGHT_UP and not catalog.is_current
        if is_stale and check is CatalogCheck.NOT_MADE:
            if catalog.is_cut_off:
                check = CatalogCheck.FAILED
            elif not catalog.confirms_by_name_at_once:
                return None
        try:
            runs = self._splitter.split(batch, is_stale)
        except NotFoundError:
            if check is CatalogCheck.CAUGHT_UP:
                raise
            runs = [PublishRun(batch.messages, batch.size_bytes, _UNREAD, [], batch.mandatory)]
        if check is CatalogCheck.CAUGHT_UP or all(run.queues for run in runs):
            return runs
        if check is CatalogCheck.NOT_MADE:
            return None
        return [run._replace(is_refused=not run.queues) for run in runs]

    def _has_room(self, runs: list[PublishRun], free_operations: float) -> bool:
        operations = len(runs[0].queues) if len(runs) == 1 else sum([len(r.queues) for r in runs])
        if operations <= free_operations:
            return True
        self._wanted_bytes = memory_for(runs)
        return self.window.has_room(self._wanted_bytes)

    def _refuse(self, count: int) -> None:
        self._refused += count
        if self.confirms:
            self.confirms.expect(count)(0)

    def _send(self, runs: list[PublishRun]) -> FanOut | None:
        """Returns what is left to finish, if the runs could not all go to their queues now."""
        if len(runs) == 1 and len(queues := (run := runs[0]).queues) == 1:
            receipt = self._expect(run, memory_bytes=cost_of(run))
            queues[0].publish(run.messages, run.size_bytes, run.metadata, receipt)
            return None
        parts = []
        for run in runs:
            if run.queues:
                parts.append((run, self._expect(run, memory_bytes=0)))
            elif run.is_refused:
                self._refuse(len(run.messages))
            else:
                self._drop_unroutable(run)
        if not parts or (fan_out := FanOut(parts, self.window)).advance():
            return None
        return fan_out

    def _drop_unroutable(self, run: PublishRun) -> None:
        count = len(run.messages)
        if run.mandatory:
            self._counts.unroutable_returned += count
            self._on_unroutable(run.messages)
        else:
            self._counts.unroutable_dropped += count
        if self.confirms:
            self._counts.confirmed += count
            self._confirm(self.confirms.expect(count), count)

    def _expect(self, run: PublishRun, memory_bytes: int) -> PublishReceipt:
        """Charge the run to the window, and confirm it once the receipt has all answers."""
        window, count, sent_at = self.window, len(run.messages), trio.current_time()
        on_answer = self.confirms.expect(count) if self.confirms else None
        work_bytes = cost_of(run) * len(run.queues)

        def on_done(receipt: PublishReceipt) -> None:
            if on_answer:
                self._confirm(on_answer, receipt.accepted)
                window.note_confirm(sent_at, count)
                self._counts.confirmed += receipt.accepted
            self._refused += count - receipt.accepted
            self._in_flight -= 1
            window.release(work_bytes, memory_bytes)
            if self._settled and not self._in_flight:
                self._settled.unpark_all()

        self._in_flight += 1
        self._counts.routed += count * len(run.queues)
        window.charge(work_bytes, memory_bytes)
        return PublishReceipt(count, len(run.queues), on_done)

    async def wait_settled(self) -> None:
        """Wait until every queue has answered for what was sent to it."""
        while self._in_flight:
            await self._settled.park()

    # Transactions

    def begin_transactions(self) -> None:
        if self.confirms:
            raise InvalidRequestError("cannot switch from confirm to tx mode")
        if self.transaction is None:
            self.transaction, self._refused = deque(), 0

    def _stage(self, transaction: deque[PublishRun], runs: list[PublishRun]) -> None:
        for run in runs:
            if run.is_refused:
                self._refuse(len(run.messages))
                continue
            self._transaction_bytes += run.size_bytes + MESSAGE_COST_BYTES * len(run.messages)
            if self._transaction_bytes > MAX_TRANSACTION_BYTES:
                detail = f"a transaction may hold at most {MAX_TRANSACTION_BYTES} bytes of messages"
                raise InvalidRequestError(detail)
            size_bytes = _staged_cost(run)
            self.window.stage(size_bytes, self._staged_bytes + size_bytes)
            self._staged_bytes += size_bytes
            transaction.append(run)

    def _require_transaction(self) -> deque[PublishRun]:
        if self.transaction is None:
            raise InvalidRequestError("channel is not transactional")
        return self.transaction

    async def commit(self) -> None:
        """As safe as a confirm. As in RabbitMQ, it is not atomic across queues."""
        transaction, turn = self._require_transaction(), current_turn()
        self._transaction_bytes = 0
        while transaction:
            await self.window.wait_for_room(self._staged_bytes)
            if (runs := self._unstage_some(transaction)) and (fan_out := self._send(runs)):
                await fan_out.finish()
            if transaction and turn.is_over():
                await turn.wait()
        await self.wait_settled()
        if self._refused:
            raise InvalidRequestError("partial tx completion")

    def _unstage_some(self, transaction: deque[PublishRun]) -> list[PublishRun]:
        runs: list[PublishRun] = []
        size_bytes = 0
        while transaction and len(runs) < MAX_RUNS and size_bytes < COMMIT_STEP_BYTES:
            runs.append(transaction.popleft())
            size_bytes += _staged_cost(runs[-1])
        self._staged_bytes -= size_bytes
        self.window.unstage(size_bytes)
        return runs

    def rollback(self) -> None:
        self._require_transaction()
        self.discard_transaction()
        self._refused = 0

    def discard_transaction(self) -> None:
        """Drop the open transaction's messages. A commit that is under way then fails."""
        if self.transaction:
            self._refused += len(self.transaction)
            self.transaction.clear()
            self.window.unstage(self._staged_bytes)
        self._transaction_bytes = self._staged_bytes = 0


def _staged_cost(run: PublishRun) -> int:
    return cost_of(run) + ROUTE_COST_BYTES * len(run.queues)


async def publish_and_wait(
    window: PublishWindow,
    queues: Sequence[RouteTarget],
    messages: list[Message],
    metadata: MessageMetadata,
) -> int:
    """For a caller that cannot be blocked. Returns how many of the first all queues confirmed."""
    size_bytes = sum(len(properties) + len(body) for _, properties, body in messages)
    run = PublishRun(messages, size_bytes, metadata, list(queues), mandatory=False)
    memory_bytes, answered = memory_for([run]), trio.Event()
    if window.alarm is None:
        with trio.move_on_after(ROOM_TIMEOUT_S) as waiting:
            await window.wait_for_room(memory_bytes)
    if window.alarm or waiting.cancelled_caught:
        raise UnavailableError(f"publishers are blocked: {window.alarm or WAITING_FOR_CONFIRMS}")
    receipt = PublishReceipt(len(messages), len(queues), lambda _: answered.set())
    with trio.move_on_after(CALL_TIMEOUT_S):
        if not (fan_out := FanOut([(run, receipt)], window)).advance():
            await fan_out.finish()
        await answered.wait()
        return receipt.accepted
    raise UnavailableError("no confirm came in time, though it may yet be stored")
