"""Copies the few remaining messages out of log entries that are mostly consumed.

Storage keeps an entry for as long as any of its messages is live. A copy needs no lock against
settlements or a change of leader. It holds every message of the entry that was live at some
committed index, and later entries can only remove messages, so it is still complete when applied.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import trio

from broker.formats.convert import pack_amqp091
from broker.model.message import Message, MessageFormat
from broker.pacing import paced
from broker.queues.fifo import operations as op
from broker.queues.fifo.bodies import decode_entry
from broker.queues.fifo.live_messages import LiveMessages
from broker.queues.fifo.machine import QueueMachine
from broker.timers import Timers
from cluster.interface import RaftGroups
from raft.replica import Replica
from storage.errors import ShortageError, StorageError

SURVEY_GAP_S = 3  # An entry is copied once two surveys in a row have found it sparse.
SURVEYED_SPANS_PER_S = 5000  # A long queue is surveyed less often.
SMALLEST_ENTRY_BYTES = 4 << 10
# A queue may waste this much besides one entry, since any queue has a partly consumed first entry.
TOLERATED_BYTES = 256 << 10
USUAL_ENTRY_BYTES = 2 << 20
MESSAGE_OVERHEAD_BYTES = 32  # About what a copied message takes besides its own bytes.
LOGGED_OVERHEAD_BYTES = 100  # About what a message takes in the log besides its body.

COPIED_PER_SURVEY_BYTES = 16 << 20
COPY_BYTES = 64 << 10  # Copies stay small, since their messages are needed at different times.
READ_BYTES_PER_S = 64 << 20
COMMIT_POLL_S, COMMIT_TIMEOUT_S = 0.005, 2


@dataclass
class _QueueWatch:
    """What the last survey of one queue found. Entries are those that hold the messages now."""

    needs_survey: bool = False
    is_scheduled: bool = False
    gap_s: float = SURVEY_GAP_S
    sparse: set[int] = field(default_factory=set)
    # Entries that looked sparse but proved not to be, with their estimated live bytes. Each is
    # tried again only once that estimate has halved.
    misjudged: dict[int, int] = field(default_factory=dict)


class _Copy:
    """Collects the messages for one `Relocate`."""

    def __init__(self) -> None:
        self.messages: dict[int, Message] = {}  # By id.
        self.bcc: dict[bytes, list[int]] = {}
        self.size_bytes = 0

    def add_if_sparse(self, replica: Replica, index: int, live_ids: set[int]) -> bool:
        """Add an entry's live messages, unless they take more than half of it."""
        entry = decode_entry(index, replica.operations_at(index))
        stored = zip(entry.ids, entry.messages, strict=True)
        messages = {each: message for each, message in stored if each in live_ids}
        headers = {each: header for each, header in entry.bcc.items() if each in live_ids}
        size_bytes = sum(map(len, set(headers.values()))) + MESSAGE_OVERHEAD_BYTES * len(messages)
        size_bytes += sum(len(part) for message in messages.values() for part in message)
        if 2 * size_bytes > replica.log.entry_bytes(index):
            return False
        self.messages |= messages
        for message_id, header in headers.items():
            self.bcc.setdefault(header, []).append(message_id)
        self.size_bytes += size_bytes
        return True

    def operation(self) -> op.Relocate:
        ids = sorted(self.messages)
        packed = pack_amqp091([self.messages[each] for each in ids])
        return op.Relocate(ids, MessageFormat.AMQP_0_9_1, packed, self.bcc)


