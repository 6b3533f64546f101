"""Dead letters and delayed messages for several targets, some of which are full or deleted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from chaos import checkers
from chaos.checkers import Checker, Violation
from chaos.client import Client
from chaos.history import Confirmed, Event, History, Published, select
from chaos.workloads import routes
from chaos.workloads.base import ClusterAdmin, WorkloadContext, declare
from chaos.workloads.labelled import LabelledConsumer, LabelledPublisher, PublishOptions
from chaos.workloads.routes import Committed, RouteAdded
from chaos.workloads.routing import delete

# The routing keys. Each leads to a queue of its own.
OPEN, HIDDEN, FULL, REPLACED = "open", "hidden", "full", "replaced"
FLOOD = 2600  # More messages than a leader forwards at a time.
_WITH_BCC = "open, and hidden by BCC"
_OVERDUE_S = 25


class Overdue(Event, frozen=True):
    """Long after the faults, a queue with room still lacked messages. Another may be full."""

    queue: str
    missing: int


def a_target_with_room_is_served_in_time(history: History) -> Iterator[Violation]:
    for event in select(history, Overdue):
        what = f"{event.queue} had room, but lacked {event.missing} messages after {_OVERDUE_S} s"
        yield Violation(event.at_s, what)


def a_dead_letter_waits_for_a_commit(history: History) -> Iterator[Violation]:
    """A deletion may take the letters that the target held, but none that it never stored."""
    for event in select(history, Committed):
        if not event.queues:
            what = f"no target ever committed the dead letter {event.digest}"
            yield Violation(event.at_s, what)


@dataclass(frozen=True)
class Forwarding:
    """Sends messages to several queues, as at-least-once dead letters or by a delayed exchange."""

    name: str  # Also the name of the exchange that the targets are bound to.
    admin: ClusterAdmin
    is_delayed: bool = False
    uses_bcc: bool = False
    floods_a_full_target: bool = False
    replaces_a_target: bool = False
    corrects_its_policy: bool = False  # At first it names a dead-letter exchange that is missing.
    checkers: Sequence[Checker] = (
        routes.each_routed_queue_gets_its_copy,
        a_target_with_room_is_served_in_time,
        a_dead_letter_waits_for_a_commit,
        checkers.the_broker_keeps_to_the_protocol,
        checkers.work_resumes_after_the_faults,
    )

    @property
    def source(self) -> str:
        """The name of the dead-lettering queue, and of the fanout exchange that feeds it."""
        return f"{self.name}.source"

    def _queue(self, key: str) -> str:
        return f"{self.name}.{key}"

    async def run(self, context: WorkloadContext) -> None:
        await self._prepare(context)
        async with trio.open_nursery() as nursery:
            if self.replaces_a_target:
                nursery.start_soon(self._keep_replacing, context)
            if self.corrects_its_policy:
                nursery.start_soon(self._correct_policy, context)
            sender = LabelledPublisher(
                context, self.admin.new_name("sender"), partial(self._choose, context)
            )
            if self.floods_a_full_target:
                await context.retry("sender", partial(self._flood, sender))
            context.ready.set()
            await context.retry("sender", sender.send_until_faults_end)
        async with trio.open_nursery() as nursery:
            for key in (OPEN, HIDDEN):
                nursery.start_soon(self._collect_in_time, context, self._queue(key))
            if self.replaces_a_target and not self.is_delayed:
                nursery.start_soon(self._await_commits, context)
        await self.admin.set_policy(self._queue(FULL), "queues", {"max-length": 10 * FLOOD})
        await _TargetConsumer(context, self._queue(FULL)).run()

    async def _prepare(self, context: WorkloadContext) -> None:
        await context.retry("declarer", self._declare_exchanges)
        for key in (OPEN, HIDDEN, FULL, REPLACED):
            await context.retry("declarer", partial(self._declare_target, key))
        for destination, key in (
            (OPEN, OPEN),
            (_WITH_BCC, OPEN),
            (_WITH_BCC, HIDDEN),
            (FULL, FULL),
        ):
            context.record(RouteAdded(destination, self._queue(key)))
        limit = {"max-length": 1, "overflow": "reject-publish"}
        await self.admin.set_policy(self._queue(FULL), "queues", limit)
        if not self.is_delayed:
            await self._dead_letter_to("missing" if self.corrects_its_policy else self.name)

    async def _declare_exchanges(self, client: Client) -> None:
        channel = client.channel
        if self.is_delayed:
            kind, arguments = "x-delayed-message", {"x-delayed-type": "direct"}
            await client.call(
                channel.exchange_declare, self.name, kind, durable=True, arguments=arguments
            )
            return
        await client.call(channel.exchange_declare, self.name, "direct", durable=True)
        await client.call(channel.exchange_declare, self.source, "fanout", durable=True)
        await declare(client, self.source, "quorum")
        await client.call(channel.queue_bind, self.source, self.source, "")

    async def _declare_target(self, key: str, client: Client) -> None:
        await declare(client, self._queue(key), "quorum")
        await client.call(client.channel.queue_bind, self._queue(key), self.name, key)

    async def _dead_letter_to(self, exchange: str) -> None:
        definition = {
            "message-ttl": 200,
            "overflow": "reject-publish",
            "dead-letter-strategy": "at-least-once",
            "dead-letter-exchange": exchange,
        }
        await self.admin.set_policy(self.source, "queues", definition)

    async def _correct_policy(self, context: WorkloadContext) -> None:
        await context.sleep_during_faults(context.random.uniform(5, 30))
        await self._dead_letter_to(self.name)

    async def _keep_replacing(self, context: WorkloadContext) -> None:
        while await context.sleep_during_faults(context.random.choice((0.3, 1, 3))):
            await delete(context, self._queue(REPLACED))
            await trio.sleep(context.random.choice((0, 0.5)))
            await context.retry("declarer", partial(self._declare_target, REPLACED))

    # Publishing

    def _choose(self, context: WorkloadContext) -> PublishOptions:
        destinations = [OPEN, OPEN, FULL]
        destinations += [_WITH_BCC] * self.uses_bcc + [REPLACED] * 3 * self.replaces_a_target
        return self._options_for(
            context.random.choice(destinations), context.random.randint(1, 2000)
        )

    def _options_for(self, destination: str, delay_ms: int) -> PublishOptions:
        headers: dict[str, Any] = {"x-delay": delay_ms} if self.is_delayed else {}
        key = destination
        if destination == _WITH_BCC:
            key, headers["BCC"] = OPEN, [HIDDEN]
        exchange = self.name if self.is_delayed else self.source
        return PublishOptions(destination, exchange, key, {"headers": headers})

    async def _flood(self, sender: LabelledPublisher, client: Client) -> None:
        await sender.attach(client)
        sender.send(client, self._options_for(FULL, delay_ms=1), FLOOD)
        await sender.await_answers(client)

    # After the faults

    async def _collect_in_time(self, context: WorkloadContext, queue: str) -> None:
        collection = _TargetConsumer(context, queue)
        with trio.move_on_after(_OVERDUE_S):
            await collection.run()
        if collection.missing:
            context.record(Overdue(queue, collection.missing))

    async def _await_commits(self, context: WorkloadContext) -> None:
        """A deletion that was left in doubt may land late, so the target is declared each time."""
        queue, committers = self._queue(REPLACED), self.admin.queues_that_committed
        sent = {e.digest for e in select(context.history, Published) if e.queue == REPLACED}
        owed = [e.digest for e in select(context.history, Confirmed) if e.digest in sent]
        with trio.move_on_after(_OVERDUE_S):
            while not all(queue in committers(label) for label in owed):
                await context.retry("declarer", partial(self._declare_target, REPLACED))
                await trio.sleep(1)
        for label in owed:
            context.record(Committed(label, [name for name in committers(label) if name == queue]))


class _TargetConsumer:
    """Consumes from one target queue until every message expected there has arrived."""

    def __init__(self, context: WorkloadContext, queue: str) -> None:
        self._context, self._receiver = context, LabelledConsumer(context, queue)
        self._owed = routes.expected_in(queue, context.history)

    @property
    def missing(self) -> int:
        return len(self._owed - self._receiver.labels)

    async def run(self) -> None:
        job = partial(self._receiver.consume, lambda: not self.missing)
        await self._context.retry("receiver", job)
