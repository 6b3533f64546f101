"""A queue whose type and arguments change in place while clients use and redeclare it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from chaos.checkers import QUEUE_CHECKERS, Checker
from chaos.client import Client
from chaos.workloads.base import WorkloadContext, declare
from chaos.workloads.labelled import LabelledConsumer, LabelledPublisher, PublishOptions
from chaos.workloads.traffic import Traffic

_MOST_ALTERATIONS = 8  # A queue remembers this many former declarations.
# None of these values may cost a message. None removes the argument.
_VALUES: dict[str, tuple[object, ...]] = {
    "x-max-priority": (None, 2, 10),
    "x-single-active-consumer": (None, True),
    "x-max-length": (None, 1_000_000),
    "x-quorum-initial-group-size": (None, 1, 5),
}

# Gives the queue of that name this type and these arguments, and returns once that is answered.
Alter = Callable[[str, str, dict[str, Any]], Awaitable[None]]


@dataclass(frozen=True)
class Alterations:
    """Changes a queue again and again. Its messages must stay, in order, and its clients work."""

    name: str  # Also the name of the queue.
    alter: Alter
    has_backlog: bool = False  # Nothing is consumed until the faults are over.
    checkers: Sequence[Checker] = QUEUE_CHECKERS

    async def run(self, context: WorkloadContext) -> None:
        kind = context.random.choice(("classic", "quorum"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._alter_during_faults, context, kind)
            if self.has_backlog:
                await self._fill_and_empty(context, kind)
            else:
                await Traffic(self.name, kind, publishers=1).run(context)

    async def _fill_and_empty(self, context: WorkloadContext, kind: str) -> None:
        await context.retry("declarer", partial(declare, queue=self.name, queue_type=kind))
        context.ready.set()
        options = partial(PublishOptions, self.name, "", self.name)
        publisher = LabelledPublisher(context, f"{self.name}-publisher", options)
        await context.retry("publisher", publisher.send_until_faults_end)
        consumer = LabelledConsumer(context, self.name)
        await context.retry("receiver", partial(consumer.consume, context.is_drained))

    async def _alter_during_faults(self, context: WorkloadContext, kind: str) -> None:
        random = context.random
        declarations: list[dict[str, Any]] = [{"x-queue-type": kind}]
        await context.ready.wait()
        for _ in range(_MOST_ALTERATIONS):
            if not await context.sleep_during_faults(random.uniform(0.2, 3)):
                return
            kind = random.choice(("classic", "quorum"))
            arguments = {key: random.choice(values) for key, values in _VALUES.items()}
            await self.alter(self.name, kind, arguments)
            kept = {key: value for key, value in arguments.items() if value is not None}
            declarations.append({"x-queue-type": kind, **kept})
            for table in (declarations[-1], random.choice(declarations)):
                await context.retry("redeclarer", partial(self._redeclare, table))

    async def _redeclare(self, arguments: dict[str, Any], client: Client) -> None:
        await client.call(
            client.channel.queue_declare, self.name, durable=True, arguments=arguments
        )
