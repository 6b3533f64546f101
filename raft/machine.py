"""The interface of a replicated state machine, and of its requests and notices."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from msgspec import Struct, msgpack

from storage.errors import StorageError
from storage.ranges import IndexRanges

FIRST_VERSION = 1
MACHINE_VERSION = 2  # The newest that this release can apply.
LEADER = ""  # The sender of requests that the leader proposes outside any client session.

T = TypeVar("T")


class MachineError(Exception):
    """A state machine raised an exception. Its replica stops, or replicas could diverge."""


@contextmanager
def as_machine_error(action: str) -> Iterator[None]:
    """Turn any exception but a storage failure into a MachineError."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        raise MachineError(f"cannot {action}: {error!r}") from error


class Request(Struct, Generic[T], array_like=True, gc=False):
    """The data of a log entry: one client's next batch of operations."""

    version: int
    node: str  # The client: a node, or one of its further workers. See `raft/workers.py`.
    boot_id: int
    sequence: int  # From 1 in each boot, so that a request which is sent again applies once.
    notices_received: int
    operations: list[T]
    # By node, the boot whose session the leader has timed out.
    abandoned: dict[str, int] | None = None


class Notice(Struct, Generic[T], array_like=True, gc=False):
    """A message from a state machine to one node: an operation's result, or an event."""

    body: T
    sequence: int = 0  # The request that it answers, or 0 for an event.
    position: int = 0  # The operation's position in that request.


class ApplyContext(Protocol):
    """Gives a state machine all that it may know and do while it applies an entry."""

    index: int
    time_ms: int  # The leader's clock when it took the entry, but never less than before.
    node: str  # Where the entry came from.
    version: int  # The machine version in force. An entry of a newer one raises it for good.

    def tell(self, node: str, event: Any) -> None:
        """Send `node` an event, such as a delivery, that is not the result of an operation."""


EntryReader = Callable[[int], list[Any]]  # The operations of a live entry, by its index.


class StateMachine(Protocol):
    """The deterministic state that a group replicates, such as a queue or the metadata."""

    def apply(self, context: ApplyContext, operation: Any) -> Any:
        """Change the state. Any result but None goes back to the operation's sender."""

    def finish_entry(self, context: ApplyContext) -> None:
        """Called after the last operation of each entry."""

    def dependents(self) -> Iterable[str]:
        """The nodes that hold something which must be taken back if they vanish."""

    def abandon(self, context: ApplyContext, node: str) -> None:
        """Release what `node` holds, because it has restarted or been unreachable too long."""

    def attach_bodies(self, body: Any, read: EntryReader, node: str) -> Any:
        """Complete a notice's body for `node` with the data that it refers to in the log."""

    def figures(self) -> dict[str, int]:
        """Statistics for operators."""

    def snapshot(self) -> tuple[bytes, IndexRanges]:
        """The state, and the entries that it still refers to."""

    def restore(self, state: bytes) -> None: ...


@runtime_checkable
class PreparesRestores(Protocol):
    """A state machine whose state may be too large to restore in one turn."""

    def prepare_restore(self, state: bytes) -> Iterator[None]:
        """Build the state beside the present one, in short steps. `restore` then adopts it."""

    def discard_prepared(self) -> None: ...


class MachineCodec:
    """Decoders for one machine's operations and notices, which are msgspec types."""

    def __init__(
        self, operation_type: Any, notice_type: Any, read_later: tuple[type, ...] = ()
    ) -> None:
        # A replica gives these notices to its own node without bodies, which that node reads later.
        self.read_later = read_later
        self.request: Callable[[bytes], Request[Any]]
        self.notice: Callable[[bytes], Notice[Any]]
        self.request = msgpack.Decoder(Request[operation_type]).decode
        self.notice = msgpack.Decoder(Notice[notice_type]).decode


@dataclass(frozen=True)
class MachineType:
    """Describes a kind of group: how to create its state machine and decode its entries."""

    create: Callable[[], StateMachine]
    codec: MachineCodec
    read_locally: bool = False  # Followers serve reads, so they are told of each commit at once.
    message_operations: tuple[type, ...] = ()  # The types of operation that bring new messages.
    refusal: Any = None  # What may replace such an operation when the disk has no room for it.
    prepare_forced: Callable[[Any], None] | None = None  # Adapts a machine that is forced online.
