"""One subscription: chunks from a stream to a socket, as far as its credit goes."""

from collections import deque
from collections.abc import Awaitable
from typing import Any, Protocol

import trio

from broker.amqp.errors import AmqpError
from broker.session.link import ClientLink
from broker.stream_protocol.chunks import Delivery, deliveries_of, narrowed, wanted_values
from broker.stream_protocol.commands import OffsetSpec, Subscribe
from broker.stream_protocol.lookup import start_of
from broker.stream_protocol.wire import Code, OffsetType, RefusalError
from broker.streams import operations as op
from broker.streams.batches import CROSSING_MESSAGES, in_pieces
from broker.streams.handle import Stream
from broker.streams.reader import Reader
from broker.streams.scan import PAGE_BYTES, Chunk
from broker.streams.subscriber import Reading

_CROSSING_COST_BYTES = PAGE_BYTES // CROSSING_MESSAGES


class Outlet(Protocol):
    link: ClientLink
    deliver_version: int

    def drop(self, stream: Stream) -> None: ...
    def ask(self, subscription: int, is_active: bool) -> Awaitable[OffsetSpec]: ...


class Feed:
    def __init__(
        self,
        outlet: Outlet,
        stream: Stream,
        request: Subscribe,
        offset_base: int,
        membership: op.Membership | None,
    ) -> None:
        self.id, self.stream, self.membership = request.subscription, stream, membership
        self.properties = request.properties
        self._outlet, self._base, self._credit = outlet, offset_base, request.credit
        self._start = start_of(request.start, offset_base)
        self._wanted = wanted_values(request.properties)
        self._turn = stream.services.cluster.host.turn
        self._number = next(stream.consumer_numbers)
        self._reader: Reader | None = None
        self._chunks: deque[Chunk] = deque()  # The page in hand,
        self._ready: deque[Delivery] = deque()  # and what is left of the chunk before those.
        self._delivered = 0
        self._turns: deque[bool] = deque()  # At most two: to start, and then to yield.
        self._turn_came = trio.lowlevel.ParkingLot()
        self._lifetime = trio.CancelScope()
        stream.subscriptions[self._number] = self
        stream.on_turn[self._number] = self._on_turn

    @property
    def is_active(self) -> bool:
        return self._reader is not None

    def reading(self) -> Reading:
        link, next_offset = self._outlet.link, self._reader.cursor.offset if self._reader else None
        if self._ready or self._chunks:
            next_offset = self._ready[0].first_offset if self._ready else self._chunks[0].offsets[0]
        details = {
            "subscription_id": self.id,
            "credits": self._credit,
            "active": self.is_active,
            "activity_status": self.activity_status,
            "properties": self.properties,
            "connection_details": {"name": link.name, "user": link.user, "node": link.owner.node},
        }
        group, node = self.stream.record.group, link.owner.node
        return Reading(group, self.tag, node, next_offset, False, self._delivered, details=details)

    @property
    def tag(self) -> str:
        return self.properties.get("name") or f"stream.subid-{self.id}"

    @property
    def activity_status(self) -> str:
        if self.membership is None:
            return "up"
        return "single_active" if self.is_active else "waiting"

    # Starting and stopping

    async def start(self) -> None:
        """Nothing is sent before its caller's next wait. `release` must follow."""
        subscribe = op.Subscribe(self._number, self._start, membership=self.membership)
        if result := self.stream.position_without_leader(subscribe):
            self.stream.submit(subscribe, self._on_counted)
        else:
            result = await self.stream.call(subscribe)
        if not isinstance(result, op.Position):
            raise RefusalError(Code.ACCESS_REFUSED, f"{self.stream.record} is in exclusive use")
        if self._lifetime.cancel_called:
            raise RefusalError(Code.STREAM_NOT_AVAILABLE)
        if self.membership is None:
            self._begin(result)

    def _begin(self, position: op.Position) -> None:
        self._reader = Reader(self.stream.replicas, self.stream.record.group, position, self._wake)
        self._wake()

    def _stop(self) -> None:
        self._reader = None
        self._chunks.clear()
        self._ready.clear()

    def renew(self) -> None:
        if self.membership:  # Another member may have its turn by now.
            self.end()
        else:
            self.stream.submit(op.Unsubscribe(self._number))
            self.stream.submit(op.Subscribe(self._number, self._start), self._on_counted)

    def _on_counted(self, result: Any) -> None:
        if not isinstance(result, op.Position):
            self.end()

    def end(self) -> None:
        if not self._lifetime.cancel_called:
            self._outlet.drop(self.stream)

    def release(self) -> None:
        self._stop()
        self._turns.clear()
        self._lifetime.cancel()
        del self.stream.subscriptions[self._number], self.stream.on_turn[self._number]
        group = self.membership.group if self.membership else None
        self.stream.submit(op.Unsubscribe(self._number, group))

    # Taking turns in a group

    def _on_turn(self, is_active: bool) -> None:
        self._turns.append(is_active)
        self._turn_came.unpark()

    async def take_turns(self, group: str) -> None:
        """The client's answer comes after any offset that it stores, and so does the Yield."""
        with self._lifetime:
            while True:
                while not self._turns:
                    await self._turn_came.park()
                is_active = self._turns.popleft()
                self._stop()
                spec = await self._outlet.ask(self.id, is_active)
                if is_active:
                    await self._activate(spec)
                else:
                    self.stream.submit(op.Yield(self._number, group))

    async def _activate(self, spec: OffsetSpec) -> None:
        start = self._start if spec.type is OffsetType.NONE else start_of(spec, self._base)
        try:
            position = await self.stream.call(op.Resolve(start))
        except AmqpError:
            self.end()
        else:
            if not self._lifetime.cancel_called:
                self._begin(position)

    # Delivering

    def add_credit(self, credit: int) -> None:
        self._credit += credit
        self._wake()

    def _wake(self) -> None:
        self._turn.soon(self._pump)

    def _pump(self) -> None:
        """Read at most one page, and send about as much."""
        link = self._outlet.link
        if self._reader is None or not self._credit:
            return
        if link.is_congested:
            link.on_decongested[self._wake] = None
            return
        if not (self._ready or self._chunks):
            self._chunks += in_pieces(self._reader.read(), op.STREAM_ENTRIES)
            if not self._chunks:
                return
        replica = self.stream.replicas.find(self.stream.record.group)
        last_batch_offset = replica.machine.state.index.last_batch_offset if replica else 0
        version, budget_bytes = self._outlet.deliver_version, 2 * PAGE_BYTES
        while self._credit and budget_bytes > 0 and (self._ready or self._chunks):
            if not self._ready:
                budget_bytes -= self._prepare(self._chunks.popleft())
                continue
            delivery = self._ready.popleft()
            link.write(delivery.header(version, self.id, self._base, last_batch_offset))
            link.write(delivery.data)
            self._credit -= 1
            self._delivered += delivery.messages
            budget_bytes -= len(delivery.data)
        if self._credit:
            self._turn.next(self._pump)

    def _prepare(self, chunk: Chunk) -> int:
        """Returns the cost of any conversion, in the bytes that could be sent in that time."""
        if wanted := chunk if self._wanted is None else narrowed(chunk, self._wanted):
            self._ready += deliveries_of(wanted, self._outlet.link.frame_max)
        is_native = chunk.batch.wire_format == op.STREAM_ENTRIES
        return 0 if is_native else _CROSSING_COST_BYTES * (chunk.stop - chunk.start)
