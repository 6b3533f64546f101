"""The disk of a queue's leader stops answering, while its process and its network stay up."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import pika
import pika.exceptions
import trio
from trio.to_thread import run_sync

from broker.core.flow_control import UNSYNCED_ALARM_BYTES
from chaos.client import ConnectionLost, connect
from chaos.clusters.base import Cluster, Node
from chaos.clusters.shims import HangingDisk, HangMode
from chaos.drills.drill import Drill, describe, planned_nodes
from chaos.drills.probe import STALL_S, publish
from chaos.sim.clients import Publisher
from cluster.network import LocalNetwork
from storage.limits import MIB

PROMOTE_AFTER_S = 3
FAILED_WITHIN_S = 15
LED_QUEUE, WATCHED_QUEUE, BULK_QUEUE = "led", "watched", "bulk"
BULK_MESSAGES = UNSYNCED_ALARM_BYTES // MIB + 50  # Enough to raise an alarm where none is synced.


class _PassiveConsumer:
    """Consumes with no acknowledgements, heartbeats or timeouts: only its node can end its wait."""

    def __init__(self, node: Node) -> None:
        self._bodies: list[bytes] = []
        parameters = pika.URLParameters(f"{node.amqp_url}?heartbeat=0")
        self._connection = pika.BlockingConnection(parameters)
        self._connection.channel().basic_consume(WATCHED_QUEUE, self._on_message)

    def has_received(self, body: bytes) -> bool:
        self._read()
        return body in self._bodies

    def is_disconnected(self) -> bool:
        self._read()
        return bool(self._connection.is_closed)

    def _read(self) -> None:
        if self._connection.is_open:
            with suppress(pika.exceptions.AMQPConnectionError):
                self._connection.process_data_events(0)

    def _on_message(self, _channel: object, _method: object, _header: object, body: bytes) -> None:
        self._bodies.append(body)


def _is_unhealthy(node: Node) -> bool:
    """Whether its health check fails or does not answer."""
    try:
        node.api("GET", "health/checks/ready-to-serve-clients", timeout_s=5)
    except OSError:
        return True
    return False


async def _publish_in_bulk(node: Node, count: int) -> tuple[int, bool]:
    """Send messages of 1 MiB. Returns how many were confirmed, and whether it was ever blocked."""
    blocks: list[object] = []
    async with connect(LocalNetwork(""), node.amqp_address, node.login, STALL_S) as client:
        client.channel.connection.add_on_connection_blocked_callback(lambda *it: blocks.append(it))
        publisher = await Publisher.on(client)
        with suppress(ConnectionLost):
            for _ in range(count):
                publisher.send(BULK_QUEUE, bytes(MIB))
                await publisher.answered()
    return len(publisher.acked), bool(blocks)


class _DiskOutage:
    """Sets up three voters and a non-voter, and runs the steps that both disk drills share."""

    def __init__(self, drill: Drill) -> None:
        self.nodes = planned_nodes(drill.stack, 4, "--promote-after", str(PROMOTE_AFTER_S))
        self.victim, self.observer, _, self._standby = self.nodes
        self._standby.command += ["--role", "non-voter"]
        self.disk, self._drill = HangingDisk(self.victim), drill
        drill.start(self.nodes, non_voters=1)

    async def prepare(self) -> _PassiveConsumer:
        """The victim leads three queues, and has a consumer that holds a message."""
        drill, victim = self._drill, self.victim
        for queue in (LED_QUEUE, WATCHED_QUEUE):
            await drill.declare(victim, queue, "quorum")
        await drill.declare(victim, BULK_QUEUE, "quorum", max_length=1)
        await drill.wait_for_replicas(self.observer, voters=3, replicas=4)
        consumer = await run_sync(_PassiveConsumer, victim)
        await publish(self.observer, WATCHED_QUEUE, b"before")
        await drill.until("a delivery", partial(consumer.has_received, b"before"))
        return consumer

    async def expect_failover(
        self,
        hang: HangMode,
        signs: dict[str, Callable[[], bool]],
        *tasks: Callable[[], Awaitable[None]],
    ) -> None:
        """Hang the disk, and wait for the usual signs of a failure and for `signs`."""
        drill, observer = self._drill, self.observer
        probe, began_at_s = await drill.probe(observer, LED_QUEUE), trio.current_time()
        signs = {
            **signs,
            "its leaders moved": self._leads_nothing,
            "its health check failed": partial(_is_unhealthy, self.victim),
        }

        async def watch(what: str) -> None:
            if await drill.eventually(what, signs[what]):
                drill.within("that took", trio.current_time() - began_at_s, FAILED_WITHIN_S)

        self.disk.hang(hang)
        async with trio.open_nursery() as nursery:
            for what in signs:
                nursery.start_soon(watch, what)
            for task in tasks:
                nursery.start_soon(task)
            await drill.eventually("the standby took its vote", self._is_replaced)
        drill.within("longest wait for a confirm", probe.longest_gap_s(began_at_s), FAILED_WITHIN_S)
        drill.expect(f"no nack on {observer.name}", not probe.nacked_at_s)
        is_free = await _publish_in_bulk(observer, 5) == (5, False)
        drill.expect(f"the failed node blocks no publisher on {observer.name}", is_free)

    async def expect_return(self) -> None:
        await run_sync(Cluster(self.nodes).wait_ready)
        await self._drill.wait_for_replicas(self.observer, voters=3, replicas=4)
        await self._drill.probe(self.victim, LED_QUEUE)

    def _leads_nothing(self) -> bool:
        leaders = {queue["leader"] for queue in self.observer.api("GET", "queues")}
        return leaders.isdisjoint({self.victim.name, None})

    def _is_replaced(self) -> bool:
        voters = describe(self.observer, LED_QUEUE)["voters"]
        return self._standby.name in voters and self.victim.name not in voters


def hung_disk(drill: Drill) -> None:
    """A sync hangs in the WAL's thread. The node serves its clients from other nodes' replicas."""
    outage = _DiskOutage(drill)
    victim, observer, disk = outage.victim, outage.observer, outage.disk

    async def fill_its_memory() -> None:
        confirmed, was_blocked = await _publish_in_bulk(observer, BULK_MESSAGES)
        what = f"{confirmed} of {BULK_MESSAGES} MiB were confirmed on {observer.name}"
        drill.expect(what + ", after a block" * was_blocked, confirmed == BULK_MESSAGES)

    async def act() -> None:
        consumer, own = await outage.prepare(), await drill.probe(victim, LED_QUEUE)
        signs = {"a thread hangs in a sync": disk.holds_background_thread}
        await outage.expect_failover(HangMode.BACKGROUND_SYNCS, signs, fill_its_memory)

        failed_at_s = trio.current_time()
        await drill.eventually(
            "its own publisher gets confirms", lambda: own.confirms[-1].sent_at_s > failed_at_s
        )
        with suppress(ConnectionLost):
            await publish(observer, WATCHED_QUEUE, b"during")
        await drill.eventually("its consumer is served", partial(consumer.has_received, b"during"))
        drill.expect("the sync hung all that time", disk.holds_background_thread())

        disk.recover()
        await outage.expect_return()

    drill.under_load(outage.nodes, act)


def hung_event_loop(drill: Drill) -> None:
    """Every file call hangs, so the event loop does too. The node drops its clients and exits."""
    outage = _DiskOutage(drill)
    victim, observer, disk = outage.victim, outage.observer, outage.disk

    def is_requeued() -> bool:
        return bool(describe(observer, WATCHED_QUEUE).get("messages_ready"))

    async def act() -> None:
        consumer = await outage.prepare()
        await drill.probe(victim, LED_QUEUE)
        signs = {
            "its event loop hangs in a file call": disk.holds_event_loop,
            "its consumer was disconnected": consumer.is_disconnected,
            "the message that its consumer held is ready again": is_requeued,
        }
        await outage.expect_failover(HangMode.ALL_CALLS, signs)
        await drill.expect_kept(observer, WATCHED_QUEUE, [b"before"])

        def has_exited() -> bool:
            disk.recover()  # Repeated, in case it stops to wait for its disk just afterwards.
            return not victim.is_running()

        if await drill.eventually(f"{victim.name} exited once its disk let it", has_exited):
            drill.expect_error(victim, "disk")
            victim.start()
        await outage.expect_return()

    drill.under_load(outage.nodes, act)
