"""Lists every message that a queue still needs, wherever in the machine it waits."""

from collections.abc import Iterator
from heapq import merge
from itertools import chain
from operator import attrgetter

from broker.queues.fifo.delay_index import DelayIndex
from broker.queues.fifo.forwarding_backlogs import ForwardingBacklog, ForwardingBacklogs
from broker.queues.fifo.holders import Holders
from broker.queues.fifo.runs import POSITION_BITS, MessageRun, unpack_sizes
from broker.queues.fifo.state import QueueState

# The entry that holds some messages, their ids, and their approximate size in bytes.
Span = tuple[int, range, int]

_placement = attrgetter("first", "sizes", "overhead_bytes")


def _waiting_outside_lanes(state: QueueState) -> Iterator[MessageRun]:
    return chain(
        state.ready.returned, state.dead.returned, (run for _, _, run in state.retries.heap)
    )


def live_entries(
    state: QueueState, holders: Holders, forwarding: ForwardingBacklogs
) -> Iterator[int]:
    """Yield, in order and with repeats, the entries in which those messages were enqueued."""
    entries = {run.first >> POSITION_BITS for run in _waiting_outside_lanes(state)}
    entries.update(state.delay_index.entries(), forwarding.entries())
    entries.update(*(lane.entries() for lane in state.dead.lanes))
    entries.update(chain.from_iterable(holder.held for holder in holders.by_key.values()))
    # Ready lanes are in order already, and may be too long for a set.
    return iter(merge(sorted(entries), *(lane.entries() for lane in state.ready.lanes)))


class LiveMessages:
    """Keeps a copy of the ids that were live at one moment, to be read over many turns.

    A removed message never returns. So any message that is live later is either in this copy, or
    was enqueued after the copy was made.
    """

    def __init__(
        self,
        state: QueueState,
        holders: Holders,
        forwarding: ForwardingBacklogs,
        relocated: dict[int, int],
    ) -> None:
        self._relocated = dict(relocated)
        held = (runs for holder in holders.by_key.values() for runs in holder.held.values())
        self._runs = [*map(_placement, chain(_waiting_outside_lanes(state), *held))]
        self._lanes = [lane.copy() for lane in (*state.ready.lanes, *state.dead.lanes)]
        self._single: list[DelayIndex | ForwardingBacklog] = [
            DelayIndex([block[:] for block in state.delay_index.blocks]),
            *(ForwardingBacklog(each.records[:]) for each in forwarding.by_target.values()),
        ]

    def __iter__(self) -> Iterator[Span]:
        """Yield them in no order. A dead letter comes once for each target that it waits for."""
        in_lanes = (_placement(run) for lane in self._lanes for run in lane.runs())
        for first, packed_sizes, overhead_bytes in chain(self._runs, in_lanes):
            sizes = unpack_sizes(packed_sizes)
            yield self._span(first, len(sizes), sum(sizes) + overhead_bytes * len(sizes))
        for messages in self._single:
            for message_id, size_bytes in messages.messages():
                yield self._span(message_id, 1, size_bytes)

    def _span(self, first: int, count: int, size_bytes: int) -> Span:
        entry = first >> POSITION_BITS
        return self._relocated.get(entry, entry), range(first, first + count), size_bytes
