"""Kubernetes objects as they stand in files, and the references between them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from broker.cli.api import Json
from broker.model.errors import FatalError


class ManifestError(Exception):
    """A manifest is wrong. The text does not say which one."""


class NotDeclaredError(Exception):
    """A manifest is left out, and the others are still declared."""


class MissingUserError(NotDeclaredError):
    """A user or its rights are left out, because the files lack a part of them."""


class Manifest(NamedTuple):
    """One Kubernetes object, with the file and the place in it that it came from."""

    source: str
    place: str
    content: Json

    @property
    def kind(self) -> str:
        return str(self.content.get("kind", "manifest"))

    @property
    def group(self) -> str:
        """Its API group, which is empty for Kubernetes' own kinds such as Secret."""
        return str(self.content.get("apiVersion", "")).rpartition("/")[0]

    @property
    def name(self) -> Any:
        return self.field("metadata", "name")

    @property
    def origin(self) -> str:
        name = self.name or self.field("spec", "name")
        return f"{self.place} ({self.kind:.80}" + (f" {name!r:.80})" if name else ")")

    def field(self, *keys: str) -> Any:
        """None if it is missing."""
        value: Any = self.content
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def unpack(content: object, source: str, place: str) -> Iterator[Manifest]:
    """Yield one manifest, or those of a List as `kubectl get` prints it."""
    if not isinstance(content, dict):
        raise FatalError(f"{place}: expected a manifest, with apiVersion, kind and spec")
    if isinstance(items := content.get("items"), list):
        for index, item in enumerate(items):
            yield from unpack(item, source, f"{place}, items[{index}]")
    else:
        yield Manifest(source, place, content)


class ManifestIndex:
    """Finds the manifest that another one refers to by name."""

    def __init__(self, manifests: Iterable[Manifest]) -> None:
        self._by_name: dict[tuple[str, str, str], list[Manifest]] = {}
        for each in manifests:
            self._by_name.setdefault((each.group, each.kind, str(each.name)), []).append(each)

    def find(self, referrer: Manifest, group: str, kind: str, name: str) -> Manifest | None:
        """Look in the referrer's namespace, and prefer its own file.

        A manifest without a namespace may be in any, since Kustomize or kubectl fills that in.
        """
        own = referrer.field("metadata", "namespace")
        found = self._by_name.get((group, kind, name), [])
        exact = [each for each in found if each.field("metadata", "namespace") == own]
        found = exact or [m for m in found if None in (own, m.field("metadata", "namespace"))]
        found = [each for each in found if each.source == referrer.source] or found
        if other := next((each for each in found if each.content != found[0].content), None):
            places = f"{found[0].place} and {other.place}"
            raise ManifestError(f"two different {kind}s are named {name!r:.80}: {places}")
        return found[0] if found else None
