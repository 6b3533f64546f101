"""A small AMQP 1.0 client, on the network seam, for simulated clusters."""

from collections import deque
from typing import Any, NamedTuple

import trio

from broker.formats.amqp10 import Decoder, described
from broker.formats.amqp10_message import DATA, HEADER, PROPERTIES, VALUE
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.assembly import MessageAssembly
from broker.protocols.amqp10.composite import Composite
from broker.protocols.amqp10.errors import Condition
from broker.protocols.amqp10.frames import (
    AMQP_HEADER,
    EMPTY_FRAME,
    SASL_HEADER,
    TransferEncoder,
    frame,
)
from broker.protocols.amqp10.management_links import MANAGEMENT_NODE
from broker.protocols.amqp10.scanner import Acceptances, Event, Frame, FrameScanner, Transfers
from chaos.client import BaseClient, ConnectionLost, Login
from cluster.network import MAX_RECEIVE_BYTES, Socket, SocketWriter

# The conditions that a fault may cause. Any other blames the client.
_FAULT_CONDITIONS = (Condition.CONNECTION_FORCED, Condition.INTERNAL_ERROR, Condition.NOT_FOUND)
BLAMED = 400
FRAME_MAX, WINDOW, HEARTBEAT_S = 4096, 1 << 20, 10


def durable(body: bytes) -> bytes:
    """An encoded message with one data section."""
    return described(HEADER, [True]) + described(DATA, body)


class Received(NamedTuple):
    """A delivery's id, and its encoded message."""

    id: int
    encoded: bytes

    @property
    def sections(self) -> dict[int, Any]:
        spans = Decoder().described_values(self.encoded)
        return {code: Decoder().read(self.encoded, at)[0] for code, _, at, _ in spans}

    @property
    def body(self) -> Any:
        return self.sections[DATA]

    @property
    def is_first(self) -> bool:
        return bool(self.sections[HEADER][3])


