"""Turns the manifests of RabbitMQ's topology operator into entries of a definitions file.

Only their structure is checked here. The cluster validates their content.
"""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Struct

from broker.cli.api import Json
from broker.model.errors import FatalError

API_VERSION = "rabbitmq.com/v1beta1"

# These tell the operator where and how to act, and say nothing of what to declare.
_OPERATOR_FIELDS = ("rabbitmqClusterReference", "deletionPolicy", "deleteIfEmpty", "deleteIfUnused")

Name = Annotated[str, Meta(min_length=1)]


class DefinitionEntry(NamedTuple):
    """One item of a definitions file, with its section and its location in the user's input."""

    section: str
    origin: str
    content: Any


class ManifestSpec(Struct, rename="camel", kw_only=True):
    """The base of all manifest specs. It converts a spec to a definitions entry."""

    section: ClassVar[str]

    def entry(self) -> Json:
        return msgspec.structs.asdict(self)


class Vhost(ManifestSpec, kw_only=True):
    """The spec of a Vhost manifest."""

    section = "vhosts"
    name: Name
    tags: list[str] | None = None
    default_queue_type: str | None = None
    tracing: bool = False
    limits: dict[str, int | None] = {}

    def entry(self) -> Json:
        if self.tracing:
            raise msgspec.ValidationError("tracing is not supported")
        limits = {f"max-{key}": n for key, n in self.limits.items() if n is not None}
        return super().entry() | {"limits": limits}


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
            raise msgspec.ValidationError("type and the argument x-queue-type differ")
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


KINDS: dict[str, type[ManifestSpec]] = {
    kind.__name__: kind for kind in (Vhost, Exchange, Queue, Binding, Policy, OperatorPolicy)
}


def entries(manifest: object, place: str, default_vhost: str) -> Iterator[DefinitionEntry]:
    """Yield the entries of one manifest, or of a List of them as `kubectl get` prints it."""
    if not isinstance(manifest, dict):
        raise FatalError(f"{place}: expected a manifest, with apiVersion, kind and spec")
    if isinstance(items := manifest.get("items"), list):
        for index, item in enumerate(items):
            yield from entries(item, f"{place}, items[{index}]", default_vhost)
        return
    origin = f"{place} ({_title(manifest)})"
    try:
        spec = _spec(manifest)
        if isinstance(spec, VhostScopedSpec):
            spec.vhost = spec.vhost or default_vhost
        yield DefinitionEntry(spec.section, origin, spec.entry())
    except msgspec.ValidationError as error:
        message = str(error).replace("`$", "`spec")
        advice = "; put it in quotes" if message.startswith("Expected `str") else ""
        raise FatalError(f"{origin}: {message}{advice}") from None


def _title(manifest: Json) -> str:
    parts = (manifest.get("metadata"), manifest.get("spec"))
    names = [part["name"] for part in parts if isinstance(part, dict) and "name" in part]
    return f"{manifest.get('kind', 'manifest')!s:.80}" + (f" {names[0]!r:.80}" if names else "")


def _spec(manifest: Json) -> ManifestSpec:
    kind = KINDS.get(str(manifest.get("kind")))
    if kind is None:
        raise msgspec.ValidationError(f"kind must be one of {', '.join(KINDS)}")
    if manifest.get("apiVersion") != API_VERSION:
        raise msgspec.ValidationError(f"apiVersion must be {API_VERSION}")
    if not isinstance(spec := manifest.get("spec"), dict):
        raise msgspec.ValidationError("spec is missing, or its fields are not indented below it")
    fields = [*kind.__struct_encode_fields__, *_OPERATOR_FIELDS]
    _refuse_unknown_fields(spec, fields, "spec")
    _refuse_unknown_fields(
        manifest, ["apiVersion", "kind", "metadata", "spec", "status"], "a manifest"
    )
    return msgspec.convert({key: value for key, value in spec.items() if value is not None}, kind)


def _refuse_unknown_fields(table: Json, fields: list[str], what: str) -> None:
    for key in table:
        if key not in fields:
            close = get_close_matches(key, fields, n=1)
            advice = f"did you mean {close[0]}?" if close else f"it has {', '.join(fields)}"
            raise msgspec.ValidationError(f"{what} has no field {key!r:.80}; {advice}")
