"""A client that stays with one node and times one publish after another."""

from itertools import pairwise
from typing import Any, NamedTuple
from uuid import uuid4

import trio

from chaos.client import ConnectionLost, connect
from chaos.clusters.base import Node
from chaos.sim.clients import Consumer, Publisher
from cluster.network import LocalNetwork

PAUSE_S = 0.02
QUIET_S = 1.5  # A queue that delivers nothing for this long is empty.
STALL_S = 60


class Confirm(NamedTuple):
    """A confirmed message, with the times of its publish and of its confirm."""

    body: bytes
    sent_at_s: float
    at_s: float


class ConfirmProbe:
    """Publishes one message at a time through one node, and records how each publish ended."""

    def __init__(self, node: Node, queue: str) -> None:
        self.node, self.queue = node, queue
        self.confirms: list[Confirm] = []
        self.nacked_at_s: list[float] = []
        self.dropped_at_s: list[float] = []  # Its connection was closed or refused.

    async def run(self) -> None:
        while True:
            try:
                await self._publish_for_ever()
            except ConnectionLost:
                self.dropped_at_s.append(trio.current_time())
            await trio.sleep(0.1)

    async def _publish_for_ever(self) -> None:
        async with connect(LocalNetwork(""), self.node.amqp_address, self.node.login) as client:
            publisher = await Publisher.on(client)
            while True:
                body = uuid4().bytes
                sent_at_s, confirmed = trio.current_time(), len(publisher.acked)
                publisher.send(self.queue, body)
                await publisher.answered()
                if len(publisher.acked) > confirmed:
                    self.confirms.append(Confirm(body, sent_at_s, trio.current_time()))
                else:
                    self.nacked_at_s.append(trio.current_time())
                await client.pause(PAUSE_S)

    def longest_gap_s(self, since_s: float) -> float:
        """The longest time without a confirm, from `since_s` until now."""
        times_s = [confirm.at_s for confirm in self.confirms if confirm.at_s > since_s]
        return max(b - a for a, b in pairwise([since_s, *times_s, trio.current_time()]))


async def publish(node: Node, key: str, *bodies: bytes, **properties: Any) -> int:
    """Send them one by one, so that each is a batch of its own. Returns how many were confirmed."""
    async with connect(LocalNetwork(""), node.amqp_address, node.login, STALL_S) as client:
        publisher = await Publisher.on(client)
        for body in bodies:
            publisher.send(key, body, **properties)
            await publisher.answered()
        return len(publisher.acked)


async def read_all(node: Node, queue: str) -> list[bytes]:
    """What the queue holds. Nothing is acknowledged, so it all stays there."""
    async with connect(LocalNetwork(""), node.amqp_address, node.login, STALL_S) as client:
        declared = await client.call(client.channel.queue_declare, queue, passive=True)
        consumer, seen = await Consumer.on(client, queue), -1
        await consumer.received(declared.message_count)
        while seen < len(consumer.deliveries):
            seen = len(consumer.deliveries)
            await client.pause(QUIET_S)
        return consumer.bodies
