"""Divides a disk's free space, so that the writes which free space always fit.

New messages get only the *room*: what is free beyond the reserve, and beyond what the stores need
to sync and then empty their WALs. Acks, votes and checkpoints may use all of it.
"""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from storage import files
from storage.disk import Disk

_PLENTY_BYTES = 1 << 30  # With this much room, the disk is asked less often.
_STEPS = 8


class ReservedSpace:
    """Keeps the reserve in the file `ballast`, and says whether a write fits beside it."""

    def __init__(self, disk: Disk, path: Path, size_bytes: int) -> None:
        self.step_bytes = size_bytes // _STEPS  # Smaller amounts are not worth acting on.
        # By store, what it must still write before it can remove its WAL files.
        self.claims: dict[Path, Callable[[], int]] = {}
        self.others_bytes = 0  # What the node's other workers claim.
        self.has_lacked_room = False  # Set by `admits`, and unset by whoever reports it.
        self._disk, self._path = disk, path
        self._least_bytes = self._wanted_bytes = size_bytes
        self._additions: dict[Path, int] = {}
        self._held_bytes = 0
        self._unchecked_bytes = 0  # What `admits` may still pass without asking the disk.
        if size_bytes and disk.exists(path):
            with closing(disk.open(path)) as file:
                self._held_bytes = file.size()

    @property
    def is_released(self) -> bool:
        return self._held_bytes < self._least_bytes

    @property
    def needs_restoring(self) -> bool:
        return self._held_bytes != self._wanted_bytes

    @property
    def is_short(self) -> bool:
        """Whether there is next to no room for new messages."""
        return self.room_bytes() < self.step_bytes

    def spare_bytes(self) -> int:
        """What is free beyond the reserve. It is negative while the reserve is in use."""
        return self.usable_bytes() - self._wanted_bytes

    def usable_bytes(self) -> int:
        """What is free, the reserve included."""
        return self._disk.free_bytes(self._path.parent) + self._held_bytes

    def claimed_bytes(self) -> int:
        return sum([claim() for claim in self.claims.values()])

    def room_bytes(self) -> int:
        return self.spare_bytes() - self.claimed_bytes() - self.others_bytes

    def promised_bytes(self) -> int:
        """The free space that this worker still needs, and so others' messages may not take."""
        return self.claimed_bytes() + max(0, self._wanted_bytes - self._held_bytes)

    def admits(self, size_bytes: int, may_borrow: bool = False) -> bool:
        """Whether entries of this size fit the room, or the room and half of the reserve.

        They count twice, since a checkpoint copies them before their WAL file goes.
        """
        if size_bytes < self._unchecked_bytes:
            self._unchecked_bytes -= size_bytes
            return True
        left_bytes = self.room_bytes() - 2 * size_bytes
        self._unchecked_bytes = min(left_bytes, self.step_bytes) // 4
        if left_bytes > _PLENTY_BYTES:
            self._unchecked_bytes = self.step_bytes * 4
        self.has_lacked_room |= left_bytes < 0
        return left_bytes >= (-self._least_bytes // 2 if may_borrow else 0)

    def fits_at_all(self, size_bytes: int) -> bool:
        """Whether a write of this size would leave something for acks."""
        return size_bytes + self.step_bytes <= self.usable_bytes()

    def add_for(self, store: Path, size_bytes: int) -> None:
        """Set how much one store adds to the reserve, for its manifest and snapshots."""
        if self.step_bytes:
            self._additions[store] = size_bytes - size_bytes % self.step_bytes
            self._wanted_bytes = self._least_bytes + sum(self._additions.values())

    def make_free(self, size_bytes: int) -> bool:
        """Have this much free, if need be by releasing the reserve. Returns whether it is."""
        usable_bytes = self.usable_bytes()
        if usable_bytes - self._held_bytes < size_bytes <= usable_bytes:
            self.release()
        return size_bytes <= usable_bytes

    def release(self) -> bool:
        """Delete the file, and return whether that freed any space."""
        if not self._held_bytes:
            return False
        self._disk.remove(self._path)
        self._held_bytes = self._unchecked_bytes = 0
        return True

    def restore(self) -> None:
        """Give the file its proper size, unless that takes space which a checkpoint needs."""
        is_growing = self._held_bytes < self._wanted_bytes
        if not self.needs_restoring or (is_growing and self.room_bytes() < 0):
            return
        self._held_bytes = 0
        try:
            with closing(self._disk.create(self._path)) as file:
                file.allocate(self._wanted_bytes)
            self._held_bytes = self._wanted_bytes
        except OSError as error:
            if not files.is_shortage(error):
                raise
            self._disk.remove(self._path)
