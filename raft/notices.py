"""Delivers a state machine's notices to the clients that they are meant for.

A worker with a current replica serves its own client, so bodies cross the network only once. The
leader pushes to the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import msgpack

from raft.client import GroupClient
from raft.leader_router import LeaderRouter
from raft.leadership import Leadership
from raft.machine import EntryReader, Notice, as_machine_error
from raft.messages import PushedNotice, RequestsApplied
from raft.outbox import PeerOutbox
from raft.replica_links import ReplicaLinks
from raft.sessions import ReplicatedState
from raft.turns import SLICE_S
from raft.workers import node_of


class NoticeDispatcher:
    """Passes one replica's notices to the local client and, as leader, to other workers."""

    def __init__(
        self,
        group: int,
        state: ReplicatedState,
        read: EntryReader,
        leader_router: LeaderRouter,
        outbox: PeerOutbox,
        links: ReplicaLinks,
    ) -> None:
        self.is_blocked = False  # Notices are waiting for a congested link.
        self.is_unfinished = False  # Notices are waiting for the next turn.
        self._group, self._state, self._read = group, state, read
        self._leader_router, self._outbox, self._links = leader_router, outbox, links
        # By worker, its boot id and the number of the last notice that was pushed to it.
        self._pushed: dict[str, tuple[int, int]] = {}

    def resend_to(self, worker: str) -> None:
        """Push all unacknowledged notices to `worker` again, after a new link or a new term."""
        self._pushed.pop(worker, None)
        if worker in self._state.sessions:
            self._state.pending_nodes[worker] = self._state.index

    def serve(self, leadership: Leadership | None) -> None:
        pending_nodes, own = self._state.pending_nodes, self._leader_router.worker
        self.is_blocked = self.is_unfinished = False
        # A worker is removed from `pending_nodes` only after it was served, because reading a body
        # from the log may fail and be retried.
        if own in pending_nodes and self._serve_own_client():
            del pending_nodes[own]
        for worker, index in list(pending_nodes.items()) if pending_nodes else ():
            if worker == own:
                continue
            if leadership is None or self._serve_peer(leadership, worker, index):
                del pending_nodes[worker]

    def _serve_peer(self, leadership: Leadership, worker: str, index: int) -> bool:
        """Returns whether that worker now has its notices, or can read them from its replica."""
        node = node_of(worker)
        if self._links.workers.get(node, worker) == worker and leadership.is_streaming(node, index):
            return leadership.followers[node].synced_index >= index
        return self._push(worker)

    def _pass_on(self, worker: str, known: int, send: Callable[[int, Notice[Any]], bool]) -> bool:
        """Send the notices after number `known`, until `send` returns False or time runs out.

        Returns whether all were sent. It has half a slice of its own, so that notices are delivered
        even in a turn whose time is used up.
        """
        session = self._state.sessions[worker]
        notices, received = session.notices, session.notices_received
        clock = self._leader_router.scheduler.turn.clock
        ends_s = clock() + SLICE_S / 2
        for position in range(first := max(0, known - received), len(notices)):
            if position > first and clock() > ends_s:
                self.is_unfinished = True
                return False
            if not send(received + position + 1, notices[position]):
                return False
        return True

    def _with_bodies(self, notice: Notice[Any], worker: str) -> Notice[Any]:
        with as_machine_error("complete a notice"):
            body = self._state.machine.attach_bodies(notice.body, self._read, worker)
        return Notice(body, notice.sequence, notice.position)

    def _serve_own_client(self) -> bool:
        """Returns False if some are left for the next turn."""
        worker = self._leader_router.worker
        session = self._state.sessions[worker]
        client = self._leader_router.clients.get(self._group)
        if not client or session.boot_id != self._leader_router.boot_id:
            return True

        if is_done := self._pass_on(worker, client.notices_received, partial(self._give, client)):
            client.on_applied(session.sequence)
        return is_done

    def _give(self, client: GroupClient, number: int, notice: Notice[Any]) -> bool:
        if not isinstance(notice.body, client.codec.read_later):
            notice = self._with_bodies(notice, self._leader_router.worker)
        client.receive(number, notice)
        return True

    def _push(self, worker: str) -> bool:
        """Push a worker's notices. Returns False if the link fills or time runs out first."""
        session, outbox = self._state.sessions[worker], self._outbox
        if outbox.boot_ids.get(worker) != session.boot_id:
            return True

        def send(number: int, notice: Notice[Any]) -> bool:
            if outbox.is_congested(worker):
                self.is_blocked = True
                return False
            data = msgpack.encode(self._with_bodies(notice, worker))
            outbox.post(worker, PushedNotice(self._group, session.boot_id, number, data), len(data))
            self._pushed[worker] = session.boot_id, number
            return True

        boot_id, pushed = self._pushed.get(worker, (0, 0))
        if is_done := self._pass_on(worker, pushed if boot_id == session.boot_id else 0, send):
            outbox.post(worker, RequestsApplied(self._group, session.boot_id, session.sequence))
        return is_done
