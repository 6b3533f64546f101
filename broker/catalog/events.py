"""Describes changes of the catalog as events, for the audit log and the event exchange.

Each event lists its details one by one, so no password hash or parameter's value can get in.
Every replica stores these events, so a release may not change those of an existing change.
"""

import re
from collections.abc import Iterator
from typing import Any, Protocol

from msgspec.structs import asdict, astuple, replace

from broker.catalog import bridges, changes
from broker.catalog.audit_log import Event, Section
from broker.catalog.records import Binding, ExchangeRecord, QueueRecord, UserRecord, VHostRecord
from broker.catalog.vhost import Removed, VHost
from broker.formats.tables import decode_table, to_json
from broker.model.actor import CLUSTER, Actor

LARGEST_TABLE_BYTES = 8 << 10

_ParameterChange = (
    bridges.PutBridgeParameter | bridges.DeleteBridgeParameter | bridges.SetBridgeStopped
)


class CatalogContents(Protocol):
    """The records with which a change is compared."""

    is_bootstrapped: bool
    users: dict[str, UserRecord]
    vhosts: dict[str, VHost]
    queues: dict[int, QueueRecord]
    parameters: dict[str, bytes]
    bridges: bridges.Bridges

    def owner_of(self, group: int) -> object: ...


def events_of(now: CatalogContents, change: changes.SingleChange, actor: Actor) -> list[Event]:
    """What a change that is about to be made will do, unless it is refused.

    A change that sets what is already set does nothing. `removal_event` describes the queues,
    exchanges and bindings that it removes.
    """
    match change:
        case changes.Bootstrap(user):
            return [] if now.is_bootstrapped else [*_user_events(None, user)]
        case changes.PutUser(user):
            return [*_user_events(now.users.get(user.name), user)]
        case changes.DeleteUser(name):
            return _if(name in now.users, "user.deleted", name=name)
        case changes.PutVHost(record):
            return [*_vhost_events(now.vhosts.get(record.name), record)]
        case changes.DeleteVHost(name):
            return _if(name in now.vhosts, "vhost.deleted", name=name)
        case changes.SetLimit():
            return _limit_events(now, change)
        case changes.SetParameter(name, json):
            key = "parameter.cleared" if json is None else "parameter.set"
            return _if(now.parameters.get(name) != json, key, component="global", name=name)
        case _ if isinstance(change, _ParameterChange):
            return [*_bridge_events(now.bridges, change)]
        case changes.DeleteQueue() | changes.DeleteOwnedQueues():
            return []
        case changes.DeclareMqttStore() | changes.UpdateMqttRoutes():
            return []
        case changes.DeleteExchange() | changes.Unbind():
            return []
    events = _events_in_vhost(now, change)
    return _other_events(now, change, actor) if events is None else events


def _events_in_vhost(now: CatalogContents, change: changes.SingleChange) -> list[Event] | None:
    """None for a kind of change that is not described here."""
    vhost = now.vhosts.get(_subject_of(now, change).get("vhost", ""))
    if vhost is None:
        return None
    match change:
        case changes.CreateQueue(queue):
            return [] if queue.name in vhost.queues else [_queue_created(queue)]
        case changes.AlterQueue(before, after):
            return [] if vhost.queues.get(after.name) == after else [_queue_altered(before, after)]
        case changes.ForceQueue(_, _, node):
            name = _subject_of(now, change)["name"]
            return [
                Event("queue.forced_online", {"vhost": vhost.name, "name": name, "survivor": node})
            ]
        case changes.DeclareExchange(exchange):
            return [] if exchange.name in vhost.exchanges else [_exchange_created(exchange)]
        case changes.Bind(binding):
            source = vhost.exchanges.get(binding.source)
            is_known = source is not None and binding in source.bindings
            return [] if is_known else [_binding_event("binding.created", vhost, binding)]
        case changes.PutPermission(rights):
            is_new = vhost.permissions.get(rights.user) != rights
            return _if(is_new, "permission.created", **asdict(rights))
        case changes.DeletePermission(_, user):
            return _if(user in vhost.permissions, "permission.deleted", **asdict(change))
        case changes.PutTopicPermission(topic):
            is_new = vhost.topic_permissions.get((topic.user, topic.exchange)) != topic
            return _if(is_new, "topic.permission.created", **asdict(topic))
        case changes.DeleteTopicPermissions(_, user, name):
            exists = any(
                key[0] == user and name in (None, key[1]) for key in vhost.topic_permissions
            )
            return _if(exists, "topic.permission.deleted", **asdict(change))
        case changes.PutPolicy() | changes.DeletePolicy():
            return _policy_events(vhost, change)
    return None


