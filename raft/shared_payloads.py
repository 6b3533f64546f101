"""Lets the requests of many groups contain the same bytes, which cross each link only once."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from msgspec import DecodeError

from raft.messages import ForwardedSplice, Message, PayloadOffer, PayloadRelease

SHARED_PAYLOADS_VERSION = 2  # The machine version from which every node understands them.


class SharedPayload:
    """Stands in for bytes in several operations, and counts those who still need it."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.on_unused: Callable[[SharedPayload], None] | None = None
        self._users = 0

    def __len__(self) -> int:
        return len(self.data)

    def retain(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users and self.on_unused:
            self.on_unused(self)


class SplicedRequest(NamedTuple):
    """An encoded request in three parts, which the leader joins only when it proposes it."""

    head: bytes
    payload: SharedPayload
    tail: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.head) + len(self.payload) + len(self.tail)

    def without_payload(self) -> bytes:
        """The same request with empty bytes in place of the payload, whose size ends `head`."""
        return self.head[:-4] + bytes(4) + self.tail

    def join(self) -> bytes:
        return b"".join((self.head, self.payload.data, self.tail))


class _Offer(NamedTuple):
    """The number by which other workers know a payload, and the workers that have it."""

    number: int
    workers: dict[str, None]


class PayloadExchange:
    """Sends each shared payload to a worker once, and keeps the payloads of other workers.

    It relies on the order of a link: an offer precedes its requests, and its release follows them.
    """

    def __init__(self, send: Callable[[str, Message, int], None]) -> None:
        self._send, self._numbers = send, count(1)
        self._offers: dict[SharedPayload, _Offer] = {}
        self._received: dict[str, dict[int, SharedPayload]] = {}

    @property
    def held_bytes(self) -> int:
        """The size of the payloads that were received and not yet released."""
        return sum(
            len(each) for by_number in self._received.values() for each in by_number.values()
        )

    def forward(self, worker: str, group: int, term: int, request: SplicedRequest) -> None:
        head, payload, tail = request
        if (offer := self._offers.get(payload)) is None:
            offer = self._offers[payload] = _Offer(next(self._numbers), {})
            payload.on_unused = self._withdraw
        if worker not in offer.workers:
            offer.workers[worker] = None
            self._send(worker, PayloadOffer(offer.number, payload.data), len(payload))
        splice = ForwardedSplice(group, term, head, offer.number, tail)
        self._send(worker, splice, len(head) + len(tail))

    def _withdraw(self, payload: SharedPayload) -> None:
        offer, payload.on_unused = self._offers.pop(payload), None
        for worker in offer.workers:
            self._send(worker, PayloadRelease(offer.number), 0)

    def receive(self, sender: str, message: PayloadOffer | PayloadRelease) -> None:
        received = self._received.setdefault(sender, {})
        if isinstance(message, PayloadOffer):
            received[message.number] = SharedPayload(message.data)
        else:
            received.pop(message.number, None)

    def request_of(self, sender: str, splice: ForwardedSplice) -> SplicedRequest:
        if (payload := self._received.get(sender, {}).get(splice.payload_number)) is None:
            raise DecodeError(f"payload {splice.payload_number} was never offered")
        return SplicedRequest(splice.head, payload, splice.tail)

    def on_link_down(self, worker: str) -> None:
        self._received.pop(worker, None)
        for offer in self._offers.values():
            offer.workers.pop(worker, None)
