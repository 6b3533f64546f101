"""Keeps a transaction's acknowledgements and rejections, and finds out if they took effect."""

from functools import partial

import trio

from broker.core.memory import ALLOWANCE_BYTES, MemoryShare, Reservation
from broker.core.unacked import DeliveryRange
from broker.model.errors import InvalidRequestError, MemoryLimitError
from broker.model.message import Outcome
from broker.queues.base import CALL_TIMEOUT_S, TransactionalHolder

Settlement = tuple[Outcome, list[DeliveryRange]]

_REQUEUEING = (Outcome.REQUEUE, Outcome.RETURN)
RANGE_COST_BYTES = 200


class PendingSettlements:
    """Holds what a channel has settled in its open transaction, within the memory budget."""

    def __init__(self, share: MemoryShare) -> None:
        self.settlements: list[Settlement] = []
        self._size_bytes, self._memory = 0, Reservation(share)

    @property
    def count(self) -> int:
        return sum(each.count for _, ranges in self.settlements for each in ranges)

    def add(self, outcome: Outcome, ranges: list[DeliveryRange]) -> None:
        """Add settlements, and raise MemoryLimitError if they overfill the share.

        They are kept even then, so that closing the channel finds their holders and requeues them.
        """
        if self.settlements and self.settlements[-1][0] is outcome:
            self.settlements[-1][1].extend(ranges)
        else:
            self.settlements.append((outcome, ranges))
        self._size_bytes += RANGE_COST_BYTES * len(ranges)
        if self._size_bytes > ALLOWANCE_BYTES:
            self._memory.force(self._size_bytes)
            if (share := self._memory.share).used_bytes > share.limit_bytes:
                cause = "the transaction has too many acknowledgements and rejections"
                raise MemoryLimitError(f"{cause}: {share.describe_limit()}")

    def take(self) -> list[Settlement]:
        settlements, self.settlements, self._size_bytes = self.settlements, [], 0
        self._memory.release()
        return settlements


def _holders(settlements: list[Settlement]) -> dict[TransactionalHolder, None]:
    """The holders that must commit. A message that was taken back needs no requeueing."""
    holders: dict[TransactionalHolder, None] = {}
    for outcome, spans in settlements:
        for span in spans:
            assert isinstance(span.holder, TransactionalHolder)
            if not (outcome in _REQUEUEING and span.holder.is_taken_back):
                holders[span.holder] = None
    return holders


def require_held(settlements: list[Settlement]) -> None:
    if any(holder.is_taken_back for holder in _holders(settlements)):
        detail = "the transaction settles a message that its queue has already requeued"
        raise InvalidRequestError(detail)


async def wait_committed(settlements: list[Settlement]) -> None:
    """Call it right after settling them. An error or a cancellation withdraws nothing."""
    waiting, decided = _holders(settlements), trio.Event()

    def on_done(holder: TransactionalHolder, is_committed: bool) -> None:
        if is_committed:
            del waiting[holder]
        if not (is_committed and waiting):
            decided.set()

    for holder in list(waiting):
        holder.commit(partial(on_done, holder))
    if waiting:
        with trio.move_on_after(CALL_TIMEOUT_S):
            await decided.wait()
    if waiting:
        detail = (
            "partial tx completion: a queue did not commit the acknowledgements, "
            "so their messages may be delivered again"
        )
        raise InvalidRequestError(detail)
