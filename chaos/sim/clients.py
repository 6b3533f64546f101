"""Simple AMQP clients for stories and probes."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import pika

from chaos.client import Client


class Publisher:
    """Publishes on a channel in confirm mode, and tracks the answers by delivery tag."""

    def __init__(self, client: Client) -> None:
        self.acked: list[int] = []
        self.nacked: list[int] = []
        self.unanswered: list[int] = []
        self._client = client
        self._last_tag = 0

    @classmethod
    async def on(cls, client: Client) -> Self:
        publisher = cls(client)
        await client.call(client.channel.confirm_delivery, publisher._on_confirm)
        return publisher

    def send(self, key: str, *bodies: bytes, exchange: str = "", **properties: Any) -> None:
        """Buffer the messages. They are sent when the client next waits."""
        header = pika.BasicProperties(**{"delivery_mode": 2, **properties})
        for body in bodies:
            self._last_tag += 1
            self.unanswered.append(self._last_tag)
            self._client.channel.basic_publish(exchange, key, body, header)

    async def answered(self) -> None:
        await self._client.until(lambda: not self.unanswered, "confirms")

    async def confirmed(self) -> None:
        await self.answered()
        assert not self.nacked, f"the broker refused publishes {self.nacked}"

    def _on_confirm(self, frame: Any) -> None:
        last, multiple = frame.method.delivery_tag, frame.method.multiple
        tags = [tag for tag in self.unanswered if tag == last or (multiple and tag < last)]
        assert tags, f"{frame.method} names no open publish"
        self.unanswered = sorted(set(self.unanswered).difference(tags))
        is_ack = isinstance(frame.method, pika.spec.Basic.Ack)
        (self.acked if is_ack else self.nacked).extend(tags)


class Delivery(NamedTuple):
    """One message as a `Consumer` received it."""

    body: bytes
    tag: int
    redelivered: bool
    properties: Any


class Consumer:
    """Subscribes to a queue and collects its deliveries. The caller acknowledges them."""

    def __init__(self, client: Client) -> None:
        self.deliveries: list[Delivery] = []
        self._client = client

    @classmethod
    async def on(cls, client: Client, queue: str, prefetch: int = 0, **options: Any) -> Self:
        consumer, channel = cls(client), client.channel
        await client.call(channel.basic_qos, prefetch_count=prefetch)
        options = {"consumer_tag": queue, **options}  # pika's own tags are random.
        await client.call(channel.basic_consume, queue, consumer.on_message, **options)
        return consumer

    @property
    def bodies(self) -> list[bytes]:
        return [delivery.body for delivery in self.deliveries]

    async def received(self, count: int) -> None:
        """Wait until `count` deliveries have arrived in total."""
        await self._client.until(lambda: len(self.deliveries) >= count, f"{count} deliveries")

    async def ack_all(self) -> None:
        self._client.channel.basic_ack(self.deliveries[-1].tag, multiple=True)
        await self._client.pause(0)

    def on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        self.deliveries.append(Delivery(body, method.delivery_tag, method.redelivered, properties))


async def declare(client: Client, queue: str, kind: str, arguments: Mapping[str, object]) -> None:
    table = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
    table["x-queue-type"] = kind
    await client.call(client.channel.queue_declare, queue, durable=True, arguments=table)


async def drain(client: Client, queue: str) -> list[bytes]:
    consumer = Consumer(client)
    while await client.get(queue, consumer.on_message):
        await consumer.ack_all()
    await client.close()
    return consumer.bodies
