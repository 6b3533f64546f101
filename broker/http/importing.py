"""Turns a definitions file into changes, each tried first on a copy of the catalog."""

from collections.abc import Callable, Iterator
from difflib import get_close_matches
from random import Random
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.policies import PolicyMatcher
from broker.catalog.records import Destination, VHostRecord
from broker.core.topology import RESERVED_PREFIX, Topology
from broker.http import bodies
from broker.http.calls import ApiError, Json, bad_request, checked_name, decode_json
from broker.http.parameters import OPERATOR_POLICY, VHOST_LIMITS, ParameterBody, unsupported
from broker.model.errors import BrokerError
from broker.pacing import pace, paced
from cluster.interface import MetadataView, Registry

VHOST_SECTIONS = ("policies", "parameters", "exchanges", "queues", "bindings")

T = TypeVar("T")
Changes = Iterator[changes.SingleChange]
_Entries: Any = list[msgspec.Raw] | None  # Each is parsed when its turn comes.


class ImportStep(NamedTuple):
    """One change of the catalog, and the entry of the file that it comes from."""

    section: str
    entry: str
    change: changes.SingleChange
    is_new: bool


class _BindingEnds(Struct):
    """The source and the destination in a binding's entry."""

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
        random: Random,
        vhost: str | None,
    ) -> None:
        """With `vhost`, everything goes into that vhost, and users and vhosts are not imported."""
        self._node, self._topology, self._random, self._vhost = node, topology, random, vhost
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

    async def run(self, document: dict[str, msgspec.Raw]) -> list[ImportStep]:
        """Raises ApiError, naming the first bad entry."""
        await self._check_sections(document)
        async for _ in paced(self._catalog.restore_in_steps(self._metadata.catalog.snapshot())):
            pass
        steps = []
        for section in VHOST_SECTIONS if self._vhost else self._readers:
            await pace()
            entries = decode_json(document.get(section, b"[]"), _Entries) or []
            async for index, encoded in paced(enumerate(entries)):
                entry = decode_json(encoded, object)
                steps += self._try_entry(section, _label(section, index, entry), entry)
        return steps

    async def _check_sections(self, document: dict[str, msgspec.Raw]) -> None:
        async for key, value in paced(document.items()):
            start = bytes(memoryview(value)[:1])
            if key in self._readers:
                if start not in (b"[", b"n"):
                    raise bad_request(f"'{key}' must be a list")
            elif start == b"[" and (hints := get_close_matches(key[:80].lower(), self._readers)):
                raise bad_request(f"unknown section {key!r:.80}; did you mean '{hints[0]}'?")
        if not document.keys() & self._readers.keys():
            raise bad_request(
                f"these are not definitions: expected any of {', '.join(self._readers)}"
            )

    def _try_entry(self, section: str, label: str, entry: object) -> list[ImportStep]:
        try:
            return [
                ImportStep(
                    section, label, change, self._catalog.make(self._node, self._registry, change)
                )
                for change in self._readers[section](_read(entry, dict[str, Any]))
            ]
        except BrokerError as error:
            raise bad_request(f"{label}: {error.detail}") from None
        except (ApiError, msgspec.ValidationError) as error:
            raise bad_request(f"{label}: {error}") from None

    def _vhost_of(self, entry: Json) -> str:
        if self._vhost is None and "vhost" not in entry:
            raise bad_request("'vhost' is missing; import one vhost's export into a named vhost")
        return self._catalog.vhost(self._vhost or _name(entry, "vhost")).name

    # One entry of each section

    def _user(self, entry: Json) -> Changes:
        name, random = _name(entry), self._random
        current = self._catalog.users.get(name)
        yield changes.PutUser(_read(entry, bodies.UserBody).record(name, current, random))
        yield from _limits("user", name, entry.get("limits"))

    def _vhost_entry(self, entry: Json) -> Changes:
        name = _name(entry)
        current = self._catalog.vhosts[name].record if name in self._catalog.vhosts else None
        yield changes.PutVHost(_read(entry, bodies.VHostBody).record(current or VHostRecord(name)))
        yield from _limits("vhost", name, entry.get("limits"))

    def _permission(self, entry: Json) -> Changes:
        body = _read(entry, bodies.PermissionBody)
        yield changes.PutPermission(body.record(self._vhost_of(entry), _name(entry, "user")))

    def _topic_permission(self, entry: Json) -> Changes:
        body = _read(entry, bodies.TopicPermissionBody)
        yield changes.PutTopicPermission(body.record(self._vhost_of(entry), _name(entry, "user")))

    def _global_parameter(self, entry: Json) -> Changes:
        if (name := _name(entry)) != "internal_cluster_id":  # That is the other cluster's identity.
            yield _read(entry, ParameterBody).change(name)

    def _policy(self, entry: Json) -> Changes:
        body = _read(entry, bodies.PolicyBody)
        yield changes.PutPolicy(body.record(self._vhost_of(entry), _name(entry), False))

    def _parameter(self, entry: Json) -> Changes:
        vhost, component, value = (
            self._vhost_of(entry),
            _name(entry, "component"),
            entry.get("value"),
        )
        if component == OPERATOR_POLICY:
            terms = _read(_as_object(value), bodies.PolicyBody)
            yield changes.PutPolicy(terms.record(vhost, _name(entry), True))
        elif component == VHOST_LIMITS:
            yield from _limits("vhost", vhost, value)
        else:
            raise bad_request(f"{unsupported(component)}; remove this entry")

    def _exchange(self, entry: Json) -> Changes:
        if entry.get("name") != "" and not _name(entry).startswith(RESERVED_PREFIX):
            record = _read(entry, bodies.ExchangeBody).record(self._vhost_of(entry), _name(entry))
            yield self._topology.plan_exchange(record)

    def _queue(self, entry: Json) -> Changes:
        vhost, name, topology = self._vhost_of(entry), _name(entry), self._topology
        declaration = _read(entry, bodies.QueueBody).declaration(vhost, name)
        declaration = declaration._replace(is_server_named=name.startswith("amq.gen-"))
        default_type = self._policies.default_queue_type(self._catalog, vhost, name)
        if existing := self._catalog.vhost(vhost).queues.get(name):
            topology.require_equivalent(existing, declaration, default_type)
        else:
            yield topology.plan_queue(declaration, default_type)

    def _binding(self, entry: Json) -> Changes:
        ends = _read(entry, _BindingEnds)
        destination = Destination(ends.destination_type == "queue", ends.destination)
        if not destination.name:
            raise bad_request("'destination' is empty")
        if ends.source:  # The default exchange's bindings exist by themselves.
            body = _read(entry, bodies.BindingBody)
            yield changes.Bind(body.record(self._vhost_of(entry), ends.source, destination))
