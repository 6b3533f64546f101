"""Finds out whether a transaction's acknowledgements and rejections took effect."""

from functools import partial

import trio

from broker.amqp.errors import AmqpError, Reply
from broker.queues.base import CALL_TIMEOUT_S, Transactional
from broker.queues.operations import Outcome
from broker.session.unacked import Span

Settlement = tuple[Outcome, list[Span]]

_REQUEUEING = (Outcome.REQUEUE, Outcome.RETURN)


def _holdings(settlements: list[Settlement]) -> dict[Transactional, None]:
    """Those that must commit. A message that was taken back needs no further requeueing."""
    holdings: dict[Transactional, None] = {}
    for outcome, spans in settlements:
        for span in spans:
            assert isinstance(span.holding, Transactional)
            if not (outcome in _REQUEUEING and span.holding.is_taken_back):
                holdings[span.holding] = None
    return holdings


def require_held(settlements: list[Settlement]) -> None:
    if any(holding.is_taken_back for holding in _holdings(settlements)):
        detail = "the transaction settles a message that its queue has already requeued"
        raise AmqpError(Reply.PRECONDITION_FAILED, detail)


async def wait_committed(settlements: list[Settlement]) -> None:
    """Call it right after settling them. An error or a cancellation withdraws nothing."""
    waiting, decided = _holdings(settlements), trio.Event()

    def on_done(holding: Transactional, is_committed: bool) -> None:
        if is_committed:
            del waiting[holding]
        if not (is_committed and waiting):
            decided.set()

    for holding in list(waiting):
        holding.commit(partial(on_done, holding))
    if waiting:
        with trio.move_on_after(CALL_TIMEOUT_S):
            await decided.wait()
    if waiting:
        detail = (
            "partial tx completion: a queue did not commit the acknowledgements, "
            "so their messages may be delivered again"
        )
        raise AmqpError(Reply.PRECONDITION_FAILED, detail)
