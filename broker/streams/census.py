"""What operators see of streams, gathered from every node: readers, their lag, and segments."""

from msgspec import Struct

from broker.catalog.catalog import Catalog
from broker.queues.directory import Queues
from broker.streams.handle import Stream
from broker.streams.index import Segment
from broker.streams.replicas import Replicas
from broker.streams.rules import offset_base
from broker.streams.subscriber import Reading
from cluster.cluster import Cluster
from cluster.messenger import Procedure

TIMEOUT_S = 0.5
MAX_SEGMENTS_SHOWN = 1000


class Extent(Struct):
    """A stream, as one replica has it."""

    group: int
    index: int
    base: int
    first_offset: int
    next_offset: int
    positions: dict[str, int]

    def lag_of(self, reading: Reading) -> int:
        """A consumer will skip what is gone. One that waits for its turn has no lag."""
        if reading.next_offset is None:
            return 0
        return max(0, self.next_offset - max(reading.next_offset, self.first_offset))


class Report(Struct):
    readings: list[Reading]
    extents: list[Extent]


class SegmentSummary(Struct):
    """Its offsets are as clients see them."""

    first_offset: int
    next_offset: int
    messages: int
    bytes: int
    active: bool
    last_timestamp_ms: int


class Layout(Struct):
    index: int  # Of the last entry that the replica has applied; 0 if there is none.
    segments: list[SegmentSummary]


CENSUS = Procedure("stream-census", list[int], Report)
LAYOUT = Procedure("stream-layout", int, Layout)


class Census:
    def __init__(self, replicas: Replicas, queues: Queues) -> None:
        self._replicas, self._queues = replicas, queues
        replicas.services.cluster.messenger.serve(CENSUS, self._report)
        replicas.services.cluster.messenger.serve(LAYOUT, self._layout)

    async def _layout(self, group: int) -> Layout:
        replica = self._replicas.find(group)
        if replica is None:
            return Layout(0, [])
        index, base = replica.machine.state.index, offset_base(replica.machine.state.rules.dialect)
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
        return Layout(replica.group.state.index, summaries)

    async def _report(self, groups: list[int]) -> Report:
        readings = [reading for group in groups for reading in self._readings(group)]
        return Report(readings, [extent for extent in map(self._extent, groups) if extent])

    def _readings(self, group: int) -> list[Reading]:
        record = self._replicas.services.catalog.now.queues.get(group)
        stream = self._queues.open(record) if record else None
        subscribers = stream.subscriptions.values() if isinstance(stream, Stream) else ()
        return [each.reading() for each in subscribers]

    def _extent(self, group: int) -> Extent | None:
        replica = self._replicas.find(group)
        if replica is None:
            return None
        state = replica.machine.state
        offsets = state.index.first_offset, state.index.next_offset
        base = offset_base(state.rules.dialect)
        return Extent(group, replica.group.state.index, base, *offsets, dict(state.positions))


async def list_segments(cluster: Cluster[Catalog], group: int) -> list[SegmentSummary]:
    """The newest of them, oldest first, from the most advanced replica that answers."""
    layouts = (await cluster.messenger.call_all(LAYOUT, group, TIMEOUT_S)).values()
    return max(layouts, key=lambda layout: layout.index, default=Layout(0, [])).segments


async def take_census(cluster: Cluster[Catalog], groups: list[int]) -> list[tuple[Reading, Extent]]:
    """Streams of which no replica answers in time are left out."""
    reports = (await cluster.messenger.call_all(CENSUS, groups, TIMEOUT_S)).values()
    by_age = sorted((each for report in reports for each in report.extents), key=lambda e: e.index)
    extents = {extent.group: extent for extent in by_age}
    readings = [each for report in reports for each in report.readings if each.group in extents]
    online = {(each.group, each.tag) for each in readings if each.is_tracked}
    readings += [
        Reading(group, tag, None, offset, is_tracked=True)
        for group, extent in extents.items()
        for tag, offset in extent.positions.items()
        if (group, tag) not in online
    ]
    return [(reading, extents[reading.group]) for reading in readings]
