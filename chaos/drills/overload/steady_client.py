"""The well-behaved publisher and consumer.

They run in a process of their own, so that the work of making the overload does not count as their
latency. That process prints one line for each event, and ends when its standard input does.
"""

import logging
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

import pika
import trio

from chaos.client import Client, ConnectionLost, connect
from chaos.clusters.base import AMQP_PORT, Node
from chaos.clusters.processes import CHECKOUT, scratch_directory
from cluster.network import Address, LocalNetwork

QUEUE = "steady"
BODY_BYTES = 200
PREFETCH = 100
STALL_S = 60


class SteadyClient:
    """Starts that process, and collects what it reports. Latencies are by message number."""

    def __init__(self, stack: ExitStack, publish_to: Node, consume_from: Node, rate: float) -> None:
        self.sent: set[int] = set()
        self.confirm_s: dict[int, float] = {}
        self.end_to_end_s: dict[int, float] = {}
        self.troubles: list[str] = []
        path = scratch_directory(stack) / "events"
        command = sys.executable, "-um", __name__, publish_to.host, consume_from.host, str(rate)
        with path.open("wb") as output:
            process = subprocess.Popen(command, cwd=CHECKOUT, stdin=subprocess.PIPE, stdout=output)
        self._process = stack.enter_context(process)
        self._events, self._partial_line = stack.enter_context(path.open()), ""

    def update(self) -> float:
        """Read the new events. Returns the longest wait for a confirm among them."""
        *lines, self._partial_line = (self._partial_line + self._events.read()).split("\n")
        longest_s = 0.0
        for line in lines:
            match line.split():
                case "sent", number, _:
                    self.sent.add(int(number))
                case "confirmed", number, seconds:
                    self.confirm_s[int(number)] = float(seconds)
                    longest_s = max(longest_s, float(seconds))
                case "consumed", number, seconds:
                    self.end_to_end_s.setdefault(int(number), float(seconds))
                case _:
                    self.troubles.append(line)
        return longest_s

    def is_running(self) -> bool:
        return self._process.poll() is None


class _Traffic:
    """Publishes at a fixed rate, whether or not confirms keep up, and consumes."""

    def __init__(self, messages_per_s: float) -> None:
        self._pause_s, self._numbers = 1 / messages_per_s, count()
        self._sent_at_s: dict[int, float] = {}

    async def publish(self, client: Client) -> None:
        unanswered: dict[int, int] = {}  # Numbers, by delivery tag.

        def on_answer(frame: Any) -> None:
            last, is_confirm = frame.method.delivery_tag, frame.method.NAME == "Basic.Ack"
            for tag in [t for t in unanswered if t <= last] if frame.method.multiple else [last]:
                self._report("confirmed" if is_confirm else "nacked", unanswered.pop(tag))

        await client.call(client.channel.confirm_delivery, on_answer)
        persistent = pika.BasicProperties(delivery_mode=2)
        for tag in count(1):
            unanswered[tag] = number = next(self._numbers)
            self._sent_at_s[number] = time.monotonic()
            client.channel.basic_publish("", QUEUE, number.to_bytes(BODY_BYTES), persistent)
            self._report("sent", number)
            await client.pause(self._pause_s)

    async def consume(self, client: Client) -> None:
        def on_message(channel: Any, method: Any, _properties: object, body: bytes) -> None:
            self._report("consumed", int.from_bytes(body))
            channel.basic_ack(method.delivery_tag)

        await client.call(client.channel.basic_qos, prefetch_count=PREFETCH)
        await client.call(client.channel.basic_consume, QUEUE, on_message)
        await client.pause(float("inf"))

    def _report(self, event: str, number: int) -> None:
        print(f"{event} {number} {time.monotonic() - self._sent_at_s[number]:.6f}")


async def _stay_connected(host: str, work: Callable[[Client], Awaitable[None]]) -> None:
    while True:
        try:
            address = Address(host, AMQP_PORT)
            async with connect(LocalNetwork(""), address, stall_s=STALL_S) as client:
                await work(client)
        except ConnectionLost as error:
            print(f"disconnected from {host}: {error}")
        await trio.sleep(1)


async def _main(publish_to: str, consume_from: str, rate: float) -> None:
    traffic = _Traffic(rate)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_stay_connected, publish_to, traffic.publish)
        nursery.start_soon(_stay_connected, consume_from, traffic.consume)
        await trio.lowlevel.wait_readable(sys.stdin)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    logging.getLogger("pika").setLevel(logging.CRITICAL)
    trio.run(_main, sys.argv[1], sys.argv[2], float(sys.argv[3]))
