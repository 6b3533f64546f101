"""The stream protocol: named producers fill a super stream, and a group of consumers shares it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import trio

from broker.formats.stream_entries import CODECS, entry_of
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, OffsetType, ResponseCode
from chaos import checkers
from chaos.checkers import Violation
from chaos.client import ConnectionLost
from chaos.clusters.base import STREAM_PORT
from chaos.history import Confirmed, Delivered, Event, History, Published, select
from chaos.stream_client import (
    ConsumerUpdate,
    ReceivedMessage,
    StreamClient,
    publish_frame,
    sub_batch,
)
from chaos.workloads.base import WorkloadContext
from cluster.network import Address

_GROUP = "clerks"
_LARGEST_BURST = 8
_WINDOW = 500


class Processed(Event, frozen=True):
    """The active member of the consumer group has processed a message."""

    stream: str
    offset: int
    digest: str


class StreamContents(Event, frozen=True):
    """The digests of all messages that a stream held at the end, in order of offset."""

    stream: str
    digests: list[str]


def every_message_is_stored_once_and_in_order(history: History) -> Iterator[Violation]:
    published = list(select(history, Published))
    for audit in select(history, StreamContents):
        sent = [each for each in published if each.queue == audit.stream]
        copies, wanted = Counter(audit.digests), Counter(each.digest for each in sent)
        for digest in (copies - wanted) + (wanted - copies):
            yield Violation(audit.at_s, f"{audit.stream} holds {digest} {copies[digest]} times")
        for producer in dict.fromkeys(each.channel for each in sent):
            own = dict.fromkeys(each.digest for each in sent if each.channel == producer)
            if [digest for digest in copies if digest in own] != [d for d in own if d in copies]:
                yield Violation(audit.at_s, f"{audit.stream} has reordered {producer}")


def the_group_skips_nothing(history: History) -> Iterator[Violation]:
    """After a failure a member may repeat what another did, but never start beyond it."""
    audits = {audit.stream: audit.digests for audit in select(history, StreamContents)}
    reached: Counter[str] = Counter()
    for each in select(history, Processed):
        if each.offset > reached[each.stream]:
            yield Violation(
                each.at_s, f"{each.stream} went on at {each.offset}, not {reached[each.stream]}"
            )
        if each.stream in audits and audits[each.stream][each.offset :][:1] != [each.digest]:
            yield Violation(each.at_s, f"{each.stream} has no {each.digest} at {each.offset}")
        reached[each.stream] = max(reached[each.stream], each.offset + 1)


@dataclass(frozen=True)
class SuperStreamTraffic:
    """Runs the producers and the consumer group, and reads every partition at the end."""

    name: str  # Also the name of the super stream.
    segment_bytes: int = 20_000

    @property
    def checkers(self) -> Sequence[checkers.Checker]:
        return (
            every_message_is_stored_once_and_in_order,
            the_group_skips_nothing,
            checkers.the_broker_keeps_to_the_protocol,
            checkers.work_resumes_after_the_faults,
        )

    @property
    def partitions(self) -> list[str]:
        return [f"{self.name}-0", f"{self.name}-1"]

    async def run(self, context: WorkloadContext) -> None:
        await retry_with_stream_client(context, "creator", self._create)
        context.ready.set()
        reached = dict.fromkeys(self.partitions, 0)
        async with trio.open_nursery() as members:
            for number in range(3):
                members.start_soon(
                    _GroupMember(context, self, f"member{number}", reached).work_for_ever
                )
            async with trio.open_nursery() as producers:
                for stream in self.partitions:
                    for name in ("north", "south"):
                        producer = _Producer(context, stream, name)
                        producers.start_soon(
                            retry_with_stream_client, context, name, producer.produce
                        )
            for stream in self.partitions:
                await retry_with_stream_client(
                    context, "final reader", partial(read_all, context, stream)
                )
            for found in list(select(context.history, StreamContents)):
                while reached[found.stream] < len(found.digests):
                    await trio.sleep(0.1)
            members.cancel_scope.cancel()

    async def _create(self, client: StreamClient) -> None:
        arguments = wire.table({"stream-max-segment-size-bytes": str(self.segment_bytes)})
        parts = wire.text(self.name), wire.texts(self.partitions), wire.texts("01"), arguments
        code = await client.code_of(CommandKey.CREATE_SUPER_STREAM, *parts)
        if code not in (ResponseCode.OK, ResponseCode.STREAM_ALREADY_EXISTS):
            raise ConnectionLost(f"not created: {code.name}")


async def retry_with_stream_client(
    context: WorkloadContext, name: str, job: Callable[[StreamClient], Awaitable[None]]
) -> None:
    addresses = [Address(each.host, STREAM_PORT) for each in context.target.addresses]
    await context.retry_as(StreamClient, addresses, name, job)


def _require_stream(client: StreamClient) -> None:
    if client.dropped:
        raise ConnectionLost(f"a metadata update for {client.dropped[0]}")


async def read_all(context: WorkloadContext, stream: str, client: StreamClient) -> None:
    size = (await client.stats(stream))["committed_offset"] + 1
    await client.subscribe(0, stream)
    while (held := len(client.inbox)) < size:
        await client.until(lambda: len(client.inbox) > held, "the rest of the stream")
    context.record(StreamContents(stream, [each.message.decode() for each in client.received]))


class _Producer:
    """A named producer that numbers its entries from 1, and resends after a failure.

    It often resends confirmed entries too, which the broker must de-duplicate.
    """

    def __init__(self, context: WorkloadContext, stream: str, name: str) -> None:
        self._context, self._stream, self._name = context, stream, name
        self._digests: list[list[str]] = []  # Of each entry.
        self._entries: list[bytes] = []
        self._confirmed = self._sent = 0
        self._has_finished = False

    async def produce(self, client: StreamClient) -> None:
        context, random = self._context, self._context.random
        await client.declare_publisher(0, self._stream, self._name)
        if random.random() < 0.5:
            self._confirm(await client.query_sequence(self._name, self._stream))
        self._sent = max(0, self._confirmed - random.choice((0, 0, 3, 20)))
        while not (self._has_finished and self._confirmed == len(self._entries)):
            burst = random.randint(1, _LARGEST_BURST)
            if not self._has_finished:
                self._has_finished = context.faults_ended.is_set()
                for _ in range(burst):
                    self._add_entry()
            numbered = list(enumerate(self._entries[self._sent :], self._sent + 1))
            client.send(publish_frame(0, numbered))
            self._sent = len(self._entries)
            await client.pause(4 * burst / context.target.messages_per_s)
            if self._has_finished or self._sent - self._confirmed > _WINDOW:
                await client.until(lambda: client.confirmed or client.dropped, "a confirm")
            self._confirm(max(client.confirmed, default=0))
            client.confirmed.clear()
            _require_stream(client)

    def _add_entry(self) -> None:
        random, number = self._context.random, len(self._entries) + 1
        size = random.choice((1, 1, 1, 3))
        digests = [f"{self._stream}/{self._name}/{number}.{part}" for part in range(size)]
        for digest in digests:
            self._context.record(Published(digest, self._stream, self._name, number))
        messages = [digest.encode() for digest in digests]
        codec = random.choice(list(CODECS))
        self._digests.append(digests)
        self._entries.append(entry_of(messages[0]) if size == 1 else sub_batch(messages, codec))

    def _confirm(self, number: int) -> None:
        for digests in self._digests[self._confirmed : number]:
            for digest in digests:
                self._context.record(Confirmed(digest))
        self._confirmed = max(self._confirmed, number)


class _GroupMember:
    """A consumer that joins every partition, resumes after the stored offset and often leaves."""

    def __init__(
        self,
        context: WorkloadContext,
        workload: SuperStreamTraffic,
        name: str,
        reached: dict[str, int],
    ) -> None:
        self._context, self._workload, self._name, self._reached = context, workload, name, reached
        self._next_offsets: dict[str, int] = {}  # Of the partitions on which it is active.

    async def work_for_ever(self) -> None:
        while True:
            await retry_with_stream_client(self._context, self._name, self._work_a_while)

    async def _work_a_while(self, client: StreamClient) -> None:
        workload, self._next_offsets = self._workload, {}
        group = {"single-active-consumer": "true", "name": _GROUP, "super-stream": workload.name}
        for number, stream in enumerate(workload.partitions):
            await client.subscribe(number, stream, OffsetType.NEXT, group)
        leave_at_s = trio.current_time() + self._context.random.choice((2, 5, 15))
        while (left_s := leave_at_s - trio.current_time()) > 0:
            await client.pause(left_s, unless=lambda: client.inbox or client.dropped)
            while client.inbox:
                event = client.inbox.popleft()
                stream = workload.partitions[event.subscription]
                if isinstance(event, ReceivedMessage):
                    self._process(client, stream, event)
                else:
                    await self._on_consumer_update(client, stream, event)
            _require_stream(client)

    def _process(self, client: StreamClient, stream: str, received: ReceivedMessage) -> None:
        offset, digest = received.offset, received.message.decode()
        if offset < self._next_offsets[stream]:  # A sub-batch arrives whole.
            return
        self._context.record(Delivered(digest, stream, self._name))
        self._context.record(Processed(stream, offset, digest))
        self._next_offsets[stream] = offset + 1
        self._reached[stream] = max(self._reached[stream], offset + 1)
        if self._context.random.random() < 0.2:
            client.store_offset(_GROUP, stream, offset)

    async def _on_consumer_update(
        self, client: StreamClient, stream: str, update: ConsumerUpdate
    ) -> None:
        if update.is_active:
            stored = await client.query_offset(_GROUP, stream)
            self._next_offsets[stream] = 0 if stored is None else stored + 1
            client.answer(update, self._next_offsets[stream])
            return
        if next_offset := self._next_offsets.pop(stream):
            client.store_offset(_GROUP, stream, next_offset - 1)
        client.answer(update)
