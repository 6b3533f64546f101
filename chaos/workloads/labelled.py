"""Clients whose messages have a label as their body, so a copy is recognised in any queue."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, NamedTuple

import pika
import trio

from chaos.client import Client, ConnectionLost
from chaos.history import (
    Acked,
    Confirmed,
    Delivered,
    Misbehaved,
    Nacked,
    Published,
    Returned,
)
from chaos.workloads.base import WorkloadContext

_WINDOW = 100
_LARGEST_BURST = 6
_PREFETCH = 200


class PublishOptions(NamedTuple):
    """Where and how one message is published."""

    destination: str  # What the history calls it: a queue, or an exchange with its key.
    exchange: str
    key: str
    properties: Mapping[str, Any] = {}
    is_mandatory: bool = False


class LabelledPublisher:
    """Publishes labelled messages with confirms, and records the answer to each.

    It never sends a message again, and it does not wait for one confirm before the next publish.
    """

    def __init__(
        self, context: WorkloadContext, name: str, choose: Callable[[], PublishOptions]
    ) -> None:
        self.on_confirmed: Callable[[str], None] = lambda label: None
        self.nacks = 0
        self._context, self._name, self._choose = context, name, choose
        self._channels = count(1)
        self._channel = name
        self._last_tag = self._confirms = 0
        self._open: dict[int, tuple[str, float]] = {}  # The label and the time, by tag.

    async def attach(self, client: Client) -> None:
        """Continue on a new connection. What the last one left open stays in doubt."""
        self._channel, self._last_tag, self._open = f"{self._name}.{next(self._channels)}", 0, {}
        client.channel.add_on_return_callback(self._on_return)
        await client.call(client.channel.confirm_delivery, self._on_confirm)

    async def send_until_faults_end(self, client: Client) -> None:
        """Returns once a message that was sent after the faults has been confirmed."""
        await self.attach(client)
        while not self._context.faults_ended.is_set():
            await self.send_burst(client)
        await self.send_until_confirmed(client)

    async def send_until_confirmed(self, client: Client) -> None:
        await self.await_answers(client)
        confirms = self._confirms
        while self._confirms == confirms:
            await self.send_burst(client)
            await self.await_answers(client)

    async def send_burst(self, client: Client) -> None:
        """A few messages, and then the pause that keeps the target's rate."""
        target, burst = self._context.target, self._context.random.randint(1, _LARGEST_BURST)
        await client.until(lambda: len(self._open) < _WINDOW, "a confirm")
        if any(trio.current_time() - at_s > target.stall_s for _, at_s in self._open.values()):
            raise ConnectionLost(f"waited {target.stall_s:g} s for a confirm")
        self.send(client, self._choose(), burst)
        await client.pause(burst / target.messages_per_s)

    def send(self, client: Client, options: PublishOptions, messages: int) -> None:
        properties = pika.BasicProperties(delivery_mode=2, **options.properties)
        for _ in range(messages):
            self._last_tag += 1
            label = f"{self._channel}/{self._last_tag}"
            self._open[self._last_tag] = label, trio.current_time()
            self._context.record(
                Published(label, options.destination, self._channel, self._last_tag)
            )
            client.channel.basic_publish(
                options.exchange, options.key, label.encode(), properties, options.is_mandatory
            )

    async def await_answers(self, client: Client) -> None:
        await client.until(lambda: not self._open, "the last confirms")

    def _on_return(self, _channel: object, _method: object, _header: object, body: bytes) -> None:
        self._context.record(Returned(body.decode()))

    def _on_confirm(self, frame: Any) -> None:
        last, multiple = frame.method.delivery_tag, frame.method.multiple
        tags = [tag for tag in self._open if tag <= last] if multiple else [last]
        if not tags or tags[-1] not in self._open:
            self._context.record(Misbehaved(self._name, f"{frame.method} names no open publish"))
            return
        for tag in tags:
            label, _ = self._open.pop(tag)
            if isinstance(frame.method, pika.spec.Basic.Ack):
                self._confirms += 1
                self._context.record(Confirmed(label))
                self.on_confirmed(label)
            else:
                self.nacks += 1
                self._context.record(Nacked(label))


class LabelledConsumer:
    """Consumes labelled messages from one queue, and records and acknowledges each."""

    def __init__(self, context: WorkloadContext, queue: str) -> None:
        self.labels: set[str] = set()
        self._context, self._queue, self._name = context, queue, f"the receiver of {queue}"

    async def consume(self, is_done: Callable[[], object], client: Client) -> None:
        """Consume until `is_done` holds and nothing new has come for half a second."""
        await client.call(client.channel.basic_qos, prefetch_count=_PREFETCH)
        await client.call(
            client.channel.basic_consume, self._queue, self._on_message, consumer_tag="chaos"
        )
        while True:
            received = len(self.labels)
            await client.pause(0.5)
            if len(self.labels) == received and is_done():
                break
        await client.close()

    def _on_message(self, channel: Any, method: Any, properties: Any, body: bytes) -> None:
        context, label = self._context, body.decode()
        context.record(Delivered(label, self._queue, self._name, method.redelivered))
        if "BCC" in (properties.headers or {}):
            context.record(Misbehaved(self._name, f"{label} came with its BCC header"))
        self.labels.add(label)
        if channel.is_open:
            channel.basic_ack(method.delivery_tag)
            context.record(Acked(label))
