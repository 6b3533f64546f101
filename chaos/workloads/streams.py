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
from chaos.workloads.base import Stage
from chaos.workloads.messages import Outbox, digest_of
from chaos.workloads.offsets import Keeping, Read, Replayed, key_of

_FIRST = {"x-stream-offset": "first"}


@dataclass(frozen=True)
class StreamTraffic:
    """Runs publishers and readers of one stream over AMQP, and replays it at the end."""

    name: str  # Also the name of the stream.
    keeping: Keeping = field(default_factory=Keeping)
    segment_bytes: int = 20_000
    max_age: str | None = None  # Longer than the run, so it allows nothing to be dropped.

    @property
    def checkers(self) -> Sequence[checkers.Checker]:
        return (
            offsets.an_offset_names_one_message,
            offsets.no_reader_steps_back,
            self.keeping.only_what_may_go_is_skipped,
            self.keeping.the_rest_can_be_replayed,
            checkers.only_what_was_sent_is_delivered,
            checkers.each_publisher_keeps_its_order,
            checkers.the_broker_keeps_to_the_protocol,
            checkers.work_resumes_after_the_faults,
        )

    async def run(self, stage: Stage) -> None:
        await stage.persist("declarer", self._declare)
        stage.ready.set()
        readers = [_Reader(stage, self.name, habit) for habit in ("resume", "track", "roam")]
        async with trio.open_nursery() as reading:
            for reader in readers:
                reading.start_soon(reader.read_for_ever)
            async with trio.open_nursery() as publishers:
                publishers.start_soon(self._publish, stage, "publisher1")
                publishers.start_soon(self._publish, stage, "publisher2")
            await self._publish(stage, "closer")  # Its message is confirmed after all others.
            last = list(select(stage.history, Published))[-1].digest
            await stage.persist(
                "replayer", partial(_Reader(stage, self.name, "replay").replay, last)
            )
            while not all(last in reader.seen for reader in readers[:2]):
                await trio.sleep(0.1)
            reading.cancel_scope.cancel()

    async def _declare(self, client: Client) -> None:
        arguments = {
            "x-queue-type": "stream",
            "x-stream-max-segment-size-bytes": self.segment_bytes,
        }
        if self.keeping.max_length is not None:
            arguments["x-max-length"] = self.keeping.max_length
        if self.max_age is not None:
            arguments["x-max-age"] = self.max_age
        if self.keeping.is_compacted:
            arguments["x-stream-compaction-key"] = "key"
        await client.call(
            client.channel.queue_declare, self.name, durable=True, arguments=arguments
        )

    async def _publish(self, stage: Stage, name: str) -> None:
        outbox = Outbox(stage, name, self.name)
        outbox.headers_for = lambda digest: {"key": key_of(digest)}
        await stage.persist(name, outbox.send_until_calm)


class _Reader:
    """By its habit it resumes at an offset, lets the broker track it, or starts anywhere."""

    def __init__(self, stage: Stage, stream: str, habit: str) -> None:
        self.seen: dict[str, int] = {}  # Offsets by digest.
        self._stage, self._stream, self._habit = stage, stream, habit
        self._subscriptions = count(1)
        self._name = habit
        self._next_offset = self._acked_offset = self._lowest = self._unacked_tag = 0
        self._due: int | None = 0

    async def read_for_ever(self) -> None:
        while True:
            await self._stage.persist(self._habit, self._read_a_while)

    async def replay(self, last_digest: str, client: Client) -> None:
        self.seen = {}
        await self._subscribe(client, self._choose_start(), prefetch=200)
        while last_digest not in self.seen:
            await client.until(lambda: self._unacked_tag, "the rest of the stream")
            self._ack(client)
        self._stage.record(Replayed(self.seen))

    async def _read_a_while(self, client: Client) -> None:
        random, calm = self._stage.random, self._stage.calm
        prefetch = 200 if calm.is_set() else random.choice((1, 10, 200))
        await self._subscribe(client, self._choose_start(), prefetch)
        leave_at_s = trio.current_time() + random.choice((1, 3, 10))
        while (left_s := leave_at_s - trio.current_time()) > 0:
            self._ack(client)
            await client.pause(left_s, unless=lambda: self._unacked_tag)
            if not calm.is_set() and random.random() < 0.05:  # So that retention overtakes it.
                await client.pause(random.uniform(0.1, 3))
        if random.random() < 0.5:
            await client.close()

    def _choose_start(self) -> dict[str, Any]:
        self._lowest, self._due = 0, 0
        if self._habit == "replay":
            return _FIRST
        if self._habit == "track":
            self._due = self._acked_offset
            return {**_FIRST, "x-stream-automatic-offset-tracking": True}
        if self._habit == "resume":
            self._lowest = self._due = self._next_offset
            return {"x-stream-offset": self._next_offset}
        start = self._stage.random.choice(("last", "next", -5, -40, "2s"))
        self._lowest, self._due = self._next_offset if start == "next" else 0, None
        return {"x-stream-offset": start}

    async def _subscribe(self, client: Client, arguments: dict[str, Any], prefetch: int) -> None:
        self._name, self._unacked_tag = f"{self._habit}.{next(self._subscriptions)}", 0
        options = {"consumer_tag": self._habit, "arguments": arguments}
        await client.call(client.channel.basic_qos, prefetch_count=prefetch)
        await client.call(client.channel.basic_consume, self._stream, self._on_message, **options)

    def _on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        offset, properties.headers = properties.headers["x-stream-offset"], None
        digest = digest_of(properties, body)
        self._stage.record(Delivered(digest, self._stream, self._name))
        self._stage.record(Read(digest, offset, self._name, self._lowest, self._due))
        self.seen[digest] = offset
        self._lowest = self._due = self._next_offset = offset + 1
        self._unacked_tag = method.delivery_tag

    def _ack(self, client: Client) -> None:
        if self._unacked_tag:
            client.channel.basic_ack(self._unacked_tag, multiple=True)
            self._acked_offset, self._unacked_tag = max(self._acked_offset, self._next_offset), 0
