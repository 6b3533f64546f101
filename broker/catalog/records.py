"""The catalog's stored records. Tables are canonical wire bytes, so equal ones compare equal."""

from collections.abc import Iterable

from msgspec import Struct

from broker.formats.primitives import to_text
from broker.formats.tables import Table, decode_table
from broker.model.errors import BrokerError, InvalidRequestError, NotFoundError, QueueLockedError

BCRYPT = "bcrypt"
DEFAULT_VHOST = "/"
TRACE_EXCHANGE = "amq.rabbitmq.trace"
EVENT_EXCHANGE = "amq.rabbitmq.event"


class UserRecord(Struct, frozen=True):
    """A user, with their password hash, tags and limits."""

    name: str
    # Four bytes of salt, then the digest of salt and password. With BCRYPT, that hash's own text.
    password_hash: bytes
    hashing: str
    tags: tuple[str, ...]
    limits: dict[str, int] = {}


class VHostRecord(Struct, frozen=True):
    """A virtual host's name, metadata and limits."""

    name: str
    description: str = ""
    tags: tuple[str, ...] = ()
    default_queue_type: str = "classic"
    limits: dict[str, int] = {}
    is_protected: bool = False  # From deletion.
    is_traced: bool = False

    def require_deletable(self) -> None:
        if self.is_protected:
            raise InvalidRequestError(
                f"Refusing to delete virtual host '{self.name}' because it is protected from "
                "deletion"
            )


class Permission(Struct, frozen=True):
    """Patterns for the names that a user may work with."""

    vhost: str
    user: str
    configure: str
    write: str
    read: str


class TopicPermission(Struct, frozen=True):
    """Patterns for the routing keys that a user may publish and bind with."""

    vhost: str
    user: str
    exchange: str
    write: str
    read: str


class PolicyRecord(Struct, frozen=True):
    """A policy or an operator policy: a name pattern and the definition that it applies."""

    vhost: str
    name: str
    pattern: str
    definition: bytes
    apply_to: str = "all"
    priority: int = 0
    is_operator: bool = False


class ConnectionId(Struct, frozen=True):
    """The connection that an exclusive queue belongs to."""

    node: str
    connection: int


ALTERNATE_ARGUMENTS = ("alternate-exchange", "x-alternate-exchange")  # The second is LavinMQ's.


def alternate_of(arguments: Table) -> object:
    return next((arguments[key] for key in ALTERNATE_ARGUMENTS if key in arguments), None)


class ExchangeRecord(Struct, frozen=True):
    """An exchange as it was declared."""

    vhost: str
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: bytes = b""
    group: int = 0  # For a delayed exchange, the Raft group that stores its messages.

    def __str__(self) -> str:
        return describe("exchange", self.name, self.vhost)

    def require_equivalent(self, wanted: "ExchangeRecord") -> None:
        for key in ("type", "durable", "auto_delete", "internal"):
            _require_same(self, key, getattr(wanted, key), getattr(self, key))
        self._require_same_arguments(wanted, ["alternate-exchange"])

    def require_same_extensions(self, wanted: "ExchangeRecord") -> None:
        """Machine version 1 also compares every argument that begins with `x-`."""
        keys = decode_table(self.arguments) | decode_table(wanted.arguments)
        self._require_same_arguments(wanted, [key for key in keys if key.startswith("x-")])

    def _require_same_arguments(self, wanted: "ExchangeRecord", keys: Iterable[str]) -> None:
        received, current = decode_table(wanted.arguments), decode_table(self.arguments)
        for key in keys:
            _require_same(self, key, received.get(key), current.get(key))


def event_exchange(vhost: str) -> ExchangeRecord:
    return ExchangeRecord(vhost, EVENT_EXCHANGE, "topic", internal=True)


def is_implicit(vhost: str, exchange: str) -> bool:
    """Whether a vhost makes this exchange itself, and the first release must not learn of it."""
    return exchange == TRACE_EXCHANGE or (vhost, exchange) == (DEFAULT_VHOST, EVENT_EXCHANGE)


class FormerDeclaration(Struct, frozen=True):
    """The type and arguments that a queue had before it was changed in place."""

    type: str
    arguments: bytes


class QueueRecord(Struct, frozen=True):
    """A queue or stream as it was declared, with the id of its Raft group."""

    vhost: str
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    owner: ConnectionId | None = None
    arguments: bytes = b""
    group: int = 0  # Assigned at creation. A later queue of the same name gets another id.
    former: tuple[FormerDeclaration, ...] = ()  # Newest first. Clients may still declare these.

    def __str__(self) -> str:
        return describe("queue", self.name, self.vhost)

    @property
    def survives_restart(self) -> bool:
        return self.durable and self.owner is None

    def require_access(self, client: ConnectionId | None) -> None:
        if self.owner is not None and self.owner != client:
            raise self._locked()

    def require_equivalent(self, wanted: "QueueRecord", significant: tuple[str, ...]) -> None:
        if self.owner != wanted.owner:
            raise self._locked()
        if self.owner is None:  # An exclusive queue never outlives its connection.
            _require_same(self, "durable", wanted.durable, self.durable)
        _require_same(self, "auto_delete", wanted.auto_delete, self.auto_delete)
        _require_same(self, "x-queue-type", wanted.type, self.type)
        if wanted.arguments != self.arguments:
            received, current = decode_table(wanted.arguments), decode_table(self.arguments)
            for key in significant:
                if key != "x-queue-type":
                    _require_same(self, key, _as_text(received.get(key)), current.get(key))

    def _locked(self) -> BrokerError:
        return QueueLockedError(
            f"cannot obtain exclusive access to locked {self}. It could be originally declared "
            "on another connection or the exclusive property value does not match that of the "
            "original declaration.",
        )


# A catalog may hold 100,000 destinations and bindings, so both classes cache their hash and are not
# tracked by the garbage collector.
class Destination(Struct, frozen=True, order=True, array_like=True, cache_hash=True, gc=False):
    """The queue or exchange to which a binding leads."""

    is_queue: bool
    name: str


class Binding(Struct, frozen=True, cache_hash=True, gc=False):
    """A rule that routes matching messages from an exchange to a destination."""

    vhost: str
    source: str
    destination: Destination
    key: str
    arguments: bytes = b""

    @property
    def table(self) -> Table:
        return decode_table(self.arguments) if self.arguments else {}


def describe(kind: str, name: str, vhost: str) -> str:
    return f"{kind} '{name}' in vhost '{vhost}'"


def not_found(kind: str, name: str, vhost: str) -> BrokerError:
    return NotFoundError(f"no {describe(kind, name, vhost)}")


def _require_same(subject: object, key: str, received: object, current: object) -> None:
    if received != current:
        raise InvalidRequestError(
            f"inequivalent arg '{key}' for {subject}: "
            f"received {_shown(received)} but current is {_shown(current)}",
        )


def _as_text(value: object) -> object:
    return to_text(value) if isinstance(value, bytes) else value


def _shown(value: object) -> str:
    if value is None:
        return "none"
    return f"'{str(value).lower() if isinstance(value, bool) else value}'"
