"""Publishing, getting and moving messages for a caller that has no channel."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple, Self

import trio

from broker.amqp.bcc import split_bcc
from broker.amqp.errors import AmqpError, Reply
from broker.amqp.events import Publishes
from broker.amqp.message import Message
from broker.amqp.properties import Traits, edit_headers, inspect_properties
from broker.broker import Broker
from broker.catalog.access import Access
from broker.queues.base import CALL_TIMEOUT_S, Fetched, Queue, Receipt, Target
from broker.queues.handle import FifoQueue
from broker.queues.operations import Outcome
from broker.session.parcels import Sorter

MAX_HELD_BYTES = 16 << 20
MOVE_BATCH = 100


def _size_bytes(message: Message) -> int:
    return len(message[1]) + len(message[2])


async def _store(
    broker: Broker, targets: Sequence[Target], messages: list[Message], traits: Traits
) -> int:
    """How many of the first are confirmed by every target."""
    if obstacle := broker.flow.obstacle(0):
        raise AmqpError(Reply.INTERNAL_ERROR, f"publishers are blocked: {obstacle}")
    answered, size_bytes = trio.Event(), sum(map(_size_bytes, messages))

    def on_done(_: Receipt) -> None:
        broker.flow.confirmed(size_bytes)
        answered.set()

    broker.flow.unconfirmed_bytes += size_bytes
    receipt = Receipt(len(messages), len(targets), on_done)
    for target in targets:
        target.publish(messages, size_bytes, traits, receipt)
    with trio.move_on_after(CALL_TIMEOUT_S):
        await answered.wait()
        return receipt.accepted
    raise AmqpError(Reply.INTERNAL_ERROR, "no confirm came in time, though it may yet be stored")


async def publish(broker: Broker, access: Access, message: Message) -> bool:
    """Whether it was routed. If so, it is confirmed."""
    if len(message[2]) > (limit := broker.settings.max_message_bytes):
        detail = f"message size {len(message[2])} is larger than configured max size {limit}"
        raise AmqpError(Reply.PRECONDITION_FAILED, detail)
    run = Publishes(0, False, False, message[0], [message], _size_bytes(message))
    is_stale = not await broker.services.catalog.refresh()
    [parcel] = Sorter(broker, access).sort(run, is_stale)
    if not parcel.queues:
        await broker.services.catalog.require_current()
        [parcel] = Sorter(broker, access).sort(run)
    if parcel.queues and not await _store(broker, parcel.queues, parcel.messages, parcel.traits):
        raise AmqpError(Reply.PRECONDITION_FAILED, "Unable to publish message. Check queue limits.")
    return bool(parcel.queues)


class Handful:
    """Messages taken from a queue. Any that are not settled go back, with no failure counted."""

    def __init__(self, queue: Queue) -> None:
        self.fetched: list[Fetched] = []
        self._queue = queue

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.settle(Outcome.RETURN, len(self.fetched))

    async def take(self, count: int, to_move: bool = False) -> None:
        size_bytes, get = 0, self._queue.get_to_move if to_move else self._queue.get
        while len(self.fetched) < count and size_bytes < MAX_HELD_BYTES:
            if (fetched := await get()) is None:
                return
            self.fetched.append(fetched)
            size_bytes += _size_bytes(fetched.message)

    def settle(self, outcome: Outcome, count: int) -> None:
        """The first `count` that it still has."""
        for fetched in self.fetched[:count]:
            fetched.holding.settle(outcome, [(fetched.message_id, 1)])
        del self.fetched[:count]


class Moved(NamedTuple):
    moved: int
    remaining: int
    refusal: str | None


async def move(broker: Broker, source: Queue, destination: Queue, count: int) -> Moved:
    """Each leaves the source only once the destination has confirmed it."""
    _require_movable(source, destination)
    count = min(count, (await source.depth()).messages)  # Not those that come back meanwhile.
    moved, batch, refusal = 0, 1, None
    while moved < count and not refusal:
        with Handful(source) as handful:
            await handful.take(min(batch, count - moved), to_move=True)
            if not (taken := len(handful.fetched)):
                break
            refusal = await _hand_over(broker, handful, destination)
            moved += taken - len(handful.fetched)
        batch = min(2 * batch, MOVE_BATCH)  # Few are disturbed if the first is refused.
    return Moved(moved, (await source.depth()).messages, refusal)


def _require_movable(source: Queue, destination: Queue) -> None:
    if source is destination:
        problem = "it is also the source"
    elif source.record.survives_restart and not destination.record.survives_restart:
        problem = "it would not keep them over a restart, as their queue does"
    elif isinstance(destination, FifoQueue) and destination.rules.deduplication:
        problem = "it would drop as duplicates those that it has seen before"
    else:
        return
    detail = f"messages cannot be moved to {destination.record}: {problem}"
    raise AmqpError(Reply.PRECONDITION_FAILED, detail)


async def _hand_over(broker: Broker, handful: Handful, destination: Queue) -> str | None:
    """Why not all were taken, if so."""
    messages = [_as_new(fetched.message) for fetched in handful.fetched]
    for traits, alike in groupby(messages, key=lambda each: each[1]):
        run = [message for message, _ in alike]
        try:
            accepted = await _store(broker, [destination], run, traits)
        except AmqpError as error:
            return error.detail
        handful.settle(Outcome.DONE, accepted)
        if accepted < len(run):
            return f"{destination.record} refused a message: it is full, down or deleted"
    return None


def _as_new(message: Message) -> tuple[Message, Traits]:
    (address, properties, body), bcc = message, b""
    with suppress(AmqpError):  # Headers that cannot be read move as they are.
        properties, bcc = split_bcc(edit_headers(properties, remove=["x-delivery-count"]))
    traits = inspect_properties(properties)._replace(persistent=True, bcc=bcc)
    return (address, properties, body), traits