class _Survey:
    """Looks at one queue once, and relocates what the survey before also found to be sparse."""

    def __init__(
        self, groups: RaftGroups, replica: Replica, machine: QueueMachine, watch: _QueueWatch
    ) -> None:
        self._groups, self._replica, self._machine, self._watch = groups, replica, machine, watch
        self._leadership = replica.leadership

    async def run(self) -> None:
        watch = self._watch
        earlier, watch.sparse, watch.gap_s = watch.sparse, set(), SURVEY_GAP_S
        if self._replica.log.size_bytes < 2 * self._live_bytes() + TOLERATED_BYTES:
            return
        if self._groups.machine_version < op.RELOCATION_VERSION:
            watch.needs_survey = True
            return
        live = self._machine.live_messages()
        sparse = await self._find_sparse(live)
        watch.sparse = set(sparse)
        chosen, budget_bytes = {}, COPIED_PER_SURVEY_BYTES
        for index in sorted(watch.sparse & earlier):
            if budget_bytes <= 0:
                break
            chosen[index] = sparse[index]
            budget_bytes -= sparse[index]
        if chosen:
            await self._relocate(live, chosen)

    def _live_bytes(self) -> int:
        machine, figures = self._machine, self._machine.figures()
        dead_bytes = machine.state.dead.body_bytes + machine.state.forwarding_bytes
        overhead_bytes = LOGGED_OVERHEAD_BYTES * (figures["messages"] + figures["messages_dlx"])
        return figures["message_bytes"] + dead_bytes + overhead_bytes

    async def _find_sparse(self, live: LiveMessages) -> dict[int, int]:
        """Return the live bytes of each sparse entry, unless they waste little together."""
        watch, entry_bytes = self._watch, self._replica.log.entry_bytes
        live_bytes: dict[int, int] = {}
        async for index, _, size_bytes in paced(live):
            if index in live_bytes or entry_bytes(index) >= SMALLEST_ENTRY_BYTES:
                live_bytes[index] = live_bytes.get(index, 0) + size_bytes
            watch.gap_s += 1 / SURVEYED_SPANS_PER_S
        watch.misjudged = {k: size for k, size in watch.misjudged.items() if k in live_bytes}
        sparse, wasted_bytes, largest_waste_bytes = {}, 0, 0
        async for index, size_bytes in paced(live_bytes.items()):
            stored_bytes = entry_bytes(index)
            if 2 * size_bytes < watch.misjudged.get(index, stored_bytes):
                sparse[index] = size_bytes
                wasted_bytes += stored_bytes - size_bytes
                largest_waste_bytes = max(largest_waste_bytes, stored_bytes - size_bytes)
        wasted_bytes -= min(largest_waste_bytes, USUAL_ENTRY_BYTES)
        return sparse if wasted_bytes >= TOLERATED_BYTES else {}

    async def _relocate(self, live: LiveMessages, chosen: dict[int, int]) -> None:
        spans: dict[int, list[range]] = {index: [] for index in chosen}
        async for index, ids, _ in paced(live):
            if index in spans:
                spans[index].append(ids)
        copy, log = _Copy(), self._replica.log
        async for index in paced(chosen):
            if not log.entry_bytes(index):  # All of it has been consumed meanwhile.
                continue
            if not copy.add_if_sparse(self._replica, index, set().union(*spans.pop(index))):
                self._watch.misjudged[index] = chosen[index]
            await trio.sleep(log.entry_bytes(index) / READ_BYTES_PER_S)
            if copy.size_bytes >= COPY_BYTES:
                if not await self._commit(copy):
                    return
                copy = _Copy()
        if copy.messages:
            await self._commit(copy)

    async def _commit(self, copy: _Copy) -> bool:
        """Propose a copy, and return whether the log has advanced that far in time."""
        replica = self._replica
        if replica.leadership is not self._leadership:
            return False
        if not replica.log.has_room_for(copy.size_bytes):
            return False
        index = replica.log.last_index + 1
        replica.propose_as_leader([copy.operation()])
        self._groups.wake(replica)
        with trio.move_on_after(COMMIT_TIMEOUT_S):
            while replica.state.index < index:
                await trio.sleep(COMMIT_POLL_S)
        return replica.state.index >= index


class MessageRelocator:
    """Surveys the queues that this node leads, one at a time, a few seconds after they change."""

    def __init__(self, groups: RaftGroups, timers: Timers, nursery: trio.Nursery) -> None:
        self._groups, self._timers, self._nursery = groups, timers, nursery
        self._watches: dict[int, _QueueWatch] = {}
        self._due: deque[tuple[int, _QueueWatch]] = deque()  # The first is being surveyed.
        groups.on_deleted.append(self._forget)

    def watch(self, group: int) -> None:
        """Call this whenever an established leader has advanced."""
        watch = self._watches.get(group) or self._watches.setdefault(group, _QueueWatch())
        watch.needs_survey = True
        if not watch.is_scheduled:
            self._schedule(group, watch)

    def _forget(self, group: int) -> None:
        self._watches.pop(group, None)

    def _schedule(self, group: int, watch: _QueueWatch) -> None:
        watch.is_scheduled = True
        self._timers.call_within((self, group), watch.gap_s, partial(self._on_due, group, watch))

    def _on_due(self, group: int, watch: _QueueWatch) -> None:
        self._due.append((group, watch))
        if len(self._due) == 1:
            self._nursery.start_soon(self._run)

    async def _run(self) -> None:
        turn = self._groups.scheduler.turn
        while self._due:
            if turn.is_over():
                await turn.wait()
            group, watch = self._due[0]
            if await self._survey(group, watch):
                self._schedule(group, watch)
            elif watch.misjudged:
                watch.is_scheduled, watch.sparse = False, set()
            else:
                self._forget(group)
            self._due.popleft()

    async def _survey(self, group: int, watch: _QueueWatch) -> bool:
        """Returns whether the queue needs another survey."""
        replica = self._groups.local_replicas.get(group)
        if not (replica and replica.is_established and isinstance(replica.machine, QueueMachine)):
            return False
        watch.needs_survey = False
        try:
            await _Survey(self._groups, replica, replica.machine, watch).run()
        except ShortageError:
            return True
        except StorageError as error:
            self._groups.fail(replica, error)
        return watch.needs_survey or bool(watch.sparse)
