"""Takes messages from a queue for a caller that has no consumer, and moves them to another."""

from contextlib import suppress
from itertools import groupby
from typing import NamedTuple, Self

from broker.catalog.records import QueueRecord
from broker.core.flow_control import PublishWindow
from broker.core.publisher import publish_and_wait
from broker.formats.bcc import split_bcc
from broker.formats.properties import edit_headers, inspect_properties
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.message import Message, MessageMetadata, Outcome
from broker.queues.base import FetchedMessage, QueueHandle
from broker.queues.fifo.handle import FifoQueueHandle
from raft.scheduler import Job

MAX_HELD_BYTES = 16 << 20
MOVE_BATCH = 100


class ReservedRoom:
    """Always has room, for a caller that has reserved the memory for its messages beforehand."""

    room_bytes = MAX_HELD_BYTES

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        return True

    def stop_waiting(self, on_room: Job) -> None:
        """Do nothing, since no caller ever has to wait for room."""

    def set_aside(self, size_bytes: int) -> None:
        """Do nothing, since the caller's reservation already covers these bytes."""

    def give_back(self, size_bytes: int) -> None:
        """Do nothing, since the caller releases its reservation itself."""


class FetchedMessages:
    """Holds messages taken from a queue. Those left unsettled go back, with no failure counted."""

    def __init__(self, queue: QueueHandle) -> None:
        self.fetched: list[FetchedMessage] = []
        self._queue = queue

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.settle(Outcome.RETURN, len(self.fetched))

    async def take(self, count: int, to_move: bool = False) -> None:
        size_bytes, get = 0, self._queue.get_to_move if to_move else self._queue.get
        while len(self.fetched) < count and size_bytes < MAX_HELD_BYTES:
            if (fetched := await get(ReservedRoom())) is None:
                return
            self.fetched.append(fetched)
            size_bytes += len(fetched.message[1]) + len(fetched.message[2])

    def settle(self, outcome: Outcome, count: int) -> None:
        """Settle the first `count` that it still holds."""
        for fetched in self.fetched[:count]:
            fetched.holder.settle(outcome, [(fetched.message_id, 1)])
        del self.fetched[:count]


class MoveResult(NamedTuple):
    """How many messages were moved, how many the source still has, and why the move stopped."""

    moved: int
    remaining: int
    refusal: str | None


async def move(
    source: QueueHandle, destination: QueueHandle, count: int, window: PublishWindow
) -> MoveResult:
    """Move messages through this node, as a cluster must until it has been upgraded.

    Each leaves the source only once the destination has confirmed it, so a crash can repeat some.
    """
    count = min(count, (await source.depth()).messages)  # Not those that come back meanwhile.
    moved, batch, refusal = 0, 1, None
    while moved < count and not refusal:
        with FetchedMessages(source) as held:
            await held.take(min(batch, count - moved), to_move=True)
            if not (taken := len(held.fetched)):
                break
            refusal = await _republish(held, destination, window)
            moved += taken - len(held.fetched)
        batch = min(2 * batch, MOVE_BATCH)  # Start small, so that an early refusal requeues few.
    return MoveResult(moved, (await source.depth()).messages, refusal)


def require_movable(source: QueueHandle, destination: QueueHandle) -> None:
    if source is destination:
        problem = "it is also the source"
    elif source.record.survives_restart and not destination.record.survives_restart:
        problem = "it would not keep them over a restart, as their queue does"
    elif isinstance(destination, FifoQueueHandle) and destination.rules.deduplication:
        problem = "it would drop as duplicates those that it has seen before"
    else:
        return
    raise InvalidRequestError(f"messages cannot be moved to {destination.record}: {problem}")


async def _republish(
    held: FetchedMessages, destination: QueueHandle, window: PublishWindow
) -> str | None:
    """Returns why the destination did not take them all, if so."""
    messages = [as_new(fetched.message) for fetched in held.fetched]
    for metadata, alike in groupby(messages, key=lambda each: each[1]):
        run = [message for message, _ in alike]
        try:
            accepted = await publish_and_wait(window, [destination], run, metadata)
        except BrokerError as error:
            return error.detail
        held.settle(Outcome.DONE, accepted)
        if accepted < len(run):
            return refusal_by(destination.record)
    return None


def refusal_by(queue: QueueRecord) -> str:
    return f"{queue} refused a message: it is full, down or deleted"


def as_new(message: Message) -> tuple[Message, MessageMetadata]:
    """A message as it is stored in another queue, where its deliveries are counted afresh."""
    (address, properties, body), bcc = message, b""
    with suppress(BrokerError):  # Headers that cannot be read move as they are.
        properties, bcc = split_bcc(edit_headers(properties, remove=["x-delivery-count"]))
    found = inspect_properties(properties)
    metadata = MessageMetadata(True, found.priority, found.expiration, bcc=bcc)
    return (address, properties, body), metadata
