"""A source and a destination on the AMQP 1.0 client."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import trio

from broker.bridges.amqp10.connection import LinkConnection
from broker.bridges.amqp10.overrides import SectionOverrides
from broker.bridges.definitions import MAX_PREFETCH
from broker.bridges.ends import Confirmation, Deliveries
from broker.bridges.errors import RemoteError
from broker.formats.amqp10_mapping import EntryToNative, FromAmqp10, ToAmqp10
from broker.model.errors import MessageTooLargeError, NotSupportedError
from broker.model.message import Message
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.assembly import MessageAssembly
from broker.protocols.amqp10.frames import Parts, TransferEncoder
from broker.protocols.amqp10.scanner import Acceptances, Event, Frame, Transfers

DURABLE = 2  # A queue that an address declares on the way is then durable.
BLOCKED_AFTER_S = 1  # Without credit.
CONVERTED_AT_ONCE = 256


class LinkSource:
    """Receives from one address. Its credit keeps the unsettled messages within the prefetch."""

    def __init__(self, connection: LinkConnection, keeps_format: bool) -> None:
        """With `keeps_format`, messages are not converted to AMQP 0-9-1."""
        self.uri, self.retain = connection.uri, connection.window.retain
        self._connection, self._assembly = connection, MessageAssembly(self._require_size)
        self._new_converter = EntryToNative if keeps_format else FromAmqp10
        self._inbox: deque[bytes] = deque()
        self._unsettled: deque[int] = deque()  # The delivery ids, in the order of their tags.
        self._prefetch = self._delivery_count = 0
        self._next_tag, self._has_stopped = 1, False

    async def attach(self, name: str, address: str) -> None:
        ends = p.Source(address, DURABLE), p.Target()
        attach = p.Attach(name, 0, p.RECEIVER, p.UNSETTLED, p.SETTLES_FIRST, *ends)
        answer = await self._connection.attach(attach, self)
        self._delivery_count = answer.initial_delivery_count or 0

    # As a `Source`

    @property
    def is_open(self) -> bool:
        return self._connection.error is None

    async def count_ready(self) -> int:
        raise NotSupportedError("AMQP 1.0 does not tell the length of a queue")

    async def start(self, prefetch: int) -> None:
        self._prefetch = prefetch or MAX_PREFETCH
        self._grant()

    async def receive(self) -> list[Deliveries]:
        await trio.lowlevel.checkpoint()
        await self._connection.until(lambda: self._inbox or self._has_stopped)
        self._connection.require_open()
        # Messages are settled by position, so none may leave the inbox if a conversion fails.
        convert = self._new_converter("")
        messages = [convert(data, b"") for data in islice(self._inbox, CONVERTED_AT_ONCE)]
        self.retain(-sum([len(self._inbox.popleft()) for _ in messages]))
        run = Deliveries(self._next_tag, False, messages, 0).part(0, len(messages))
        self._next_tag += len(messages)
        return [run] if messages else []

    async def acknowledge(self, deliveries: list[Deliveries]) -> None:
        self._connection.require_open()
        self._settle(sum([len(run.messages) for run in deliveries]), p.Accepted())
        self._grant()

    async def stop(self) -> None:
        self._prefetch, self._has_stopped = 0, True
        self._grant()
        self._connection.changed.unpark_all()

    def _grant(self) -> None:
        credit = max(0, self._prefetch - len(self._unsettled))
        self._connection.send_flow(self._delivery_count, credit)

    def _settle(self, count: int, outcome: p.DeliveryState) -> None:
        """Settle the oldest, in one frame if their ids are consecutive."""
        ids = [self._unsettled.popleft() for _ in range(count)]
        is_range = bool(ids) and ids[-1] - ids[0] == count - 1
        for first, last in [(ids[0], ids[-1])] if is_range else zip(ids, ids, strict=True):
            self._connection.send(p.Disposition(p.RECEIVER, first, last, True, outcome))

    # As a `ClientLink`

    @property
    def arriving_bytes(self) -> int:
        return self._assembly.held_bytes

    def _require_size(self, size_bytes: int) -> None:
        limits = self._connection.limits
        if size_bytes > limits.message_bytes:
            raise MessageTooLargeError(size_bytes, limits.message_bytes, limits.size_limit_origin)

    def handle(self, event: Event) -> None:
        batches: list[Transfers] = []
        if isinstance(event, Transfers):
            self._connection.next_incoming_id += len(event.spans)
            batches = self._assembly.finish(event)
        elif isinstance(event, Frame) and isinstance(event.body, p.Transfer):
            self._connection.next_incoming_id += 1
            self._delivery_count += bool(event.body.aborted)
            batches = [whole] if (whole := self._assembly.add(event)) else []
        for _, _, first_id, _, data, spans in batches:
            self._require_size(max([end - start for start, end in spans]))
            self._delivery_count += len(spans)
            self._unsettled += range(first_id, first_id + len(spans))
            if len(self._unsettled) > MAX_PREFETCH:
                raise self._connection.failure("it has sent messages without credit")
            if not self._has_stopped:
                self._inbox += (data[start:end] for start, end in spans)
                self.retain(sum([end - start for start, end in spans]))

    def leave(self) -> None:
        """What is released does not count as a failed delivery."""
        self._prefetch, self._has_stopped = 0, True
        self._grant()
        self._settle(len(self._unsettled), p.Released())
        self._drop_inbox()

    def on_end(self, error: RemoteError) -> None:
        self._drop_inbox()

    def _drop_inbox(self) -> None:
        self.retain(-sum(map(len, self._inbox)))
        self._inbox.clear()


class _Outgoing(NamedTuple):
    """A message, and where its outcome is reported."""

    message: Message
    confirmation: Confirmation
    position: int


class LinkDestination:
    """Sends to one address, as far as the broker's credit and its session's window allow."""

    arriving_bytes = 0

    def __init__(
        self, connection: LinkConnection, is_settled: bool, overrides: SectionOverrides
    ) -> None:
        """With `is_settled`, a message counts as stored once it is sent."""
        self.uri, self.watch = connection.uri, connection.watch
        self._connection, self._is_settled, self._overrides = connection, is_settled, overrides
        self._transfers = TransferEncoder(0, 0, is_settled, connection.frame_max)
        self._waiting: deque[_Outgoing] = deque()
        self._frames: deque[Parts] = deque()  # The rest of the first, once it has begun.
        self._unsettled: dict[int, _Outgoing] = {}  # By delivery id, oldest first.
        self._delivery_count = self._credit = 0
        self._last_sent_s = 0.0

    async def attach(self, name: str, address: str) -> None:
        mode = p.SETTLED if self._is_settled else p.UNSETTLED
        ends = p.Source(), p.Target(address, DURABLE)
        attach = p.Attach(name, 0, p.SENDER, mode, p.SETTLES_FIRST, *ends, initial_delivery_count=0)
        await self._connection.attach(attach, self)

    # As a `Destination`

    @property
    def is_blocked(self) -> bool:
        return bool(self._waiting) and trio.current_time() > self._last_sent_s + BLOCKED_AFTER_S

    def send(self, deliveries: list[Deliveries]) -> Confirmation:
        self._connection.require_open()
        messages = [message for run in deliveries for message in run.messages]
        confirmation, self._last_sent_s = Confirmation(len(messages)), trio.current_time()
        self._waiting += (_Outgoing(each, confirmation, at) for at, each in enumerate(messages))
        self._send_waiting()
        return confirmation

    async def drain(self) -> None:
        await self._connection.until(lambda: not self._waiting)
        await self._connection.writer.drain()

    def _send_waiting(self) -> None:
        connection, encode, parts = self._connection, ToAmqp10(), []
        while self._waiting and connection.remote_incoming_window > 0:
            if not self._frames:
                if self._credit <= 0:
                    break
                self._begin(self._waiting[0], encode)
            parts += self._frames.popleft()
            connection.next_outgoing_id += 1
            connection.remote_incoming_window -= 1
            if not self._frames:
                sent = self._waiting.popleft()
                sent.confirmation.answer([sent.position] if self._is_settled else [], True)
        if parts:
            self._last_sent_s = trio.current_time()
            connection.writer.send(b"".join(parts))

    def _begin(self, outgoing: _Outgoing, encode: Callable[[Message], bytes]) -> None:
        delivery_id = self._delivery_count & p.MAX_UINT
        encoded = self._overrides.apply(encode(outgoing.message))
        self._frames += self._transfers.split(delivery_id, (b"", encoded))
        self._delivery_count, self._credit = self._delivery_count + 1, self._credit - 1
        if not self._is_settled:
            self._unsettled[delivery_id] = outgoing

    # As a `ClientLink`

    def handle(self, event: Event) -> None:
        match event.body if isinstance(event, Frame) else event:
            case Acceptances(_, first, last):
                self._on_outcome(first, last, True)
            case p.Disposition(p.RECEIVER, first, last, is_settled, state):
                if is_settled or not isinstance(state, p.Received | None):
                    last = first if last is None else last
                    self._on_outcome(first, last, isinstance(state, p.Accepted))
            case p.Flow() as flow:
                if flow.link_credit is not None:
                    unseen = p.serial_difference(self._delivery_count, flow.delivery_count or 0)
                    self._credit = flow.link_credit - max(0, unseen)
                self._send_waiting()

    def _on_outcome(self, first: int, last: int, is_accepted: bool) -> None:
        """Any other outcome than `accepted` is a refusal, so the message is sent again."""
        count = (last - first) % 2**32 + 1
        ids = [n & p.MAX_UINT for n in range(first, first + min(count, len(self._unsettled)))]
        if count > len(ids):
            ids = [n for n in self._unsettled if (n - first) % 2**32 < count]
        for delivery_id in ids:
            if sent := self._unsettled.pop(delivery_id, None):
                sent.confirmation.answer([sent.position], is_accepted)

    def leave(self) -> None:
        """The source still has whatever was not accepted."""

    def on_end(self, error: RemoteError) -> None:
        for outgoing in (*self._unsettled.values(), *self._waiting):
            outgoing.confirmation.fail(error)
