"""Messages that wait in their queue through all the faults, and are consumed only afterwards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import trio

from chaos.checkers import QUEUE_CHECKERS, Checker, Violation
from chaos.client import Client
from chaos.history import Confirmed, Delivered, Event, History, Published, select
from chaos.workloads.base import WorkloadContext
from chaos.workloads.labelled import LabelledConsumer, LabelledPublisher, PublishOptions


class Prioritised(Event, frozen=True):
    """Every message of this publisher has this priority."""

    publisher: str
    priority: int


def higher_priorities_leave_first(history: History) -> Iterator[Violation]:
    """Confirmed messages arrive by priority, since all were queued before the consumer began."""
    priorities = {event.publisher: event.priority for event in select(history, Prioritised)}
    publishers = {e.digest: e.channel.rpartition(".")[0] for e in select(history, Published)}
    confirmed = {event.digest for event in select(history, Confirmed)}
    lowest = max(priorities.values(), default=0)
    for delivery in select(history, Delivered):
        if delivery.digest in confirmed and not delivery.redelivered:
            priority = priorities[publishers[delivery.digest]]
            if priority > lowest:
                what = f"{delivery.digest} of priority {priority} came after one of {lowest}"
                yield Violation(delivery.at_s, what)
            lowest = min(lowest, priority)


@dataclass(frozen=True)
class Backlog:
    """Fills a queue during the faults, with one publisher to a priority, and then empties it."""

    name: str  # Also the name of the queue.
    arguments: Mapping[str, object] = field(default_factory=dict)
    properties: Mapping[str, object] = field(default_factory=dict)  # Of every message.
    priorities: Sequence[int] = (0,)
    checkers: Sequence[Checker] = (*QUEUE_CHECKERS, higher_priorities_leave_first)

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("declarer", self._declare)
        context.ready.set()
        async with trio.open_nursery() as publishers:
            for priority in self.priorities:
                name, properties = f"publisher{priority}", {**self.properties, "priority": priority}
                context.record(Prioritised(name, priority))
                sender = LabelledPublisher(
                    context, name, partial(PublishOptions, self.name, "", self.name, properties)
                )
                publishers.start_soon(context.retry, name, sender.send_until_faults_end)
        receiver = LabelledConsumer(context, self.name)
        await context.retry("receiver", partial(receiver.consume, context.is_drained))

    async def _declare(self, client: Client) -> None:
        arguments = {"x-queue-type": "quorum", **self.arguments}
        await client.call(
            client.channel.queue_declare, self.name, durable=True, arguments=arguments
        )
