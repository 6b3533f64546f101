"""Finds out whether a transaction's acknowledgements and rejections took effect."""

from functools import partial

import trio

from broker.core.unacked import DeliveryRange
from broker.model.errors import InvalidRequestError
from broker.model.message import Outcome
from broker.queues.base import CALL_TIMEOUT_S, TransactionalHolder

Settlement = tuple[Outcome, list[DeliveryRange]]

_REQUEUEING = (Outcome.REQUEUE, Outcome.RETURN)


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
