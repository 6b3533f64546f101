"""The spec of each kind of manifest, and the entries of a definitions file that it stands for."""

from collections.abc import Callable, Iterator
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Struct

from broker.cli.api import Json
from broker.cli.manifests.logins import login_of
from broker.cli.manifests.objects import (
    Manifest,
    ManifestError,
    ManifestIndex,
    MissingUserError,
)

API_GROUP = "rabbitmq.com"
DEFAULT_PARTITIONS, MAX_PARTITIONS = 3, 1000

Name = Annotated[str, Meta(min_length=1)]
Entries = Iterator[tuple[str, Json]]  # Each with its section.


class Surroundings(NamedTuple):
    """What a spec may need besides its own fields."""

    manifest: Manifest
    others: ManifestIndex
    warn: Callable[[str], None]


class ManifestSpec(Struct, rename="camel", kw_only=True):
    """The base of all manifest specs. It converts a spec to entries of a definitions file."""

    section: ClassVar[str]

    def entries(self, around: Surroundings) -> Entries:
        yield self.section, self.entry()

    def entry(self) -> Json:
        return msgspec.structs.asdict(self)


class Reference(Struct, forbid_unknown_fields=True):
    """The name of another manifest in the same namespace."""

    name: Name


def _limits(limits: dict[str, int | None]) -> Json:
    return {f"max-{key}": number for key, number in limits.items() if number is not None}


class Vhost(ManifestSpec, kw_only=True):
    """The spec of a Vhost manifest."""

    name: Name
    tags: list[str] | None = None
    default_queue_type: str | None = None
    tracing: bool | None = None
    limits: dict[str, int | None] = {}

    def entries(self, around: Surroundings) -> Entries:
        yield "vhosts", self.entry() | {"limits": _limits(self.limits)}


class User(ManifestSpec, kw_only=True):
    """The spec of a User manifest."""

    tags: list[str] = []
    import_credentials_secret: Reference | None = None
    limits: dict[str, int | None] = {}

    def entries(self, around: Surroundings) -> Entries:
        login = login_of(around.manifest, around.others)
        if login.keys() == {"name"}:
            around.warn("its Secret has no password, so a new user needs change_password")
        yield "users", login | {"tags": self.tags, "limits": _limits(self.limits)}


class VhostScopedSpec(ManifestSpec, kw_only=True):
    """The base of the specs whose resource belongs to a vhost."""

    vhost: str = ""


class Exchange(VhostScopedSpec, kw_only=True):
    """The spec of an Exchange manifest."""

    section = "exchanges"
    name: Name
    type: str = "direct"
    durable: bool = False
    auto_delete: bool = False
    arguments: Json = {}


class Queue(VhostScopedSpec, kw_only=True):
    """The spec of a Queue manifest."""

    section = "queues"
    name: Name
    type: str = ""
    durable: bool | None = None
    auto_delete: bool = False
    arguments: Json = {}

    def entry(self) -> Json:
        kind = self.arguments.get("x-queue-type", self.type)
        if self.type not in ("", kind):
            raise ManifestError("type and the argument x-queue-type differ")
        durable = kind in ("quorum", "stream") if self.durable is None else self.durable
        return super().entry() | {"durable": durable}


class Binding(VhostScopedSpec, kw_only=True):
    """The spec of a Binding manifest."""

    section = "bindings"
    source: Name
    destination: Name
    destination_type: str
    routing_key: str = ""
    arguments: Json = {}


class Policy(VhostScopedSpec, kw_only=True):
    """The spec of a Policy manifest."""

    section = "policies"
    name: Name
    pattern: str
    definition: Json
    apply_to: str | None = None
    priority: int = 0

    def entry(self) -> Json:
        return {key.replace("_", "-"): value for key, value in super().entry().items()}


class OperatorPolicy(Policy):
    """The spec of an OperatorPolicy manifest, which is imported as a parameter."""

    section = "parameters"

    def entry(self) -> Json:
        place = {"vhost": self.vhost, "component": "operator_policy", "name": self.name}
        return place | {"value": super().entry()}


class Patterns(Struct, forbid_unknown_fields=True):
    """The patterns of a permission. One that is left out grants nothing."""

    write: str | None = None
    read: str | None = None

    def entry(self) -> Json:
        return {key: value or "" for key, value in msgspec.structs.asdict(self).items()}


class VhostPatterns(Patterns):
    """The patterns for names in a vhost."""

    configure: str | None = None


class TopicPatterns(Patterns, kw_only=True):
    """The patterns for the routing keys of one exchange."""

    exchange: Name


class GrantSpec(VhostScopedSpec, kw_only=True):
    """The base of the specs that grant something to a user, given by name or by reference."""

    user: str = ""
    user_reference: Reference | None = None
    permissions: Patterns

    def entries(self, around: Surroundings) -> Entries:
        holder = {"vhost": self.vhost, "user": self._user_name(around)}
        yield self.section, holder | self.permissions.entry()

    def _user_name(self, around: Surroundings) -> object:
        if bool(self.user) == bool(self.user_reference):
            raise ManifestError("spec needs either user or userReference")
        if self.user_reference is None:
            return self.user
        name = self.user_reference.name
        if (user := around.others.find(around.manifest, API_GROUP, "User", name)) is None:
            raise MissingUserError(f"its User {name!r} is not in these files")
        try:
            return login_of(user, around.others)["name"]
        except MissingUserError:
            raise MissingUserError(f"its User {name!r} is skipped") from None


class Permission(GrantSpec, kw_only=True):
    """The spec of a Permission manifest."""

    section = "permissions"
    permissions: VhostPatterns


class TopicPermission(GrantSpec, kw_only=True):
    """The spec of a TopicPermission manifest."""

    section = "topic_permissions"
    permissions: TopicPatterns


class SuperStream(VhostScopedSpec, kw_only=True):
    """The spec of a SuperStream manifest: an exchange, and a bound stream for each key."""

    name: Name
    partitions: Annotated[int, Meta(ge=1, le=MAX_PARTITIONS)] | None = None
    routing_keys: Annotated[list[str], Meta(max_length=MAX_PARTITIONS)] = []

    def entries(self, around: Surroundings) -> Entries:
        keys = self.routing_keys or list(map(str, range(self.partitions or DEFAULT_PARTITIONS)))
        if len(set(keys)) != (self.partitions or len(keys)) or len(set(keys)) < len(keys):
            raise ManifestError("routingKeys needs one key for each partition, all different")
        if (name := around.manifest.name or self.name) != self.name:
            around.warn(f"as with the operator, its name is {name!r} and not {self.name!r}")
        durable = {"vhost": self.vhost, "durable": True}
        marker = {"x-super-stream": True}
        yield "exchanges", durable | {"name": name, "type": "direct", "arguments": marker}
        for order, key in enumerate(keys):
            stream, arguments = f"{name}-{key}", {"x-stream-partition-order": order}
            yield "queues", durable | {"name": stream, "type": "stream"}
            ends = {"source": name, "destination": stream, "destination_type": "queue"}
            yield (
                "bindings",
                {"vhost": self.vhost, **ends, "routing_key": key, "arguments": arguments},
            )
