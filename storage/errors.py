"""Storage failures. The text of each is one line that an operator can act on."""

from pathlib import Path


class StorageError(Exception):
    """The data directory cannot be used as it is."""


class DamageError(StorageError):
    """A file does not hold what was written to it, or is missing."""

    def __init__(self, path: Path, offset: int, problem: str) -> None:
        super().__init__(f"{path} is damaged at byte {offset}: {problem}")
        self.path = path
        self.offset = offset


class ShortageError(StorageError):
    """Something failed for lack of file descriptors or space. It may succeed later."""


class SyncError(StorageError):
    """The disk failed to write or sync. The kernel may have dropped the data: never retry."""

    def __init__(self, path: Path, cause: OSError) -> None:
        super().__init__(
            f"{path} could not be made durable ({cause.strerror or cause}), so this node must "
            "stop. Check the disk, then restart."
        )
        self.path = path
