"""Keeps new messages out of the disk space that acks and checkpoints need.

The WAL is written in order, so an entry that does not fit would hold up every later one, including
those that free space. A session's requests are applied in order too. So a leader does not make a
queue's messages wait for space: it proposes a refusal in their place, and the acks behind them
go on.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec import msgpack

from raft.machine import MachineType, Request, as_machine_error
from raft.messages import AppendEntries
from raft.progress import BULK_BYTES
from raft.shared_payloads import SplicedRequest
from storage.log import ReplicaLog

REFUSAL_VERSION = 2  # The machine version from which a request may hold a refusal.

Encoded = bytes | SplicedRequest


def size_of(request: Encoded) -> int:
    return len(request) if isinstance(request, bytes) else request.size_bytes


class DiskAdmission:
    """Decides which requests and appends one replica takes while its disk is nearly full."""

    def __init__(self, log: ReplicaLog, machine_type: MachineType) -> None:
        # By node, requests whose messages can be neither stored nor refused, and all after them.
        self.waiting: dict[str, deque[Encoded]] = {}
        self._log, self._machine_type = log, machine_type

    def admit(self, encoded: Encoded) -> Encoded | None:
        """What a leader may propose for this request, or None if it has to wait."""
        has_room = self._log.has_room_for(size_of(encoded))
        if has_room and not self.waiting:
            return encoded
        request, refusal = self._decode(encoded), self._machine_type.refusal
        if request.node not in self.waiting:
            if has_room or not self._has_messages(request):
                return encoded
            if refusal is not None and request.version >= REFUSAL_VERSION:
                kinds = self._machine_type.message_operations
                request.operations = [
                    refusal if isinstance(each, kinds) else each for each in request.operations
                ]
                return msgpack.encode(request)
            if self._may_borrow_for(encoded):
                return encoded
        self.waiting.setdefault(request.node, deque()).append(encoded)
        return None

    def take_admitted(self) -> Iterator[Encoded]:
        """Yield the waiting requests that now fit. Propose each before taking the next."""
        for node, requests in list(self.waiting.items()):
            while requests and self._may_borrow_for(requests[0]):
                encoded = requests.popleft()
                if not requests:
                    del self.waiting[node]
                yield encoded

    def fits(self, append: AppendEntries) -> bool:
        """Whether a follower may store these entries.

        A follower may also use half of the reserve, so that it can store what its leader admitted.
        That does not apply to a large, already committed backlog, since no commit waits for it.
        """
        size_bytes = sum([len(entry.data) for entry in append.entries])
        may_borrow = size_bytes < BULK_BYTES or append.entries[0].index > append.commit_index
        if self._log.has_room_for(size_bytes, may_borrow):
            return True
        requests = (self._decode(entry.data) for entry in append.entries if not entry.marked)
        return all(self._needs_less_room(each, size_bytes, may_borrow) for each in requests)

    def _may_borrow_for(self, encoded: Encoded) -> bool:
        size_bytes = size_of(encoded)
        has_room = self._log.has_room_for(size_bytes, may_borrow=True)
        return has_room or self._needs_less_room(self._decode(encoded), size_bytes, may_borrow=True)

    def _needs_less_room(self, request: Request[Any], size_bytes: int, may_borrow: bool) -> bool:
        """Whether to take a request although the disk lacks room for it and a checkpoint's copy.

        A request without messages is always taken. Before REFUSAL_VERSION a queue's messages cannot
        be refused, so they need room only for the WAL. If they waited, so would the acks behind
        them, which are what frees space.
        """
        if not self._has_messages(request):
            return True
        predates_refusals = bool(self._machine_type.refusal) and request.version < REFUSAL_VERSION
        return predates_refusals and self._log.has_room_for(size_bytes // 2, may_borrow)

    def _has_messages(self, request: Request[Any]) -> bool:
        kinds = self._machine_type.message_operations
        return any(isinstance(operation, kinds) for operation in request.operations)

    def _decode(self, encoded: Encoded) -> Request[Any]:
        data = encoded if isinstance(encoded, bytes) else encoded.without_payload()
        with as_machine_error("decode a request"):
            return self._machine_type.codec.request(data)
