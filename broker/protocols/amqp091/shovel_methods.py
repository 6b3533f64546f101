"""A channel's part in a shovel that moves each message exactly once."""

from collections.abc import Callable

from broker.core.channel import SessionChannel
from broker.core.session import Session
from broker.model.errors import BrokerError, InvalidRequestError, MalformedDataError
from broker.model.message import IdRange
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.methods.shovel import ID_RANGE
from broker.queues.fifo.subscription import HolderHandle
from broker.queues.fifo.transfer_writer import TransferWriter


class ShovelMethods:
    """Tells a shovel the ids of its deliveries, and passes the ids of its publishes to a queue."""

    def __init__(
        self, session: Session, channel: SessionChannel, on_ended: Callable[[BrokerError], None]
    ) -> None:
        self._session, self._channel, self._on_ended = session, channel, on_ended
        self._inspected_group: int | None = None
        self._writer: TransferWriter | None = None

    async def serve(self, request: m.ShovelInspect | m.ShovelClaim) -> m.Method:
        """Returns the reply."""
        if isinstance(request, m.ShovelInspect):
            facts = await self._session.transfers.inspect(request.queue)
            self._inspected_group = facts.group
            return m.ShovelInspectOk(facts.identity, facts.next_offset, facts.is_stream)
        transfers = self._session.transfers
        self._writer = await transfers.claim(request.queue, request.sender, self._on_ended)
        self._channel.publisher.confine_to(self._writer)
        return m.ShovelClaimOk()

    def take_ids(self, request: m.ShovelExpect | m.ShovelForget) -> None:
        if self._writer is None:
            raise InvalidRequestError(f"{request.NAME} must follow shovel.claim")
        if len(request.ranges) % ID_RANGE.size:
            raise MalformedDataError(f"the ranges of {request.NAME} are cut short")
        ranges: list[IdRange] = [*ID_RANGE.iter_unpack(request.ranges)]
        if isinstance(request, m.ShovelExpect):
            self._writer.expect(ranges)
        else:
            self._writer.forget([(first, count) for first, count, _ in ranges])

    def origin_of(self, first_number: int) -> m.ShovelOrigin | None:
        """For deliveries that are about to be sent. A successor of the inspected queue has none."""
        span = self._channel.deliveries.unacked.latest
        if span is None or span.first_tag != first_number:
            return None
        holder = span.holder
        if isinstance(holder, HolderHandle) and holder.queue.record.group == self._inspected_group:
            return m.ShovelOrigin(span.first_id)
        return None
