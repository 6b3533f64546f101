"""What travels over the links: Raft's batches, and calls and signals between nodes."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

import trio
from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from cluster.links import Hello, Links, MalformedMessage, Payload
from raft.messages import AppendEntries, Message, PayloadOffer
from raft.multi_raft import MultiRaft
from raft.outbox import BATCH_BYTES, BulkStream
from raft.splicing import encode_around
from raft.workers import WorkerId

SERVE_TIMEOUT_S = 60
_SPLICED_BYTES = 256 << 10

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Procedure(Generic[In, Out]):
    """Names a remote call between nodes, with the msgspec types of its request and answer."""

    name: str
    request_type: type[In]
    answer_type: type[Out]


@dataclass(frozen=True)
class Signal(Generic[In]):
    """Names a one-way message between nodes, which arrives at most once and in order."""

    name: str
    type: type[In]


class RaftBatch(Struct, array_like=True, tag=1, gc=False):
    """Carries the Raft messages of all groups that one node has for another in one turn."""

    messages: list[Message]


class _CallPacket(Struct, array_like=True, tag=2):
    """Carries the request of a remote call."""

    number: int
    name: str
    request: bytes


class _AnswerPacket(Struct, array_like=True, tag=3):
    """Carries the answer to the call with the same number."""

    number: int
    answer: bytes | None  # None if the node cannot answer.


class _SignalPacket(Struct, array_like=True, tag=4):
    """Carries the value of a signal."""

    name: str
    value: bytes


_Packet = RaftBatch | _CallPacket | _AnswerPacket | _SignalPacket
_packets = msgpack.Decoder(_Packet)
_UNDECODABLE = (DecodeError, UnicodeError, RecursionError)


def decode_packet(payload: Payload) -> _Packet:
    try:
        packet: _Packet = _packets.decode(payload)
    except _UNDECODABLE as error:
        raise MalformedMessage(str(error)) from error
    return packet


def decode(data: bytes, kind: type[In]) -> In:
    try:
        return msgpack.decode(data, type=kind)
    except _UNDECODABLE as error:
        raise MalformedMessage(str(error)) from error


def _is_worth_splicing(append: AppendEntries, is_alone: bool) -> bool:
    """Splicing encodes all else twice, so a smaller entry gains only if there is nothing else."""
    least_bytes = _SPLICED_BYTES if is_alone and len(append.entries) == 1 else BATCH_BYTES
    return bool(append.entries) and len(append.entries[0].data) > least_bytes


class _PendingCall:
    """A call of this node that waits for its answer."""

    def __init__(self) -> None:
        self.done = trio.Event()
        self.answer: bytes | None = None


class PeerMessenger:
    """Sends and dispatches Raft batches, remote calls and signals over the links.

    `links` and `raft` need the messenger when they are built, so they are set afterwards.
    """

    links: Links
    raft: MultiRaft

    def __init__(self, own: WorkerId, nursery: trio.Nursery) -> None:
        self.own, self.name, self.node = own, own.name, own.node
        self.siblings = [worker.name for worker in own.siblings()]
        self.linked: dict[str, Hello] = {}  # Every worker to which a link is up.
        self.peers: dict[str, Hello] = {}  # Of those, the primaries of other nodes.
        self.on_peer_change: list[Callable[[str], None]] = []
        self._nursery = nursery
        self._procedures: dict[str, tuple[type[Any], Callable[[Any], Awaitable[Any]]]] = {}
        self._listeners: dict[str, tuple[type[Any], Callable[[str, Any], None]]] = {}
        self._pending: dict[str, dict[int, _PendingCall]] = {}
        self._numbers = count(1)

    def reachable(self) -> list[str]:
        return [self.node, *self.peers]

    def workers(self) -> list[str]:
        return [self.name, *self.linked]

    # Calls and signals

    def serve(self, procedure: Procedure[In, Out], answer: Callable[[In], Awaitable[Out]]) -> None:
        self._procedures[procedure.name] = procedure.request_type, answer

    def listen(self, signal: Signal[In], listener: Callable[[str, In], None]) -> None:
        self._listeners[signal.name] = signal.type, listener

    def tell(self, worker: str, signal: Signal[In], value: In) -> None:
        self.links.send(worker, msgpack.encode(_SignalPacket(signal.name, msgpack.encode(value))))

    def tell_all(self, signal: Signal[In], value: In) -> None:
        for worker in self.linked:
            self.tell(worker, signal, value)

    async def call(self, worker: str, procedure: Procedure[In, Out], request: In) -> Out:
        """Ask any worker, this one included. Raises ConnectionError if it cannot answer."""
        if worker == self.name:
            answer: Out = await self._procedures[procedure.name][1](request)
            return answer
        if (calls := self._pending.get(worker)) is None:
            raise ConnectionError(f"{worker} is unreachable")
        number = next(self._numbers)
        pending = calls[number] = _PendingCall()
        try:
            call = _CallPacket(number, procedure.name, msgpack.encode(request))
            self.links.send(worker, msgpack.encode(call))
            await pending.done.wait()
        finally:
            del calls[number]
        if pending.answer is None:
            raise ConnectionError(f"{worker} did not answer")
        return msgpack.decode(pending.answer, type=procedure.answer_type)

    async def call_all(
        self,
        procedure: Procedure[In, Out],
        request: In,
        timeout_s: float,
        workers: Iterable[str] | None = None,
    ) -> dict[str, Out]:
        """The answers, by worker, that come in time. By default it asks all, this one included."""
        answers: dict[str, Out] = {}

        async def ask(worker: str) -> None:
            with suppress(ConnectionError):
                answers[worker] = await self.call(worker, procedure, request)

        with trio.move_on_after(timeout_s):
            async with trio.open_nursery() as nursery:
                for worker in (*self.linked, self.name) if workers is None else workers:
                    nursery.start_soon(ask, worker)
        return answers

    def _on_call(self, sender: str, call: _CallPacket) -> None:
        async def answer(compute: Callable[[Any], Awaitable[Any]], request: Any) -> None:
            link, result = self.linked.get(sender), None
            with trio.move_on_after(SERVE_TIMEOUT_S):
                result = msgpack.encode(await compute(request))
            if self.linked.get(sender) is link:
                self.links.send(sender, msgpack.encode(_AnswerPacket(call.number, result)))

        if served := self._procedures.get(call.name):
            self._nursery.start_soon(answer, served[1], decode(call.request, served[0]))
        else:
            self.links.send(sender, msgpack.encode(_AnswerPacket(call.number, None)))

    # For the links

    def on_up(self, hello: Hello) -> None:
        self.linked[hello.name] = hello
        if hello.worker.number == 0 and hello.name != self.node:
            self.peers[hello.name] = hello
        self._pending[hello.name] = {}
        self.raft.on_link_up(hello.worker, hello.boot_id)
        for listener in self.on_peer_change:
            listener(hello.name)

    def on_down(self, name: str) -> None:
        hello = self.linked.pop(name)
        self.peers.pop(name, None)
        for pending in self._pending.pop(name).values():
            pending.done.set()
        self.raft.on_link_down(hello.worker)
        for listener in self.on_peer_change:
            listener(name)

    def on_drained(self, name: str) -> None:
        self.raft.on_link_drained()

    def on_message(self, name: str, payload: Payload) -> None:
        packet = decode_packet(payload)
        if isinstance(packet, RaftBatch):
            if len(payload) > BATCH_BYTES:  # Let it be freed before the work that it causes.
                self._on_batch(name, packet)
            else:
                self.raft.scheduler.directly_after(self._on_batch, name, packet)
        elif isinstance(packet, _CallPacket):
            self._on_call(name, packet)
        elif isinstance(packet, _SignalPacket):
            if listener := self._listeners.get(packet.name):
                listener[1](name, decode(packet.value, listener[0]))
        elif pending := self._pending[name].get(packet.number):
            pending.answer = packet.answer
            pending.done.set()

    def _on_batch(self, sender: str, batch: RaftBatch) -> None:
        try:
            for message in batch.messages:
                self.raft.receive(sender, message)
        except _UNDECODABLE as error:  # A notice or a configuration inside it.
            raise MalformedMessage(str(error)) from error

    async def serve_bulk(self, name: str, stream: BulkStream) -> None:
        with suppress(OSError):  # The sender tries again.
            await self.raft.snapshot_transfers.serve(name, stream)

    # For MultiRaft

    def send_batch(self, worker: str, messages: list[Message]) -> None:
        # A large entry is not copied for each follower. One over BATCH_BYTES always travels alone.
        last = messages[-1]
        if type(last) is AppendEntries and _is_worth_splicing(last, len(messages) == 1):
            first, *rest = last.entries
            without_data = replace(last, entries=[replace(first, data=object()), *rest])
            head, tail = encode_around(RaftBatch([*messages[:-1], without_data]), len(first.data))
            self.links.send(worker, head, first.data, tail)
        elif type(last) is PayloadOffer:
            without_payload = RaftBatch([*messages[:-1], replace(last, data=object())])
            head, tail = encode_around(without_payload, len(last.data))
            self.links.send(worker, head, last.data, tail)
        else:
            self.links.send(worker, msgpack.encode(RaftBatch(messages)))

    def backlog_bytes(self, worker: str) -> int:
        return self.links.backlog_bytes(worker)

    def open_bulk(self, worker: str) -> AbstractAsyncContextManager[BulkStream]:
        return self.links.open_bulk(worker)
