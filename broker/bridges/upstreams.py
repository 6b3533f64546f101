"""The keys of federation's upstreams and of their sets, which are RabbitMQ's, and their checks."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from broker.bridges.definitions import AckMode, Prefetch, Seconds, Uris, parse_uris, read_keys
from broker.bridges.uri import BrokerUri
from broker.model.errors import InvalidRequestError
from broker.model.option_values import MAX_MILLISECONDS

ALL_UPSTREAMS = "all"  # The set that every vhost has.


class _LinkKeys(Struct, rename="kebab", kw_only=True):
    """The keys that an upstream has, and that a set may replace for its member."""

    exchange: str = ""
    queue: str = ""
    consumer_tag: str = ""
    prefetch_count: Prefetch = 1000
    reconnect_delay: Seconds = 5
    ack_mode: AckMode = "on-confirm"
    trust_user_id: bool = False
    max_hops: Annotated[int, Meta(ge=0, le=1 << 15)] = 1
    expires: Annotated[int, Meta(ge=0, le=MAX_MILLISECONDS)] = 0  # Some tools write 0 for never.
    message_ttl: Annotated[int, Meta(ge=0, le=MAX_MILLISECONDS)] | None = None
    queue_type: Literal["classic", "quorum"] = "classic"
    resource_cleanup_mode: Literal["default", "never"] = "default"
    # These tune RabbitMQ's links, and have no effect.
    bind_nowait: bool = False
    channel_use_mode: Literal["multiple", "single"] = "multiple"
    ha_policy: str | None = None


class Upstream(_LinkKeys, kw_only=True):
    """Says where a federation link gets its messages, and how."""

    uri: Uris

    def tag_for(self, name: str) -> str:
        """The tag of a federated queue's consumer, given the upstream's own name."""
        return self.consumer_tag or f"federation-link-{name}"

    def uris(self, vhost: str) -> list[BrokerUri]:
        """As in RabbitMQ, a URI without a vhost means the downstream's."""
        return parse_uris("uri", self.uri, vhost)


class _SetMember(_LinkKeys, kw_only=True):
    """Names one upstream of a set."""

    upstream: str


def read_upstream(value: object, member: dict[str, Any] | None = None) -> Upstream:
    """The keys of the `member` of a set replace the upstream's own. Raises InvalidRequestError."""
    if member and isinstance(value, dict):
        value = value | {key: item for key, item in member.items() if item is not None}
        del value["upstream"]
    upstream = read_keys(value, Upstream)
    upstream.uris("/")
    return upstream


def read_upstream_set(value: object) -> list[dict[str, Any]]:
    """Raises InvalidRequestError."""
    if not isinstance(value, list):
        raise InvalidRequestError('a set must be a list, as in [{"upstream": "NAME"}]')
    for member in value:
        read_keys(member, _SetMember)
    return value
