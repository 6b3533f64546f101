"""The one message of a `basic.get`, from its checkout until its caller has room for it."""

import trio

from broker.model.message import Message, Outcome
from broker.queues.base import FetchedMessage, OutputRoom
from broker.queues.fifo import operations as op
from broker.queues.fifo.subscription import HolderHandle, LocalHolders, with_delivery_count


class SingleGet:
    """Checks out one message, and reads it once there is room."""

    def __init__(self, holders: LocalHolders, room: OutputRoom, with_bcc: bool) -> None:
        self.was_given_up = False  # Then the message is back in its queue.
        self._queue, self._holder, self._room = holders.queue, HolderHandle(holders), room
        self._get = op.GetWithBcc if with_bcc else op.Get
        self._waiting = holders.waiting_deliveries(room, self, with_bcc)
        self._fetched: FetchedMessage | None = None
        self._size_bytes = 0  # Set aside until the caller's task runs.
        self._decided, self._has_ended = trio.Event(), False

    async def run(self) -> FetchedMessage | None:
        """Get the message.

        Cancelling this call requeues it. The room in the output is no longer reserved on return, so
        the caller must send the message before it next awaits.
        """
        try:
            await self._queue.call(self._get(self._holder.number), self._on_result)
            if self._waiting.count:
                await self._decided.wait()
        except BaseException:
            self._waiting.take_all()
            self._holder.withdraw()
            raise
        finally:
            self._has_ended = True
            if self._size_bytes:
                self._room.give_back(self._size_bytes)
            fetched, self._fetched = self._fetched, None
        return fetched

    def _on_result(self, result: object) -> None:
        self._holder.on_granted()
        delivery = result.delivery if isinstance(result, op.DeliveryWithBcc) else result
        if isinstance(delivery, op.Delivery) and not self._has_ended:
            self._waiting.add(delivery)

    # As the recipient of a waiting delivery

    @property
    def timeout_s(self) -> float:
        return self._queue.consumer_timeout_s({})

    def on_ready(self, piece: op.Delivery, messages: list[Message]) -> None:
        [message] = with_delivery_count(self._queue.record, piece, messages)
        redelivered = piece.returns > 0
        self._fetched = FetchedMessage(
            self._holder, piece.first, redelivered, message, piece.remaining
        )
        self._size_bytes = piece.size_bytes
        self._room.set_aside(piece.size_bytes)
        self._decided.set()

    def on_given_up(self, deliveries: list[op.Delivery]) -> None:
        self._holder.settle(Outcome.RETURN, [(each.first, each.count) for each in deliveries])
        self.was_given_up = True
        self._decided.set()
