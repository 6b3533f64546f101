"""The specs of the Shovel and Federation manifests, which are imported as parameters."""

from typing import ClassVar

from msgspec import field
from msgspec.structs import asdict

from broker.cli.api import Json
from broker.cli.manifests.objects import ManifestError, NotDeclaredError
from broker.cli.manifests.secrets import find_secret, secret_value
from broker.cli.manifests.specs import Entries, Name, Reference, Surroundings, VhostScopedSpec


class _BridgeSpec(VhostScopedSpec, kw_only=True):
    """The base of both. Each further field is named after a key of the parameter."""

    component: ClassVar[str]
    uri_keys: ClassVar[dict[str, str]]  # By their keys in the Secret.

    name: Name
    uri_secret: Reference
    ack_mode: str = ""
    reconnect_delay: int = 0

    def entries(self, around: Surroundings) -> Entries:
        """As with the operator, a field that is empty or 0 counts as left out."""
        given = {key: item for key, item in asdict(self).items() if item}
        for key in ("vhost", "name", "uri_secret"):
            given.pop(key, None)
        for key in ("delete_after", "src_delete_after"):  # A manifest has a count as text.
            if isinstance(text := given.get(key), str) and text.encode().isdigit():
                given[key] = int(text[:20])
        value = {key.replace("_", "-"): item for key, item in given.items()} | self._uris(around)
        place = {"vhost": self.vhost, "component": self.component, "name": self.name}
        yield "parameters", {**place, "value": value}

    def _uris(self, around: Surroundings) -> Json:
        secret = find_secret(
            around.manifest, around.others, self.uri_secret.name, "URI", NotDeclaredError
        )
        uris = {}
        for secret_key, key in self.uri_keys.items():
            if not (text := secret_value(secret, secret_key)):
                raise ManifestError(f"{secret.origin} has no {secret_key}")
            uris[key] = [each.strip() for each in text.split(",")]
        return uris


class Shovel(_BridgeSpec, kw_only=True):
    """The spec of a Shovel manifest."""

    component = "shovel"
    uri_keys: ClassVar = {"srcUri": "src-uri", "destUri": "dest-uri"}

    prefetch_count: int = 0
    add_forward_headers: bool = False
    delete_after: str | int = ""
    src_protocol: str = ""
    src_queue: str = ""
    src_queue_args: Json = field(default_factory=dict)
    src_exchange: str = ""
    src_exchange_key: str = ""
    src_consumer_args: Json = field(default_factory=dict)
    src_address: str = ""
    src_prefetch_count: int = 0
    src_delete_after: str | int = ""
    dest_protocol: str = ""
    dest_queue: str = ""
    dest_queue_args: Json = field(default_factory=dict)
    dest_exchange: str = ""
    dest_exchange_key: str = ""
    dest_publish_properties: Json = field(default_factory=dict)
    dest_address: str = ""
    dest_application_properties: Json = field(default_factory=dict)
    dest_properties: Json = field(default_factory=dict)
    dest_message_annotations: Json = field(default_factory=dict)
    dest_add_forward_headers: bool = False
    dest_add_timestamp_header: bool = False


class Federation(_BridgeSpec, kw_only=True):
    """The spec of a Federation manifest, which defines an upstream."""

    component = "federation-upstream"
    uri_keys: ClassVar = {"uri": "uri"}

    prefetch_count: int = field(default=0, name="prefetch-count")
    expires: int = 0
    message_ttl: int = field(default=0, name="messageTTL")
    max_hops: int = 0
    trust_user_id: bool = False
    exchange: str = ""
    queue: str = ""
    queue_type: str = ""
    resource_cleanup_mode: str = ""
