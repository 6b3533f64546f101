"""The client side of a node's session with one Raft group."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import trio
from msgspec import Struct, msgpack

from raft.machine import MachineCodec, Notice, Request
from raft.scheduler import BatchScheduler
from raft.shared_payloads import SharedPayload, SplicedRequest
from raft.splicing import encode_around

REQUEST_BYTES = 1 << 20  # One operation may be larger; it then travels alone.
OPERATION_OVERHEAD_BYTES = 64
WINDOW_BYTES = 8 << 20
PARTIAL_REQUESTS_IN_FLIGHT = 2  # Beyond these, operations gather into the next request.
# With more groups busy than this, the node has work enough, and one such request each is cheaper.
MANY_BUSY_GROUPS = 8
# That request then waits this many turns: one for answers to reach clients, and one for what they
# send in return. Each log entry has a fixed cost on every replica, so fuller ones are cheaper.
GATHER_TURNS = 2

OnResult = Callable[[Any], None]


class GroupGone:
    """Signals that a group was deleted, as its last event and as each unanswered result."""


GONE = GroupGone()


class GroupGoneError(Exception):
    """The group was deleted before it answered."""


class RequestRouter(Protocol):
    """What a client needs of its worker: its identity, and a way to send to a group's leader."""

    worker: str
    boot_id: int
    version: int
    scheduler: BatchScheduler
    busy_groups: set[int]  # Those to which a request is in flight. Their clients keep this current.

    def forward(self, group: int, request: bytes | SplicedRequest) -> None:
        """Send to the leader, if one is known."""


class _RequestBatch(Struct):
    """The operations that travel in one request, with the callbacks for their results."""

    operations: list[Any] = []
    callbacks: list[OnResult | None] = []
    size_bytes: int = 0
    sequence: int = 0
    shared: SharedPayload | None = None  # In its first operation.
    encoded: bytes | SplicedRequest = b""
    answered: int = 0


