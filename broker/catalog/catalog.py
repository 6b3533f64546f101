"""Users, virtual hosts and their contents, as a deterministic machine."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Generic, TypeVar, assert_never

from msgspec import Raw, Struct, msgpack
from msgspec.structs import replace

from broker.catalog import changes
from broker.catalog.audit_log import AuditLog, Event, StoredAuditLog
from broker.catalog.bridges import BridgeChange, Bridges, PutBridgeParameter
from broker.catalog.events import audited_removals, events_of, removal_event
from broker.catalog.mqtt_routes import FilterUse, MqttRoutes, MqttStoreRecord
from broker.catalog.records import (
    DEFAULT_VHOST,
    Binding,
    ConnectionId,
    ExchangeRecord,
    Permission,
    PolicyRecord,
    QueueRecord,
    TopicPermission,
    UserRecord,
    VHostRecord,
    is_implicit,
    not_found,
)
from broker.catalog.results import CatalogResult
from broker.catalog.versions import SECOND_VERSION, implicit_end_of
from broker.catalog.vhost import Removed, VHost
from broker.model.actor import CLUSTER, Actor
from broker.model.errors import BrokerError, InvalidRequestError, NotFoundError
from cluster.interface import METADATA_GROUP, Registry
from raft.machine import ApplyContext
from raft.workers import node_of

K = TypeVar("K")
V = TypeVar("V")
B = TypeVar("B")

_decode_change = msgpack.Decoder(changes.Command).decode
_decode_binding = msgpack.Decoder(Binding).decode


class _Stored(Struct, Generic[B], omit_defaults=True):
    """The catalog as it is written to a snapshot. A reader decodes the bindings one by one."""

    is_bootstrapped: bool
    users: list[UserRecord]
    vhosts: list[VHostRecord]
    exchanges: list[ExchangeRecord]
    queues: list[QueueRecord]
    bindings: list[B]
    homes: dict[int, str]
    permissions: list[Permission]
    topic_permissions: list[TopicPermission]
    policies: list[PolicyRecord]
    parameters: dict[str, bytes]
    policy_version: int
    access_version: int
    audit: StoredAuditLog | None = None
    bridges: Bridges | None = None
    mqtt: list[tuple[MqttStoreRecord, dict[str, FilterUse]]] = []


def _put(records: dict[K, V], key: K, record: V) -> bool:
    """Store the record, and return whether its key is new."""
    is_new = key not in records
    records[key] = record
    return is_new


def _create_group(registry: Registry, placement: changes.PlacementRequest, is_durable: bool) -> int:
    return registry.create_group(
        placement.kind, placement.voters, placement.reachable, placement.first, is_durable
    ).id


class Catalog:
    """Holds the users, vhosts and their contents, and applies replicated changes to them."""

    def __init__(self) -> None:
        # Gets the events of each change, their actor, and the worker that proposed it, if any did.
        self.on_events: Callable[[Iterable[Event], Actor, str | None], None] | None = None
        self._clear()

    def _clear(self) -> None:
        self.is_bootstrapped = False
        self.users: dict[str, UserRecord] = {}
        self.vhosts: dict[str, VHost] = {}
        self.traced_vhosts: set[str] = set()
        self.queues: dict[int, QueueRecord] = {}  # By group.
        self.delayed_exchanges: dict[int, ExchangeRecord] = {}  # By group.
        self.mqtt_stores: dict[int, MqttRoutes] = {}  # By group.
        self.parameters: dict[str, bytes] = {}  # As JSON.
        # Grows whenever a policy may have changed, or a queue has been changed in place.
        self.policy_version = 0
        self.access_version = 0  # Grows whenever any user's rights may have changed.
        # By group: the node of each queue that does not survive a restart.
        self._transient_queue_nodes: dict[int, str] = {}
        # The groups of each connection's exclusive queues.
        self._owned_queues: dict[ConnectionId, dict[int, None]] = {}
        # The groups of delayed exchanges that the current change has removed, directly or not.
        self._orphaned_groups: list[int] = []
        self._removed: list[Removed] = []  # What the current change has removed.
        self.audit = AuditLog()
        self.bridges = Bridges()

    def vhost(self, name: str) -> VHost:
        if name not in self.vhosts:
            raise NotFoundError(f"vhost '{name}' not found")
        return self.vhosts[name]

    def user(self, name: str) -> UserRecord:
        if name not in self.users:
            raise NotFoundError(f"user '{name}' not found")
        return self.users[name]

    def groups_owned_by(self, owner: ConnectionId) -> list[int]:
        """The groups of a connection's exclusive queues."""
        return list(self._owned_queues.get(owner, ()))

    def describe_group(self, group: int) -> str:
        """What a Raft group is for, in words for operators."""
        if group == METADATA_GROUP:
            return "the cluster's metadata"
        return str(self.owner_of(group) or f"group {group}")

    def owner_of(self, group: int) -> QueueRecord | ExchangeRecord | MqttStoreRecord | None:
        """What a Raft group stores the messages of."""
        if routes := self.mqtt_stores.get(group):
            return routes.record
        return self.queues.get(group) or self.delayed_exchanges.get(group)

    def names_of_group(self, group: int) -> dict[str, str]:
        """What a Raft group is for, as fields of a log line."""
        if queue := self.queues.get(group):
            return {"vhost": queue.vhost, "queue": queue.name}
        return {"holds": self.describe_group(group)}

    def apply(self, context: ApplyContext, registry: Registry, change: bytes) -> bytes:
        """Apply an encoded change.

        A refused change alters no record, but earlier changes in its batch stay applied.
        """
        try:
            result = CatalogResult(self._run(context, registry, _decode_change(change), CLUSTER))
        except BrokerError as error:
            result = CatalogResult.refusal(error)
        self._delete_orphaned_delay_groups(registry)
        self._removed.clear()
        return msgpack.encode(result)

    def _run(
        self, context: ApplyContext, registry: Registry, command: changes.Command, actor: Actor
    ) -> bool:
        """Make each change of a command, and record in the audit log what it did."""
        node = node_of(context.node)  # Its workers start and end together.
        match command:
            case changes.Attributed():
                return self._run(context, registry, command.change, command.actor)
            case changes.RecordEvents():
                for its_actor, event in command.events:
                    self.audit.add(event, its_actor, node, context.time_ms)
                return True
            case changes.Batch():
                return (
                    sum(self._run(context, registry, each, actor) for each in command.changes) > 0
                )
        if registry.state.version < SECOND_VERSION:
            return self.make(node, registry, command)
        events = events_of(self, command, actor)
        is_changed = self.make(node, registry, command)
        removals = (removal_event(self, each) for each in audited_removals(command, self._removed))
        for event in chain(events, removals):
            self.audit.add(event, actor, node, context.time_ms)
        self._announce(events, actor, context.node)
        return is_changed

    def _announce(self, events: list[Event], actor: Actor, worker: str | None) -> None:
        if self.on_events:
            removals = (removal_event(self, each) for each in self._removed.copy())
            self.on_events(chain(removals, events), actor, worker)
        self._removed.clear()

    def make(self, node: str, registry: Registry, change: changes.SingleChange) -> bool:
        """Make a change that `node` asked for, or raise BrokerError."""
        if isinstance(change, changes.AccessChange):
            self.access_version += 1
            return self._change_access(change)
        if isinstance(change, BridgeChange):
            if isinstance(change, PutBridgeParameter):
                self.vhost(change.vhost)
            return self.bridges.make(node, change)
        match change:
            case changes.Bootstrap(administrator):
                return self._bootstrap(administrator)
            case changes.DeclareExchange(exchange, placement):
                return self._declare_exchange(registry, exchange, placement)
            case changes.DeleteExchange(vhost, name, if_unused):
                return self.vhost(vhost).remove_exchange(name, if_unused)
            case changes.CreateQueue(queue, placement):
                return self._create_queue(node, registry, queue, placement)
            case changes.DeleteQueue(group):
                return self._delete_queue(registry, group)
            case changes.AlterQueue(before, after):
                return self._alter_queue(registry, before, after)
            case changes.ForceQueue():
                return self._force_queue(registry, change)
            case changes.DeleteOwnedQueues(owner):
                owned = self.groups_owned_by(owner)
                return sum(self._delete_queue(registry, group) for group in owned) > 0
            case changes.Bind(binding):
                return self._bind(registry, binding)
            case changes.Unbind(binding):
                return self.vhost(binding.vhost).unbind(binding)
            case changes.PutVHost(record):
                return self._put_vhost(record)
            case changes.DeleteVHost(name):
                return self._delete_vhost(registry, name)
            case changes.DeclareMqttStore():
                return self._declare_mqtt_store(registry, change)
            case changes.UpdateMqttRoutes():
                return self._update_mqtt_routes(change)
            case changes.SetLimit():
                return self._set_limit(change)
            case changes.PutPolicy(policy):
                self.policy_version += 1
                key = policy.is_operator, policy.name
                return _put(self.vhost(policy.vhost).policies, key, policy)
            case changes.DeletePolicy(vhost, name, is_operator):
                self.policy_version += 1
                return self.vhost(vhost).policies.pop((is_operator, name), None) is not None
            case changes.SetParameter(name, json):
                if json is None:
                    return self.parameters.pop(name, None) is not None
                return _put(self.parameters, name, json)
        assert_never(change)

    def _change_access(self, change: changes.AccessChange) -> bool:
        match change:
            case changes.PutUser(user):
                limits = self.users.get(user.name, user).limits
                return _put(self.users, user.name, replace(user, limits=limits))
            case changes.DeleteUser(name):
                for each in self.vhosts.values():
                    each.permissions.pop(name, None)
                    each.remove_topic_permissions(name)
                return self.users.pop(name, None) is not None
            case changes.PutPermission(permission):
                name = self.user(permission.user).name
                return _put(self.vhost(permission.vhost).permissions, name, permission)
            case changes.DeletePermission(vhost, name):
                return self.vhost(vhost).permissions.pop(name, None) is not None
            case changes.PutTopicPermission(topic):
                key = self.user(topic.user).name, topic.exchange
                return _put(self.vhost(topic.vhost).topic_permissions, key, topic)
            case changes.DeleteTopicPermissions(vhost, name, exchange):
                return self.vhost(vhost).remove_topic_permissions(name, exchange)
        assert_never(change)

    def _declare_exchange(
        self, registry: Registry, record: ExchangeRecord, placement: changes.PlacementRequest | None
    ) -> bool:
        vhost = self.vhost(record.vhost)
        # Topic permissions, or a login backend's rules for routing keys, may now apply to it.
        is_new_name = (
            registry.state.version >= SECOND_VERSION and record.name not in vhost.exchanges
        )
        if record.type == "topic" and (vhost.topic_permissions or is_new_name):
            self.access_version += 1
        is_new = vhost.add_exchange(record)
        if not is_new and registry.state.version < SECOND_VERSION:
            vhost.exchange(record.name).record.require_same_extensions(record)
        if is_new and placement:
            record = replace(record, group=_create_group(registry, placement, is_durable=True))
            vhost.exchanges[record.name].record = self.delayed_exchanges[record.group] = record
        return is_new

    def _bind(self, registry: Registry, binding: Binding) -> bool:
        vhost = self.vhost(binding.vhost)
        if registry.state.version < SECOND_VERSION and (name := implicit_end_of(binding)):
            vhost.exchange(binding.source)  # The first release names a missing source first.
            raise not_found("exchange", name, vhost.name)
        return vhost.bind(binding)

    def _delete_orphaned_delay_groups(self, registry: Registry) -> None:
        while self._orphaned_groups:
            del self.delayed_exchanges[group := self._orphaned_groups.pop()]
            registry.delete_group(group)

    def _declare_mqtt_store(self, registry: Registry, change: changes.DeclareMqttStore) -> bool:
        vhost = self.vhost(change.vhost)
        vhost.note_mqtt_change()
        if routes := vhost.mqtt:
            routes.record.exchange = change.exchange
        else:
            group = _create_group(registry, change.placement, is_durable=True)
            self._add_mqtt_store(MqttStoreRecord(vhost.name, change.exchange, group))
        vhost.note_mqtt_change()
        return routes is None

    def _add_mqtt_store(self, record: MqttStoreRecord) -> MqttRoutes:
        routes = MqttRoutes(record)
        self.vhosts[record.vhost].mqtt = self.mqtt_stores[record.group] = routes
        return routes

    def _update_mqtt_routes(self, change: changes.UpdateMqttRoutes) -> bool:
        routes = self.mqtt_stores.get(change.group)
        if routes is None or routes.record.revision != change.revision:
            return False
        routes.update(change.uses)
        routes.record.revision += 1
        routes.record.version = change.version or routes.record.version
        self.vhosts[routes.record.vhost].note_mqtt_change()
        return True

    def _put_vhost(self, record: VHostRecord) -> bool:
        if record.is_traced:
            self.traced_vhosts.add(record.name)
        else:
            self.traced_vhosts.discard(record.name)
        if vhost := self.vhosts.get(record.name):
            vhost.record = replace(record, limits=vhost.record.limits)
            return False
        self.vhosts[record.name] = VHost(record, self._orphaned_groups, self._removed)
        return True

    def _delete_vhost(self, registry: Registry, name: str) -> bool:
        vhost = self.vhosts.get(name)
        if vhost is None:
            return False
        vhost.record.require_deletable()
        del self.vhosts[name]
        self.traced_vhosts.discard(name)
        self.bridges.delete_vhost(name)
        for queue in vhost.queues.values():
            self._forget_queue(registry, queue)
        if vhost.mqtt:
            del self.mqtt_stores[vhost.mqtt.record.group]
            registry.delete_group(vhost.mqtt.record.group)
        self._orphaned_groups += [
            e.record.group for e in vhost.exchanges.values() if e.record.group
        ]
        self.policy_version += 1
        self.access_version += 1
        return True

    def _set_limit(self, change: changes.SetLimit) -> bool:
        def changed(limits: dict[str, int]) -> dict[str, int]:
            merged = {**limits, change.limit: change.value}
            return {name: value for name, value in merged.items() if value is not None}

        if change.holder == "user":
            former = (user := self.user(change.name)).limits
            self.users[user.name] = replace(user, limits=changed(former))
        else:
            former = (vhost := self.vhost(change.name)).record.limits
            vhost.record = replace(vhost.record, limits=changed(former))
        return change.value is not None and change.limit not in former

    def _bootstrap(self, administrator: UserRecord) -> bool:
        if self.is_bootstrapped:
            return False
        self.is_bootstrapped = True
        self.users[administrator.name] = administrator
        self._put_vhost(VHostRecord(DEFAULT_VHOST, "Default virtual host"))
        everything = Permission(DEFAULT_VHOST, administrator.name, ".*", ".*", ".*")
        self.vhosts[DEFAULT_VHOST].permissions[administrator.name] = everything
        return True

    def _create_queue(
        self, node: str, registry: Registry, queue: QueueRecord, placement: changes.PlacementRequest
    ) -> bool:
        if queue.name in self.vhost(queue.vhost).queues:
            return False
        self.vhosts[queue.vhost].require_within_queue_limit(queue.name)
        group = _create_group(registry, placement, queue.survives_restart)
        self._add_queue(replace(queue, group=group))
        if not queue.survives_restart:
            self._transient_queue_nodes[group] = node
        return True

    def _add_queue(self, queue: QueueRecord) -> None:
        self.queues[queue.group] = queue
        self.vhosts[queue.vhost].add_queue(queue)
        if queue.owner:
            self._owned_queues.setdefault(queue.owner, {})[queue.group] = None

    def _alter_queue(self, registry: Registry, before: QueueRecord, after: QueueRecord) -> bool:
        current = self.vhost(before.vhost).queue(before.name)
        if current == after:
            return False
        if current != before:
            raise InvalidRequestError(f"{current} has just been changed by another request")
        self._add_queue(after)
        if after.type != before.type:
            registry.forget_operator_choices(after.group)
        self.policy_version += 1  # Whatever follows a queue's policy also reads its arguments.
        return True

    def _force_queue(self, registry: Registry, change: changes.ForceQueue) -> bool:
        old = registry.groups.get(change.group)
        if not (old and change.origin == (old.origin or old.id) and change.node in registry.nodes):
            raise InvalidRequestError("the queue or its nodes have just changed; look again")
        group = registry.force(old, change.node, change.worker_count)
        if routes := self.mqtt_stores.pop(old.id, None):
            routes.record.group, self.mqtt_stores[group.id] = group.id, routes
        else:
            self._add_queue(replace(self.queues.pop(old.id), group=group.id))
        self.policy_version += 1  # Cached routes must not lead to the old group.
        return True

    def _delete_queue(self, registry: Registry, group: int) -> bool:
        queue = self.queues.get(group)
        if queue is None:
            return False
        self.vhosts[queue.vhost].remove_queue(queue.name)
        self._forget_queue(registry, queue)
        return True

    def _forget_queue(self, registry: Registry, queue: QueueRecord) -> None:
        """Remove all that is known of a queue outside its vhost."""
        del self.queues[queue.group]
        self._removed.append(queue)
        self._transient_queue_nodes.pop(queue.group, None)
        if queue.owner:
            del self._owned_queues[queue.owner][queue.group]
            if not self._owned_queues[queue.owner]:
                del self._owned_queues[queue.owner]
        registry.delete_group(queue.group)

    def dependents(self) -> Iterable[str]:
        return dict.fromkeys([*self._transient_queue_nodes.values(), *self.bridges.nodes.values()])

    def abandon(self, registry: Registry, node: str) -> None:
        self.bridges.abandon(node)
        for group in [group for group, home in self._transient_queue_nodes.items() if home == node]:
            self._delete_queue(registry, group)
        self._delete_orphaned_delay_groups(registry)
        self._announce([], CLUSTER, None)

    def snapshot(self) -> bytes:
        vhosts = self.vhosts.values()
        exchanges = (exchange.record for vhost in vhosts for exchange in vhost.exchanges.values())
        return msgpack.encode(
            _Stored(
                self.is_bootstrapped,
                list(self.users.values()),
                [vhost.record for vhost in vhosts],
                [record for record in exchanges if not is_implicit(record.vhost, record.name)],
                list(self.queues.values()),
                list(chain.from_iterable(vhost.bindings() for vhost in vhosts)),
                self._transient_queue_nodes,
                [each for vhost in vhosts for each in vhost.permissions.values()],
                [each for vhost in vhosts for each in vhost.topic_permissions.values()],
                [each for vhost in vhosts for each in vhost.policies.values()],
                self.parameters,
                self.policy_version,
                self.access_version,
                audit=self.audit.stored(),
                bridges=self.bridges if self.bridges.serials else None,
                mqtt=[(each.record, each.filters.values) for each in self.mqtt_stores.values()],
            )
        )

    def restore(self, state: bytes) -> None:
        for _ in self.restore_in_steps(state):
            pass

    def restore_in_steps(self, state: bytes) -> Iterator[None]:
        """Restore a snapshot, yielding after each record.

        Nothing may read the catalog until the iterator is exhausted.
        """
        stored = msgpack.decode(state, type=_Stored[Raw])
        self._clear()
        self.is_bootstrapped, self._transient_queue_nodes = stored.is_bootstrapped, stored.homes
        self.users = {user.name: user for user in stored.users}
        for record in stored.vhosts:
            self._put_vhost(record)
            yield
        for exchange in stored.exchanges:
            self.vhosts[exchange.vhost].add_exchange(exchange)
            yield
        delayed = sorted((each for each in stored.exchanges if each.group), key=lambda e: e.group)
        self.delayed_exchanges = {exchange.group: exchange for exchange in delayed}
        for queue in stored.queues:
            self._add_queue(queue)
            yield
        for binding in map(_decode_binding, stored.bindings):
            self.vhosts[binding.vhost].bind(binding)
            yield
        for store, uses in stored.mqtt:
            routes = self._add_mqtt_store(store)
            for topic_filter, use in uses.items():
                routes.filters.put(topic_filter, use)
                yield
        for permission in stored.permissions:
            self._change_access(changes.PutPermission(permission))
            yield
        for topic in stored.topic_permissions:
            self._change_access(changes.PutTopicPermission(topic))
            yield
        for policy in stored.policies:
            self.vhosts[policy.vhost].policies[policy.is_operator, policy.name] = policy
        self.parameters, self.audit = stored.parameters, AuditLog(stored.audit)
        self.bridges = stored.bridges or Bridges()
        self.policy_version, self.access_version = stored.policy_version, stored.access_version
