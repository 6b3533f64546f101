"""Clients that resend until they get a confirm, and record everything that arrives."""

from collections import deque
from collections.abc import Callable
from typing import Any

import pika
import xxhash

from chaos.client import Client
from chaos.history import Acked, Confirmed, Delivered, Misbehaved, Nacked, Published
from chaos.workloads.base import WorkloadContext

_WINDOW = 100
_LARGEST_BURST = 15
_BACK_OFF_S = 0.3
# Mostly small; a few span several frames.
_SIZES_BYTES, _SIZE_WEIGHTS = (0, 200, 4000, 300_000), (100, 800, 99, 1)
LARGER_SIZE_WEIGHTS = (50, 300, 600, 50)


def digest_of(properties: pika.BasicProperties, body: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join([*properties.encode(), body]))


class RetryingPublisher:
    """Publishes numbered messages to one queue, and resends after a nack or a lost connection."""

    def __init__(
        self, context: WorkloadContext, name: str, queue: str, *, is_doomed: bool = False
    ) -> None:
        self._context = context
        self._name = name
        self._queue = queue
        self._is_doomed = is_doomed
        self._unsent: deque[int] = deque()
        self._unconfirmed: dict[int, tuple[int, str]] = {}  # Number and digest, by tag.
        self._last_number = self._channels = self._last_tag = 0
        self._was_nacked = False
        self.size_weights = _SIZE_WEIGHTS
        self.exchange = ""  # The routing key is always the queue's name.
        # A publish's headers, by its digest, which does not cover them.
        self.headers_for: Callable[[str], dict[str, Any] | None] = lambda digest: None

    def __len__(self) -> int:
        return len(self._unsent) + len(self._unconfirmed)

    def add(self, count: int) -> None:
        self._unsent.extend(range(self._last_number + 1, self._last_number + count + 1))
        self._last_number += count

    async def attach(self, client: Client) -> None:
        """Continue on a new connection."""
        self._unsent.extendleft(number for number, _ in reversed(self._unconfirmed.values()))
        self._unconfirmed.clear()
        self._channels += 1
        self._last_tag = 0
        await client.call(client.channel.confirm_delivery, self._on_confirm)

    async def send(self, client: Client) -> None:
        """Publish what is waiting, up to one window of it."""
        if self._was_nacked:
            await client.pause(_BACK_OFF_S)
            self._was_nacked = False
        for _ in range(min(len(self._unsent), _WINDOW)):
            if len(self._unconfirmed) >= _WINDOW:
                await client.until(lambda: len(self._unconfirmed) < _WINDOW, "a confirm")
            self._publish(client, self._unsent.popleft())

    async def flush(self, client: Client) -> None:
        """Return once everything is confirmed."""
        while self:
            await self.send(client)
            await client.until(lambda: not self._unconfirmed, "the last confirms")

    async def send_until_faults_end(self, client: Client) -> None:
        """Bursts at the target's rate, then one last message. Returns once all are confirmed."""
        context = self._context
        await self.attach(client)
        while not context.faults_ended.is_set():
            burst = context.random.randint(1, _LARGEST_BURST)
            self.add(burst if len(self) < 1000 else 0)
            await self.send(client)
            await client.pause(burst / context.target.messages_per_s)
        self.add(1)
        await self.flush(client)

    def _publish(self, client: Client, number: int) -> None:
        random = self._context.random
        self._last_tag += 1
        channel = f"{self._name}.{self._channels}"
        (limit_bytes,) = random.choices(_SIZES_BYTES, self.size_weights)
        body = random.randbytes(random.randint(0, limit_bytes))
        properties = pika.BasicProperties(
            delivery_mode=2, message_id=str(number), correlation_id=f"{channel}/{self._last_tag}"
        )
        digest = digest_of(properties, body)
        properties.headers = self.headers_for(digest)
        self._unconfirmed[self._last_tag] = number, digest
        self._context.record(
            Published(digest, self._queue, channel, self._last_tag, self._is_doomed)
        )
        client.channel.basic_publish(self.exchange, self._queue, body, properties)

    def _on_confirm(self, frame: Any) -> None:
        last, multiple = frame.method.delivery_tag, frame.method.multiple
        tags = [tag for tag in self._unconfirmed if tag == last or (multiple and tag < last)]
        if not tags or last > self._last_tag:
            self._context.record(Misbehaved(self._name, f"{frame.method} names no open publish"))
        for tag in tags:
            number, digest = self._unconfirmed.pop(tag)
            if isinstance(frame.method, pika.spec.Basic.Ack):
                self._context.record(Confirmed(digest))
            else:
                self._context.record(Nacked(digest))
                self._unsent.append(number)
                self._was_nacked = True


class UnsettledDeliveries:
    """Records one connection's deliveries, and holds them until they are acked or requeued."""

    def __init__(self, context: WorkloadContext, name: str, queue: str, client: Client) -> None:
        self._context = context
        self._name = name
        self._queue = queue
        self._channel = client.channel
        self._held: list[tuple[int, Delivered]] = []

    def __len__(self) -> int:
        return len(self._held)

    def on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        properties.headers = None  # Brokers add their own, such as x-delivery-count.
        delivery = Delivered(
            digest_of(properties, body), self._queue, self._name, method.redelivered
        )
        self._context.record(delivery)
        self._held.append((method.delivery_tag, delivery))

    def ack_all(self) -> None:
        if self._held:
            self._channel.basic_ack(self._held[-1][0], multiple=True)
        for _, delivery in self._held:
            self._context.record(Acked(delivery.digest))
        self._held.clear()

    def settle_one_by_one(self, requeue_chance: float) -> None:
        """Settle in random order. To stay within delivery limits, requeue no redelivery."""
        self._context.random.shuffle(self._held)
        for tag, delivery in self._held:
            if not delivery.redelivered and self._context.random.random() < requeue_chance:
                self._channel.basic_nack(tag, requeue=True)
            else:
                self._channel.basic_ack(tag)
                self._context.record(Acked(delivery.digest))
        self._held.clear()
