"""What operators see of streams, gathered from every node: readers, their lag, and segments."""

from msgspec import Struct, field

from broker.catalog.view import CatalogView
from broker.pacing import paced
from broker.queues.directory import QueueDirectory
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.index import Segment
from broker.queues.stream.replicas import StreamReplicas
from broker.queues.stream.rules import offset_base
from broker.queues.stream.subscriber import ConsumerProgress, Subscriber
from cluster.interface import Peers, Procedure

TIMEOUT_S = 0.5
MAX_SEGMENTS_SHOWN = 1000


class StreamExtent(Struct):
    """One replica's report of a stream's offset range and its consumers' stored positions."""

    group: int
    index: int
    base: int
    first_offset: int
    next_offset: int
    positions: dict[str, int]

    def lag_of(self, consumer: ConsumerProgress) -> int:
        """Count the retained messages that a consumer has yet to read.

        An inactive one has no lag.
        """
        if consumer.next_offset is None:
            return 0
        return max(0, self.next_offset - max(consumer.next_offset, self.first_offset))


class ConsumerReport(Struct):
    """One node's report on its consumers and its replicas of some streams."""

    consumers: list[ConsumerProgress] = field(name="readings")
    extents: list[StreamExtent]


class SegmentSummary(Struct):
    """Describes one segment for operators, with offsets as clients see them."""

    first_offset: int
    next_offset: int
    messages: int
    bytes: int
    active: bool
    last_timestamp_ms: int


class SegmentList(Struct):
    """One replica's report of a stream's newest segments."""

    index: int  # Of the last entry that the replica has applied; 0 if there is none.
    segments: list[SegmentSummary]


CONSUMER_REPORT = Procedure("stream-census", list[int], ConsumerReport)
SEGMENT_LIST = Procedure("stream-layout", int, SegmentList)


class StreamStatistics:
    """Gathers each stream's consumers, their lag and its segments from all nodes."""

    def __init__(
        self, peers: Peers, catalog: CatalogView, replicas: StreamReplicas, queues: QueueDirectory
    ) -> None:
        self._peers, self._catalog, self._replicas, self._queues = peers, catalog, replicas, queues
        peers.serve(CONSUMER_REPORT, self._report)
        peers.serve(SEGMENT_LIST, self._list_segments)

    async def segments(self, group: int) -> list[SegmentSummary]:
        """Return the newest segments, oldest first, from the most advanced replica that answers."""
        answers = (await self._peers.call_all(SEGMENT_LIST, group, TIMEOUT_S)).values()
        return max(answers, key=lambda each: each.index, default=SegmentList(0, [])).segments

    async def consumers(self, groups: list[int]) -> list[tuple[ConsumerProgress, StreamExtent]]:
        """Return each consumer with its stream's extent.

        Streams of which no replica answers in time are left out.
        """
        reports = (await self._peers.call_all(CONSUMER_REPORT, groups, TIMEOUT_S)).values()
        by_age = sorted((e for report in reports for e in report.extents), key=lambda e: e.index)
        extents = {extent.group: extent for extent in by_age}
        found = [each for report in reports for each in report.consumers if each.group in extents]
        online = {(each.group, each.tag) for each in found if each.is_tracked}
        async for extent in paced(extents.values()):
            found += [
                ConsumerProgress(extent.group, tag, None, offset, is_tracked=True)
                for tag, offset in extent.positions.items()
                if (extent.group, tag) not in online
            ]
        return [(consumer, extents[consumer.group]) for consumer in found]

    # Answering

    async def _list_segments(self, group: int) -> SegmentList:
        local = self._replicas.find(group)
        if local is None:
            return SegmentList(0, [])
        index, base = local.machine.state.index, offset_base(local.machine.state.rules.dialect)
        segments = index.closed[1 - MAX_SEGMENTS_SHOWN :]
        segments += [Segment.of(index.active)] if index.active else []
        summaries = [
            SegmentSummary(
                base + each.first_offset,
                base + each.end_offset,
                each.count,
                each.size_bytes,
                each.first_offset == index.active_offset,
                each.newest_ms,
            )
            for each in segments
        ]
        return SegmentList(local.replica.state.index, summaries)

    async def _report(self, groups: list[int]) -> ConsumerReport:
        report = ConsumerReport([], [])
        async for group in paced(groups):
            report.consumers += [each.progress() async for each in paced(self._subscribers(group))]
            if extent := self._extent(group):
                report.extents.append(extent)
        return report

    def _subscribers(self, group: int) -> list[Subscriber]:
        record = self._catalog.now.queues.get(group)
        stream = self._queues.open(record) if record else None
        return (
            list(stream.subscribers.by_number.values()) if isinstance(stream, StreamHandle) else []
        )

    def _extent(self, group: int) -> StreamExtent | None:
        local = self._replicas.find(group)
        if local is None:
            return None
        state = local.machine.state
        offsets = state.index.first_offset, state.index.next_offset
        base = offset_base(state.rules.dialect)
        return StreamExtent(group, local.replica.state.index, base, *offsets, dict(state.positions))
