"""The JSON forms of things, in requests and in definitions files, and the records they mean."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from broker.auth.passwords import ALGORITHMS, HASHING, PasswordHasher, decode_hash, encode_hash
from broker.catalog import changes
from broker.catalog.patterns import Pattern
from broker.catalog.policy_keys import APPLY_TO, check_definition
from broker.catalog.records import (
    Binding,
    Destination,
    ExchangeRecord,
    Permission,
    PolicyRecord,
    TopicPermission,
    UserRecord,
    VHostRecord,
)
from broker.core.topology import QueueDeclaration
from broker.formats.tables import Table, canonical, decode_table, from_json, to_json
from broker.http.calls import Json, bad_request, checked_name
from broker.model.option_values import MAX_INTEGER
from broker.model.queue_options import QUEUE_TYPES
from broker.routing import DELAYED_TYPE

LIMITS = {"vhost": ("max-connections", "max-queues"), "user": ("max-connections", "max-channels")}
UNSET = (None, "", "undefined")  # RabbitMQ's exports have all three.

Tags = str | list[str] | None
Integer = Annotated[int, Meta(ge=-MAX_INTEGER - 1, le=MAX_INTEGER)]


def _tags(tags: Tags) -> tuple[str, ...]:
    listed = tags.split(",") if isinstance(tags, str) else tags or ()
    return tuple(checked_name("tag", tag.strip()) for tag in listed if tag.strip())


def settings_from_json(given: object) -> Table:
    """Some tools write every number with a point, as in 5.0."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in from_json(given).items()
    }


def table_json(table: bytes) -> Json:
    return to_json(decode_table(table)) if table else {}


class VHostSettings(Struct):
    """A virtual host's settings, as they appear at the top or under `metadata`."""

    description: str | None = None
    tags: Tags = None
    default_queue_type: str | None = None
    protected_from_deletion: bool | None = None


class VHostBody(VHostSettings):
    """A virtual host to create or change."""

    metadata: VHostSettings | None = None
    tracing: bool | None = None
    defaultqueuetype: str | None = None  # As older tools spell it.

    def record(self, current: VHostRecord) -> VHostRecord:
        """What is left out stays as it is."""
        given = [asdict(each) for each in (self.metadata, self) if each]
        new = {key: value for each in given for key, value in each.items() if value is not None}
        kinds = *(each["default_queue_type"] for each in reversed(given)), self.defaultqueuetype
        kind = next((each for each in kinds if each not in UNSET), current.default_queue_type)
        kind = kind.removeprefix("rabbit_").removesuffix("_queue")  # RabbitMQ's module for it.
        if kind not in QUEUE_TYPES:
            raise bad_request(f"default_queue_type must be one of {', '.join(QUEUE_TYPES)}")
        return VHostRecord(
            current.name,
            new.get("description", current.description),
            _tags(new["tags"]) if "tags" in new else current.tags,
            kind,
            is_protected=new.get("protected_from_deletion", current.is_protected),
            is_traced=new.get("tracing", current.is_traced),
        )


def vhost_json(record: VHostRecord) -> Json:
    settings = {
        "description": record.description,
        "tags": record.tags,
        "default_queue_type": record.default_queue_type,
        "protected_from_deletion": record.is_protected,
    }
    return {"name": record.name, **settings, "metadata": settings}


class UserBody(Struct):
    """A user to create or change."""

    password: str | None = None
    password_hash: str | None = None
    hashing_algorithm: str | None = None
    tags: Tags = None
    administrator: bool | None = None  # What RabbitMQ 2 had in place of tags.
    limits: dict[str, Integer] | list[tuple[str, Integer]] | None = None
    permissions: "dict[str, PermissionBody] | None" = None  # By vhost, for a new user.

    def changes_for(
        self, name: str, current: UserRecord | None, hasher: PasswordHasher
    ) -> Iterator[changes.SingleChange]:
        """What is left out stays as it is."""
        yield changes.PutUser(self._record(name, current, hasher))
        for limit, value in dict(self.limits or {}).items():
            yield set_limit("user", name, limit, value)
        if current is None:
            for vhost, permission in (self.permissions or {}).items():
                yield changes.PutPermission(permission.record(vhost, name))

    def _record(self, name: str, current: UserRecord | None, hasher: PasswordHasher) -> UserRecord:
        if self.tags is None and self.administrator is not None:
            tags = _tags("administrator" if self.administrator else "")
        else:
            tags = current.tags if current and self.tags is None else _tags(self.tags)
        if self.password and self.password_hash:
            raise bad_request("give either password or password_hash, not both")
        if self.password:
            return hasher.new_user(name, self.password, tags)
        if self.password_hash:
            return UserRecord(name, *decode_hash(self.password_hash, self.hashing_algorithm), tags)
        # To clear a password, some tools leave the hash out and name only its algorithm.
        is_cleared = "" in (self.password, self.password_hash) or self.hashing_algorithm
        if current is None or is_cleared:
            return UserRecord(name, b"", HASHING, tags)  # No password is right.
        return UserRecord(name, current.password_hash, current.hashing, tags)