class ClientLink:
    """What the broker has said about one link, and the messages that it has sent on it."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.answer: p.Attach | None = None
        self.detach: p.Detach | None = None
        self.flows: list[p.Flow] = []
        self.delivery_count = self.credit_end = 0
        self.messages: deque[Received] = deque()
        self.assembly = MessageAssembly(lambda _: None)

    @property
    def credit(self) -> int:
        return self.credit_end - self.delivery_count


class Amqp10Client(BaseClient):
    """Has one session. Unless `outlives_links`, a link's error counts as the connection's loss."""

    outlives_links = False
    hostname: str | None = None
    window = WINDOW  # How many more transfer frames it takes, from each of its flows on.

    def __init__(self, socket: Socket, login: Login, stall_s: float, nursery: trio.Nursery) -> None:
        super().__init__(socket, login, stall_s, nursery)
        self.outcomes: dict[int, p.DeliveryState | None] = {}  # By the ids of what it has sent.
        self.others: list[Composite] = []  # What belongs to no link.
        self._login, self._writer, self._nursery = login, SocketWriter(socket), nursery
        self._output: list[bytes | memoryview] = []
        self._links: list[ClientLink] = []
        self._pair: tuple[ClientLink, ClientLink] | None = None
        self._next_id = self._frames_sent = self._frames_received = 0
        nursery.start_soon(self._writer.run)

    def send(self, body: Composite | bytes, payload: bytes = b"") -> None:
        self._output.append(body if isinstance(body, bytes) else frame(0, body, payload))

    async def _open(self) -> None:
        self.send(SASL_HEADER)
        self.send(p.SaslInit("PLAIN", "\0{}\0{}".format(*self._login).encode()))
        self.send(AMQP_HEADER)
        self.send(p.Open("chaos", self.hostname, FRAME_MAX))
        self.send(p.Begin(next_outgoing_id=0, incoming_window=self.window, outgoing_window=WINDOW))
        await self.until(lambda: any(isinstance(each, p.Begin) for each in self.others), "begin")
        self._nursery.start_soon(self._send_heartbeats)

    async def _send_heartbeats(self) -> None:
        while True:
            await trio.sleep(HEARTBEAT_S)
            self._writer.send(EMPTY_FRAME)

    # Links

    async def attach(self, role: bool, name: str = "", **fields: Any) -> ClientLink:
        self._links.append(link := ClientLink(len(self._links)))
        self.send(p.Attach(name or f"link{link.handle}", link.handle, role, **fields))
        await self.until(
            lambda: link.detach or (link.answer and (link.answer.source or link.answer.target)),
            "attach",
        )
        return link

    async def sender(self, address: str | None, **fields: Any) -> ClientLink:
        link = await self.attach(p.SENDER, target=p.Target(address), **fields)
        await self.until(lambda: link.credit or link.detach, "credit")
        return link

    async def receiver(self, source: str | p.Source, credit: int, **fields: Any) -> ClientLink:
        source = p.Source(source) if isinstance(source, str) else source
        self.grant(link := await self.attach(p.RECEIVER, source=source, **fields), credit)
        return link

    def grant(self, link: ClientLink, credit: int, drain: bool = False, echo: bool = False) -> None:
        link.credit_end = link.delivery_count + credit
        flow = p.Flow(
            next_incoming_id=self._frames_received,
            incoming_window=self.window,
            next_outgoing_id=self._frames_sent,
            outgoing_window=WINDOW,
            handle=link.handle,
            delivery_count=link.delivery_count,
            link_credit=credit,
            drain=drain,
            echo=echo,
        )
        self.send(flow)

    async def drain(self, link: ClientLink, credit: int) -> None:
        link.flows.clear()
        self.grant(link, credit, drain=True)
        await self.until(lambda: link.flows, "the drain")

    async def detach(self, link: ClientLink) -> None:
        self.send(p.Detach(link.handle, closed=True))
        await self.until(lambda: link.detach, "detach")

    # Messages

    def take_id(self, link: ClientLink) -> int:
        """Count a delivery as sent, and return its id."""
        link.delivery_count += 1
        self._next_id += 1
        return self._next_id - 1

    def publish(self, link: ClientLink, message: bytes, is_settled: bool = False) -> int:
        """Returns the delivery's id. The caller must know that the link has credit."""
        encoder = TransferEncoder(0, link.handle, is_settled, FRAME_MAX)
        for parts in encoder.split(delivery_id := self.take_id(link), (b"", message)):
            self._output += parts
            self._frames_sent += 1
        return delivery_id

    async def outcome_of(self, link: ClientLink, message: bytes) -> p.DeliveryState | None:
        """Publish and wait. Returns None if the link is detached first."""
        sent = self.publish(link, message)
        await self.until(lambda: sent in self.outcomes or link.detach, "an outcome")
        return self.outcomes.pop(sent, None)

    async def take(self, link: ClientLink, count: int = 1) -> list[Received]:
        await self.until(lambda: len(link.messages) >= count, f"{count} messages")
        return [link.messages.popleft() for _ in range(count)]

    def settle(self, first: int, last: int, state: p.DeliveryState) -> None:
        self.send(p.Disposition(p.RECEIVER, first, last, True, state))

    async def manage(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        """Return the status and the body of the management node's answer."""
        if self._pair is None:
            terms: dict[str, Any] = {"name": "pair", "properties": {"paired": True}}
            requests = await self.sender(MANAGEMENT_NODE, **terms)
            self._pair = requests, await self.receiver(MANAGEMENT_NODE, WINDOW, **terms)
        request = described(PROPERTIES, ["id", None, path, method]) + described(VALUE, body)
        self.publish(self._pair[0], request, is_settled=True)
        sections = (await self.take(self._pair[1]))[0].sections
        return int(sections[PROPERTIES][3]), sections[VALUE]

    # The socket

    def _flush(self) -> None:
        output, self._output = self._output, []
        self._writer.send(b"".join(output))

    async def _read(self, socket: Socket) -> None:
        scanner, headers_due = FrameScanner(FRAME_MAX), 1
        while data := await socket.receive(MAX_RECEIVE_BYTES):
            scanner.feed(data)
            while True:
                if headers_due and not scanner.take_header():
                    break
                if (event := scanner.next_event()) is None:
                    headers_due = 0
                    break
                headers_due = isinstance(event, Frame) and isinstance(event.body, p.SaslOutcome)
                self._on_event(event)
            self._waiters.unpark_all()
        self._loss = self._loss or ConnectionLost("the broker hung up")
        self._waiters.unpark_all()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Acceptances):
            self.outcomes |= dict.fromkeys(range(event.first, event.last + 1), p.Accepted())
            return
        if isinstance(event, Transfers):
            self._frames_received += len(event.spans)
            self._on_messages(self._links[event.handle].assembly.finish(event))
            return
        match body := event.body:
            case p.Transfer():
                self._frames_received += 1
                whole = self._links[body.handle].assembly.add(event)
                self._on_messages([whole] if whole else [])
            case p.Attach():
                self._links[body.handle].answer = body
            case p.Flow(handle=int(handle)):
                self._on_flow(self._links[handle], body)
            case p.Disposition(role=p.RECEIVER):
                last = body.first if body.last is None else body.last
                self.outcomes |= dict.fromkeys(range(body.first, last + 1), body.state)
            case p.Detach():
                self._links[body.handle].detach = body
                self._note_error(None if self.outlives_links else body.error)
            case p.SaslOutcome(code=p.SASL_REFUSED):
                self._note_error(p.Error("sasl", "the login was refused"))
            case p.End() | p.Close():
                self.others.append(body)
                self._note_error(body.error)
            case Composite():
                self.others.append(body)

    def _on_flow(self, link: ClientLink, flow: p.Flow) -> None:
        link.flows.append(flow)
        link.credit_end = (flow.delivery_count or 0) + (flow.link_credit or 0)
        if flow.drain:
            link.delivery_count = link.credit_end

    def _on_messages(self, batches: list[Transfers]) -> None:
        for _, handle, first_id, _, data, spans in batches:
            link = self._links[handle]
            link.delivery_count += len(spans)
            link.messages += (Received(n, data[a:b]) for n, (a, b) in enumerate(spans, first_id))

    def _note_error(self, error: p.Error | None) -> None:
        if error and self._loss is None:
            is_fault = error.condition in _FAULT_CONDITIONS
            reason = f"{error.condition}: {error.description}"
            self._loss = ConnectionLost(reason, 0 if is_fault else BLAMED)
