"""The commands that change the catalog. Their names and fields are part of the on-disk format."""

from msgspec import Struct

from broker.catalog.records import Binding, ExchangeRecord, Owner, QueueRecord, UserRecord


class Bootstrap(Struct, tag=True):
    """Gives a new cluster its first vhost and user. Only the first one counts."""

    administrator: UserRecord


class DeclareExchange(Struct, tag=True):
    exchange: ExchangeRecord


class DeleteExchange(Struct, tag=True):
    vhost: str
    name: str
    if_unused: bool


class Siting(Struct):
    """Where a new queue's replicas should go, as the declaring node sees things."""

    kind: str
    voters: int
    reachable: list[str]
    first: str | None


class CreateQueue(Struct, tag=True):
    """Does nothing if the name is taken: the declarer then compares the two."""

    queue: QueueRecord
    siting: Siting


class DeleteQueue(Struct, tag=True):
    """By group, so that a late deletion cannot hit a newer queue of the same name."""

    group: int


class DeleteOwnedQueues(Struct, tag=True):
    owner: Owner


class Bind(Struct, tag=True):
    binding: Binding


class Unbind(Struct, tag=True):
    binding: Binding


Change = (
    Bootstrap
    | DeclareExchange
    | DeleteExchange
    | CreateQueue
    | DeleteQueue
    | DeleteOwnedQueues
    | Bind
    | Unbind
)


class Result(Struct):
    changed: bool = False
    error: tuple[int, str] | None = None  # An AMQP reply code, and the cause.
