"""A queue's messages and state as they were at one index of its log, for a backup."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from broker.formats.backups import Item, QueuedRun, State
from broker.queues.fifo import operations as op
from broker.queues.fifo.backlog import Backlog
from broker.queues.fifo.bodies import BodyCache, QueueMessageReader
from broker.queues.fifo.deduplication import RECORD_BYTES
from broker.queues.fifo.delay_index import DelayIndex
from broker.queues.fifo.forwarding_backlogs import ForwardingBacklog
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.runs import MessageRun, PriorityLane
from storage.log import ReplicaLog

SEEN_KEYS = "seen-keys"
KEYS_PER_ITEM = 1000

_first = attrgetter("first")


class QueueCapture:
    """Copies where a queue's messages are and what state they have, and later reads them.

    It copies a few bytes for each run, and neither bodies nor sizes.
    """

    def __init__(self, machine: QueueMachine, log: ReplicaLog, now_ms: int) -> None:
        state, backlogs = machine.state, machine.forwarding.by_target.values()
        self.arguments: dict[str, str] = {}
        self._reader = QueueMessageReader(BodyCache(), dict(machine.reader.relocated))
        self._read_entry = partial(_operations_at, log)
        self.messages = machine.message_count

        held = [run for holder in machine.holders.by_key.values() for run in holder.runs()]
        # An unacknowledged message is saved as it would be after a requeue.
        unacked = [_saved(run, returns=run.returns + 1) for run in held if run.death is None]
        forwarding = [_saved(run) for run in held if run.death is not None]
        waiting = [replace(each, records=each.records[:]) for each in backlogs]
        self.items: Iterator[Item] = chain(
            _keys(machine.seen_keys()),
            _in_order(unacked, state.ready),
            [_saved(run, due_ms=due_ms) for due_ms, _, run in sorted(state.retries.heap)],
            _waiting_for_targets(waiting, now_ms),
            _in_order(forwarding, state.dead),
            _delayed(DelayIndex([block[:] for block in state.delay_index.blocks])),
        )

    def read(self, first: int, count: int) -> bytes:
        return msgpack.encode(self._reader.messages(self._read_entry, first, count, show_bcc=True))


def _operations_at(log: ReplicaLog, index: int) -> list[Any]:
    """Unlike the replica's own reader, this evicts nothing that consumers need from the cache."""
    entry = log.entries(index, 0)[0]
    return [] if entry.marked else op.CODEC.request(entry.data).operations


def _keys(records: bytes) -> Iterator[State]:
    for at in range(0, len(records), step := KEYS_PER_ITEM * RECORD_BYTES):
        yield State(SEEN_KEYS, records[at : at + step])


def _saved(run: MessageRun, **changes: int) -> QueuedRun:
    state = run.enqueued_ms, run.persistent, run.returns, run.failures, run.death or 0
    return replace(QueuedRun(run.first, run.count, run.enqueued_ms, *state), **changes)


def _in_order(held: list[QueuedRun], backlog: Backlog) -> Iterator[QueuedRun]:
    """The messages that have been out, in the order of publishing, and then the others."""
    out = sorted([*held, *map(_saved, backlog.returned)], key=_first)
    return chain(out, *[_lane_runs(lane) for lane in backlog.lanes])


def _lane_runs(lane: PriorityLane) -> Iterator[QueuedRun]:
    death = lane.death or 0
    return (
        QueuedRun(first, count, stored_ms, stored_ms, persistent, death=death)
        for first, count, stored_ms, persistent in lane.outline()
    )


def _waiting_for_targets(backlogs: list[ForwardingBacklog], now_ms: int) -> Iterator[QueuedRun]:
    """Yield each dead letter once. Its time is not kept here, so every backup copies it anew."""
    listed: set[int] = set()  # A message with several targets is in several backlogs.
    for number, backlog in enumerate(backlogs, 1):
        for letter in backlog.read(0, backlog.count):
            if letter.id not in listed:
                yield QueuedRun(letter.id, 1, now_ms, death=letter.death)
            if number < len(backlogs):
                listed.add(letter.id)


def _delayed(index: DelayIndex) -> Iterator[QueuedRun]:
    for due_ms, message_id in index.schedule():
        yield QueuedRun(message_id, 1, due_ms, due_ms=due_ms)
