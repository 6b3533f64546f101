"""Publishing while bindings, policies and queues change, each change through a random node."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import trio

from chaos import checkers
from chaos.checkers import Checker
from chaos.client import Client
from chaos.history import Deleting
from chaos.workloads import routes
from chaos.workloads.base import ClusterAdmin, WorkloadContext, declare
from chaos.workloads.labelled import LabelledConsumer, LabelledPublisher, PublishOptions
from chaos.workloads.routes import (
    AddingRoute,
    Committed,
    RemovingRoute,
    RouteAdded,
    RouteRemoved,
)

_PUBLISHERS = 3
_PAUSES_S = (0.1, 1, 3)
_CHECKERS: tuple[Checker, ...] = (
    routes.each_routed_queue_gets_its_copy,
    routes.a_removed_route_carries_nothing,
    routes.each_routed_queue_commits_before_the_confirm,
    checkers.each_publisher_keeps_its_order,
    checkers.the_broker_keeps_to_the_protocol,
    checkers.work_resumes_after_the_faults,
)


@dataclass(frozen=True)
class FanOut:
    """Publishes to a fanout exchange. Some queues stay bound, and others are bound and unbound."""

    name: str  # Also the name of the exchange.
    admin: ClusterAdmin
    steady_types: Sequence[str] = ("quorum", "quorum")
    changing: int = 0  # How many queues are bound and unbound during the faults.
    padding_bytes: int = 0  # Every other burst has a header of this size.
    checkers: Sequence[Checker] = _CHECKERS

    async def run(self, context: WorkloadContext) -> None:
        steady = [f"{self.name}-steady{n}" for n in range(len(self.steady_types))]
        changing = [f"{self.name}-changing{n}" for n in range(self.changing)]
        await _declare_exchange(context, self.name, "fanout")
        for queue, queue_type in zip(steady, self.steady_types, strict=True):
            await _declare_queue(context, queue, queue_type)
            await _bind(context, self.name, queue)
            context.record(RouteAdded(self.name, queue))
        for queue in changing:
            await _declare_queue(context, queue, "quorum")
        context.ready.set()
        async with trio.open_nursery() as nursery:
            for queue in changing:
                nursery.start_soon(self._bind_and_unbind, context, queue)
            await _publish(context, self.admin, partial(self._choose, context))
        await _collect(context, [*steady, *changing])

    def _choose(self, context: WorkloadContext) -> PublishOptions:
        is_padded = self.padding_bytes and context.random.random() < 0.5
        properties = {"headers": {"padding": "." * self.padding_bytes}} if is_padded else {}
        return PublishOptions(self.name, self.name, "", properties)

    async def _bind_and_unbind(self, context: WorkloadContext, queue: str) -> None:
        """A request in doubt may land at any time, so after one the binding is left as it is."""
        while await context.sleep_during_faults(context.random.choice(_PAUSES_S)):
            context.record(AddingRoute(self.name, queue))
            is_certain = await _bind(context, self.name, queue)
            context.record(RouteAdded(self.name, queue))
            if not (
                is_certain and await context.sleep_during_faults(context.random.choice(_PAUSES_S))
            ):
                return
            context.record(RemovingRoute(self.name, queue))
            is_certain = await context.request(
                "unbinder", lambda c: c.call(c.channel.queue_unbind, queue, self.name, "")
            )
            context.record(RouteRemoved(self.name, queue))
            if not is_certain:
                return


@dataclass(frozen=True)
class AlternateExchangeRouting:
    """Publishes to an exchange without bindings, whose alternate exchange a policy keeps moving."""

    name: str  # Also the name of the exchange.
    admin: ClusterAdmin
    checkers: Sequence[Checker] = _CHECKERS

    async def run(self, context: WorkloadContext) -> None:
        sides = [f"{self.name}-left", f"{self.name}-right"]  # Each an exchange, and its queue.
        await _declare_exchange(context, self.name, "direct")
        for side in sides:
            await _declare_exchange(context, side, "fanout")
            await _declare_queue(context, side, "quorum")
            await _bind(context, side, side)
        await self._set_alternate_exchange(context, *sides)
        context.ready.set()
        async with trio.open_nursery() as nursery:
            choose = partial(PublishOptions, self.name, self.name, "")
            nursery.start_soon(_publish, context, self.admin, choose)
            while await context.sleep_during_faults(context.random.choice(_PAUSES_S)):
                sides.reverse()
                await self._set_alternate_exchange(context, *sides)
        await _collect(context, sides)

    async def _set_alternate_exchange(self, context: WorkloadContext, new: str, old: str) -> None:
        context.record(AddingRoute(self.name, new))
        context.record(RemovingRoute(self.name, old))
        await self.admin.set_policy(self.name, "exchanges", {"alternate-exchange": new})
        context.record(RouteAdded(self.name, new))
        context.record(RouteRemoved(self.name, old))


@dataclass(frozen=True)
class Redeclaration:
    """Publishes by the default exchange to queues that are deleted and declared anew meanwhile."""

    name: str
    admin: ClusterAdmin
    queue_types: Sequence[str] = ("quorum", "classic", "classic")
    # A cut-off `autoheal` node answers the declaration of a queue that it holds, even if the
    # others have deleted it. A new binding needs the majority, so it shows that the queue exists.
    verifies_declarations: bool = False
    checkers: Sequence[Checker] = (
        routes.each_routed_queue_gets_its_copy,
        routes.each_routed_queue_commits_before_the_confirm,
        routes.a_mandatory_message_is_committed_or_returned,
        checkers.only_what_was_sent_is_delivered,
        checkers.the_broker_keeps_to_the_protocol,
        checkers.work_resumes_after_the_faults,
    )

    async def run(self, context: WorkloadContext) -> None:
        types = {f"{self.name}-{n}": context.random.choice(self.queue_types) for n in range(6)}
        queues = list(types)
        for queue in queues:
            await self._declare(context, queue, types[queue])
        context.ready.set()
        surviving: list[str] = []

        def choose() -> PublishOptions:
            queue = context.random.choice(queues)
            return PublishOptions(queue, "", queue, is_mandatory=True)

        async with trio.open_nursery() as nursery:
            for queue in queues:
                nursery.start_soon(self._replace, context, queue, types[queue], surviving)
            await _publish(context, self.admin, choose)
        await _collect(context, surviving)

    async def _declare(self, context: WorkloadContext, queue: str, queue_type: str) -> bool:
        async def job(client: Client) -> None:
            await declare(client, queue, queue_type)
            if self.verifies_declarations:
                key = self.admin.new_name("unused")
                await client.call(client.channel.queue_bind, queue, "amq.direct", key)

        is_certain = await context.request("declarer", job)
        context.record(RouteAdded(queue, queue))
        return is_certain

    async def _replace(
        self, context: WorkloadContext, queue: str, queue_type: str, surviving: list[str]
    ) -> None:
        """Delete and redeclare the queue. Each deletion may hide a loss, so do it at most twice."""
        random = context.random
        for _ in range(random.choice((1, 1, 2))):
            if not await context.sleep_during_faults(random.uniform(0, 10)):
                break
            context.record(Deleting(queue))
            if not await delete(context, queue):
                return  # The request in doubt could delete a successor.
            await trio.sleep(random.choice((0, 0, 0.5)))
            if not await self._declare(context, queue, queue_type):
                break
        surviving.append(queue)


def delete(context: WorkloadContext, queue: str) -> Awaitable[bool]:
    return context.request("deleter", lambda c: c.call(c.channel.queue_delete, queue))


def _declare_queue(context: WorkloadContext, queue: str, queue_type: str) -> Awaitable[bool]:
    return context.request("declarer", partial(declare, queue=queue, queue_type=queue_type))


def _declare_exchange(context: WorkloadContext, exchange: str, kind: str) -> Awaitable[bool]:
    def job(client: Client) -> Awaitable[object]:
        return client.call(client.channel.exchange_declare, exchange, kind, durable=True)

    return context.request("declarer", job)


def _bind(context: WorkloadContext, exchange: str, queue: str) -> Awaitable[bool]:
    return context.request("binder", lambda c: c.call(c.channel.queue_bind, queue, exchange, ""))


async def _publish(
    context: WorkloadContext, admin: ClusterAdmin, choose: Callable[[], PublishOptions]
) -> None:
    def note_commits(label: str) -> None:
        context.record(Committed(label, admin.queues_that_committed(label)))

    async with trio.open_nursery() as nursery:
        for _ in range(_PUBLISHERS):
            name = admin.new_name("publisher")
            sender = LabelledPublisher(context, name, choose)
            sender.on_confirmed = note_commits
            nursery.start_soon(context.retry, name, sender.send_until_faults_end)


async def _collect(context: WorkloadContext, queues: Sequence[str]) -> None:
    """Consume from each queue until every message expected there has arrived."""
    async with trio.open_nursery() as nursery:
        for queue in queues:
            receiver, owed = (
                LabelledConsumer(context, queue),
                routes.expected_in(queue, context.history),
            )
            job = partial(receiver.consume, partial(owed.issubset, receiver.labels))
            nursery.start_soon(context.retry, "receiver", job)
