"""Delivers a state machine's notices to the clients that they are meant for.

A node with a current replica serves its own client, so bodies cross the network only once. The
leader pushes to the others.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import msgpack

from raft.leader_router import LeaderRouter
from raft.leadership import Leadership
from raft.machine import EntryReader, Notice, as_machine_error
from raft.messages import PushedNotice, RequestsApplied
from raft.outbox import PeerOutbox
from raft.sessions import ReplicatedState


class NoticeDispatcher:
    """Passes one replica's notices to the local client and, as leader, to other nodes."""

    def __init__(
        self,
        group: int,
        state: ReplicatedState,
        read: EntryReader,
        leader_router: LeaderRouter,
        outbox: PeerOutbox,
    ) -> None:
        self.is_blocked = False  # Notices are waiting for a congested link.
        self._group, self._state, self._read = group, state, read
        self._leader_router, self._outbox = leader_router, outbox
        # By node, its boot id and the number of the last notice that was pushed to it.
        self._pushed: dict[str, tuple[int, int]] = {}

    def resend_to(self, node: str) -> None:
        """Push all unacknowledged notices to `node` again, after a new link or a new term."""
        self._pushed.pop(node, None)
        if node in self._state.sessions:
            self._state.pending_nodes[node] = self._state.index

    def serve(self, leadership: Leadership | None) -> None:
        pending_nodes, self.is_blocked = self._state.pending_nodes, False
        if self._leader_router.node in pending_nodes:
            self._serve_own_client()
            # This comes last, because reading a body from the log may fail and be retried.
            del pending_nodes[self._leader_router.node]
        if leadership is None:
            pending_nodes.clear()
            return
        for node, index in list(pending_nodes.items()):
            if not leadership.is_streaming(node, index):
                if self._push(node):
                    del pending_nodes[node]
                else:
                    self.is_blocked = True
            elif leadership.followers[node].synced_index >= index:
                del pending_nodes[node]

    def _notices_after(self, node: str, known: int) -> Iterator[tuple[int, Notice[Any]]]:
        session = self._state.sessions[node]
        skipped = max(0, known - session.notices_received)
        first = session.notices_received + skipped + 1
        if skipped >= len(session.notices):
            return
        with as_machine_error("complete a notice"):
            for number, notice in enumerate(session.notices[skipped:], first):
                body = self._state.machine.attach_bodies(notice.body, self._read, node)
                yield number, Notice(body, notice.sequence, notice.position)

    def _serve_own_client(self) -> None:
        node = self._leader_router.node
        session = self._state.sessions[node]
        client = self._leader_router.clients.get(self._group)
        if client and session.boot_id == self._leader_router.boot_id:
            for number, notice in self._notices_after(node, client.notices_received):
                client.receive(number, notice)
            client.on_applied(session.sequence)

    def _push(self, node: str) -> bool:
        """Returns False if the link has no room for all of it."""
        session = self._state.sessions[node]
        if self._outbox.boot_ids.get(node) != session.boot_id:
            return True
        if self._outbox.is_congested(node):
            return False
        boot_id, pushed = self._pushed.get(node, (0, 0))
        pushed = pushed if boot_id == session.boot_id else 0
        for number, notice in self._notices_after(node, pushed):
            data = msgpack.encode(notice)
            self._outbox.post(
                node, PushedNotice(self._group, session.boot_id, number, data), len(data)
            )
            self._pushed[node] = session.boot_id, number
            if self._outbox.is_congested(node):
                return False
        self._outbox.post(node, RequestsApplied(self._group, session.boot_id, session.sequence))
        return True
