"""A queue or stream that loses its majority, and is forced online from a survivor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from chaos import checkers
from chaos.checkers import Checker, Violation
from chaos.client import Client
from chaos.history import Acked, Confirmed, Delivered, History, Published, select
from chaos.workloads.base import WorkloadContext
from chaos.workloads.labelled import LabelledPublisher, PublishOptions

_HELD_MESSAGES = 5


@dataclass(frozen=True)
class Forced:
    """Fills a queue or stream, holds a few deliveries, and reads it all after the faults."""

    name: str  # Also the name of the queue.
    queue_type: str
    # For each loss of a majority: since when the survivor may lag, and when the others died.
    gaps_s: Callable[[], list[tuple[float, float]]]

    @property
    def checkers(self) -> Sequence[Checker]:
        return (
            self.only_what_the_survivor_lacked_is_lost,
            checkers.only_what_was_sent_is_delivered,
            checkers.the_broker_keeps_to_the_protocol,
            checkers.work_resumes_after_the_faults,
        )

    def only_what_the_survivor_lacked_is_lost(self, history: History) -> Iterator[Violation]:
        """This includes what the old replicas confirm if they return."""
        sent_at_s = {event.digest: event.at_s for event in select(history, Published)}
        read = {event.digest for event in select(history, Acked)}
        gaps_s = self.gaps_s()
        for confirm in select(history, Confirmed):
            label = confirm.digest
            if label not in read and not any(
                confirm.at_s >= lag_s and sent_at_s[label] <= death_s for lag_s, death_s in gaps_s
            ):
                yield Violation(confirm.at_s, f"{label} was lost outside any loss of a majority")

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("declarer", self._declare)
        context.ready.set()
        options = partial(PublishOptions, self.name, "", self.name)
        publisher = LabelledPublisher(context, f"{self.name}-publisher", options)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(context.retry, "holder", partial(self._hold, context))
            await context.retry("publisher", publisher.send_until_faults_end)
        await context.retry("receiver", partial(self._read_all, context))

    async def _declare(self, client: Client) -> None:
        arguments: dict[str, Any] = {"x-queue-type": self.queue_type}
        if self.queue_type == "quorum":
            arguments["x-delivery-limit"] = -1
        await client.call(
            client.channel.queue_declare, self.name, durable=True, arguments=arguments
        )

    async def _hold(self, context: WorkloadContext, client: Client) -> None:
        await self._consume(client, _HELD_MESSAGES, lambda *_: None)
        while not context.faults_ended.is_set():
            await client.pause(0.5)
        await client.close()

    async def _read_all(self, context: WorkloadContext, client: Client) -> None:
        def on_message(channel: Any, method: Any, _properties: object, body: bytes) -> None:
            context.record(Delivered(body.decode(), self.name, "receiver", method.redelivered))
            context.record(Acked(body.decode()))
            if channel.is_open:
                channel.basic_ack(method.delivery_tag)

        await self._consume(client, 200, on_message)
        while any(self.only_what_the_survivor_lacked_is_lost(context.history)):
            await client.pause(0.5)
        await client.close()

    async def _consume(self, client: Client, prefetch: int, on_message: Any) -> None:
        start = {"x-stream-offset": "first"} if self.queue_type == "stream" else {}
        await client.call(client.channel.basic_qos, prefetch_count=prefetch)
        await client.call(
            client.channel.basic_consume, self.name, on_message, consumer_tag="c", arguments=start
        )
