"""Turns a definitions file into changes, each tried first on a copy of the catalog."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from broker.auth.passwords import PasswordHasher, is_salted_hash_of
from broker.bridges.parameters import checked_parameter
from broker.catalog import bridges, changes
from broker.catalog.catalog import Catalog
from broker.catalog.policies import PolicyMatcher
from broker.catalog.records import Destination
from broker.catalog.versions import require_supported
from broker.catalog.vhost import SYSTEM_EXCHANGES
from broker.core.alterations import QueueAlteration
from broker.core.topology import RESERVED_PREFIX, Topology
from broker.http import bodies
from broker.http.calls import (
    ApiError,
    Json,
    bad_request,
    checked_name,
    decode_json,
    describe_unknown_fields,
)
from broker.http.differences import stored_for
from broker.http.parameters import (
    OPERATOR_POLICY,
    VHOST_LIMITS,
    BridgeBody,
    ParameterBody,
    unsupported,
)
from broker.model.errors import BrokerError, InvalidRequestError, QueueLockedError
from broker.pacing import pace, paced
from cluster.interface import MetadataView, Registry

VHOST_SECTIONS = ("policies", "parameters", "exchanges", "queues", "bindings")
# The fields that say what an entry is about, or that follow from its other fields.
IDENTIFYING_FIELDS = ("name", "vhost", "user", "component", "properties_key")
MQTT_TYPES = ("mqtt", "rabbit_mqtt_qos0_queue")  # Of sessions, in LavinMQ and in RabbitMQ.
LAVINMQ_MARKS = ("lavinmq_version", "avalanchemq_version")
LAVINMQ_TAGS = {"policy_maker": "policymaker"}

T = TypeVar("T")
S = TypeVar("S", bound=Struct)
Changes = Iterator[changes.SingleChange]
_Entries: Any = list[msgspec.Raw] | None  # Each is parsed when its turn comes.


class ImportStep(NamedTuple):
    """One change of the catalog, and the entry of the file that it comes from."""

    section: str
    entry: str
    change: changes.SingleChange
    is_new: bool
    before: object  # What the catalog holds in the change's place, before and after it.
    after: object


class SkippedEntry(NamedTuple):
    """An entry of the file that is left out, and why."""

    section: str
    entry: str
    cause: str


class RefusedEntry(Struct):
    """An entry that would make the import fail, and why."""

    section: str
    index: int
    reason: str


class _SkipError(Exception):
    """The entry is not to be imported, and the rest of the file still is."""


class _VHostEntry(bodies.VHostBody):
    """A virtual host, which in a file also has its limits."""

    limits: Any = None


class _BindingEntry(bodies.BindingBody, kw_only=True):
    """A binding, which in a file also names its source and its destination."""

    source: str
    destination: str
    destination_type: Literal["queue", "exchange"]


def _read(entry: object, shape: type[T]) -> T:
    return msgspec.convert(entry, shape, strict=False)


def _name(entry: Json, key: str = "name") -> str:
    name = entry.get(key)
    if not isinstance(name, str) or not name:
        raise bad_request(f"'{key}' is missing, empty or not text")
    return checked_name(key, name)


def _as_object(value: object) -> object:
    """Old exports have a list of pairs where newer ones have an object."""
    return dict(_read(value, list[tuple[str, Any]])) if isinstance(value, list) else value


def _limits(holder: changes.LimitScope, name: str, limits: object) -> Changes:
    for limit, value in _read(_as_object(limits or {}), dict[str, bodies.Integer]).items():
        yield bodies.set_limit(holder, name, limit, value)


def _label(section: str, index: int, entry: object) -> str:
    keys = ("name", "user", "source", "destination", "vhost")
    named = [(key, entry[key]) for key in keys if key in entry] if isinstance(entry, dict) else []
    details = ", ".join(f"{key} {value!r:.80}" for key, value in named)
    return f"{section}[{index}] ({details})" if details else f"{section}[{index}]"


class ImportPlan:
    """Checks every entry of a definitions file, and lists the changes that importing it makes."""

    def __init__(
        self,
        node: str,
        metadata: MetadataView[Catalog],
        topology: Topology,
        hasher: PasswordHasher,
        vhost: str | None,
        is_strict: bool = False,
        alters_queues: bool = False,
    ) -> None:
        """With `vhost`, everything goes into that vhost, and users and vhosts are not imported.

        A queue or exchange that the cluster has with other settings is skipped, as in RabbitMQ.
        If the import `is_strict`, that is an error. If it `alters_queues`, such a queue is changed
        in place.
        """
        self.skipped: list[SkippedEntry] = []
        self._is_strict, self._is_from_lavinmq = is_strict, False
        self._alters_queues = alters_queues
        # The file's queues and exchanges so far, and whether each belongs to the other broker.
        self._listed: dict[tuple[str, Destination], bool] = {}
        self._section = ""  # The one that is being read.
        self._node, self._topology, self._hasher, self._vhost = node, topology, hasher, vhost
        self._catalog, self._policies = Catalog(), PolicyMatcher()
        self._metadata = metadata
        self._registry = Registry(replace(metadata.registry.state, groups={}))
        self._readers: dict[str, Callable[[Json], Changes]] = {  # Each after what it refers to.
            "users": self._user,
            "vhosts": self._vhost_entry,
            "permissions": self._permission,
            "topic_permissions": self._topic_permission,
            "global_parameters": self._global_parameter,
            "policies": self._policy,
            "parameters": self._parameter,
            "exchanges": self._exchange,
            "queues": self._queue,
            "bindings": self._binding,
        }

    async def run(
        self, document: dict[str, msgspec.Raw], refused: list[RefusedEntry] | None = None
    ) -> list[ImportStep]:
        """Raises ApiError, naming the first bad entry, unless `refused` is to collect them all."""
        await self._check_sections(document)
        self._is_from_lavinmq = not document.keys().isdisjoint(LAVINMQ_MARKS)
        async for _ in paced(self._catalog.restore_in_steps(self._metadata.catalog.snapshot())):
            pass
        steps = []
        for section in VHOST_SECTIONS if self._vhost else self._readers:
            await pace()
            self._section = section
            entries = decode_json(document.get(section, b"[]"), _Entries) or []
            async for index, encoded in paced(enumerate(entries)):
                entry = decode_json(encoded, object)
                try:
                    steps += self._try_entry(section, _label(section, index, entry), entry)
                except ApiError as error:
                    if refused is None:
                        raise
                    refused.append(RefusedEntry(section, index, error.reason))
        return steps

    def replicas_of_queues(self) -> Iterator[Json]:
        """How many replicas each of the file's queues would get under the policies of both."""
        nodes = len(self._registry.state.nodes)
        for (vhost, what), is_foreign in self._listed.items():
            record = what.is_queue and self._catalog.vhost(vhost).queues.get(what.name)
            if record and not is_foreign:
                policy = self._policies.applied_to(self._catalog, record).definition
                counts = self._topology.replica_counts_for(record, policy)
                wanted = nodes if counts.everywhere else counts.voters + counts.non_voters
                yield {"vhost": vhost, "name": what.name, "replicas": min(wanted, nodes)}

    async def _check_sections(self, document: dict[str, msgspec.Raw]) -> None:
        async for key, value in paced(document.items()):
            start = bytes(memoryview(value)[:1])
            if key in self._readers:
                if start not in (b"[", b"n"):
                    raise bad_request(f"'{key}' must be a list")
            elif start == b"[" and (hints := get_close_matches(key[:80].lower(), self._readers)):
                raise bad_request(f"unknown section {key!r:.80}; did you mean '{hints[0]}'?")
            if start == b"[" and key not in (VHOST_SECTIONS if self._vhost else self._readers):
                self._topology.ignored.note("definitions", f"section without effect: {key!r:.80}")
        if not document.keys() & self._readers.keys():
            raise bad_request(
                f"these are not definitions: expected any of {', '.join(self._readers)}"
            )

    def _try_entry(self, section: str, label: str, entry: object) -> list[ImportStep]:
        try:
            return [
                self._try_change(section, label, change)
                for change in self._readers[section](_read(entry, dict[str, Any]))
            ]
        except _SkipError as skip:
            self.skipped.append(SkippedEntry(section, label, str(skip)))
            self._topology.ignored.note(f"definitions: {label}", str(skip))
            return []
        except BrokerError as error:
            raise bad_request(f"{label}: {error.detail}") from None
        except (ApiError, msgspec.ValidationError) as error:
            raise bad_request(f"{label}: {error}") from None

    def _try_change(self, section: str, label: str, change: changes.SingleChange) -> ImportStep:
        require_supported(change, self._registry.state.version)
        before = stored_for(self._catalog, change)
        is_new = self._catalog.make(self._node, self._registry, change)
        is_new &= not isinstance(change, changes.AlterQueue)
        return ImportStep(section, label, change, is_new, before, stored_for(self._catalog, change))

    def _body(self, entry: Json, shape: type[S]) -> S:
        if cause := describe_unknown_fields(entry, shape, *IDENTIFYING_FIELDS):
            self._topology.ignored.note(f"definitions: {self._section}", cause)
        return _read(entry, shape)

    def _vhost_of(self, entry: Json) -> str:
        if self._vhost is None and "vhost" not in entry:
            raise bad_request("'vhost' is missing; import one vhost's export into a named vhost")
        return self._catalog.vhost(self._vhost or _name(entry, "vhost")).name

    # One entry of each section

    def _user(self, entry: Json) -> Changes:
        name, body = _name(entry), self._body(entry, bodies.UserBody)
        if self._is_from_lavinmq and isinstance(body.tags, list):
            body.tags = [LAVINMQ_TAGS.get(tag, tag) for tag in body.tags]
        current = self._catalog.users.get(name)
        password = b"" if body.password_hash else (body.password or "").encode()
        if current and password and is_salted_hash_of(current, password):
            body.password = body.hashing_algorithm = None  # A new salt would look like a change.
        return body.changes_for(name, current, self._hasher)

    def _vhost_entry(self, entry: Json) -> Changes:
        name, body = _name(entry), self._body(entry, _VHostEntry)
        current = self._catalog.vhosts[name].record if name in self._catalog.vhosts else None
        defaults = self._topology.vhost_defaults
        yield changes.PutVHost(body.record(current or defaults.record(name)))
        if not current:
            yield from defaults.changes_for(name, self._catalog.users)
        yield from _limits("vhost", name, body.limits)

    def _permission(self, entry: Json) -> Changes:
        body = self._body(entry, bodies.PermissionBody)
        yield changes.PutPermission(body.record(self._vhost_of(entry), _name(entry, "user")))

    def _topic_permission(self, entry: Json) -> Changes:
        body = self._body(entry, bodies.TopicPermissionBody)
        yield changes.PutTopicPermission(body.record(self._vhost_of(entry), _name(entry, "user")))

    def _global_parameter(self, entry: Json) -> Changes:
        if (name := _name(entry)) == "internal_cluster_id":
            raise _SkipError("it is the other cluster's identity")
        yield self._body(entry, ParameterBody).change(name)

    def _policy(self, entry: Json) -> Changes:
        body = self._body(entry, bodies.PolicyBody)
        yield changes.PutPolicy(body.record(self._vhost_of(entry), _name(entry), False))

    def _parameter(self, entry: Json) -> Changes:
        vhost, component = self._vhost_of(entry), _name(entry, "component")
        if component in bridges.COMPONENTS:
            body = self._body(entry, BridgeBody)
            yield checked_parameter(vhost, component, _name(entry), body.value, body.stopped)[0]
            return
        value = self._body(entry, ParameterBody).value
        if component in (OPERATOR_POLICY, "policy"):  # RabbitMQ 3.0 exported policies here.
            terms = self._body(_read(_as_object(value), Json), bodies.PolicyBody)
            yield changes.PutPolicy(terms.record(vhost, _name(entry), component == OPERATOR_POLICY))
        elif component == VHOST_LIMITS:
            yield from _limits("vhost", vhost, value)
        else:
            raise bad_request(f"{unsupported(component)}; remove this entry")

    def _exchange(self, entry: Json) -> Changes:
        if entry.get("name") == "" or (name := _name(entry)) in SYSTEM_EXCHANGES:
            return
        vhost, body = self._vhost_of(entry), self._body(entry, bodies.ExchangeBody)
        record, existing = body.record(vhost, name), self._catalog.vhost(vhost).exchanges.get(name)
        with self._declaring(vhost, Destination(False, name), body.type, existing is not None):
            if existing:
                self._topology.require_equivalent_exchange(existing.record, record)
            else:
                yield self._topology.plan_exchange(record)

    def _queue(self, entry: Json) -> Changes:
        vhost, name, topology = self._vhost_of(entry), _name(entry), self._topology
        declaration = self._body(entry, bodies.QueueBody).declaration(vhost, name)
        default_type = self._policies.default_queue_type(self._catalog, vhost, name)
        existing, kind = self._catalog.vhost(vhost).queues.get(name), declaration.type_or("")
        is_repeat = (vhost, Destination(True, name)) in self._listed
        with self._declaring(vhost, Destination(True, name), kind, existing is not None):
            if existing and self._alters_queues and not is_repeat:
                existing.require_access(None)
                wanted = declaration.record(kind or existing.type)
                change = topology.plan_alteration(
                    existing, QueueAlteration.between(existing, wanted)
                )
                if change.after != existing:
                    yield change
            elif existing:
                topology.require_equivalent(existing, declaration, default_type)
            else:
                yield topology.plan_queue(declaration, default_type)

    @contextmanager
    def _declaring(
        self, vhost: str, what: Destination, kind: object, exists: bool
    ) -> Iterator[None]:
        """Skip a queue or exchange that belongs to the other broker, or that is already there."""
        is_repeat, is_reserved = (
            (vhost, what) in self._listed,
            what.name.startswith(RESERVED_PREFIX),
        )
        self._listed[vhost, what] = is_foreign = is_reserved or kind in MQTT_TYPES
        if is_foreign:
            raise _SkipError("its name is reserved" if is_reserved else "it belongs to MQTT")
        try:
            yield
        except (InvalidRequestError, QueueLockedError) as error:
            if not exists or (self._is_strict and not is_repeat):
                raise
            cause = "an earlier entry has its name" if is_repeat else "it exists and stays as it is"
            raise _SkipError(f"{cause}: {error.detail}") from None

    def _binding(self, entry: Json) -> Changes:
        body = self._body(entry, _BindingEntry)
        destination = Destination(body.destination_type == "queue", body.destination)
        if not destination.name:
            raise bad_request("'destination' is empty")
        if not body.source:  # The default exchange's bindings exist by themselves.
            return
        exchanges = self._catalog.vhost(vhost := self._vhost_of(entry)).exchanges
        for end in (Destination(False, body.source), destination):
            is_here = end.name in SYSTEM_EXCHANGES and end.name in exchanges
            is_reserved = end.name.startswith(RESERVED_PREFIX) and not is_here
            if is_reserved or self._listed.get((vhost, end)):
                raise _SkipError(f"{end.name!r} belongs to the other broker")
        yield changes.Bind(body.record(vhost, body.source, destination))
