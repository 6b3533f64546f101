"""The commands that change the catalog. Their tags and keys are part of the on-disk format."""

from typing import Literal

from msgspec import Struct, field

from broker.catalog.audit_log import Event
from broker.catalog.bridges import BridgeChange
from broker.catalog.mqtt_routes import FilterUse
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
from broker.model.actor import Actor


class Bootstrap(Struct, tag="Bootstrap"):
    """Creates a new cluster's first vhost and user. Any later `Bootstrap` is ignored."""

    administrator: UserRecord


class DeleteExchange(Struct, tag="DeleteExchange"):
    """Deletes an exchange and its bindings."""

    vhost: str
    name: str
    if_unused: bool


class PlacementRequest(Struct):
    """Says where a new group's replicas should go, based on the declaring node's view."""

    kind: str
    voters: int
    reachable: list[str]
    first: str | None


class DeclareExchange(Struct, tag="DeclareExchange"):
    """Creates an exchange, or checks that the existing one is equivalent."""

    exchange: ExchangeRecord
    # For a delayed exchange: where to place the group that stores its messages.
    placement: PlacementRequest | None = field(default=None, name="siting")


class CreateQueue(Struct, tag="CreateQueue"):
    """Creates a queue and its Raft group.

    If the name is taken it does nothing, and the declaring node compares the two queues.
    """

    queue: QueueRecord
    placement: PlacementRequest = field(name="siting")


class DeleteQueue(Struct, tag="DeleteQueue"):
    """Deletes a queue.

    It names the group, so that a late deletion cannot hit a newer queue of the same name.
    """

    group: int


class AlterQueue(Struct, tag="AlterQueue"):
    """Replaces a queue's type and arguments, unless another change has come first."""

    before: QueueRecord
    after: QueueRecord


class ForceQueue(Struct, tag="ForceQueue"):
    """Gives a queue that has lost its majority a new group, to be copied from one survivor."""

    group: int
    origin: int  # The survivor's group. It differs if an earlier attempt was not completed.
    node: str
    worker_count: int  # Of that node.


class DeleteOwnedQueues(Struct, tag="DeleteOwnedQueues"):
    """Deletes the exclusive queues of one connection."""

    owner: ConnectionId


class Bind(Struct, tag="Bind"):
    """Adds a binding, unless it exists."""

    binding: Binding


class Unbind(Struct, tag="Unbind"):
    """Removes a binding, if it exists."""

    binding: Binding


class PutVHost(Struct, tag="PutVHost"):
    """Creates or updates a virtual host. An existing one keeps its limits and contents."""

    vhost: VHostRecord


class DeleteVHost(Struct, tag="DeleteVHost"):
    """Deletes a virtual host and everything in it."""

    name: str


class PutUser(Struct, tag="PutUser"):
    """Creates or updates a user. An existing user keeps their limits and permissions."""

    user: UserRecord


class DeleteUser(Struct, tag="DeleteUser"):
    """Deletes a user and their permissions."""

    name: str


LimitScope = Literal["vhost", "user"]


class SetLimit(Struct, tag="SetLimit"):
    """Sets one limit of a vhost or a user. A value of None removes the limit."""

    holder: LimitScope
    name: str
    limit: str
    value: int | None


class PutPermission(Struct, tag="PutPermission"):
    """Sets a user's permissions in one vhost."""

    permission: Permission


class DeletePermission(Struct, tag="DeletePermission"):
    """Removes a user's permissions in one vhost."""

    vhost: str
    user: str


class PutTopicPermission(Struct, tag="PutTopicPermission"):
    """Sets a user's topic permissions on one exchange."""

    permission: TopicPermission


class DeleteTopicPermissions(Struct, tag="DeleteTopicPermissions"):
    """Removes a user's topic permissions in one vhost."""

    vhost: str
    user: str
    exchange: str | None  # None for all of them.


class PutPolicy(Struct, tag="PutPolicy"):
    """Creates or replaces a policy or an operator policy."""

    policy: PolicyRecord


class DeletePolicy(Struct, tag="DeletePolicy"):
    """Deletes a policy or an operator policy."""

    vhost: str
    name: str
    is_operator: bool


class SetParameter(Struct, tag="SetParameter"):
    """Sets or deletes a global parameter, such as the cluster's name."""

    name: str
    json: bytes | None  # None deletes it.


class DeclareMqttStore(Struct, tag="DeclareMqttStore"):
    """Creates a vhost's MQTT store and its Raft group, or changes the store's exchange."""

    vhost: str
    exchange: str
    placement: PlacementRequest


class UpdateMqttRoutes(Struct, tag="UpdateMqttRoutes"):
    """Changes which filters of an MQTT store have subscribers, if they are still at `revision`."""

    group: int
    revision: int
    uses: dict[str, FilterUse]
    version: int | None  # The store's version that this completes, unless more is to follow.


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
    | AlterQueue
    | ForceQueue
    | DeleteOwnedQueues
    | Bind
    | Unbind
    | PutVHost
    | DeleteVHost
    | SetLimit
    | PutPolicy
    | DeletePolicy
    | SetParameter
    | DeclareMqttStore
    | UpdateMqttRoutes
    | AccessChange
    | BridgeChange
)


class Batch(Struct, tag="Batch"):
    """Applies several changes in one log entry.

    It stops at the first refused change, and the earlier ones stay applied.
    """

    changes: list[SingleChange]


Change = SingleChange | Batch


class Attributed(Struct, tag="Attributed"):
    """Carries a change together with who asked for it, for the audit log."""

    actor: Actor
    change: Change


class RecordEvents(Struct, tag="RecordEvents"):
    """Adds to the audit log what happened outside the catalog, such as a purge."""

    events: list[tuple[Actor, Event]]


Command = Change | Attributed | RecordEvents