def _other_events(now: CatalogContents, change: changes.SingleChange, actor: Actor) -> list[Event]:
    """Name any further kind of change by its tag and its subject, if a user asked for it."""
    words = re.findall("[A-Z]+[a-z0-9]*", str(change.__struct_config__.tag))
    return _if(actor != CLUSTER, ".".join(words).lower(), **_subject_of(now, change))


def _subject_of(now: CatalogContents, change: changes.SingleChange) -> dict[str, str]:
    """The names that a change has itself, in its first field, or in the queue of its group."""
    holders = now.owner_of(getattr(change, "group", 0)), *astuple(change)[:1], change
    return {
        key: name
        for holder in holders
        for key in ("vhost", "component", "name")
        if isinstance(name := getattr(holder, key, None), str)
    }


def _if(has_effect: bool, key: str, /, **details: Any) -> list[Event]:
    return [Event(key, details)] if has_effect else []


def _table(encoded: bytes) -> object:
    if len(encoded) > LARGEST_TABLE_BYTES:
        return f"omitted: a table of {len(encoded)} bytes"
    return to_json(decode_table(encoded)) if encoded else {}


# Users, vhosts and policies


def _user_events(former: UserRecord | None, user: UserRecord) -> Iterator[Event]:
    if former is None:
        yield Event("user.created", {"name": user.name})
    elif former.password_hash != user.password_hash:
        key = "user.password.changed" if user.password_hash else "user.password.cleared"
        yield Event(key, {"name": user.name})
    if user.tags != (former.tags if former else ()):
        yield Event("user.tags.set", {"name": user.name, "tags": user.tags})


def _vhost_events(former: VHost | None, record: VHostRecord) -> Iterator[Event]:
    if former and former.record == replace(record, limits=former.record.limits):
        return
    details = {
        "name": record.name,
        "description": record.description,
        "tags": record.tags,
        "default_queue_type": record.default_queue_type,
        "protected_from_deletion": record.is_protected,
        "tracing": record.is_traced,
    }
    yield Event("vhost.updated" if former else "vhost.created", details)
    if former and former.record.tags != record.tags:
        yield Event("vhost.tags.set", {"name": record.name, "tags": record.tags})


def _limit_events(now: CatalogContents, change: changes.SetLimit) -> list[Event]:
    holder: UserRecord | VHostRecord | None
    if change.holder == "user":
        holder, details = now.users.get(change.name), {"name": change.name, "username": change.name}
    else:
        vhost = now.vhosts.get(change.name)
        holder, details = vhost.record if vhost else None, {"vhost": change.name}
    has_effect = holder is not None and holder.limits.get(change.limit) != change.value
    key = f"{change.holder}.limits.{'cleared' if change.value is None else 'set'}"
    return _if(has_effect, key, **{"name": "limits", **details, change.limit: change.value})


def _policy_events(vhost: VHost, change: changes.PutPolicy | changes.DeletePolicy) -> list[Event]:
    if isinstance(change, changes.DeletePolicy):
        key = "operator.policy.cleared" if change.is_operator else "policy.cleared"
        exists = (change.is_operator, change.name) in vhost.policies
        return _if(exists, key, vhost=vhost.name, name=change.name)
    policy = change.policy
    details = {
        "vhost": vhost.name,
        "name": policy.name,
        "pattern": policy.pattern,
        "definition": _table(policy.definition),
        "priority": policy.priority,
        "apply-to": policy.apply_to,
        "operator": policy.is_operator,
    }
    is_new = vhost.policies.get((policy.is_operator, policy.name)) != policy
    return _if(is_new, "policy.set", **details)