class GroupClient:
    """Submits a node's operations to one group, and passes results and events back.

    Operations are applied once each and in order, whatever happens to leaders and links. Callers
    must limit what they submit, because the client keeps it until it is applied.
    """

    def __init__(self, group: int, codec: MachineCodec, router: RequestRouter) -> None:
        self.group, self.codec = group, codec
        self.on_notice: Callable[[Any], None] = lambda event: None
        self.notices_received = 0
        self.is_gone = False
        self._router = router
        self._waiting: deque[_RequestBatch] = deque()
        self._in_flight: deque[_RequestBatch] = deque()
        self._in_flight_bytes = 0
        self._sequence = 0
        self._turns_to_gather = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight or self._waiting)

    @property
    def unanswered(self) -> int:
        return sum(len(batch.callbacks) for batch in (*self._in_flight, *self._waiting))

    def submit(
        self,
        operation: Any,
        on_result: OnResult | None = None,
        size_bytes: int = 0,
        shared: SharedPayload | None = None,
    ) -> None:
        """`on_result` is called in a later turn, or with GONE at once.

        If `shared` is given, one field of the operation holds that object in place of its bytes.
        """
        if self.is_gone:
            if on_result:
                on_result(GONE)
            return
        size_bytes += OPERATION_OVERHEAD_BYTES
        if shared or not self._waiting or self._waiting[-1].size_bytes + size_bytes > REQUEST_BYTES:
            self._waiting.append(_RequestBatch(shared=shared))
            if shared:
                shared.retain()
            self._schedule_send()
        batch = self._waiting[-1]
        batch.operations.append(operation)
        batch.callbacks.append(on_result)
        batch.size_bytes += size_bytes

    async def call(self, operation: Any, size_bytes: int = 0) -> Any:
        """Submit the operation and return its result. Cancelling does not withdraw it."""
        done, results = trio.Event(), []

        def on_result(result: Any) -> None:
            results.append(result)
            done.set()

        self.submit(operation, on_result, size_bytes)
        await done.wait()
        if results[0] is GONE:
            raise GroupGoneError
        return results[0]

    def _schedule_send(self) -> None:
        router = self._router
        if len(self._waiting) > 1 or len(router.busy_groups) <= MANY_BUSY_GROUPS:
            router.scheduler.soon(self._send)
        elif not (self._in_flight or self._turns_to_gather):
            self._turns_to_gather = GATHER_TURNS
            router.scheduler.next(self._gather)

    def _gather(self) -> None:
        self._turns_to_gather -= 1
        if self._turns_to_gather:
            self._router.scheduler.next(self._gather)
        else:
            self._send()

    def _may_send(self) -> bool:
        next_is_full = len(self._waiting) > 1
        are_many_busy = len(self._router.busy_groups) > MANY_BUSY_GROUPS
        has_room = len(self._in_flight) < (1 if are_many_busy else PARTIAL_REQUESTS_IN_FLIGHT)
        return self._in_flight_bytes < WINDOW_BYTES and (next_is_full or has_room)

    def _send(self) -> None:
        router = self._router
        while self._waiting and self._may_send():
            batch = self._waiting.popleft()
            batch.sequence = self._sequence = self._sequence + 1
            header = router.version, router.worker, router.boot_id, batch.sequence
            request = Request(*header, self.notices_received, batch.operations)
            if shared := batch.shared:
                head, tail = encode_around(request, len(shared))
                batch.encoded = SplicedRequest(head, shared, tail)
            else:
                batch.encoded = msgpack.encode(request)
            batch.operations = []
            self._in_flight.append(batch)
            self._in_flight_bytes += batch.size_bytes
            router.busy_groups.add(self.group)
            router.forward(self.group, batch.encoded)

    def resend(self) -> None:
        """Send all unanswered requests again, since a change of leader or link may lose them."""
        for batch in self._in_flight:
            self._router.forward(self.group, batch.encoded)

    def request_missed_notices(self) -> None:
        """Make the leader push the notices that the local replica can no longer provide.

        Any request has that effect, so an idle client sends an empty one.
        """
        if self._sequence and not self.is_busy:
            self._waiting.append(_RequestBatch())
            self._router.scheduler.soon(self._send)
        self.resend()

    def receive(self, number: int, notice: Notice[Any]) -> None:
        """Take a notice from any replica. Repeats are dropped."""
        if number != self.notices_received + 1 or self.is_gone:
            return
        self.notices_received = number
        if not notice.sequence:
            self.on_notice(notice.body)
            return
        self.on_applied(notice.sequence - 1)
        batch = self._in_flight[0]
        self._answer(batch, notice.position, None)
        self._answer(batch, notice.position + 1, notice.body)

    def on_applied(self, sequence: int) -> None:
        """Complete the requests up to `sequence`, which are applied and have no more results."""
        while self._in_flight and self._in_flight[0].sequence <= sequence:
            batch = self._in_flight.popleft()
            self._in_flight_bytes -= batch.size_bytes
            if not self._in_flight:
                self._router.busy_groups.discard(self.group)
            if batch.shared:
                batch.shared.release()
            self._answer(batch, len(batch.callbacks), None)
            if self._waiting:
                self._schedule_send()

    @staticmethod
    def _answer(batch: _RequestBatch, until: int, result: Any) -> None:
        first, batch.answered = batch.answered, until
        for callback in batch.callbacks[first:until]:
            if callback:
                callback(result)

    def close(self) -> None:
        """Answer every open operation with GONE, because the group has been deleted."""
        self.is_gone = True
        batches = [*self._in_flight, *self._waiting]
        self._router.busy_groups.discard(self.group)
        self._in_flight.clear()
        self._waiting.clear()
        for batch in batches:
            if batch.shared:
                batch.shared.release()
            self._answer(batch, len(batch.callbacks), GONE)
        self.on_notice(GONE)
