"""Routes a client's messages to queues, and confirms each once all of its queues have it."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from operator import call
from typing import Protocol

import trio

from broker.catalog.view import CatalogView
from broker.core.flow_control import PublishWindow
from broker.core.guard import Guard
from broker.core.run_splitter import PublishBatch, PublishRun, RunSplitter
from broker.model.errors import InvalidRequestError, NotFoundError, UnavailableError
from broker.model.message import Message, MessageMetadata
from broker.queues.base import CALL_TIMEOUT_S, PublishReceipt, RouteTarget

MAX_TRANSACTION_BYTES = 256 << 20
MESSAGE_COST_BYTES = 100  # Charged per message, so that empty ones are bounded too.


class CatalogCheck(Enum):
    """What this node has done, since a publish arrived, to learn of the latest bindings."""

    NOT_MADE = auto()
    CAUGHT_UP = auto()
    FAILED = auto()  # The majority is out of reach.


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
    ) -> None:
        self.confirms: ConfirmListener | None = None
        self.transaction: list[PublishRun] | None = None
        self._splitter, self._catalog, self._window = splitter, catalog, window
        self._on_unroutable = guard(on_unroutable)
        # `_confirm(f, n)` calls the front end's `f(n)` under the guard.
        self._confirm: Callable[[Callable[[int], None], int], None] = guard(call)
        self._transaction_bytes = 0
        self._in_flight = 0
        self._refused = 0
        self._settled = trio.lowlevel.ParkingLot()

    def confirm_to(self, listener: ConfirmListener) -> None:
        if self.transaction is not None:
            raise InvalidRequestError("cannot switch from tx to confirm mode")
        self.confirms = listener

    # Publishing

    def try_publish(self, batch: PublishBatch, check: CatalogCheck = CatalogCheck.NOT_MADE) -> bool:
        """Returns True once every message is on its way to its queues, unroutable or nacked.

        Returns False, with nothing done, if the bindings may be out of date: a message has no
        route, or it needs a confirm and this node has no routing lease. The caller must then await
        `check_catalog`, and call again with its result.
        """
        catalog = self._catalog
        is_promised = self.confirms is not None or self.transaction is not None
        is_stale = is_promised and check is not CatalogCheck.CAUGHT_UP and not catalog.is_current
        if is_stale:
            if check is CatalogCheck.NOT_MADE and not catalog.is_cut_off:
                return False
            check = CatalogCheck.FAILED
        try:
            runs = self._splitter.split(batch, is_stale)
        except NotFoundError:
            if check is CatalogCheck.CAUGHT_UP:
                raise
            if check is CatalogCheck.FAILED:
                self._refuse(len(batch.messages))
            return check is CatalogCheck.FAILED
        if check is CatalogCheck.NOT_MADE and not all(run.queues for run in runs):
            return False
        taken = 0
        for run in runs:
            taken += len(run.messages)
            if not run.queues and check is CatalogCheck.FAILED:
                self._refuse(len(run.messages))
            elif self.transaction is None:
                self._send(run)
            else:
                self._stage(self.transaction, run)
        if taken < len(batch.messages):  # The next one is bad, and now raises its error.
            batch.messages = batch.messages[taken:]
            return self.try_publish(batch, check)
        return True

    async def check_catalog(self) -> CatalogCheck:
        """The result holds for every publish that arrived before this call."""
        has_caught_up = await self._catalog.catch_up_unless_cut_off()
        return CatalogCheck.CAUGHT_UP if has_caught_up else CatalogCheck.FAILED

    def _refuse(self, count: int) -> None:
        self._refused += count
        if self.confirms:
            self.confirms.expect(count)(0)

    def _send(self, run: PublishRun) -> None:
        messages, size_bytes, metadata, queues, _ = run
        window, count, sent_at = self._window, len(messages), trio.current_time()
        on_answer = self.confirms.expect(count) if self.confirms else None
        cost_bytes = (size_bytes + MESSAGE_COST_BYTES * count) * len(queues)

        def on_done(receipt: PublishReceipt) -> None:
            if on_answer:
                self._confirm(on_answer, receipt.accepted)
                if queues:
                    window.note_confirm(sent_at, count)
            self._refused += count - receipt.accepted
            self._in_flight -= 1
            window.release(cost_bytes, cost_bytes)
            if self._settled and not self._in_flight:
                self._settled.unpark_all()

        self._in_flight += 1
        window.charge(cost_bytes, cost_bytes)
        receipt = PublishReceipt(count, len(queues), on_done)
        for queue in queues:
            queue.publish(messages, size_bytes, metadata, receipt)
        if not queues:
            if run.mandatory:
                self._on_unroutable(messages)
            on_done(receipt)

    async def wait_settled(self) -> None:
        """Wait until every queue has answered for what was sent to it."""
        while self._in_flight:
            await self._settled.park()

    # Transactions

    def begin_transactions(self) -> None:
        if self.confirms:
            raise InvalidRequestError("cannot switch from confirm to tx mode")
        if self.transaction is None:
            self.transaction, self._refused = [], 0

    def _stage(self, transaction: list[PublishRun], run: PublishRun) -> None:
        self._transaction_bytes += run.size_bytes + MESSAGE_COST_BYTES * len(run.messages)
        if self._transaction_bytes > MAX_TRANSACTION_BYTES:
            detail = f"a transaction may hold at most {MAX_TRANSACTION_BYTES} bytes of messages"
            raise InvalidRequestError(detail)
        transaction.append(run)

    def _take_transaction(self) -> list[PublishRun]:
        if self.transaction is None:
            raise InvalidRequestError("channel is not transactional")
        runs, self.transaction, self._transaction_bytes = self.transaction, [], 0
        return runs

    async def commit(self) -> None:
        """As safe as a confirm. As in RabbitMQ, it is not atomic across queues."""
        for run in self._take_transaction():
            self._send(run)
        await self.wait_settled()
        if self._refused:
            raise InvalidRequestError("partial tx completion")

    def rollback(self) -> None:
        self._take_transaction()
        self._refused = 0


async def publish_and_wait(
    window: PublishWindow,
    queues: Sequence[RouteTarget],
    messages: list[Message],
    metadata: MessageMetadata,
) -> int:
    """For a caller that cannot be blocked. Returns how many of the first all queues confirmed."""
    if obstacle := window.obstacle(0):
        raise UnavailableError(f"publishers are blocked: {obstacle}")
    answered = trio.Event()
    size_bytes = sum(len(properties) + len(body) for _, properties, body in messages)

    def on_done(_: PublishReceipt) -> None:
        window.release(size_bytes, size_bytes)
        answered.set()

    window.charge(size_bytes, size_bytes)
    receipt = PublishReceipt(len(messages), len(queues), on_done)
    for queue in queues:
        queue.publish(messages, size_bytes, metadata, receipt)
    with trio.move_on_after(CALL_TIMEOUT_S):
        await answered.wait()
        return receipt.accepted
    raise UnavailableError("no confirm came in time, though it may yet be stored")
