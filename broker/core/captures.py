"""Holds the captures of the groups that this worker leads, and answers any worker about them."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from random import Random

import trio
from msgspec import Struct

from broker.formats.backups import (
    MAX_ITEMS,
    TRANSFER_BYTES,
    Captured,
    CaptureId,
    Item,
    Piece,
    Run,
    State,
)
from broker.pacing import pace, paced
from broker.queues.backups import BackupKind, Capture
from broker.timers import Timers
from cluster.interface import Peers, Procedure, RaftGroups
from raft.replica import Replica
from storage.errors import DamageError, StorageError

MAX_CAPTURES = 8  # One more ends the one that was used longest ago.
IDLE_S = 120
BARRIER_TIMEOUT_S = 10
POLL_S = 0.002
LINK_BACKLOG_BYTES = 2 << 20  # Pieces wait above this, so that they do not delay Raft's messages.


class OpenCapture(Struct, array_like=True):
    """Asks a group's leader for a new capture."""

    kind: str
    group: int


class UseCapture(Struct, array_like=True):
    """Names one of a worker's captures, and the runs to read from it, if any."""

    group: int
    number: int
    asker: str
    runs: list[Run] = []


# Each outer list is empty if the worker cannot answer, and a new capture must be made.
OPEN = Procedure("capture-open", OpenCapture, list[Captured])
LIST = Procedure("capture-list", UseCapture, list[list[Item]])
READ = Procedure("capture-read", UseCapture, list[list[Piece]])
RELEASE = Procedure("capture-release", UseCapture, bool)


@dataclass
class _HeldCapture:
    """A capture, and the pin that keeps its entries in the replica's log."""

    capture: Capture
    replica: Replica
    pin: ExitStack


class CaptureHolder:
    """Captures groups at an index that includes all that was confirmed, and serves their reads.

    A capture outlives its replica's leadership. It ends with the replica, or when it is not used.
    """

    def __init__(
        self,
        kinds: Mapping[str, BackupKind],
        groups: RaftGroups,
        peers: Peers,
        timers: Timers,
        random: Random,
    ) -> None:
        self._kinds, self._groups, self._peers = kinds, groups, peers
        self._timers, self._random = timers, random
        self.held: dict[int, _HeldCapture] = {}  # The one that was used last comes last.
        peers.serve(OPEN, self._open)
        peers.serve(LIST, self._list)
        peers.serve(READ, self._read)
        peers.serve(RELEASE, self._release)

    async def _open(self, request: OpenCapture) -> list[Captured]:
        replica, kind = (
            self._groups.local_replicas.get(request.group),
            self._kinds.get(request.kind),
        )
        if not (replica and kind and await self._commit_barrier(replica)):
            return []
        if len(self.held) >= MAX_CAPTURES:
            self._end(next(iter(self.held)))
        capture, state, pin = kind.capture(replica), replica.state, ExitStack()
        pin.enter_context(replica.log.pin(replica.log.needed().between(1, state.index)))
        self._keep(number := self._random.getrandbits(62), _HeldCapture(capture, replica, pin))
        about = replica.id, state.index, state.time_ms, capture.messages, capture.arguments
        return [Captured(CaptureId(self._peers.name, number), *about)]

    async def _commit_barrier(self, replica: Replica) -> bool:
        """Wait for a new entry. A leader that applies one has all that was confirmed before."""
        leadership, last_index = replica.leadership, replica.log.last_index
        replica.propose_as_leader()
        self._groups.wake(replica)
        with trio.move_on_after(BARRIER_TIMEOUT_S):
            while leadership and replica.leadership is leadership:
                if replica.state.index > last_index:
                    return True
                await trio.sleep(POLL_S)
        return False

    def _keep(self, number: int, held: _HeldCapture) -> None:
        self.held.pop(number, None)
        self.held[number] = held
        self._timers.cancel((self, number))
        self._timers.call_within((self, number), IDLE_S, partial(self._end, number))

    def _end(self, number: int) -> None:
        self._timers.cancel((self, number))
        if held := self.held.pop(number, None):
            held.pin.close()

    def _find(self, request: UseCapture) -> _HeldCapture | None:
        held = self.held.get(request.number)
        if held is None or held.replica.id != request.group:
            return None
        self._keep(request.number, held)
        return held

    async def _release(self, request: UseCapture) -> bool:
        if held := self._find(request):
            self._end(request.number)
        return held is not None

    async def _list(self, request: UseCapture) -> list[list[Item]]:
        """The next items, or none at the end."""
        if (held := self._find(request)) is None:
            return []
        items, size_bytes = [], 0
        try:
            async for item in paced(islice(held.capture.items, MAX_ITEMS)):
                items.append(item)
                size_bytes += len(item.data) if isinstance(item, State) else 0
                if size_bytes >= TRANSFER_BYTES:
                    break
        except (LookupError, StorageError) as error:  # An item may be read from the log.
            self._on_unreadable(request.number, error)
            return []
        return [items]

    async def _read(self, request: UseCapture) -> list[list[Piece]]:
        """The pieces of the first runs."""
        while self._peers.backlog_bytes(request.asker) > LINK_BACKLOG_BYTES:
            await trio.sleep(POLL_S)
        pieces, size_bytes = list[Piece](), 0
        for run in request.runs if self._find(request) else ():
            await pace()
            if size_bytes >= TRANSFER_BYTES or not (held := self.held.get(request.number)):
                break
            try:
                content = held.capture.read(run.first, run.count)
            except (LookupError, StorageError) as error:
                self._on_unreadable(request.number, error)
                return []
            pieces.append(Piece(run.first, run.count, run.stamp, content))
            size_bytes += len(content)
        return [pieces] if pieces else []

    def _on_unreadable(self, number: int, error: Exception) -> None:
        """A snapshot has replaced the log, or it is damaged and its replica must be rebuilt."""
        held = self.held.get(number)
        self._end(number)
        is_running = held and self._groups.local_replicas.get(held.replica.id) is held.replica
        if held and is_running and isinstance(error, DamageError):
            self._groups.fail(held.replica, error)
