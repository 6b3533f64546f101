"""A source and a destination on the AMQP 0-9-1 client."""

from collections.abc import Awaitable, Iterator
from typing import NoReturn, Self

from broker.bridges.amqp091.channel import ClientChannel
from broker.bridges.amqp091.connection import ClientConnection
from broker.bridges.definitions import MAX_PREFETCH, AckMode
from broker.bridges.ends import Confirmation, Deliveries
from broker.bridges.errors import RemoteError
from broker.formats.tables import Table
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.errors import ReplyCode
from broker.protocols.amqp091.handshake import FRAME_MIN
from broker.protocols.amqp091.methods.shovel import ID_RANGE, SHOVEL_CAPABILITY

_RANGES_PER_FRAME = (FRAME_MIN - 64) // ID_RANGE.size


async def find_queue(connection: ClientConnection, name: str) -> m.QueueDeclareOk:
    return await connection.call(m.QueueDeclare(name, passive=True), m.QueueDeclareOk)


async def ensure_queue(connection: ClientConnection, declaration: m.QueueDeclare) -> None:
    """Declare a queue only if it is missing, since it may exist with other arguments."""
    if not await has_queue(connection, declaration.queue):
        await connection.call(declaration, m.QueueDeclareOk)


async def has_queue(connection: ClientConnection, name: str) -> bool:
    return await _is_found(find_queue(connection, name))


async def has_exchange(connection: ClientConnection, name: str) -> bool:
    lookup = m.ExchangeDeclare(name, passive=True)
    return await _is_found(connection.call(lookup, m.ExchangeDeclareOk))


async def _is_found(lookup: Awaitable[object]) -> bool:
    try:
        await lookup
    except RemoteError as error:
        if error.code != ReplyCode.NOT_FOUND:
            raise
        return False
    return True


async def _inspect(
    connection: ClientConnection, channel: ClientChannel, queue: str
) -> m.ShovelInspectOk | None:
    if not connection.supports(SHOVEL_CAPABILITY):
        return None
    return await channel.call(m.ShovelInspect(queue), m.ShovelInspectOk)


def _queue_identity(facts: m.ShovelInspectOk | None) -> int:
    return facts.identity if facts and not facts.is_stream else 0


class QueueSource:
    """Consumes from one queue or stream, on a channel of its own."""

    def __init__(
        self,
        connection: ClientConnection,
        channel: ClientChannel,
        request: m.BasicConsume,
        facts: m.ShovelInspectOk | None,
    ) -> None:
        self.uri, self.cluster_name, self.request = connection.uri, connection.cluster_name, request
        self.receive, self.stop = channel.receive, channel.cancel
        self.retain, self.watch, self.close = connection.retain, channel.watch, channel.close
        self.facts = facts  # Only Leveret tells them.
        self.queue_identity = _queue_identity(facts)  # Unless it is 0, its deliveries have ids.
        self._connection, self._channel = connection, channel
        self._commits = False

    @classmethod
    async def open(
        cls, connection: ClientConnection, queue: str, ack_mode: AckMode, tag: str, arguments: Table
    ) -> Self:
        channel = await connection.channel()
        facts = await _inspect(connection, channel, queue)
        no_ack = ack_mode == "no-ack" and not (facts and facts.is_stream)
        request = m.BasicConsume(queue, tag, no_ack=no_ack, arguments=dict(arguments))
        return cls(connection, channel, request, facts)

    @property
    def is_open(self) -> bool:
        return self._channel.error is None

    async def count_ready(self) -> int:
        return (await find_queue(self._connection, self.request.queue)).message_count

    async def commit_acknowledgements(self) -> None:
        """From now on, `acknowledge` returns only once its messages can never come again."""
        await self._channel.call(m.TxSelect(), m.TxSelectOk)
        self._commits = True

    async def start(self, prefetch: int) -> None:
        request = self.request
        prefetch = prefetch or MAX_PREFETCH  # A stream takes no consumer without a limit.
        await self._channel.consume(
            request.queue, prefetch, request.arguments, request.no_ack, request.consumer_tag
        )

    async def acknowledge(self, deliveries: list[Deliveries]) -> None:
        if not self.request.no_ack:
            self._channel.send(m.BasicAck(deliveries[-1].last_tag, multiple=True))
        if self._commits:
            await self._channel.call(m.TxCommit(), m.TxCommitOk)


class ChannelDestination:
    """Publishes on a channel of its own. After a claim, it sends the messages' ids too."""

    def __init__(
        self,
        connection: ClientConnection,
        channel: ClientChannel,
        queue: str | None,
        facts: m.ShovelInspectOk | None,
    ) -> None:
        self.uri, self.drain = connection.uri, connection.drain
        self.facts = facts  # Only Leveret tells them, and only of a queue.
        self.queue_identity = _queue_identity(facts)  # Unless it is 0, it can be claimed.
        self._connection, self._channel, self._queue = connection, channel, queue
        self._is_claimed = False
        self._to_forget: list[bytes] = []

    @classmethod
    async def open(cls, connection: ClientConnection, queue: str | None, ack_mode: AckMode) -> Self:
        """With a `queue`, a message that finds no route is an error, and is not dropped."""
        channel = await connection.channel()
        if ack_mode == "on-confirm":
            await channel.select_confirms()
        facts = await _inspect(connection, channel, queue) if queue else None
        return cls(connection, channel, queue, facts)

    @property
    def is_blocked(self) -> bool:
        return self._connection.blocked_reason is not None

    async def watch(self) -> NoReturn:
        await self._channel.watch()

    async def claim(self, sender: str) -> None:
        await self._channel.call(m.ShovelClaim(self._queue or "", sender), m.ShovelClaimOk)
        self._is_claimed = True

    def send(self, deliveries: list[Deliveries]) -> Confirmation:
        if self._is_claimed:
            self.send_forgotten()
            for ranges in _in_frames(_packed_ids(deliveries)):
                self._channel.send(m.ShovelExpect(ranges))
        messages = [message for run in deliveries for message in run.messages]
        return self._channel.publish(messages, mandatory=self._queue is not None)

    def forget(self, deliveries: list[Deliveries]) -> None:
        """The destination hears of it with the next messages, which saves it a log entry."""
        self._to_forget += _packed_ids(deliveries)

    def send_forgotten(self) -> None:
        packed, self._to_forget = self._to_forget, []
        for ranges in _in_frames(packed):
            self._channel.send(m.ShovelForget(ranges))


def _packed_ids(deliveries: list[Deliveries]) -> list[bytes]:
    if not all(run.first_id is not None and run.first_id < 1 << 63 for run in deliveries):
        raise RemoteError("the source queue was replaced while the shovel was starting")
    return [ID_RANGE.pack(run.first_id, len(run.messages), run.redelivered) for run in deliveries]


def _in_frames(packed: list[bytes]) -> Iterator[bytes]:
    for start in range(0, len(packed), _RANGES_PER_FRAME):
        yield b"".join(packed[start : start + _RANGES_PER_FRAME])
