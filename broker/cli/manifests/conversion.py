"""Decides what each manifest is, checks its fields, and collects its entries."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec

from broker.cli.api import Json
from broker.cli.manifests import bridges, specs
from broker.cli.manifests.objects import (
    Manifest,
    ManifestError,
    ManifestIndex,
    MissingUserError,
    NotDeclaredError,
)
from broker.cli.manifests.specs import (
    API_GROUP,
    ManifestSpec,
    Surroundings,
    VhostScopedSpec,
)
from broker.cli.output import Output
from broker.model.errors import FatalError

API_VERSIONS = (f"{API_GROUP}/v1beta1", f"{API_GROUP}/v1alpha1")

_CLUSTER = "rabbitmqClusterReference"
# These tell the operator where and how to act, and say nothing of what to declare.
_OPERATOR_FIELDS = (_CLUSTER, "deletionPolicy", "deleteIfEmpty", "deleteIfUnused")
_MISSING_FEATURES = ("SchemaReplication",)

KINDS: dict[str, type[ManifestSpec]] = {
    kind.__name__: kind
    for kind in (
        *(specs.Vhost, specs.Exchange, specs.Queue, specs.Binding, specs.SuperStream),
        *(specs.Policy, specs.OperatorPolicy, bridges.Shovel, bridges.Federation),
        *(specs.User, specs.Permission, specs.TopicPermission),
    )
}


class DefinitionEntry(NamedTuple):
    """One item of a definitions file, with its section and its location in the user's input."""

    section: str
    origin: str
    content: Any


class ManifestConverter:
    """Converts all manifests of one command, and tells the user what it leaves out."""

    def __init__(self, manifests: Sequence[Manifest], default_vhost: str, out: Output) -> None:
        self._manifests, self._index = manifests, ManifestIndex(manifests)
        self._default_vhost, self._out = default_vhost, out
        self.skipped = 0  # Of those that would have declared something in RabbitMQ.
        self.lacks_users = False

    def entries(self) -> Iterator[DefinitionEntry]:
        topology = [each for each in self._manifests if _is_topology(each)]
        others = Counter(each.kind for each in self._manifests if not _is_topology(each))
        del others["Secret"]
        if others:
            counts = ", ".join(f"{kind:.80} ({number})" for kind, number in sorted(others.items()))
            self._out.remark(f"Skipped kinds that declare nothing in a broker: {counts}.")
        clusters = sorted(
            {str(n) for each in topology if (n := each.field("spec", _CLUSTER, "name"))}
        )
        if len(clusters) > 1:
            self._out.warning(f"These manifests name several clusters: {', '.join(clusters)}.")
        for manifest in topology:
            try:
                yield from self._convert(manifest)
            except NotDeclaredError as cause:
                self.skipped += 1
                self.lacks_users |= isinstance(cause, MissingUserError)
                self._out.warning(f"Skipped {manifest.origin}: {cause}.")
            except (ManifestError, msgspec.ValidationError) as error:
                message = str(error).replace("`$", "`spec")
                advice = "; put it in quotes" if message.startswith("Expected `str") else ""
                raise FatalError(f"{manifest.origin}: {message}{advice}") from None

    def _convert(self, manifest: Manifest) -> Iterator[DefinitionEntry]:
        def warn(text: str) -> None:
            self._out.warning(f"{manifest.origin}: {text}.")

        spec = _spec(manifest)
        if isinstance(spec, VhostScopedSpec):
            spec.vhost = spec.vhost or self._default_vhost
        for section, entry in spec.entries(Surroundings(manifest, self._index, warn)):
            yield DefinitionEntry(section, manifest.origin, entry)


def _is_topology(manifest: Manifest) -> bool:
    """Other operators have a User or a Queue too. A mistake in ours must not pass for theirs."""
    if manifest.group.lower() == API_GROUP:
        return manifest.kind != "RabbitmqCluster"
    is_meant = manifest.field("spec", _CLUSTER) or not manifest.group
    return manifest.kind in KINDS and bool(is_meant) and manifest.content.get("apiVersion") != "v1"


def _spec(manifest: Manifest) -> ManifestSpec:
    if manifest.kind in _MISSING_FEATURES:
        raise NotDeclaredError("Leveret does not have this feature")
    if (kind := KINDS.get(manifest.kind)) is None:
        raise ManifestError(f"kind must be one of {', '.join(KINDS)}")
    if manifest.content.get("apiVersion") not in API_VERSIONS:
        raise ManifestError(f"apiVersion must be {' or '.join(API_VERSIONS)}")
    if not isinstance(spec := manifest.content.get("spec"), dict):
        raise ManifestError("spec is missing, or its fields are not indented below it")
    _refuse_unknown_fields(spec, [*kind.__struct_encode_fields__, *_OPERATOR_FIELDS], "spec")
    top = ["apiVersion", "kind", "metadata", "spec", "status"]
    _refuse_unknown_fields(manifest.content, top, "a manifest")
    return msgspec.convert({key: value for key, value in spec.items() if value is not None}, kind)


def _refuse_unknown_fields(table: Json, fields: list[str], what: str) -> None:
    for key in table:
        if key not in fields:
            close = get_close_matches(key, fields, n=1)
            advice = f"did you mean {close[0]}?" if close else f"it has {', '.join(fields)}"
            raise ManifestError(f"{what} has no field {key!r:.80}; {advice}")
