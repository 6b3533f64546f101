"""The stream protocol: a producer goes on publishing after another has declared its name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from broker.formats.stream_entries import entry_of
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, ResponseCode
from chaos import checkers
from chaos.checkers import Checker, Violation
from chaos.client import ConnectionLost
from chaos.history import Confirmed, Event, History, Published, select
from chaos.stream_client import StreamClient, publish_frame
from chaos.workloads.base import WorkloadContext
from chaos.workloads.super_streams import StreamContents, read_all, retry_with_stream_client

_PRODUCER = "the-writer"


class Fenced(Event, frozen=True):
    """The message was sent after a newer producer's declaration of the name had been answered."""

    digest: str


def a_fenced_producer_stores_nothing(history: History) -> Iterator[Violation]:
    accepted = {event.digest for event in select(history, Confirmed)}
    accepted.update(digest for each in select(history, StreamContents) for digest in each.digests)
    for fenced in select(history, Fenced):
        if fenced.digest in accepted:
            yield Violation(fenced.at_s, f"{fenced.digest} of a fenced producer was accepted")


def each_confirmed_message_is_stored_once(history: History) -> Iterator[Violation]:
    for each in select(history, StreamContents):
        copies = Counter(each.digests)
        for confirm in select(history, Confirmed):
            if copies[confirm.digest] != 1:
                what = f"{each.stream} holds {confirm.digest} {copies[confirm.digest]} times"
                yield Violation(confirm.at_s, what)


@dataclass(frozen=True)
class Fencing:
    """Runs producers that take over one name from each other, while the old one keeps sending.

    Publishing ids only rise, so de-duplication cannot hide a fenced producer's message.
    """

    name: str  # Also the name of the stream.
    checkers: Sequence[Checker] = (
        a_fenced_producer_stores_nothing,
        each_confirmed_message_is_stored_once,
        checkers.the_broker_keeps_to_the_protocol,
        checkers.work_resumes_after_the_faults,
    )

    async def run(self, context: WorkloadContext) -> None:
        await retry_with_stream_client(context, "creator", self._create)
        context.ready.set()
        ids, is_last = count(1), False
        while not is_last:
            is_last = context.faults_ended.is_set()
            await retry_with_stream_client(
                context, "older", partial(self._publish_until_fenced, context, ids)
            )
        await retry_with_stream_client(
            context, "final reader", partial(read_all, context, self.name)
        )

    async def _create(self, client: StreamClient) -> None:
        code = await client.code_of(CommandKey.CREATE, wire.text(self.name), wire.table({}))
        if code not in (ResponseCode.OK, ResponseCode.STREAM_ALREADY_EXISTS):
            raise ConnectionLost(f"not created: {code.name}")

    async def _publish_until_fenced(
        self, context: WorkloadContext, ids: Iterator[int], client: StreamClient
    ) -> None:
        await self._produce(context, ids, client)
        await retry_with_stream_client(context, "newer", partial(self._produce, context, ids))
        await client.pause(context.random.choice((0, 0.5)))
        number = next(ids)
        context.record(Fenced(str(number)))
        await self._publish(context, number, client)

    async def _produce(
        self, context: WorkloadContext, ids: Iterator[int], client: StreamClient
    ) -> None:
        await client.declare_publisher(0, self.name, _PRODUCER)
        for _ in range(context.random.randint(1, 4)):
            if not await self._publish(context, next(ids), client):
                raise ConnectionLost("the producer was dropped")
            await client.pause(1 / context.target.messages_per_s)

    async def _publish(self, context: WorkloadContext, number: int, client: StreamClient) -> bool:
        """Whether it was confirmed."""
        context.record(Published(str(number), self.name, _PRODUCER, number))
        client.send(publish_frame(0, [(number, entry_of(b"%d" % number))]))
        await client.until(
            lambda: number in client.confirmed or client.dropped or client.errors, "an answer"
        )
        if number in client.confirmed:
            context.record(Confirmed(str(number)))
        return number in client.confirmed
