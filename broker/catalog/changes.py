"""The commands that change the catalog. Their names and fields are part of the on-disk format."""

from typing import Literal

from msgspec import Struct

from broker.catalog.records import (
    Binding,
    ConnectionId,
    ExchangeRecord,
    Permission,
    PolicyRecord,
    QueueRecord,
    TopicPermission,
    UserRecord,
    VHostRecord,
)


class Bootstrap(Struct, tag="Bootstrap"):
    """Gives a new cluster its first vhost and user. Only the first one counts."""

    administrator: UserRecord


class DeleteExchange(Struct, tag="DeleteExchange"):
    vhost: str
    name: str
    if_unused: bool


class PlacementRequest(Struct):
    """Where a new queue's replicas should go, as the declaring node sees things."""

    kind: str
    voters: int
    reachable: list[str]
    first: str | None


class DeclareExchange(Struct, tag="DeclareExchange"):
    exchange: ExchangeRecord
    siting: PlacementRequest | None = (
        None  # Of the group in which a delayed exchange keeps its messages.
    )


class CreateQueue(Struct, tag="CreateQueue"):
    """Does nothing if the name is taken: the declarer then compares the two."""

    queue: QueueRecord
    siting: PlacementRequest


class DeleteQueue(Struct, tag="DeleteQueue"):
    """By group, so that a late deletion cannot hit a newer queue of the same name."""

    group: int


class DeleteOwnedQueues(Struct, tag="DeleteOwnedQueues"):
    owner: ConnectionId


class Bind(Struct, tag="Bind"):
    binding: Binding


class Unbind(Struct, tag="Unbind"):
    binding: Binding


class PutVHost(Struct, tag="PutVHost"):
    """A virtual host that exists keeps its limits and its contents."""

    vhost: VHostRecord


class DeleteVHost(Struct, tag="DeleteVHost"):
    name: str


class PutUser(Struct, tag="PutUser"):
    """A user who exists keeps their limits and permissions."""

    user: UserRecord


class DeleteUser(Struct, tag="DeleteUser"):
    name: str


LimitScope = Literal["vhost", "user"]


class SetLimit(Struct, tag="SetLimit"):
    holder: LimitScope
    name: str
    limit: str
    value: int | None


class PutPermission(Struct, tag="PutPermission"):
    permission: Permission


class DeletePermission(Struct, tag="DeletePermission"):
    vhost: str
    user: str


class PutTopicPermission(Struct, tag="PutTopicPermission"):
    permission: TopicPermission


class DeleteTopicPermissions(Struct, tag="DeleteTopicPermissions"):
    vhost: str
    user: str
    exchange: str | None  # None for all of them.


class PutPolicy(Struct, tag="PutPolicy"):
    policy: PolicyRecord


class DeletePolicy(Struct, tag="DeletePolicy"):
    vhost: str
    name: str
    is_operator: bool


class SetParameter(Struct, tag="SetParameter"):
    """A global parameter, such as the cluster's name."""

    name: str
    json: bytes | None  # None deletes it.


AccessChange = (
    PutUser
    | DeleteUser
    | PutPermission
    | DeletePermission
    | PutTopicPermission
    | DeleteTopicPermissions
)
SingleChange = (
    Bootstrap
    | DeclareExchange
    | DeleteExchange
    | CreateQueue
    | DeleteQueue
    | DeleteOwnedQueues
    | Bind
    | Unbind
    | PutVHost
    | DeleteVHost
    | SetLimit
    | PutPolicy
    | DeletePolicy
    | SetParameter
    | AccessChange
)


class Batch(Struct, tag="Batch"):
    """Several changes in one entry. One that is refused ends it, and those before it stand."""

    changes: list[SingleChange]


Change = SingleChange | Batch
