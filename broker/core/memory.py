"""The node's memory budget, to which clients' data is charged before it is held.

The budget is divided into shares by purpose, so that clients which fill one share cannot stop the
work that would free another.
"""

from collections.abc import Callable

import trio

from broker.formats.footprints import footprint_bytes
from broker.formats.tables import Table
from broker.model.errors import MemoryLimitError
from broker.model.message import LARGEST_MESSAGE_RULE
from raft.scheduler import Job

# A lower limit lowers the alarm's threshold, but does not shrink the shares.
SMALLEST_BUDGET_BYTES = 128 << 20
MAX_UNCONFIRMED_BYTES = 256 << 20
MAX_UNSYNCED_BYTES = 64 << 20
# Each connection may hold this much input, output and unconfirmed data even when a share is full.
# So a client with small messages is not held up by those with large ones.
ALLOWANCE_BYTES = 8 << 10
CONNECTION_COST_BYTES = 64 << 10  # Its objects and its allowances.
CHANNEL_COST_BYTES = 8 << 10
CONSUMER_COST_BYTES = 4 << 10
LARGE_INPUT_BYTES = (1 << 20) + (256 << 10)  # Above the largest frame of any protocol.
NEARLY_FULL = 0.8  # Of the machine or cgroup.

# While others wait for its memory, a client that moves less than this in that time has stalled.
STALL_BYTES = 100 << 10
STALL_S = 10


def consumer_cost_bytes(arguments: Table) -> int:
    """Arguments count twice, since a stream's filter is built from them."""
    return CONSUMER_COST_BYTES + (2 * footprint_bytes(arguments) if arguments else 0)


def _no_obstacle() -> None:
    return None


class Reservation:
    """Holds one owner's bytes of a share. The owner must release it in the end."""

    def __init__(self, share: "MemoryShare", on_stalled: Job | None = None) -> None:
        self.share, self.size_bytes = share, 0
        # `on_stalled` must free the memory. It is called only while `awaited` is not None. The
        # owner adds the bytes that its client sends or reads to `moved_bytes`, to show progress.
        self.on_stalled, self.awaits_client, self.moved_bytes = on_stalled, False, 0
        # Returns another reservation of the same client that must be freed before this one can be,
        # such as unread output that holds up input.
        self.obstacle: Callable[[], Reservation | None] = _no_obstacle

    @property
    def awaited(self) -> "Reservation | None":
        """The reservation that waits for the client to send or read, and so holds up this one.

        It is this reservation, its obstacle, or None if neither waits for the client.
        """
        obstacle = self.obstacle()
        if obstacle and obstacle.awaits_client:
            return obstacle
        return self if self.awaits_client else None

    def try_resize(self, size_bytes: int, on_granted: Job | None = None) -> bool:
        """Resize now if there is room, and return whether there was.

        Otherwise, if `on_granted` is given, the request waits in line and calls it once it is
        granted.
        """
        return self.share.request(self, size_bytes, on_granted)

    async def resize(self, size_bytes: int) -> None:
        """Wait until the reservation has that size.

        If the wait is cancelled, the request stays in line until `release` is called.
        """
        granted = trio.Event()
        if not self.try_resize(size_bytes, granted.set):
            await granted.wait()

    def force(self, size_bytes: int) -> None:
        """Take that size at once, for memory that is allocated already or that is being freed."""
        self.share.assign(self, size_bytes)

    def release(self) -> None:
        self.share.assign(self, 0)


