"""What a kind of replicated state must offer to be backed up and restored."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import DecodeError, msgpack

from broker.auth.rights import ResourceKind
from broker.catalog.records import QueueRecord
from broker.formats.backups import BeginRestore, Item, Piece, Progress
from broker.model.errors import MalformedDataError
from broker.queues.base import QueueHandle
from raft.replica import Replica

RESTORE_VERSION = 2  # The machine version that has the operations of a restore.

T = TypeVar("T")
Part = tuple[Item, Piece | None]


class Capture(Protocol):
    """Lists and reads what a replica held at one index, while the replica moves on."""

    messages: int
    arguments: dict[str, str]
    items: Iterator[Item]

    def read(self, first: int, count: int) -> bytes:
        """The content of a piece, for all or part of one run. Raises LookupError."""


class RestoreTarget(Protocol):
    """Loads the parts of a backup into one group, each once and in order."""

    async def begin(self, request: BeginRestore) -> Progress: ...

    async def load(self, source: int, position: int, parts: Sequence[Part]) -> None:
        """`position` is the number of the first part. Parts that were loaded before may repeat."""


class BackupKind(Protocol):
    """Finds, captures and restores the groups of one kind, such as streams."""

    name: str
    resource: ResourceKind  # What the rights to one of its names are about.

    def records(self) -> Iterable[QueueRecord]: ...
    def find(self, vhost: str, name: str) -> QueueRecord | None: ...

    def capture(self, replica: Replica) -> Capture:
        """The caller keeps the replica's entries readable."""

    async def open(self, vhost: str, name: str, creates: bool) -> RestoreTarget | None:
        """None if it is missing. `creates` is for a kind that definitions do not declare."""


def unpack(data: bytes | bytearray, shape: type[T]) -> T:
    try:
        return msgpack.decode(data, type=shape)
    except (DecodeError, RecursionError, UnicodeError) as error:
        raise MalformedDataError(f"a record of a backup is malformed: {error}") from None


async def call_all(
    queue: QueueHandle, operations: Sequence[tuple[Any, int]], last: Any
) -> list[Any]:
    """Submit operations with their sizes, and then `last`. Returns all results but None."""
    results: list[Any] = []
    if not queue.outage():  # Otherwise `call` raises.
        for operation, size_bytes in operations:
            queue.submit(operation, results.append, size_bytes)
    results.append(await queue.call(last))
    return [each for each in results if each is not None]
