"""Limits how much a bridge reads from another broker before it has passed that on."""

from typing import Self

import trio

from broker.core.memory import MemoryBudget, MemoryShare, Reservation

MOST_HELD_BYTES = 8 << 20
# A connection may hold this much even when the share is full, so that a bridge whose destination
# is stuck does not stop one with small messages.
ALLOWANCE_BYTES = 128 << 10


class InputLimits:
    """Holds the limits that all connections to other brokers share. The defaults suit a command."""

    def __init__(
        self,
        share: MemoryShare | None = None,
        message_bytes: int = 512 << 20,
        method_bytes: int = 16 << 20,
    ) -> None:
        self.share = share or MemoryShare("bridges", 4 * MOST_HELD_BYTES)
        self.message_bytes, self.method_bytes = message_bytes, method_bytes
        self.size_limit_origin = ""

    @classmethod
    def of_node(cls, memory: MemoryBudget, max_message_bytes: int) -> Self:
        """The limits that the node's clients have."""
        message_bytes, origin = memory.message_limit(max_message_bytes)
        limits = cls(memory.bridges, message_bytes, memory.largest_request_bytes)
        limits.size_limit_origin = origin
        return limits


class InputWindow:
    """Counts the bytes that one connection has read and still holds, and says when to read on."""

    def __init__(self, share: MemoryShare) -> None:
        self.is_paused = False
        self._memory = Reservation(share)
        self._most_bytes = min(MOST_HELD_BYTES, share.limit_bytes // 4)
        self._held_bytes = self._arriving_bytes = 0
        self._is_closed = False
        self._changed = trio.lowlevel.ParkingLot()

    def retain(self, size_bytes: int) -> None:
        """A negative size gives memory back."""
        self._held_bytes += size_bytes
        if not self._is_closed:
            self._memory.force(self._excess(self._arriving_bytes))
            self._changed.unpark()

    def _excess(self, arriving_bytes: int) -> int:
        return max(0, self._held_bytes + arriving_bytes - ALLOWANCE_BYTES)

    async def wait_for_room(self, arriving_bytes: int) -> None:
        """Wait until there is room for all of the message that has begun to arrive, if any."""
        self.is_paused = True
        while self._held_bytes > self._most_bytes or not self._admit(arriving_bytes):
            await self._changed.park()
        self._arriving_bytes, self.is_paused = arriving_bytes, False

    def _admit(self, arriving_bytes: int) -> bool:
        if not self._memory.try_resize(self._excess(arriving_bytes), self._wake):
            return False
        share = self._memory.share
        # The next read is charged only afterwards, so it waits while the share is overdrawn.
        return self._held_bytes <= ALLOWANCE_BYTES or share.used_bytes <= share.limit_bytes

    def _wake(self) -> None:
        self._changed.unpark()

    def close(self) -> None:
        self._is_closed = True
        self._memory.release()
