"""Publishes another queue's messages to a classic or quorum queue, which stores each once."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

from broker.model.errors import BrokerError, InvalidRequestError, QueueLockedError
from broker.model.message import IdRange, Message, MessageMetadata, TransferIds
from broker.queues.base import PublishReceipt, QueueClosedError
from broker.queues.fifo import operations as op
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.subscription import RANGE_COST_BYTES
from broker.queues.fifo.transfers import MAX_RANGES

MAX_ID = 1 << 63


class TransferWriter:
    """Stands in for the queue that a sender's messages go to. `transfers.py` has the rules."""

    def __init__(
        self,
        queue: FifoQueueHandle,
        sender: str,
        claim: int,
        on_ended: Callable[[BrokerError], None],
    ) -> None:
        self.record, self._queue = queue.record, queue
        self._sender, self._claim, self._on_ended = sender, claim, on_ended
        self._expected: deque[IdRange] = deque()
        self._to_forget: list[tuple[int, int]] = []
        self._is_forgetting = self._has_ended = False

    @classmethod
    async def claim(
        cls, queue: FifoQueueHandle, sender: str, on_ended: Callable[[BrokerError], None]
    ) -> Self:
        """`on_ended` is called once if the queue will take nothing more under this claim."""
        if queue.cluster_version < op.TRANSFERS_VERSION:
            detail = "moving messages exactly once must wait until every node is upgraded"
            raise InvalidRequestError(detail)
        claim: op.NumberResult = await queue.call(op.ClaimTransfer(sender))
        return cls(queue, sender, claim.value, on_ended)

    def expect(self, ids: Sequence[IdRange]) -> None:
        """Name the messages that will be published next."""
        _require_valid(ids, len(self._expected))
        self._expected += ids

    def publish(
        self,
        messages: list[Message],
        size_bytes: int,
        metadata: MessageMetadata,
        receipt: PublishReceipt,
    ) -> None:
        if (ids := self._take_ids(len(messages))) is None:
            self._end(InvalidRequestError(f"a message for {self.record} came without its id"))
            receipt.resolve(0)
            return

        def on_done(own: PublishReceipt) -> None:
            if own.accepted < own.count:
                self._send_forget()  # Its result says whether the claim still holds.
            receipt.resolve(own.accepted)

        named = metadata._replace(transfer=TransferIds(self._sender, self._claim, ids))
        self._queue.publish(messages, size_bytes, named, PublishReceipt(len(messages), 1, on_done))

    def _take_ids(self, count: int) -> list[IdRange] | None:
        taken = []
        while count and self._expected:
            first, size, may_repeat = self._expected.popleft()
            if size > count:
                self._expected.appendleft((first + count, size - count, may_repeat))
                size = count
            taken.append((first, size, may_repeat))
            count -= size
        return None if count else taken

    def forget(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Call it only once the source has committed the removal of these messages."""
        _require_valid(ranges, len(self._to_forget))
        self._to_forget += ranges
        self._send_forget()

    def _send_forget(self) -> None:
        if self._is_forgetting or self._has_ended:
            return
        ranges, self._to_forget = self._to_forget, []
        self._is_forgetting = True
        operation = op.ForgetTransferred(self._sender, self._claim, ranges)
        self._queue.submit(operation, self._on_forgotten, RANGE_COST_BYTES * len(ranges))

    def _on_forgotten(self, result: Any) -> None:
        self._is_forgetting = False
        if isinstance(result, op.Denied):
            self._end(QueueLockedError(f"{self.record} {result.reason}"))
        elif result is not None:
            self._end(QueueClosedError(self.record))
        elif self._to_forget:
            self._send_forget()

    def _end(self, error: BrokerError) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._on_ended(error)


def _require_valid(ranges: Sequence[IdRange | tuple[int, int]], waiting: int) -> None:
    if waiting + len(ranges) > MAX_RANGES:
        raise InvalidRequestError(f"more than {MAX_RANGES} ranges of message ids are waiting")
    if not all(0 < each[1] <= MAX_ID - each[0] for each in ranges):
        raise InvalidRequestError("a range of message ids is empty, or ends above 63 bits")
