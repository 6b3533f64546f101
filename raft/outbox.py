"""Batches the Raft messages that a node sends to its peers."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from raft.messages import Message
from raft.progress import WINDOW_BYTES, PeerWindow
from raft.rate_limit import CopyRateLimiter
from raft.scheduler import BatchScheduler
from raft.workers import WorkerId

BATCH_BYTES = 2 << 20
BATCH_MESSAGES = 500  # The receiver handles a batch in one turn.
# Limits on a link's unsent bytes. Above the first, large appends wait. Above the second, small
# appends and notices wait too. Above the third, so do clients' requests.
BULK_BACKLOG_BYTES = 2 << 20
CONGESTED_BYTES = 6 << 20
REQUEST_BACKLOG_BYTES = 8 << 20

# A message that is costly to hold is given as a function, and built only when it is sent.
LazyMessage = Message | Callable[[], Message]


class BulkStream(Protocol):
    """A separate connection for a snapshot. Both methods raise OSError when it ends.

    Sending waits while the receiver is behind.
    """

    async def send(self, payload: bytes, /) -> None: ...
    async def receive(self) -> bytes: ...


class Transport(Protocol):
    """Carries batches of Raft messages, and snapshots, to other workers."""

    def send_batch(self, worker: str, messages: list[Message]) -> None: ...
    def backlog_bytes(self, worker: str) -> int: ...
    def open_bulk(self, worker: str) -> AbstractAsyncContextManager[BulkStream]: ...


class PeerOutbox:
    """Collects the messages of all groups for each peer, and sends them in one batch a turn."""

    def __init__(self, transport: Transport, scheduler: BatchScheduler) -> None:
        self.linked: dict[str, WorkerId] = {}  # The workers to which a link is up, by name.
        self.boot_ids: dict[str, int] = {}  # Of the same workers.
        self.postponed: list[Message] = []  # For every worker.
        self.rate_limiter = CopyRateLimiter()
        self._transport, self._scheduler = transport, scheduler
        self._batches: dict[str, list[Message]] = {}
        self._batch_bytes: dict[str, int] = {}
        self._waiting: dict[str, deque[tuple[LazyMessage, int]]] = {}  # No deque is empty.
        self.windows: dict[str, PeerWindow] = defaultdict(PeerWindow)  # By node.
        self.most_unsynced_bytes = 8 * WINDOW_BYTES  # On a peer, and on this node's own disk.

    def open(self, worker: WorkerId, boot_id: int) -> None:
        name = worker.name
        self.linked[name], self.boot_ids[name] = worker, boot_id
        self._batches[name], self._batch_bytes[name] = [], 0

    def close(self, worker: str) -> None:
        del self.linked[worker], self.boot_ids[worker]
        del self._batches[worker], self._batch_bytes[worker]
        self._waiting.pop(worker, None)

    def is_reachable(self, worker: str) -> bool:
        return worker in self.boot_ids

    def is_congested(self, worker: str) -> bool:
        return self._transport.backlog_bytes(worker) >= CONGESTED_BYTES

    def has_room_for_bulk(self, worker: str, node: str) -> bool:
        is_clear = self._transport.backlog_bytes(worker) < BULK_BACKLOG_BYTES
        return is_clear and self.windows[node].size_bytes < self.most_unsynced_bytes

    def charge_copy(self, size_bytes: int) -> float:
        return self.rate_limiter.charge(size_bytes)

    def post(self, worker: str, message: Message, size_bytes: int = 0) -> None:
        """Queue a message. Without a link it is dropped, and Raft resends when one comes up."""
        batch = self._batches.get(worker)
        if batch is None:
            return
        if size_bytes > BATCH_BYTES and batch:  # So large a message travels alone.
            self._send(worker)
            batch = self._batches[worker]
        if not batch:
            self._scheduler.last(self.send_all)
        batch.append(message)
        self._batch_bytes[worker] += size_bytes
        if self._batch_bytes[worker] >= BATCH_BYTES or len(batch) >= BATCH_MESSAGES:
            self._send(worker)

    def post_when_room(self, worker: str, message: LazyMessage, size_bytes: int) -> None:
        """Like `post`, but while the link is full, such messages wait here in their order.

        Overfilling the link would reset it, and the same messages would then be sent again.
        """
        if (
            worker in self._waiting
            or self._transport.backlog_bytes(worker) >= REQUEST_BACKLOG_BYTES
        ):
            self._waiting.setdefault(worker, deque()).append((message, size_bytes))
        else:
            self.post(worker, message() if callable(message) else message, size_bytes)

    def post_waiting(self) -> None:
        for worker, waiting in list(self._waiting.items()):
            while waiting and self._transport.backlog_bytes(worker) < REQUEST_BACKLOG_BYTES:
                message, size_bytes = waiting.popleft()
                self.post(worker, message() if callable(message) else message, size_bytes)
            if not waiting:
                self._waiting.pop(worker, None)

    def broadcast(self, message: Message) -> None:
        self.postponed.append(message)
        self.broadcast_postponed()

    def broadcast_later(self, message: Message) -> None:
        """Keep a message that nobody waits for until the next broadcast."""
        self.postponed.append(message)
        if len(self.postponed) >= BATCH_MESSAGES:
            self.broadcast_postponed()

    def broadcast_postponed(self) -> None:
        messages, self.postponed = self.postponed, []
        for worker in self.boot_ids:
            for message in messages:
                self.post(worker, message)

    def send_all(self) -> None:
        if self._waiting:  # A link that stays busy has room without ever being drained.
            self.post_waiting()
        for worker, batch in self._batches.items():
            if batch:
                self._send(worker)

    def _send(self, worker: str) -> None:
        batch, self._batches[worker], self._batch_bytes[worker] = self._batches[worker], [], 0
        self._transport.send_batch(worker, batch)
