"""Charges the bodies and answers of HTTP requests to the node's memory budget."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from broker.core.memory import LARGE_INPUT_BYTES, MemoryBudget, MemoryShare, Reservation
from broker.model.errors import BrokerError, MemoryLimitError
from broker.pacing import pace

# A body and an answer may each take this much uncharged, so that small requests never wait.
FREE_BYTES = 32 << 10
WAIT_S = 30
# An HTTP connection counts as this many AMQP connections. Hypercorn's state and buffers make it
# several times as costly, and HTTP may use only a part of the memory for connections.
CONNECTIONS_PER_HTTP_CONNECTION = 16


class BodyTooLargeError(BrokerError):
    """A request's body is beyond a limit, so that waiting would not help."""


def most_connections(budget: MemoryBudget) -> int:
    return budget.most_connections // CONNECTIONS_PER_HTTP_CONNECTION


class HttpMemory:
    """Holds the limits that all HTTP requests of a node share.

    Answers wait in shares of their own, and what they are granted is also charged to the `output`
    share. So deliveries never queue behind a waiting HTTP answer, and an operator's request never
    waits for a slow consumer.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.lists = MemoryShare("http_lists", budget.output.limit_bytes // 2)
        self.messages = MemoryShare("http_messages", budget.output.limit_bytes // 2)
        self.largest_body_bytes = 4 * budget.large_input.limit_bytes  # With what parsing adds.
        self.charged_requests = 0
        # The other connections stay free for small requests.
        self.most_charged_requests = most_connections(budget) * 3 // 4


class RequestMemory:
    """Holds one request's part of the budget until `release`."""

    def __init__(self, node: HttpMemory) -> None:
        self._node, budget = node, node.budget
        self._reservations: list[Reservation] = []
        self._small, self._large = self._join(budget.small_input), self._join(budget.large_input)
        self._list, self._messages = self._join(node.lists), self._join(node.messages)
        self._output = self._join(budget.output)
        self._is_counted = self._has_messages = False
        self._client_wait = trio.CancelScope()

    def _join(self, share: MemoryShare) -> Reservation:
        self._reservations.append(reservation := Reservation(share, self._end_stall))
        return reservation

    # The body

    @property
    def body_bytes(self) -> int:
        return self._small.size_bytes + self._large.size_bytes

    async def reserve_body(self, size_bytes: int) -> None:
        """Grow to this size. Raises BodyTooLargeError or MemoryLimitError."""
        if size_bytes > (most_bytes := self._node.largest_body_bytes):
            raise BodyTooLargeError(
                f"the request's body needs {size_bytes} bytes of memory once it is parsed, and "
                f"this node's --memory-limit-bytes allows one request {most_bytes}"
            )
        if size_bytes <= LARGE_INPUT_BYTES and not self._large.size_bytes:
            await self._grow(self._small, size_bytes)
        else:
            if not self._large.size_bytes:
                self._node.budget.require_room("large requests")
            await self._grow(self._large, size_bytes)
            self._small.release()

    # The answer

    @property
    def is_admitted(self) -> bool:
        """Whether the request already holds memory, so that a long answer need not wait for more.

        Waiting would keep a body's memory from others, and a refusal would lose settled messages.
        """
        return self._has_messages or self._list.size_bytes + self.body_bytes > 0

    async def reserve_answer(self, size_bytes: int) -> None:
        """Grow to this size, before anything is sent. Raises MemoryLimitError."""
        await self._grow(self._list, size_bytes)
        self._charge_output()

    def try_reserve_answer(self, size_bytes: int) -> bool:
        if size_bytes > max(FREE_BYTES, self._output.size_bytes):
            self._count()
            if not self._list.try_resize(size_bytes):
                return False
            self._charge_output()
        return True

    def hold_answer(self, size_bytes: int) -> None:
        """Charge an answer that is already in memory, and so can no longer be refused."""
        if size_bytes > max(FREE_BYTES, self._output.size_bytes):
            self._list.force(size_bytes - self._messages.size_bytes)
            self._charge_output()

    async def reserve_messages(self, most_bytes: int) -> None:
        """Reserve the most that the messages can take, before they are read.

        Call `keep_messages` with their real size afterwards.
        """
        await self._grow(self._messages, most_bytes)

    def keep_messages(self, size_bytes: int) -> None:
        self._has_messages = True
        self._messages.force(size_bytes if size_bytes > FREE_BYTES else 0)
        self._charge_output()

    def _charge_output(self) -> None:
        self._output.force(self._list.size_bytes + self._messages.size_bytes)

    # Waiting

    async def _grow(self, reservation: Reservation, size_bytes: int) -> None:
        if size_bytes <= max(FREE_BYTES, reservation.size_bytes):
            return
        self._count()
        granted, give_up_at = trio.Event(), trio.current_time() + WAIT_S
        if reservation.try_resize(size_bytes, granted.set):
            return
        while not granted.is_set():
            if trio.current_time() >= give_up_at:
                reservation.force(reservation.size_bytes)  # Leave the line.
                limit = reservation.share.describe_limit()
                raise MemoryLimitError(f"the request waited {WAIT_S} s for memory: {limit}")
            reservation.share.end_stalls()
            with trio.move_on_after(1):
                await granted.wait()
        await pace()

    def _count(self) -> None:
        node = self._node
        if not self._is_counted:
            if node.charged_requests >= node.most_charged_requests:
                raise MemoryLimitError(
                    f"{node.charged_requests} large requests are in progress, which is as many as "
                    "this node's --memory-limit-bytes allows"
                )
            self._is_counted = True
            node.charged_requests += 1

    @contextmanager
    def awaiting_client(self, deadline: float) -> Iterator[None]:
        """Raises TooSlowError at the deadline, or once the client stalls while others wait."""
        for each in self._reservations:
            each.awaits_client = True
        try:
            with trio.fail_at(deadline) as self._client_wait:
                yield
        finally:
            for each in self._reservations:
                each.awaits_client = False

    def note_moved(self, size_bytes: int) -> None:
        """The client has sent or taken this much more."""
        for each in self._reservations:
            each.moved_bytes += size_bytes

    def _end_stall(self) -> None:
        self._client_wait.deadline = trio.current_time()

    def release(self) -> None:
        for each in self._reservations:
            each.release()
        self._node.charged_requests -= self._is_counted
        self._is_counted = False
