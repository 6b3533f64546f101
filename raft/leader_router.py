"""Connects this worker's clients and readers with each group's leader, wherever that is."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import trio

from raft.client import GroupClient
from raft.machine import FIRST_VERSION, MachineCodec
from raft.messages import (
    ClientMessage,
    ForwardedRequest,
    LeaderAnnouncement,
    LeaderResignation,
    Message,
    PushedNotice,
    ReadIndexRequest,
    ReadIndexResponse,
    RequestsApplied,
)
from raft.outbox import PeerOutbox
from raft.scheduler import BatchScheduler
from raft.shared_payloads import SHARED_PAYLOADS_VERSION, PayloadExchange, SplicedRequest
from raft.workers import WorkerId, node_of


class KnownLeader(NamedTuple):
    """The worker that has announced itself as a group's leader, and its term."""

    worker: str
    term: int

    @property
    def node(self) -> str:
        return node_of(self.worker)


class _PendingRead:
    """A ReadIndex request of this worker that waits for the leader's answer."""

    def __init__(self, group: int) -> None:
        self.group = group
        self.index = 0
        self.answered = trio.Event()


class LeaderRouter:
    """Tracks each group's leader, and sends it this worker's requests and ReadIndex queries."""

    def __init__(
        self,
        own: WorkerId,
        boot_id: int,
        scheduler: BatchScheduler,
        outbox: PeerOutbox,
        receive_locally: Callable[[str, Message], None],
    ) -> None:
        self.node, self.worker = own.node, own.name
        self.boot_id, self.scheduler = boot_id, scheduler
        # The machine version of new requests. It rises once every node supports it.
        self.version = FIRST_VERSION
        self.leaders: dict[int, KnownLeader] = {}
        self.clients: dict[int, GroupClient] = {}
        self.busy_groups: set[int] = set()
        self.on_leader_missing: Callable[[int], None] = lambda group: None  # A request waits.
        self.payloads = PayloadExchange(self._send_request)
        self._outbox, self._receive_locally = outbox, receive_locally
        self._reads: dict[int, _PendingRead] = {}
        # Tokens differ between boots, so that a late answer to an earlier boot matches nothing.
        self._tokens = count(boot_id >> 1)

    def use_version(self, version: int) -> None:
        self.version = version

    def client(self, group: int, codec: MachineCodec) -> GroupClient:
        """The group's client. A worker has only one, because it numbers the requests."""
        if group not in self.clients:
            self.clients[group] = GroupClient(group, codec, self)
        return self.clients[group]

    def forget(self, group: int) -> None:
        """Drop the leader and close the client of a group that has been deleted."""
        self.leaders.pop(group, None)
        if client := self.clients.pop(group, None):
            client.close()

    def send(self, worker: str, message: Message) -> None:
        if worker == self.worker:
            self._receive_locally(worker, message)
        else:
            self._outbox.post(worker, message)

    def _send_request(self, worker: str, message: Message, size_bytes: int) -> None:
        if worker == self.worker:
            self._receive_locally(worker, message)
        else:
            self._outbox.post_when_room(worker, message, size_bytes)

    def forward(self, group: int, request: bytes | SplicedRequest) -> None:
        if (leader := self.leaders.get(group)) is None:
            self.on_leader_missing(group)
            return
        worker, term = leader
        if isinstance(request, bytes):
            self._send_request(worker, ForwardedRequest(group, term, request), len(request))
        elif self.version >= SHARED_PAYLOADS_VERSION or worker == self.worker:
            self.payloads.forward(worker, group, term, request)
        else:
            self._outbox.post_when_room(
                worker, lambda: ForwardedRequest(group, term, request.join()), request.size_bytes
            )

    async def read_index(self, group: int) -> int:
        """Get an index that covers all commits before this call (ReadIndex). Waits for a leader."""
        token = next(self._tokens)
        read = self._reads[token] = _PendingRead(group)
        try:
            if leader := self.leaders.get(group):
                self.send(leader.worker, ReadIndexRequest(group, token))
            await read.answered.wait()
        finally:
            del self._reads[token]
        return read.index

    # Changes of leader

    def on_leader_announced(self, group: int, leader: KnownLeader) -> None:
        known = self.leaders.get(group)
        if known and known.term >= leader.term:
            return
        self.leaders[group] = leader
        if client := self.clients.get(group):
            client.resend()
        for token, read in self._reads.items():
            if read.group == group:
                self.send(leader.worker, ReadIndexRequest(group, token))

    def on_resigned(self, group: int, leader: KnownLeader) -> None:
        if self.leaders.get(group) == leader:
            del self.leaders[group]

    def on_link_down(self, worker: str) -> None:
        self.payloads.on_link_down(worker)
        for group in [group for group, leader in self.leaders.items() if leader.worker == worker]:
            del self.leaders[group]

    def receive(self, sender: str, message: ClientMessage) -> None:
        client = self.clients.get(message.group)
        match message:
            case PushedNotice(boot_id=self.boot_id) if client:
                client.receive(message.number, client.codec.notice(message.notice))
            case RequestsApplied(boot_id=self.boot_id) if client:
                client.on_applied(message.sequence)
            case ReadIndexResponse() if read := self._reads.get(message.token):
                read.index = message.index
                read.answered.set()
            case LeaderAnnouncement():
                self.on_leader_announced(message.group, KnownLeader(sender, message.term))
            case LeaderResignation():
                self.on_resigned(message.group, KnownLeader(sender, message.term))
