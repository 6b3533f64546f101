"""Traffic into one stream, and readers that start anywhere, resume and move between nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import trio

from chaos import checkers
from chaos.client import Client
from chaos.history import Delivered, Published, select
from chaos.workloads import offsets
from chaos.workloads.base import WorkloadContext
from chaos.workloads.messages import RetryingPublisher, digest_of
from chaos.workloads.offsets import Read, Replayed, RetentionPolicy, key_of

_FIRST = {"x-stream-offset": "first"}


@dataclass(frozen=True)
class StreamTraffic:
    """Runs publishers and readers of one stream over AMQP, and replays it at the end."""

    name: str  # Also the name of the stream.
    retention: RetentionPolicy = field(default_factory=RetentionPolicy)
    segment_bytes: int = 20_000
    max_age: str | None = None  # Longer than the run, so it allows nothing to be dropped.

    @property
    def checkers(self) -> Sequence[checkers.Checker]:
        return (
            offsets.an_offset_names_one_message,
            offsets.no_reader_steps_back,
            self.retention.only_what_may_go_is_skipped,
            self.retention.the_rest_can_be_replayed,
            checkers.only_what_was_sent_is_delivered,
            checkers.each_publisher_keeps_its_order,
            checkers.the_broker_keeps_to_the_protocol,
            checkers.work_resumes_after_the_faults,
        )

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("declarer", self.declare)
        context.ready.set()
        await self.send_and_receive(context, context)

    async def send_and_receive(self, context: WorkloadContext, copy: WorkloadContext) -> None:
        """All readers but one may use a copy of the stream in another cluster."""
        readers = [_Reader(copy, self.name, mode) for mode in ("resume", "track")]
        readers.append(_Reader(context, self.name, "roam"))
        async with trio.open_nursery() as reading:
            for reader in readers:
                reading.start_soon(reader.read_for_ever)
            async with trio.open_nursery() as publishers:
                publishers.start_soon(self._publish, context, "publisher1")
                publishers.start_soon(self._publish, context, "publisher2")
            await self._publish(context, "closer")  # Its message is confirmed after all others.
            last = list(select(context.history, Published))[-1].digest
            await copy.retry("replayer", partial(_Reader(copy, self.name, "replay").replay, last))
            while not all(last in reader.seen for reader in readers[:2]):
                await trio.sleep(0.1)
            reading.cancel_scope.cancel()

    async def declare(self, client: Client) -> None:
        arguments = {
            "x-queue-type": "stream",
            "x-stream-max-segment-size-bytes": self.segment_bytes,
        }
        if self.retention.max_length is not None:
            arguments["x-max-length"] = self.retention.max_length
        if self.max_age is not None:
            arguments["x-max-age"] = self.max_age
        if self.retention.is_compacted:
            arguments["x-stream-compaction-key"] = "key"
        await client.call(
            client.channel.queue_declare, self.name, durable=True, arguments=arguments
        )

    async def _publish(self, context: WorkloadContext, name: str) -> None:
        publisher = RetryingPublisher(context, name, self.name)
        publisher.headers_for = lambda digest: {"key": key_of(digest)}
        await context.retry(name, publisher.send_until_faults_end)


class _Reader:
    """Reads a stream over AMQP, and records each offset.

    Its mode says where it starts after reconnecting: at its own last offset ("resume"), where the
    broker tracked it ("track"), anywhere ("roam"), or at the beginning ("replay").
    """

    def __init__(self, context: WorkloadContext, stream: str, mode: str) -> None:
        self.seen: dict[str, int] = {}  # Offsets by digest.
        self._context, self._stream, self._mode = context, stream, mode
        self._subscriptions = count(1)
        self._name = mode
        self._next_offset = self._acked_offset = self._lowest = self._unacked_tag = 0
        self._due: int | None = 0

    async def read_for_ever(self) -> None:
        while True:
            await self._context.retry(self._mode, self._read_a_while)

    async def replay(self, last_digest: str, client: Client) -> None:
        self.seen = {}
        await self._subscribe(client, self._choose_start(), prefetch=200)
        while last_digest not in self.seen:
            await client.until(lambda: self._unacked_tag, "the rest of the stream")
            self._ack(client)
        self._context.record(Replayed(self.seen))

    async def _read_a_while(self, client: Client) -> None:
        random, faults_ended = self._context.random, self._context.faults_ended
        prefetch = 200 if faults_ended.is_set() else random.choice((1, 10, 200))
        await self._subscribe(client, self._choose_start(), prefetch)
        leave_at_s = trio.current_time() + random.choice((1, 3, 10))
        while (left_s := leave_at_s - trio.current_time()) > 0:
            self._ack(client)
            await client.pause(left_s, unless=lambda: self._unacked_tag)
            if (
                not faults_ended.is_set() and random.random() < 0.05
            ):  # So that retention overtakes it.
                await client.pause(random.uniform(0.1, 3))
        if random.random() < 0.5:
            await client.close()

    def _choose_start(self) -> dict[str, Any]:
        self._lowest, self._due = 0, 0
        if self._mode == "replay":
            return _FIRST
        if self._mode == "track":
            self._due = self._acked_offset
            return {**_FIRST, "x-stream-automatic-offset-tracking": True}
        if self._mode == "resume":
            self._lowest = self._due = self._next_offset
            return {"x-stream-offset": self._next_offset}
        start = self._context.random.choice(("last", "next", -5, -40, "2s"))
        self._lowest, self._due = self._next_offset if start == "next" else 0, None
        return {"x-stream-offset": start}

    async def _subscribe(self, client: Client, arguments: dict[str, Any], prefetch: int) -> None:
        self._name, self._unacked_tag = f"{self._mode}.{next(self._subscriptions)}", 0
        options = {"consumer_tag": self._mode, "arguments": arguments}
        await client.call(client.channel.basic_qos, prefetch_count=prefetch)
        await client.call(client.channel.basic_consume, self._stream, self._on_message, **options)

    def _on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        offset, properties.headers = properties.headers["x-stream-offset"], None
        digest = digest_of(properties, body)
        self._context.record(Delivered(digest, self._stream, self._name))
        self._context.record(Read(digest, offset, self._name, self._lowest, self._due))
        self.seen[digest] = offset
        self._lowest = self._due = self._next_offset = offset + 1
        self._unacked_tag = method.delivery_tag

    def _ack(self, client: Client) -> None:
        if self._unacked_tag:
            client.channel.basic_ack(self._unacked_tag, multiple=True)
            self._acked_offset, self._unacked_tag = max(self._acked_offset, self._next_offset), 0