def _bridge_events(now: bridges.Bridges, change: _ParameterChange) -> Iterator[Event]:
    former = now.find(change.vhost, change.component, change.name)
    details = {"vhost": change.vhost, "component": change.component, "name": change.name}
    if isinstance(change, bridges.DeleteBridgeParameter):
        if former and change.only_if in (None, former):
            yield Event("parameter.cleared", details)
        return
    if isinstance(change, bridges.PutBridgeParameter) and (former and former.json) != change.json:
        yield Event("parameter.set", details)
    if change.is_stopped not in (None, bool(former and former.is_stopped)):
        yield Event("parameter.stopped" if change.is_stopped else "parameter.started", details)


# Queues, exchanges and bindings


def _is_temporary(record: QueueRecord | ExchangeRecord | None) -> bool:
    """Whether it ends by itself. None stands for one that has just done so."""
    if record is None or record.auto_delete or not record.durable:
        return True
    if isinstance(record, ExchangeRecord):
        return False
    may_expire = b"x-expires" in record.arguments  # This spares most queues the decoding.
    return bool(record.owner) or (may_expire and "x-expires" in decode_table(record.arguments))


def event_about(record: QueueRecord | ExchangeRecord, key: str, /, **details: Any) -> Event:
    section = Section.TEMPORARY if _is_temporary(record) else Section.TOPOLOGY
    return Event(key, {"vhost": record.vhost, "name": record.name, **details}, section)


def _as_declared(record: QueueRecord | ExchangeRecord) -> dict[str, Any]:
    flags = {"durable": record.durable, "auto_delete": record.auto_delete}
    return {"type": record.type, **flags, "arguments": _table(record.arguments)}


def _queue_created(queue: QueueRecord) -> Event:
    return event_about(queue, "queue.created", **_as_declared(queue), exclusive=bool(queue.owner))


def _queue_altered(before: QueueRecord, after: QueueRecord) -> Event:
    """An operator did this, so it is not summarised even if the queue is temporary."""
    details = {
        "vhost": after.vhost,
        "name": after.name,
        "type": after.type,
        "arguments": _table(after.arguments),
        "former_type": before.type,
        "former_arguments": _table(before.arguments),
    }
    return Event("queue.altered", details, Section.TOPOLOGY)


def _exchange_created(exchange: ExchangeRecord) -> Event:
    details = {**_as_declared(exchange), "internal": exchange.internal}
    return event_about(exchange, "exchange.created", **details)


def _binding_event(key: str, vhost: VHost | None, binding: Binding) -> Event:
    def exchange(name: str) -> ExchangeRecord | None:
        return vhost.exchanges[name].record if vhost and name in vhost.exchanges else None

    is_queue, name = binding.destination.is_queue, binding.destination.name
    destination = vhost.queues.get(name) if vhost and is_queue else exchange(name)
    details = {
        "vhost": binding.vhost,
        "source_name": binding.source,
        "source_kind": "exchange",
        "destination_name": name,
        "destination_kind": "queue" if is_queue else "exchange",
        "routing_key": binding.key,
        "arguments": _table(binding.arguments),
    }
    is_temporary = _is_temporary(exchange(binding.source)) or _is_temporary(destination)
    return Event(key, details, Section.TEMPORARY if is_temporary else Section.TOPOLOGY)


def removal_event(now: CatalogContents, record: Removed) -> Event:
    if isinstance(record, Binding):
        return _binding_event("binding.deleted", now.vhosts.get(record.vhost), record)
    key = "queue.deleted" if isinstance(record, QueueRecord) else "exchange.deleted"
    return event_about(record, key, type=record.type)


def audited_removals(change: changes.SingleChange, removed: list[Removed]) -> list[Removed]:
    """Leave out what goes without saying: a vhost's contents, and a deleted queue's bindings."""
    if isinstance(change, changes.DeleteVHost):
        return []
    unbound = change.binding if isinstance(change, changes.Unbind) else None
    return [each for each in removed if not isinstance(each, Binding) or each == unbound]
