"""Client sessions, which make each node's requests apply exactly once and in order.

Sessions are replicated state. Each one knows the next request to expect and keeps the notices that
its node has not acknowledged, so any replica can carry on where another stopped.
"""

from typing import Any

from msgspec import Struct, msgpack

from raft.config import Configuration
from raft.machine import (
    FIRST_VERSION,
    LEADER,
    MACHINE_VERSION,
    MachineCodec,
    Notice,
    Request,
    StateMachine,
)
from storage.entry import Entry, Snapshot


class VersionError(Exception):
    """Stored or replicated state comes from a newer release."""


class ClientSession(Struct):
    """Holds one node's last applied request number and its unacknowledged notices."""

    boot_id: int
    sequence: int  # Of the last request applied.
    notices_received: int
    notices: list[Notice[Any]]  # Numbered from notices_received + 1.


class _StoredSession(Struct):
    """A client session as a snapshot stores it, with its notices encoded."""

    boot_id: int
    sequence: int
    notices_received: int
    notices: list[bytes]


class _StoredState(Struct):
    """The content of a snapshot: the configuration, the sessions and the machine's state."""

    version: int
    config: Configuration
    time_ms: int
    sessions: dict[str, _StoredSession]
    machine: bytes


def _check_version(version: int) -> None:
    if version > MACHINE_VERSION:
        raise VersionError(f"machine version {version} is newer than this release's")


def machine_state_in(snapshot: Snapshot) -> bytes:
    state = msgpack.decode(snapshot.state, type=_StoredState)
    _check_version(state.version)
    return state.machine


class ReplicatedState:
    """Applies log entries to a state machine, and keeps the client sessions.

    It also serves as the machine's `ApplyContext`.
    """

    def __init__(self, machine: StateMachine, codec: MachineCodec) -> None:
        self.machine = machine
        self.sessions: dict[str, ClientSession] = {}
        self.index = 0
        self.time_ms = 0
        self.version = FIRST_VERSION
        self.node = LEADER
        # By node, the last entry with a result or an event that the node may not have yet.
        self.pending_nodes: dict[str, int] = {}
        self._codec = codec

    def apply(self, entry: Entry) -> None:
        self.index = entry.index
        if entry.marked:
            return
        request = self._codec.request(entry.data)
        if request.version > self.version:
            _check_version(request.version)
            self.version = request.version
        self.time_ms = max(self.time_ms, entry.time_ms)
        self.node = request.node
        if request.node == LEADER:
            for node, boot_id in (request.abandoned or {}).items():
                if self.sessions[node].boot_id == boot_id:
                    self.machine.abandon(self, node)
            for operation in request.operations:
                self.machine.apply(self, operation)
        elif session := self._admit(request):
            for position, operation in enumerate(request.operations):
                result = self.machine.apply(self, operation)
                if result is not None:
                    session.notices.append(Notice(result, request.sequence, position))
        self.machine.finish_entry(self)

    def _admit(self, request: Request[Any]) -> ClientSession | None:
        """The request's session, unless it is a repeat or would overtake one that was lost."""
        session = self.sessions.get(request.node)
        if session is None or session.boot_id != request.boot_id:
            if session is not None:
                self.machine.abandon(self, request.node)
            session = self.sessions[request.node] = ClientSession(request.boot_id, 0, 0, [])
        self.pending_nodes[request.node] = self.index
        if request.sequence != session.sequence + 1:
            return None
        session.sequence = request.sequence
        del session.notices[: request.notices_received - session.notices_received]
        session.notices_received = request.notices_received
        return session

    def tell(self, node: str, event: Any) -> None:
        self.sessions[node].notices.append(Notice(event))
        self.pending_nodes[node] = self.index

    def snapshot(self, term: int, config: Configuration) -> Snapshot:
        """Encode the state. Every replica produces the same bytes at the same index."""
        machine, live = self.machine.snapshot()
        sessions = {
            node: _StoredSession(
                s.boot_id, s.sequence, s.notices_received, [msgpack.encode(n) for n in s.notices]
            )
            for node, s in self.sessions.items()
        }
        state = _StoredState(self.version, config, self.time_ms, sessions, machine)
        return Snapshot(self.index, term, msgpack.encode(state), live)

    def restore(self, snapshot: Snapshot) -> Configuration:
        state = msgpack.decode(snapshot.state, type=_StoredState)
        _check_version(state.version)
        self.index, self.time_ms, self.version = snapshot.index, state.time_ms, state.version
        self.sessions = {
            node: ClientSession(
                s.boot_id, s.sequence, s.notices_received, [*map(self._codec.notice, s.notices)]
            )
            for node, s in state.sessions.items()
        }
        self.pending_nodes = dict.fromkeys(self.sessions, self.index)
        self.machine.restore(state.machine)
        return state.config
