"""Says, field by field, what a change in a dry run would do."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import asdict

from broker.catalog import bridges, changes, records
from broker.catalog.catalog import Catalog
from broker.http import bodies
from broker.http.calls import Json
from broker.http.queues import declared_json

_IDENTIFYING = ("name", "vhost", "user", "source", "destination", "routing_key", "metadata")
_SECRET = ("password", "uri", "src-uri", "dest-uri")
_EMPTY: tuple[object, ...] = (None, "", (), [], {})


def stored_for(catalog: Catalog, change: changes.SingleChange) -> object:
    """What the catalog holds now in the place that the change writes to, or else None."""
    match change:
        case changes.PutUser(user):
            return catalog.users.get(user.name)
        case changes.PutVHost(record):
            return catalog.vhosts[record.name].record if record.name in catalog.vhosts else None
        case changes.SetLimit(holder, name, limit):
            owner = catalog.user(name) if holder == "user" else catalog.vhost(name).record
            return {"limits": {limit: owner.limits.get(limit)}}
        case changes.PutPermission(permission):
            return catalog.vhost(permission.vhost).permissions.get(permission.user)
        case changes.PutTopicPermission(topic):
            return catalog.vhost(topic.vhost).topic_permissions.get((topic.user, topic.exchange))
        case changes.PutPolicy(policy):
            return catalog.vhost(policy.vhost).policies.get((policy.is_operator, policy.name))
        case changes.SetParameter(name):
            return catalog.parameters.get(name)
        case bridges.PutBridgeParameter(vhost, component, name):
            return catalog.bridges.find(vhost, component, name)
        case changes.CreateQueue(queue) | changes.AlterQueue(queue):
            return catalog.vhost(queue.vhost).queues.get(queue.name)
        case changes.DeclareExchange(exchange):
            found = catalog.vhost(exchange.vhost).exchanges.get(exchange.name)
            return found and found.record
        case changes.Bind(binding):
            found = catalog.vhost(binding.vhost).exchanges.get(binding.source)
            return binding if found and binding in found.bindings else None
    return None


def differences(before: object, after: object) -> Iterator[Json]:
    """Compare two results of `stored_for`. It shows of a secret only that there is one."""
    old, new = _fields(before), _fields(after)
    for field in old | new:
        # Python's equality would take 1 for true.
        if msgspec.json.encode(old.get(field)) == msgspec.json.encode(new.get(field)):
            continue
        if field in _SECRET:
            shown = {"old": old.get(field) and "(hidden)", "new": new.get(field) and "(new)"}
            yield {"field": field, **shown}
        elif before is not None or new[field] not in _EMPTY:
            yield {"field": field, "old": old.get(field), "new": new.get(field)}


def _fields(stored: object) -> Json:
    """The entries of a table such as `arguments` become fields of their own."""
    fields: Json = {}
    for name, value in _described(stored).items():
        if name not in _IDENTIFYING:
            is_table = isinstance(value, dict) and name != "value"
            fields |= {f"{name}.{k}": v for k, v in value.items()} if is_table else {name: value}
    return fields


def _described(stored: object) -> Json:
    match stored:
        case records.UserRecord():
            return {"password": stored.password_hash or None, "tags": stored.tags}
        case records.VHostRecord():
            return bodies.vhost_json(stored) | {"tracing": stored.is_traced}
        case records.Permission() | records.TopicPermission():
            return asdict(stored)
        case records.PolicyRecord():
            return bodies.policy_terms_json(stored)
        case records.QueueRecord():
            return declared_json(stored)
        case records.ExchangeRecord():
            return bodies.exchange_json(stored)
        case records.Binding():
            return bodies.binding_json(stored)
        case bridges.BridgeParameter():
            value = msgspec.json.decode(stored.json)
            keys = value if isinstance(value, dict) else {"value": value}
            return {**keys, "stopped": stored.is_stopped or None}
        case bytes():
            return {"value": msgspec.json.decode(stored)}
        case dict():
            return stored
    return {}
