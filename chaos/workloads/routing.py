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
from chaos.workloads.base import Backstage, Stage, declare
from chaos.workloads.labelled import Envelope, Receiver, Sender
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
    backstage: Backstage
    steady_types: Sequence[str] = ("quorum", "quorum")
    changing: int = 0  # How many queues are bound and unbound during the faults.
    checkers: Sequence[Checker] = _CHECKERS

    async def run(self, stage: Stage) -> None:
        steady = [f"{self.name}-steady{n}" for n in range(len(self.steady_types))]
        changing = [f"{self.name}-changing{n}" for n in range(self.changing)]
        await _declare_exchange(stage, self.name, "fanout")
        for queue, queue_type in zip(steady, self.steady_types, strict=True):
            await _declare_queue(stage, queue, queue_type)
            await _bind(stage, self.name, queue)
            stage.record(RouteAdded(self.name, queue))
        for queue in changing:
            await _declare_queue(stage, queue, "quorum")
        stage.ready.set()
        async with trio.open_nursery() as nursery:
            for queue in changing:
                nursery.start_soon(self._bind_and_unbind, stage, queue)
            await _publish(stage, self.backstage, lambda: Envelope(self.name, self.name, ""))
        await _collect(stage, [*steady, *changing])

    async def _bind_and_unbind(self, stage: Stage, queue: str) -> None:
        """A request in doubt may land at any time, so after one the binding is left as it is."""
        while await stage.idle(stage.random.choice(_PAUSES_S)):
            stage.record(AddingRoute(self.name, queue))
            is_certain = await _bind(stage, self.name, queue)
            stage.record(RouteAdded(self.name, queue))
            if not (is_certain and await stage.idle(stage.random.choice(_PAUSES_S))):
                return
            stage.record(RemovingRoute(self.name, queue))
            is_certain = await stage.request(
                "unbinder", lambda c: c.call(c.channel.queue_unbind, queue, self.name, "")
            )
            stage.record(RouteRemoved(self.name, queue))
            if not is_certain:
                return


@dataclass(frozen=True)
class Diversion:
    """Publishes to an exchange without bindings, whose alternate exchange a policy keeps moving."""

    name: str  # Also the name of the exchange.
    backstage: Backstage
    checkers: Sequence[Checker] = _CHECKERS

    async def run(self, stage: Stage) -> None:
        sides = [f"{self.name}-left", f"{self.name}-right"]  # Each an exchange, and its queue.
        await _declare_exchange(stage, self.name, "direct")
        for side in sides:
            await _declare_exchange(stage, side, "fanout")
            await _declare_queue(stage, side, "quorum")
            await _bind(stage, side, side)
        await self._divert(stage, *sides)
        stage.ready.set()
        async with trio.open_nursery() as nursery:
            choose = partial(Envelope, self.name, self.name, "")
            nursery.start_soon(_publish, stage, self.backstage, choose)
            while await stage.idle(stage.random.choice(_PAUSES_S)):
                sides.reverse()
                await self._divert(stage, *sides)
        await _collect(stage, sides)

    async def _divert(self, stage: Stage, new: str, old: str) -> None:
        stage.record(AddingRoute(self.name, new))
        stage.record(RemovingRoute(self.name, old))
        await self.backstage.set_policy(self.name, "exchanges", {"alternate-exchange": new})
        stage.record(RouteAdded(self.name, new))
        stage.record(RouteRemoved(self.name, old))


@dataclass(frozen=True)
class Redeclaration:
    """Publishes by the default exchange to queues that are deleted and declared anew meanwhile."""

    name: str
    backstage: Backstage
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

    async def run(self, stage: Stage) -> None:
        types = {f"{self.name}-{n}": stage.random.choice(self.queue_types) for n in range(6)}
        queues = list(types)
        for queue in queues:
            await self._declare(stage, queue, types[queue])
        stage.ready.set()
        surviving: list[str] = []

        def choose() -> Envelope:
            queue = stage.random.choice(queues)
            return Envelope(queue, "", queue, is_mandatory=True)

        async with trio.open_nursery() as nursery:
            for queue in queues:
                nursery.start_soon(self._replace, stage, queue, types[queue], surviving)
            await _publish(stage, self.backstage, choose)
        await _collect(stage, surviving)

    async def _declare(self, stage: Stage, queue: str, queue_type: str) -> bool:
        async def job(client: Client) -> None:
            await declare(client, queue, queue_type)
            if self.verifies_declarations:
                key = self.backstage.new_name("unused")
                await client.call(client.channel.queue_bind, queue, "amq.direct", key)

        is_certain = await stage.request("declarer", job)
        stage.record(RouteAdded(queue, queue))
        return is_certain

    async def _replace(
        self, stage: Stage, queue: str, queue_type: str, surviving: list[str]
    ) -> None:
        """Only a few times, since each deletion excuses all that the queue had until then."""
        random = stage.random
        for _ in range(random.choice((1, 1, 2))):
            if not await stage.idle(random.uniform(0, 10)):
                break
            stage.record(Deleting(queue))
            if not await delete(stage, queue):
                return  # The request in doubt could delete a successor.
            await trio.sleep(random.choice((0, 0, 0.5)))
            if not await self._declare(stage, queue, queue_type):
                break
        surviving.append(queue)


def delete(stage: Stage, queue: str) -> Awaitable[bool]:
    return stage.request("deleter", lambda c: c.call(c.channel.queue_delete, queue))


def _declare_queue(stage: Stage, queue: str, queue_type: str) -> Awaitable[bool]:
    return stage.request("declarer", partial(declare, queue=queue, queue_type=queue_type))


def _declare_exchange(stage: Stage, exchange: str, kind: str) -> Awaitable[bool]:
    def job(client: Client) -> Awaitable[object]:
        return client.call(client.channel.exchange_declare, exchange, kind, durable=True)

    return stage.request("declarer", job)


def _bind(stage: Stage, exchange: str, queue: str) -> Awaitable[bool]:
    return stage.request("binder", lambda c: c.call(c.channel.queue_bind, queue, exchange, ""))


async def _publish(stage: Stage, backstage: Backstage, choose: Callable[[], Envelope]) -> None:
    def note_commits(label: str) -> None:
        stage.record(Committed(label, backstage.queues_that_committed(label)))

    async with trio.open_nursery() as nursery:
        for _ in range(_PUBLISHERS):
            name = backstage.new_name("publisher")
            sender = Sender(stage, name, choose)
            sender.on_confirmed = note_commits
            nursery.start_soon(stage.persist, name, sender.send_until_calm)


async def _collect(stage: Stage, queues: Sequence[str]) -> None:
    """Empty each queue, and wait for all that it owes."""
    async with trio.open_nursery() as nursery:
        for queue in queues:
            receiver, owed = Receiver(stage, queue), routes.owed_to(queue, stage.history)
            job = partial(receiver.consume, partial(owed.issubset, receiver.labels))
            nursery.start_soon(stage.persist, "receiver", job)
