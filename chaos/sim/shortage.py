"""Fills disks beyond their alarm, frees them only through clients, and demands a full recovery."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.node import SimulatedNode
from storage.limits import KIB, StorageLimits

# The usual limits, in the same proportions.
LIMITS = StorageLimits(
    wal_file_bytes=256 * KIB,
    wal_padding_bytes=KIB,
    segment_bytes=32 * KIB,
    inline_snapshot_bytes=KIB,
    reclaim_bytes=16 * KIB,
    compaction_bytes=256 * KIB,
    reserve_bytes=32 * KIB,
    block_bytes=16,
    entry_cache_bytes=32 * KIB,
)
RECOVERY_S = 60
_EXCHANGE = "amq.fanout"


@dataclass
class DiskShortage:
    """Publishes to some queues until disks are full, and checks what becomes of the messages."""

    cluster: SimulatedCluster
    queues: Sequence[str]
    confirmed: list[bytes] = field(default_factory=list)
    refused: list[bytes] = field(default_factory=list)
    _sent: int = 0

    async def declare(self, node: SimulatedNode, kind: str = "quorum") -> None:
        for queue in self.queues:
            await node.declare(queue, kind)
            async with node.client() as client:
                await client.call(client.channel.queue_bind, queue, _EXCHANGE)

    def leave_free(self, nodes: Sequence[SimulatedNode], size_bytes: int) -> None:
        """Another program takes all but this much of each disk, and never gives it back."""
        for node in nodes:
            self.cluster.timeline.note(node.name, f"disk has {size_bytes} bytes left")
            node.disk.capacity_bytes = node.disk.used_bytes + size_bytes

    async def publish(self, node: SimulatedNode, count: int, size_bytes: int, burst: int) -> None:
        """Send messages to all the queues, until they are answered or the publisher is blocked."""
        bodies = [b"%d;" % (self._sent + n) for n in range(count)]
        self._sent += count
        with suppress(ConnectionLost):
            async with node.client(stall_s=3) as client:
                publisher = await Publisher.on(client)
                try:
                    for first in range(0, count, burst):
                        some = [body.ljust(size_bytes) for body in bodies[first : first + burst]]
                        publisher.send("", *some, exchange=_EXCHANGE)
                        await publisher.answered()
                finally:
                    self.confirmed += [bodies[tag - 1] for tag in publisher.acked]
                    self.refused += [bodies[tag - 1] for tag in publisher.nacked]

    async def consume(self, node: SimulatedNode, queue: str, prefetch: int) -> list[bytes]:
        """Empty a queue with one ack for each message, across restarts of the node."""
        labels: list[bytes] = []
        with trio.move_on_after(RECOVERY_S):
            while True:
                with suppress(ConnectionLost):
                    await self._consume_once(node, queue, prefetch, labels)
                    return labels
                await trio.sleep(0.5)
        raise AssertionError(f"'{queue}' cannot be emptied: it stops after {len(labels)} messages")

    async def _consume_once(
        self, node: SimulatedNode, queue: str, prefetch: int, labels: list[bytes]
    ) -> None:
        async with node.client(stall_s=10) as client:
            consumer = await Consumer.on(client, queue, prefetch)
            while True:
                with trio.move_on_after(1):
                    await consumer.received(1)
                if not consumer.deliveries:
                    reply = await client.call(client.channel.queue_declare, queue, passive=True)
                    if not (reply.message_count or consumer.deliveries):
                        return await client.close()
                while consumer.deliveries:
                    delivery = consumer.deliveries.pop(0)
                    labels.append(delivery.body.rstrip())
                    client.channel.basic_ack(delivery.tag)

    async def drain(self, node: SimulatedNode, prefetch: int = 1) -> None:
        for queue in self.queues:
            lost = set(self.confirmed).difference(await self.consume(node, queue, prefetch))
            assert not lost, f"'{queue}' lost the confirmed messages {sorted(lost)[:5]}"

    async def expect_recovery(self) -> None:
        """Every alarm clears, every reserve returns, and a publish is confirmed."""
        deadline = trio.current_time() + RECOVERY_S
        while stuck := [node for node in self.cluster.nodes if not _has_recovered(node)]:
            assert trio.current_time() < deadline, f"{stuck} stay short of disk space"
            await trio.sleep(0.5)
        await self.cluster.nodes[0].declare("afterwards")
        await self.cluster.nodes[0].publish("afterwards", b"there is room again")


def _has_recovered(node: SimulatedNode) -> bool:
    has_reserve = node.is_ready and all(
        node.disk.exists(each.cluster.storage.directory.path / "ballast") for each in node.workers
    )
    return has_reserve and not node.parts.flow.alarms
