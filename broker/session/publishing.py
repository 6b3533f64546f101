"""The publishing half of a channel: routing, returns, confirms and transactions."""

from enum import Enum, auto

import trio

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.events import Publishes
from broker.amqp.frames import return_frames
from broker.queues.base import Receipt
from broker.session.confirms import Confirms
from broker.session.link import ClientLink
from broker.session.parcels import Parcel, Sorter

MAX_TRANSACTION_BYTES = 256 << 20
MESSAGE_COST_BYTES = 100  # Charged per message, so that empty ones are bounded too.


class View(Enum):
    """How far this node's catalog can be trusted where a lease is missing or no proof."""

    UNCHECKED = auto()
    CURRENT = auto()  # It caught up after the publish arrived.
    CUT_OFF = auto()  # It tried, and could not.


class Publishing:
    def __init__(self, link: ClientLink, channel: int) -> None:
        self.confirms: Confirms | None = None
        self.transaction: list[Parcel] | None = None
        self.sorter = Sorter(link.broker, link.access)
        self._link, self._channel, self._flow = link, channel, link.broker.flow
        self._transaction_bytes = 0
        self._in_flight = 0
        self._refused = 0
        self._settled = trio.lowlevel.ParkingLot()

    def select_confirms(self) -> None:
        if self.transaction is not None:
            raise AmqpError(Reply.PRECONDITION_FAILED, "cannot switch from tx to confirm mode")
        self.confirms = self.confirms or Confirms(self._link, self._channel)

    def select_transactions(self) -> None:
        if self.confirms:
            raise AmqpError(Reply.PRECONDITION_FAILED, "cannot switch from confirm to tx mode")
        if self.transaction is None:
            self.transaction, self._refused = [], 0

    def publish(self, run: Publishes, view: View) -> bool:
        """False, with nothing done, if the catalog must be brought up to date first."""
        if run.immediate:
            raise AmqpError(Reply.NOT_IMPLEMENTED, "immediate=true")
        catalog = self._link.broker.services.catalog
        is_promised = self.confirms is not None or self.transaction is not None
        is_stale = is_promised and view is not View.CURRENT and not catalog.is_current
        if is_stale:
            if view is View.UNCHECKED and not catalog.is_cut_off:
                return False
            view = View.CUT_OFF
        try:
            parcels = self.sorter.sort(run, is_stale)
        except AmqpError as error:
            if error.reply is not Reply.NOT_FOUND or view is View.CURRENT:
                raise
            if view is View.CUT_OFF:
                self._refuse(len(run.messages))
            return view is View.CUT_OFF
        if view is View.UNCHECKED and not all(parcel.queues for parcel in parcels):
            return False
        taken = 0
        for parcel in parcels:
            taken += len(parcel.messages)
            if not parcel.queues and view is View.CUT_OFF:
                self._refuse(len(parcel.messages))
            elif self.transaction is None:
                self._send(parcel)
            else:
                self._stage(self.transaction, parcel)
        if taken < len(run.messages):  # The next one is bad, and now raises its error.
            run.messages = run.messages[taken:]
            return self.publish(run, view)
        return True

    def _refuse(self, count: int) -> None:
        self._refused += count
        if self.confirms:
            self.confirms.resolve(self.confirms.issue(count), 0)

    def _send(self, parcel: Parcel) -> None:
        messages, size_bytes, traits, queues, _ = parcel
        link, confirms, count = self._link, self.confirms, len(messages)
        ticket = confirms.issue(count) if confirms else None
        cost_bytes = (size_bytes + MESSAGE_COST_BYTES * count) * len(queues)
        sent_at = trio.current_time()

        def on_done(receipt: Receipt) -> None:
            if confirms and ticket:
                confirms.resolve(ticket, receipt.accepted)
                if queues:
                    self._flow.confirm_latencies.observe(trio.current_time() - sent_at, count)
            self._refused += count - receipt.accepted
            self._in_flight -= 1
            link.unconfirmed_bytes -= cost_bytes
            self._flow.confirmed(cost_bytes)
            if self._settled and not self._in_flight:
                self._settled.unpark_all()

        self._in_flight += 1
        link.unconfirmed_bytes += cost_bytes
        self._flow.unconfirmed_bytes += cost_bytes
        receipt = Receipt(count, len(queues), on_done)
        for queue in queues:
            queue.publish(messages, size_bytes, traits, receipt)
        if not queues:
            for message in messages if parcel.mandatory else ():
                link.write(return_frames(self._channel, Reply.NO_ROUTE, message, link.frame_max))
            on_done(receipt)

    async def wait_settled(self) -> None:
        """Wait until every queue has answered for what was sent to it."""
        while self._in_flight:
            await self._settled.park()

    # Transactions

    def _stage(self, transaction: list[Parcel], parcel: Parcel) -> None:
        self._transaction_bytes += parcel.size_bytes + MESSAGE_COST_BYTES * len(parcel.messages)
        if self._transaction_bytes > MAX_TRANSACTION_BYTES:
            detail = f"a transaction may hold at most {MAX_TRANSACTION_BYTES} bytes of messages"
            raise AmqpError(Reply.PRECONDITION_FAILED, detail)
        transaction.append(parcel)

    def _take_transaction(self) -> list[Parcel]:
        if self.transaction is None:
            raise AmqpError(Reply.PRECONDITION_FAILED, "channel is not transactional")
        parcels, self.transaction, self._transaction_bytes = self.transaction, [], 0
        return parcels

    async def commit(self) -> None:
        """As safe as a confirm. As in RabbitMQ, it is not atomic across queues."""
        for parcel in self._take_transaction():
            self._send(parcel)
        await self.wait_settled()
        if self._refused:
            raise AmqpError(Reply.PRECONDITION_FAILED, "partial tx completion")

    def rollback(self) -> None:
        self._take_transaction()
        self._refused = 0