def user_json(user: UserRecord) -> Json:
    return {
        "name": user.name,
        "password_hash": encode_hash(user),
        "hashing_algorithm": ALGORITHMS[user.hashing],
        "tags": user.tags,
        "limits": user.limits,
    }


class LimitBody(Struct):
    """The value of one limit."""

    value: Integer | None


def set_limit(
    holder: changes.LimitScope, name: str, limit: str, value: int | None
) -> changes.SetLimit:
    """A value below zero means no limit."""
    if limit not in LIMITS[holder]:
        raise bad_request(f"unknown limit '{limit}'; a {holder} has {' and '.join(LIMITS[holder])}")
    return changes.SetLimit(holder, name, limit, None if value is None or value < 0 else value)


class PermissionBody(Struct):
    """A user's three patterns in a virtual host."""

    configure: str
    write: str
    read: str

    def record(self, vhost: str, user: str) -> Permission:
        patterns = (Pattern(text).text for text in (self.configure, self.write, self.read))
        return Permission(vhost, user, *patterns)


class TopicPermissionBody(Struct):
    """A user's patterns for the routing keys of one topic exchange."""

    exchange: str
    write: str
    read: str

    def record(self, vhost: str, user: str) -> TopicPermission:
        patterns = (Pattern(text).text for text in (self.write, self.read))
        return TopicPermission(vhost, user, checked_name("exchange", self.exchange), *patterns)


class PolicyBody(Struct):
    """A policy or an operator policy."""

    pattern: str
    definition: Any
    priority: Integer | None = None
    apply_to: str | None = field(default=None, name="apply-to")

    def record(self, vhost: str, name: str, is_operator: bool) -> PolicyRecord:
        apply_to = self.apply_to or ("queues" if is_operator else "all")
        allowed = [kind for kind in APPLY_TO if not is_operator or kind != "exchanges"]
        if apply_to not in allowed:
            raise bad_request(f"apply-to must be one of {', '.join(allowed)}, not {apply_to!r:.80}")
        definition = settings_from_json(self.definition)
        check_definition(definition, is_operator)
        pattern, priority = Pattern(self.pattern).text, self.priority or 0
        return PolicyRecord(
            vhost, name, pattern, canonical(definition), apply_to, priority, is_operator
        )


def policy_terms_json(policy: PolicyRecord) -> Json:
    return {
        "pattern": policy.pattern,
        "apply-to": policy.apply_to,
        "definition": table_json(policy.definition),
        "priority": policy.priority,
    }


def policy_json(policy: PolicyRecord) -> Json:
    return {"vhost": policy.vhost, "name": policy.name, **policy_terms_json(policy)}


class ExchangeBody(Struct):
    """An exchange to declare."""

    type: str = "direct"
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: Any = None

    def record(self, vhost: str, name: str) -> ExchangeRecord:
        flags = self.durable, self.auto_delete, self.internal
        kind = DELAYED_TYPE if self.type == "x-delayed-exchange" else self.type  # From LavinMQ.
        return ExchangeRecord(vhost, name, kind, *flags, canonical(from_json(self.arguments)))


def exchange_json(record: ExchangeRecord) -> Json:
    return {
        "name": record.name,
        "vhost": record.vhost,
        "type": record.type,
        "durable": record.durable,
        "auto_delete": record.auto_delete,
        "internal": record.internal,
        "arguments": table_json(record.arguments),
    }


class QueueBody(Struct):
    """A queue to declare."""

    durable: bool = True
    auto_delete: bool = False
    arguments: Any = None
    type: str | None = None

    def declaration(self, vhost: str, name: str, node: str | None = None) -> QueueDeclaration:
        arguments = settings_from_json(self.arguments)
        if arguments.get("x-queue-type") in UNSET:
            arguments.pop("x-queue-type", None)
            if self.type not in UNSET:
                arguments["x-queue-type"] = self.type
        flags = self.durable, self.auto_delete
        return QueueDeclaration(vhost, name, *flags, None, arguments, node=node)


class BindingBody(Struct):
    """A binding's routing key and arguments."""

    routing_key: str = ""
    arguments: Any = None

    def record(self, vhost: str, source: str, destination: Destination) -> Binding:
        key = checked_name("routing key", self.routing_key)
        return Binding(vhost, source, destination, key, canonical(from_json(self.arguments)))


def binding_json(binding: Binding) -> Json:
    return {
        "source": binding.source,
        "vhost": binding.vhost,
        "destination": binding.destination.name,
        "destination_type": "queue" if binding.destination.is_queue else "exchange",
        "routing_key": binding.key,
        "arguments": table_json(binding.arguments),
    }
