"""Chooses the messages of a move's next batch, and finds the queue in which a dead letter died."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from broker.formats.address import address
from broker.formats.convert import as_plain
from broker.formats.properties import read_headers
from broker.formats.tables import Table
from broker.model.errors import BrokerError
from broker.model.message import Message
from broker.model.option_values import NAME
from broker.queues.fifo.backlog import Backlog
from broker.queues.fifo.moves import Move
from broker.queues.fifo.operations import DeadLetterFilter, IdSpan
from broker.queues.fifo.runs import MessageRun, PriorityLane, entry_of
from broker.queues.fifo.state import QueueState
from raft.turns import current_turn

BATCH_MESSAGES = 500
BATCH_BYTES = 1 << 20
BATCH_ENTRIES = 100  # Each may have to be read from the disk.


class Selection(NamedTuple):
    """Messages of one lane, or with None requeued ones, by the queue that they go to."""

    lane: int | None
    parts: dict[str, list[IdSpan]]


class MoveScan:
    """Passes once over the ready messages that a move may take, in the order of delivery."""

    def __init__(self, read: Callable[[int, int], list[Message]]) -> None:
        self._read = read
        self._rules_index: int | None = None
        # By the identity of a lane, which is kept so that no other can get that identity.
        self._next_ids: dict[int, tuple[PriorityLane, int]] = {}
        self._seen_requeued: set[int] = set()  # These are in no order of id.

    def next_batch(self, move: Move, state: QueueState) -> Selection | None:
        """Look at a batch of messages, of which perhaps none is chosen. None ends the pass."""
        (low, high), ready = move.ids, state.ready
        if state.rules_index != self._rules_index:  # A batch may have named a former priority.
            self._rules_index, self._next_ids = state.rules_index, {}
        if runs := _first_batch(move, self._unseen_requeued(ready, low, high)):
            parts, seen = self._choose(move, runs)
            self._seen_requeued.update(i for run in seen for i in _ids_of(run))
            return Selection(None, parts)
        for lane in ready.lanes:
            _, start = self._next_ids.get(id(lane), (lane, low))
            if runs := _first_batch(move, lane.runs_between(start, high)):
                parts, seen = self._choose(move, runs)
                self._next_ids[id(lane)] = lane, _ids_of(seen[-1]).stop
                return Selection(lane.priority, parts)
        return None

    def _unseen_requeued(self, ready: Backlog, low: int, high: int) -> Iterator[MessageRun]:
        seen = self._seen_requeued
        for run in ready.returned:
            ids = range(max(low, run.first), min(high, run.first + run.count))
            if ids and ids[-1] not in seen:
                yield run.part(next(each for each in ids if each not in seen), ids.stop)

    def _choose(
        self, move: Move, runs: list[MessageRun]
    ) -> tuple[dict[str, list[IdSpan]], list[MessageRun]]:
        """Also returns the runs that there was time to look at."""
        if (destination := move.request.destination) is not None:
            return {destination: [(run.first, run.count) for run in runs]}, runs
        wanted, parts = move.request.filter, dict[str, list[IdSpan]]()
        for looked_at, run in enumerate(runs, 1):
            if _has_age(wanted, move.started_ms - run.enqueued_ms):
                for message_id, message in enumerate(self._read(run.first, run.count), run.first):
                    home = _home_of(message, wanted)
                    if home is not None and home not in move.refusals:
                        _extend(parts.setdefault(home, []), message_id)
            if current_turn().is_over():
                return parts, runs[:looked_at]
        return parts, runs


def _ids_of(run: MessageRun) -> range:
    return range(run.first, run.first + run.count)


def _extend(spans: list[IdSpan], message_id: int) -> None:
    if spans and sum(spans[-1]) == message_id:
        spans[-1] = spans[-1][0], spans[-1][1] + 1
    else:
        spans.append((message_id, 1))


def _first_batch(move: Move, runs: Iterable[MessageRun]) -> list[MessageRun]:
    """At least one message, however large."""
    count, size_bytes = min(BATCH_MESSAGES, move.request.count - move.moved), BATCH_BYTES
    batch: list[MessageRun] = []
    entries: set[int] = set()
    for run in runs:
        entries.add(entry_of(run.first))
        fitting = max(run.count_within(count, size_bytes, run.overhead_bytes), 0 if batch else 1)
        if not fitting or len(entries) > BATCH_ENTRIES:
            break
        batch.append(part := run.split_off(fitting))
        count -= fitting
        size_bytes = max(0, size_bytes - part.body_bytes - fitting * part.overhead_bytes)
        if run.count:
            break
    return batch


# Dead letters


def _has_age(wanted: DeadLetterFilter, age_ms: int) -> bool:
    is_old_enough = wanted.older_than_ms is None or age_ms >= wanted.older_than_ms
    return is_old_enough and (wanted.newer_than_ms is None or age_ms < wanted.newer_than_ms)


def _headers_and_last_death(message: Message) -> tuple[Table, Table]:
    """A client may have put anything in these headers."""
    headers: Table = {}
    with suppress(BrokerError):
        headers = read_headers(as_plain(message[1]))
    history = headers.get("x-death")
    death = history[0] if isinstance(history, list) and history else None
    return headers, death if isinstance(death, dict) else {}


def _home_of(message: Message, wanted: DeadLetterFilter) -> str | None:
    """The queue in which the message died last, if the filter lets it through."""
    headers, death = _headers_and_last_death(message)
    queue = death.get("queue")
    is_wanted = (
        wanted.queue in (None, queue)
        and wanted.reason in (None, death.get("reason"))
        and all(_as_text(headers.get(name)) == text for name, text in wanted.headers.items())
    )
    return queue if is_wanted and NAME.accepts(queue) else None


def _as_text(value: object) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value is None else str(value)


def as_before_death(message: Message) -> Message:
    """Give a dead letter its former exchange and routing key, by which consumers may dispatch."""
    _, death = _headers_and_last_death(message)
    exchange, keys = death.get("exchange"), death.get("routing-keys")
    if isinstance(keys, list) and keys and NAME.accepts(exchange) and NAME.accepts(keys[0]):
        return address(str(exchange), keys[0]), message[1], message[2]
    return message
