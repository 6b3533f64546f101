"""What a group replicates: a deterministic machine, and the requests and notices around it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct, msgpack

from storage.errors import StorageError
from storage.ranges import IndexRanges

FIRST_VERSION = 1
MACHINE_VERSION = 2  # The newest that this release can apply.
LEADER = ""  # In place of a node's name, in requests that the leader makes in that capacity.

T = TypeVar("T")


class MachineError(Exception):
    """The machine raised. Carrying on could make replicas differ, so this replica stops."""


@contextmanager
def blaming_machine(action: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        raise MachineError(f"cannot {action}: {error!r}") from error


class Request(Struct, Generic[T], array_like=True, gc=False):
    """The data of a log entry: one node's next batch of operations."""

    version: int
    node: str
    boot_id: int
    sequence: int  # From 1 in each boot, so that a request which is sent again applies once.
    notices_received: int
    operations: list[T]
    abandoned: dict[str, int] | None = None  # Nodes and boots that the leader has given up on.


class Notice(Struct, Generic[T], array_like=True, gc=False):
    """Something that the machine tells one node: an operation's result, or news."""

    body: T
    sequence: int = 0  # Of the request that it answers; 0 for news.
    position: int = 0  # Of the operation in that request.


class ApplyContext(Protocol):
    """All that a machine may know and do while it applies an entry."""

    index: int
    time_ms: int  # The leader's clock when it took the entry, but never less than before.
    node: str  # Where the entry came from.
    version: int  # Whose rules hold. The first entry of a newer version switches to it for good.

    def tell(self, node: str, news: Any) -> None: ...


EntryReader = Callable[[int], list[Any]]  # The operations of a live entry, by its index.


class StateMachine(Protocol):
    def apply(self, context: ApplyContext, operation: Any) -> Any:
        """Change the state. Any result but None goes back to the operation's sender."""

    def conclude(self, context: ApplyContext) -> None:
        """Called after the last operation of each entry."""

    def dependents(self) -> Iterable[str]:
        """The nodes that hold something which must be taken back if they vanish."""

    def abandon(self, context: ApplyContext, node: str) -> None:
        """Take it back: the node has restarted, or has been unreachable for too long."""

    def attach(self, body: Any, read: EntryReader, node: str) -> Any:
        """A notice's body as `node` needs it, with whatever it refers to in the log."""

    def figures(self) -> dict[str, int]:
        """Counts for operators."""

    def snapshot(self) -> tuple[bytes, IndexRanges]:
        """The state, and the entries that it still refers to."""

    def restore(self, state: bytes) -> None: ...


class MachineCodec:
    """Decoders for one machine's operations and notices, which are msgspec types."""

    def __init__(self, operation_type: Any, notice_type: Any) -> None:
        self.request: Callable[[bytes], Request[Any]]
        self.notice: Callable[[bytes], Notice[Any]]
        self.request = msgpack.Decoder(Request[operation_type]).decode
        self.notice = msgpack.Decoder(Notice[notice_type]).decode


@dataclass(frozen=True)
class MachineType:
    """A kind of group."""

    create: Callable[[], StateMachine]
    codec: MachineCodec
    read_locally: bool = False  # Every replica has readers, so each hears of commits at once.
