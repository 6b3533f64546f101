"""What a bridge needs of its source and of its destination, whatever their protocols."""

from collections.abc import Iterable
from typing import NoReturn, Protocol

import trio
from msgspec import Struct
from msgspec.structs import replace

from broker.bridges.uri import BrokerUri
from broker.model.errors import BrokerError
from broker.model.message import Message

MESSAGE_COST_BYTES = 200  # Its objects.


class Deliveries(Struct):
    """Messages that arrived together, with consecutive delivery tags."""

    first_tag: int
    redelivered: bool
    messages: list[Message]
    size_bytes: int  # Of the bodies and the properties.
    first_id: int | None = None  # Their ids in a Leveret queue are consecutive from here.

    @property
    def last_tag(self) -> int:
        return self.first_tag + len(self.messages) - 1

    def part(self, start: int, stop: int) -> "Deliveries":
        messages = self.messages[start:stop]
        size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
        first_id = None if self.first_id is None else self.first_id + start
        return Deliveries(self.first_tag + start, self.redelivered, messages, size_bytes, first_id)

    def without_content(self) -> "Deliveries":
        """What an acknowledgement needs: the tags, the ids and the last message's properties."""
        to, properties, _ = self.messages[-1]
        return replace(self, messages=[(to, properties, b"")] * len(self.messages))


def cost_of(runs: Iterable[Deliveries]) -> int:
    return sum([run.size_bytes + MESSAGE_COST_BYTES * len(run.messages) for run in runs])


class Confirmation:
    """Collects a destination's answers to one batch of messages."""

    def __init__(self, count: int) -> None:
        self.count = self._unanswered = count
        self._refused: list[int] = []
        self._error: BrokerError | None = None
        self._is_complete = trio.Event()
        self.answer(range(0), True)

    @property
    def is_complete(self) -> bool:
        return self._is_complete.is_set()

    def answer(self, positions: range | list[int], is_accepted: bool) -> None:
        """Each position must be answered once."""
        self._unanswered -= len(positions)
        if not is_accepted:
            self._refused += positions
        if not self._unanswered:
            self._is_complete.set()

    def fail(self, error: BrokerError) -> None:
        """The remaining answers will never come."""
        self._error = error
        self._is_complete.set()

    async def wait(self) -> list[int]:
        """The positions of the messages that were refused. Raises BrokerError."""
        if not self.is_complete:
            await self._is_complete.wait()
        if self._error:
            raise self._error
        return sorted(self._refused)


class Source(Protocol):
    """Delivers one queue's messages, with tags that count from 1. Its methods raise BrokerError."""

    uri: BrokerUri

    @property
    def is_open(self) -> bool:
        """False once it has failed."""

    async def count_ready(self) -> int:
        """The length of the queue, for a shovel that ends after that many messages."""

    async def start(self, prefetch: int) -> None:
        """Begin to consume. `prefetch` limits the unacknowledged messages, unless it is 0."""

    async def receive(self) -> list[Deliveries]:
        """Wait for deliveries. Returns none once `stop` has ended them. Cancelling loses none."""

    def retain(self, size_bytes: int) -> None:
        """Count that many more bytes as held, or fewer if negative. Too many pause the source."""

    async def acknowledge(self, deliveries: list[Deliveries]) -> None:
        """Remove the oldest unacknowledged deliveries from their queue. They have no bodies."""

    async def stop(self) -> None:
        """End the deliveries. Those that have come can still be received and acknowledged.

        It may be called again, and while another call waits.
        """


class Destination(Protocol):
    """Takes messages, and says which it has stored. Its methods raise BrokerError."""

    uri: BrokerUri

    @property
    def is_blocked(self) -> bool:
        """Whether its broker has said that it holds publishes back."""

    def send(self, deliveries: list[Deliveries]) -> Confirmation:
        """Publish each message to its own address. Positions count through all of the messages."""

    async def watch(self) -> NoReturn:
        """Raise as soon as it fails."""

    async def drain(self) -> None:
        """Wait until what was sent has left this process."""
