"""Workloads whose messages cross a shovel or a federation link between two simulated clusters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import trio
from msgspec import json

from broker.bridges.parameters import checked_parameter
from broker.bridges.reports import BridgeReport
from broker.catalog.bridges import SHOVEL, UPSTREAM, DeleteBridgeParameter
from broker.catalog.changes import Change, PutPolicy, SetParameter
from broker.catalog.records import PolicyRecord
from broker.core.identity import CLUSTER_NAME
from broker.formats.tables import canonical
from chaos import checkers
from chaos.checkers import Checker, Violation
from chaos.client import Client
from chaos.history import Event, History, select
from chaos.sim import clients
from chaos.sim.admin import request_until_answered
from chaos.sim.cluster import LOGIN, SimulatedCluster
from chaos.workloads.base import WorkloadContext
from chaos.workloads.offsets import RetentionPolicy
from chaos.workloads.streams import StreamTraffic
from chaos.workloads.traffic import Traffic

NAME = "bridged"  # Of the queues and exchanges in both clusters, and of the bridge.
_SHORT_TIMEOUTS = "heartbeat=2&connection_timeout=2000"

# A bridge may repeat and reorder messages around a failure.
_AT_LEAST_ONCE: tuple[Checker, ...] = (
    checkers.nothing_confirmed_is_lost,
    checkers.only_what_was_sent_is_delivered,
    checkers.the_broker_keeps_to_the_protocol,
    checkers.work_resumes_after_the_faults,
)


class Counted(Event, frozen=True):
    """All has arrived, and each queue has said how many messages it has ever stored."""

    source: int
    destination: int


def nothing_is_doubled(history: History) -> Iterator[Violation]:
    for count in select(history, Counted):
        if count.destination > count.source:
            what = f"the destination stored {count.destination} messages of {count.source}"
            yield Violation(count.at_s, what)


def uris_of(cluster: SimulatedCluster, seen_from: SimulatedCluster) -> list[str]:
    """How a bridge names a cluster."""
    if cluster is seen_from:
        return ["amqp://"]
    login = f"{LOGIN.user}:{LOGIN.password}"
    return [f"amqp://{login}@{node.amqp_address}?{_SHORT_TIMEOUTS}" for node in cluster.nodes]


def reports_of(cluster: SimulatedCluster) -> list[BridgeReport]:
    """What the nodes say of the bridges that they run."""
    nodes = [node for node in cluster.nodes if node.is_ready]
    return [report for node in nodes for report in node.parts.bridge_runner.reports()]


async def change_catalog(cluster: SimulatedCluster, change: Change) -> None:
    await request_until_answered(cluster, str(change), lambda parts: parts.catalog.change(change))


class BridgedTraffic(ABC):
    """Publishes in one cluster and consumes in the other, while an operator changes the bridge."""

    name = NAME
    checkers: Sequence[Checker] = _AT_LEAST_ONCE
    _component = SHOVEL

    def __init__(
        self, source: SimulatedCluster, destination: SimulatedCluster, pushes: bool = False
    ) -> None:
        """A shovel that `pushes` is run by the source. All other bridges are by the destination."""
        self._source, self._destination, self._random = source, destination, source.random
        self._host = source if pushes and self._component == SHOVEL else destination
        self._traffic = Traffic(NAME, "quorum", consumers=1)

    @abstractmethod
    async def _declare(self, sending: WorkloadContext, receiving: WorkloadContext) -> None: ...

    @abstractmethod
    def _definition(self, prefetch: int) -> dict[str, Any]: ...

    async def _send_and_receive(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await self._traffic.send_and_receive(sending, receiving)

    async def run(self, context: WorkloadContext) -> None:
        sending, receiving = (
            context.on(cluster.target(context.target.messages_per_s))
            for cluster in (self._source, self._destination)
        )
        await self._declare(sending, receiving)
        await self._define(self._random_prefetch())
        await self._host.until(lambda: any(r.state == "running" for r in reports_of(self._host)))
        context.ready.set()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._operate, context)
            await self._send_and_receive(sending, receiving)
            nursery.cancel_scope.cancel()
        await change_catalog(self._host, DeleteBridgeParameter("/", self._component, NAME))

    def _random_prefetch(self) -> int:
        return self._random.choice((1, 10, 1000))

    async def _define(self, prefetch: int, is_stopped: bool = False) -> None:
        value = {**self._definition(prefetch), "reconnect-delay": 0.1}
        change, _ = checked_parameter("/", self._component, NAME, value, is_stopped)
        await change_catalog(self._host, change)

    async def _operate(self, context: WorkloadContext) -> None:
        """Restart and stop the bridge during the faults, and keep it started after them."""
        while await context.sleep_during_faults(self._random.uniform(0.5, 10)):
            await self._define(self._random_prefetch(), is_stopped=self._random.random() < 0.2)
        while True:  # A request that went unanswered may still stop it.
            await self._define(1000)
            await trio.sleep(10)


async def _declare_queue(context: WorkloadContext, kind: str = "quorum", **arguments: Any) -> None:
    job = partial(clients.declare, queue=NAME, kind=kind, arguments=arguments)
    await context.retry("declarer", job)


async def _declare_destination(context: WorkloadContext) -> None:
    """Some destinations are so short that they often refuse messages."""
    is_short = context.random.random() < 0.3
    limit = {"max_length": 5, "overflow": "reject-publish"} if is_short else {}
    await _declare_queue(context, "quorum", **limit)


async def _declare_exchange(client: Client, is_bound: bool) -> None:
    await client.call(client.channel.exchange_declare, NAME, "direct", durable=True)
    if is_bound:
        await client.call(client.channel.queue_bind, NAME, NAME, NAME)


class _Shovel(BridgedTraffic):
    """Holds what the workloads with a shovel have in common."""

    def _definition(self, prefetch: int) -> dict[str, Any]:
        return {
            "src-uri": uris_of(self._source, self._host),
            "src-queue": NAME,
            "src-prefetch-count": prefetch,
            "dest-uri": uris_of(self._destination, self._host),
            **self._destination_keys(),
        }

    def _destination_keys(self) -> dict[str, Any]:
        return {"dest-queue": NAME}

    async def _declare(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await _declare_queue(sending)
        await _declare_destination(receiving)


class QueueShovel(_Shovel):
    """Uses a shovel between two quorum queues, which must move each message exactly once."""

    checkers = (*_AT_LEAST_ONCE, checkers.duplicates_are_flagged, nothing_is_doubled)

    async def _send_and_receive(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await super()._send_and_receive(sending, receiving)
        arrived = await _stored_by(self._destination)  # First, since a publish may still be late.
        sending.record(Counted(await _stored_by(self._source), arrived))


async def _stored_by(cluster: SimulatedCluster) -> int:
    await cluster.leader(NAME)
    return max(
        each.machine.figures()["total_published"] for each in cluster.replicas(NAME).values()
    )


class ExchangeShovel(_Shovel):
    """Uses a shovel from a quorum queue to an exchange."""

    def _destination_keys(self) -> dict[str, Any]:
        return {"dest-exchange": NAME}

    async def _declare(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await super()._declare(sending, receiving)
        await receiving.retry("declarer", partial(_declare_exchange, is_bound=True))


class StreamShovel(_Shovel):
    """Uses a shovel from a stream to a queue, which must resume without skipping a message."""

    async def _declare(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await _declare_queue(sending, "stream")
        await _declare_destination(receiving)


class StreamStandby(_Shovel):
    """Reads a stream and its copy, in which each offset must name the same message."""

    def __init__(
        self, source: SimulatedCluster, destination: SimulatedCluster, pushes: bool = False
    ) -> None:
        super().__init__(source, destination, pushes)
        retention = RetentionPolicy(is_compacted=self._random.random() < 0.5)
        self._stream = StreamTraffic(NAME, retention, self._random.choice((1000, 500_000)))
        self.checkers = self._stream.checkers

    def _destination_keys(self) -> dict[str, Any]:
        return {"dest-queue": NAME, "dest-keep-offsets": True}

    async def _declare(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        for context in sending, receiving:
            await context.retry("declarer", self._stream.declare)

    async def _send_and_receive(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await self._stream.send_and_receive(sending, receiving)


class _Link(BridgedTraffic):
    """Holds what the workloads with a federation link have in common."""

    _component = UPSTREAM

    def _definition(self, prefetch: int) -> dict[str, Any]:
        uris = uris_of(self._source, self._host)
        return {"uri": uris, "prefetch-count": prefetch, "queue-type": "quorum"}

    async def _federate(self, apply_to: str) -> None:
        await change_catalog(self._host, SetParameter(CLUSTER_NAME, json.encode("downstream")))
        policy = PolicyRecord("/", NAME, f"^{NAME}$", canonical({UPSTREAM: NAME}), apply_to)
        await change_catalog(self._host, PutPolicy(policy))


class FederatedQueue(_Link):
    """Consumes from a queue that takes its messages from an upstream's."""

    async def _declare(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await _declare_queue(sending)
        await _declare_destination(receiving)
        await self._federate("queues")


class FederatedExchange(_Link):
    """Consumes behind an exchange that gets copies from an upstream's."""

    async def _declare(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await sending.retry("declarer", partial(_declare_exchange, is_bound=False))
        await _declare_destination(receiving)
        await receiving.retry("declarer", partial(_declare_exchange, is_bound=True))
        await self._federate("exchanges")

    async def _send_and_receive(self, sending: WorkloadContext, receiving: WorkloadContext) -> None:
        await self._traffic.send_and_receive(sending, receiving, exchange=NAME)