class MemoryShare:
    """Grants one purpose's memory in the order of the requests.

    The oldest holder may grow beyond the limit. Otherwise holders that each need more before they
    can finish would wait for each other for ever.
    """

    def __init__(self, name: str, limit_bytes: int) -> None:
        self.name, self.limit_bytes, self.used_bytes = name, limit_bytes, 0
        self._holders: dict[Reservation, None] = {}
        self._waiting: dict[Reservation, tuple[int, Job]] = {}
        # For each holder, the reservation that it waited on at `_watched_at`, and that
        # reservation's `moved_bytes` at the time.
        self._watched: dict[Reservation, tuple[Reservation, int]] = {}
        self._watched_at: float | None = None

    def has_room_for(self, size_bytes: int) -> bool:
        return self.used_bytes + size_bytes <= self.limit_bytes and not self._waiting

    async def wait_in_line(self, size_bytes: int) -> None:
        """Wait until there is room for that much, behind earlier requests, and keep nothing."""
        place = Reservation(self)
        try:
            await place.resize(size_bytes)
        finally:
            place.release()

    def describe_limit(self) -> str:
        """The text that names this share and its size in an error for a client."""
        return (
            f"the '{self.name}' share of this node's --memory-limit-bytes "
            f"is {self.limit_bytes} bytes"
        )

    def request(self, reservation: Reservation, size_bytes: int, on_granted: Job | None) -> bool:
        growth_bytes = size_bytes - reservation.size_bytes
        if growth_bytes <= 0 or self.has_room_for(growth_bytes) or self._is_first(reservation):
            self.assign(reservation, size_bytes)
            return True
        if on_granted:
            self._waiting[reservation] = size_bytes, on_granted
        return False

    def assign(self, reservation: Reservation, size_bytes: int) -> None:
        """Set a reservation's size, withdraw its waiting request, and grant others that now fit."""
        self._set(reservation, size_bytes)
        while self._waiting and (granted := self._next_to_grant()):
            size_bytes, on_granted = self._waiting[granted]
            self._set(granted, size_bytes)
            on_granted()

    def _set(self, reservation: Reservation, size_bytes: int) -> None:
        self._waiting.pop(reservation, None)
        self.used_bytes += size_bytes - reservation.size_bytes
        reservation.size_bytes = size_bytes
        if size_bytes:
            self._holders[reservation] = None
        else:
            self._holders.pop(reservation, None)

    def _is_first(self, reservation: Reservation) -> bool:
        return next(iter(self._holders or self._waiting), reservation) is reservation

    def _next_to_grant(self) -> Reservation | None:
        oldest = next(iter(self._holders or self._waiting))
        if oldest in self._waiting:
            return oldest
        first, (size_bytes, _) = next(iter(self._waiting.items()))
        fits = self.used_bytes + size_bytes - first.size_bytes <= self.limit_bytes
        return first if fits else None

    def end_stalls(self) -> None:
        """Take memory back from stalled clients, but only while others wait for it."""
        now = trio.current_time()
        if not self._waiting:
            self._watched, self._watched_at = {}, None
        elif self._watched_at is None or now - self._watched_at >= STALL_S:
            stalled = [
                each.on_stalled
                for each, (awaited, moved_bytes) in self._watched.items()
                if each.on_stalled and each.awaited is awaited and each.size_bytes
                if awaited.moved_bytes - moved_bytes < STALL_BYTES
            ]
            self._watched = {
                each: (awaited, awaited.moved_bytes)
                for each in self._holders
                if (awaited := each.awaited)
            }
            self._watched_at = now
            for on_stalled in stalled:
                on_stalled()


