"""A workload that follows the event exchange, and switches tracing on and off, during faults."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import trio
from msgspec.structs import replace

from broker.auth.passwords import HASHING
from broker.catalog import changes
from broker.catalog.records import EVENT_EXCHANGE, TRACE_EXCHANGE, UserRecord
from broker.catalog.view import CatalogView
from chaos.checkers import Checker, Violation
from chaos.client import Client
from chaos.history import Event, History, select
from chaos.sim import clients
from chaos.sim.catalog_changes import ask_node
from chaos.sim.cluster import SimulatedCluster
from chaos.workloads.base import WorkloadContext

EVENTS, TRACES = "events", "traces"
SETTLE_S = 3


class Watched(Event, frozen=True):
    """The users whose creation was published, and those that were created after the faults."""

    published: list[str]
    created_in_calm: list[str]


def each_event_comes_at_most_once(history: History) -> Iterator[Violation]:
    for watched in select(history, Watched):
        for name, copies in Counter(watched.published).items():
            if copies > 1:
                yield Violation(watched.at_s, f"the event of {name} came {copies} times")


def every_node_publishes_after_the_faults(history: History) -> Iterator[Violation]:
    for watched in select(history, Watched):
        for name in watched.created_in_calm:
            if name not in watched.published:
                yield Violation(watched.at_s, f"the event of {name} never came")


async def _create_user(name: str, catalog: CatalogView) -> None:
    await catalog.change(changes.PutUser(UserRecord(name, b"", HASHING, ())))


async def _switch_tracing(is_traced: bool, catalog: CatalogView) -> None:
    record = replace(catalog.now.vhost("/").record, is_traced=is_traced)
    await catalog.change(changes.PutVHost(record))


@dataclass(frozen=True)
class WatchedChanges:
    """Creates users through random nodes. The traces are those of the other workloads."""

    cluster: SimulatedCluster
    name: str = "events"
    checkers: Sequence[Checker] = (
        each_event_comes_at_most_once,
        every_node_publishes_after_the_faults,
    )

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("binder", self._bind)
        context.ready.set()
        random, names = context.random, (f"user{number}" for number in count(1))
        while await context.sleep_during_faults(random.uniform(0.1, 0.6)):
            node = random.choice(self.cluster.nodes)
            if random.random() < 0.3:
                await ask_node(node, partial(_switch_tracing, random.random() < 0.8))
            else:
                await ask_node(node, partial(_create_user, next(names)))
        await self.cluster.leader(EVENTS)
        await trio.sleep(SETTLE_S)
        created = []
        for node in list(self.cluster.nodes):
            while not await ask_node(node, partial(_create_user, name := next(names))):
                await trio.sleep(0.2)
            created.append(name)
        await trio.sleep(SETTLE_S)
        await context.retry("reader", partial(self._read, context, created))

    async def _bind(self, client: Client) -> None:
        for queue, exchange, key in (
            (EVENTS, EVENT_EXCHANGE, "user.*"),
            (TRACES, TRACE_EXCHANGE, "#"),
        ):
            await clients.declare(client, queue, "quorum", {})
            await client.call(client.channel.queue_bind, queue, exchange, key)

    async def _read(self, context: WorkloadContext, created: list[str], client: Client) -> None:
        leader = await self.cluster.leader(EVENTS)
        messages = self.cluster.replicas(EVENTS)[leader].machine.figures()["messages"]
        consumer = await clients.Consumer.on(client, EVENTS)
        await consumer.received(messages)
        published = [each.properties.headers["name"] for each in consumer.deliveries]
        context.record(Watched(published, created))