class MemoryBudget:
    """Divides `--memory-limit-bytes` into shares, and says when the node has too little left."""

    def __init__(
        self,
        limit_bytes: int,
        machine_bytes: int,
        measure_used_bytes: Callable[[], int],
        measure_reusable_bytes: Callable[[], int] = lambda: 0,
    ) -> None:
        self.limit_bytes = limit_bytes  # If an operator changes it, the shares keep their sizes.
        self.measure_used_bytes = measure_used_bytes
        self._measure_reusable_bytes = measure_reusable_bytes
        self.budget_bytes = budget_bytes = max(limit_bytes, SMALLEST_BUDGET_BYTES)
        # While a message is replicated to many queues, a node may hold seven copies of it. They
        # must fit into what the machine has beyond the limit, which by default is two fifths.
        self.largest_message_bytes = min(budget_bytes // 8, machine_bytes // 20)
        # For a decoded request other than a message.
        self.largest_request_bytes = budget_bytes // 256
        self.client_properties_bytes = budget_bytes // 8192  # For each connection.
        # The limit for one channel. Each range takes about 500 bytes.
        self.most_unacked_ranges = budget_bytes // 2048
        self.most_connections = budget_bytes // CONNECTION_COST_BYTES
        self.small_input = MemoryShare("small_input", budget_bytes // 16)
        self.large_input = MemoryShare("large_input", budget_bytes // 8)
        self.transactions = MemoryShare("transactions", budget_bytes // 5)
        self.output = MemoryShare("output", budget_bytes // 8)
        self.unconfirmed = MemoryShare("unconfirmed", self._unconfirmed_bytes(workers=1))
        self.stream_reads = MemoryShare("stream_reads", budget_bytes // 12)
        self.sub_batches = MemoryShare("sub_batches", budget_bytes // 8)
        self.channels = MemoryShare("channels", budget_bytes // 4)  # With their consumers.
        self.bridges = MemoryShare("bridges", budget_bytes // 8)
        self._held_for_clients = [self.small_input, self.large_input, self.transactions]
        self._held_for_clients += self.output, self.stream_reads, self.sub_batches, self.bridges
        self.shares = *self._held_for_clients, self.unconfirmed, self.channels
        self.machine_bytes = machine_bytes
        self.is_low = self.is_nearly_full = False
        self.lasting_bytes = 0  # What neither waits for a client nor is being replicated.

    @property
    def _nearly_full_bytes(self) -> int:
        return max(self.limit_bytes, int(self.machine_bytes * NEARLY_FULL))

    def message_limit(self, configured_bytes: int) -> tuple[int, str]:
        """The size of the largest body, and the words that explain it if memory has lowered it."""
        if self.largest_message_bytes < configured_bytes:
            return self.largest_message_bytes, f", {LARGEST_MESSAGE_RULE}"
        return configured_bytes, ""

    def _unconfirmed_bytes(self, workers: int) -> int:
        """The size of the `unconfirmed` share.

        It is divided by the number of workers in the cluster, because one leader may hold the
        unconfirmed messages of all of them at once.
        """
        return min(MAX_UNCONFIRMED_BYTES, self.budget_bytes // 4 // workers)

    @property
    def most_unsynced_bytes(self) -> int:
        """How far this node's leaders may write ahead of its disk, and of each peer's."""
        return min(MAX_UNSYNCED_BYTES, self.unconfirmed.limit_bytes)

    def check(self, workers: int, unsynced_bytes: int = 0) -> None:
        self.unconfirmed.limit_bytes = self._unconfirmed_bytes(workers)
        used_bytes = self.measure_used_bytes()
        self.is_nearly_full = used_bytes > self._nearly_full_bytes
        # Memory that waits for a client must not raise the alarm, because the alarm would stop the
        # node from reading the input that frees it.
        awaited_bytes = sum(share.used_bytes for share in self._held_for_clients)
        # Messages that are being replicated do not count either. Their memory is bounded, and is
        # freed without an alarm.
        passing_bytes = self.unconfirmed.used_bytes + min(
            unsynced_bytes, workers * self.most_unsynced_bytes
        )
        self.lasting_bytes = used_bytes - awaited_bytes - passing_bytes
        # No client could free the gaps in the heap, so an alarm about them would never end.
        self.is_low = self.is_nearly_full or (
            self.lasting_bytes > self.limit_bytes
            and self.lasting_bytes - self._measure_reusable_bytes() > self.limit_bytes
        )
        for share in self._held_for_clients:
            share.end_stalls()

    def require_room(self, things: str, channel_bytes: int = 0) -> None:
        """Raise MemoryLimitError unless there is memory for more `things`.

        Call this before creating anything that a client may keep for as long as it likes.
        """
        if channel_bytes and not self.channels.has_room_for(channel_bytes):
            raise MemoryLimitError(
                f"this node takes no more {things}: {self.channels.describe_limit()}"
            )
        if self.is_nearly_full:
            raise MemoryLimitError(
                f"this node takes no more {things} while it uses over {self._nearly_full_bytes} "
                "bytes of memory, which is nearly all that it has"
            )
