"""The keys of a shovel's definition, which are RabbitMQ's, and their checks."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from broker.bridges.amqp10.overrides import SectionOverrides
from broker.bridges.definitions import (
    AckMode,
    Arguments,
    Prefetch,
    Seconds,
    Uris,
    parse_uris,
    read_keys,
)
from broker.bridges.uri import BrokerUri
from broker.formats.properties import NO_PROPERTIES, Properties, replace_properties
from broker.formats.tables import from_json
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.option_values import MAX_INTEGER

EndProtocol = Literal["amqp091", "local", "amqp10"]
Name = Annotated[str, Meta(min_length=1)]

# The names that these keys had before RabbitMQ 3.7.
_FORMER_KEYS = {
    "prefetch-count": "src-prefetch-count",
    "delete-after": "src-delete-after",
    "add-forward-headers": "dest-add-forward-headers",
    "add-timestamp-header": "dest-add-timestamp-header",
    "publish-properties": "dest-publish-properties",
}
# What follows `src-` or `dest-` in the keys that an AMQP 1.0 end cannot have.
_AMQP091_KEYS = (
    *("queue", "queue-args", "exchange", "exchange-key"),
    *("consumer-args", "publish-properties"),
)
_AMQP10_KEYS = ("dest-properties", "dest-application-properties", "dest-message-annotations")
_NUMERIC_PROPERTIES = ("delivery_mode", "priority", "timestamp")


class ShovelDefinition(Struct, rename="kebab", kw_only=True):
    """Says what a shovel moves, from where, to where, and how."""

    ack_mode: AckMode = "on-confirm"
    reconnect_delay: Seconds = 5

    src_protocol: EndProtocol = "amqp091"
    src_uri: Uris
    src_address: Name | None = None
    src_queue: Name | None = None
    src_queue_args: Arguments = field(default_factory=dict)
    src_predeclared: bool = False
    src_exchange: Name | None = None
    src_exchange_key: str = ""
    src_consumer_args: Arguments = field(default_factory=dict)
    src_consumer_name: str = ""
    src_prefetch_count: Prefetch = 1000
    src_delete_after: (
        Literal["never", "queue-length"] | Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
    ) = "never"

    dest_protocol: EndProtocol = "amqp091"
    dest_uri: Uris
    dest_address: Name | None = None
    dest_queue: Name | None = None
    dest_queue_args: Arguments = field(default_factory=dict)
    dest_predeclared: bool = False
    dest_exchange: str | None = None
    dest_exchange_key: str | None = None
    dest_publish_properties: Arguments = field(default_factory=dict)
    dest_properties: Arguments = field(default_factory=dict)
    dest_application_properties: Arguments = field(default_factory=dict)
    dest_message_annotations: Arguments = field(default_factory=dict)
    dest_add_forward_headers: bool = False
    dest_add_timestamp_header: bool = False
    dest_keep_offsets: bool = False

    @property
    def source_uris(self) -> list[BrokerUri]:
        return _uris_of("src-uri", self.src_uri, self.src_protocol)

    @property
    def destination_uris(self) -> list[BrokerUri]:
        return _uris_of("dest-uri", self.dest_uri, self.dest_protocol)

    @property
    def overrides(self) -> SectionOverrides:
        """For an AMQP 1.0 destination."""
        return SectionOverrides(
            dict(self.dest_properties),
            dict(self.dest_application_properties),
            dict(self.dest_message_annotations),
        )

    def describe_ends(self) -> dict[str, str]:
        """The names of its queues and exchanges, by their keys."""
        ends = {
            "src-address": self.src_address,
            "dest-address": self.dest_address,
            "src-queue": self.src_queue,
            "src-exchange": self.src_exchange,
            "src-exchange-key": self.src_exchange and self.src_exchange_key,
            "dest-queue": self.dest_queue,
            "dest-exchange": self.dest_exchange,
            "dest-exchange-key": self.dest_exchange_key,
        }
        return {key: name for key, name in ends.items() if name is not None}


def _uris_of(key: str, texts: Uris, protocol: EndProtocol) -> list[BrokerUri]:
    uris = parse_uris(key, texts, "/")
    if protocol == "amqp10" and not all(uri.host for uri in uris):
        raise InvalidRequestError(
            f"'{key}' needs a host: for this cluster, use the protocol 'local'"
        )
    return [replace(uri, host=None, port=None) for uri in uris] if protocol == "local" else uris


def read_shovel(value: object) -> ShovelDefinition:
    """Raises InvalidRequestError."""
    if isinstance(value, dict):
        renamed = {_FORMER_KEYS[key]: item for key, item in value.items() if key in _FORMER_KEYS}
        value = renamed | {key: item for key, item in value.items() if key not in _FORMER_KEYS}
    shovel = read_keys(value, ShovelDefinition)
    _ = shovel.source_uris, shovel.destination_uris, shovel.overrides
    for table in shovel.src_queue_args, shovel.src_consumer_args, shovel.dest_queue_args:
        from_json(table)
    _check_properties(dict(shovel.dest_publish_properties))
    if conflict := _conflict_in(shovel):
        raise InvalidRequestError(conflict)
    return shovel


def _conflict_in(shovel: ShovelDefinition) -> str | None:
    if conflict := _conflict_with_protocols(shovel):
        return conflict
    if not shovel.src_address and (shovel.src_queue is None) == (shovel.src_exchange is None):
        return "a shovel needs either 'src-queue' or 'src-exchange'"
    if shovel.dest_queue is not None and shovel.dest_exchange is not None:
        return "a shovel cannot have both 'dest-queue' and 'dest-exchange'"
    if shovel.ack_mode == "no-ack" and isinstance(shovel.src_delete_after, int):
        return "with the ack mode 'no-ack', 'src-delete-after' cannot be a number"
    is_careful = shovel.src_queue and shovel.dest_queue and shovel.ack_mode == "on-confirm"
    if shovel.dest_keep_offsets and not is_careful:
        return "'dest-keep-offsets' needs 'src-queue', 'dest-queue' and the ack mode 'on-confirm'"
    return None


def _conflict_with_protocols(shovel: ShovelDefinition) -> str | None:
    for end in ("src", "dest"):
        is_amqp10 = getattr(shovel, f"{end}_protocol") == "amqp10"
        if is_amqp10 != bool(getattr(shovel, f"{end}_address")):
            return f"'{end}-address' and the {end}-protocol 'amqp10' need each other"
        for key in _AMQP091_KEYS if is_amqp10 else ():
            if getattr(shovel, f"{end}_{key.replace('-', '_')}", None):
                return f"'{end}-{key}' has no meaning with the {end}-protocol 'amqp10'"
    for key in () if shovel.dest_address else _AMQP10_KEYS:
        if getattr(shovel, key.replace("-", "_")):
            return f"'{key}' needs the dest-protocol 'amqp10'"
    if shovel.src_address and shovel.src_delete_after == "queue-length":
        return "with the src-protocol 'amqp10', 'src-delete-after' cannot be 'queue-length'"
    if shovel.src_address and not (
        shovel.dest_address or shovel.dest_queue or shovel.dest_exchange
    ):
        return "a shovel with 'src-address' needs 'dest-queue', 'dest-exchange' or 'dest-address'"
    return None


def _check_properties(properties: dict[str, Any]) -> None:
    known = [name for name in Properties.__struct_fields__ if name != "headers"]
    for name, value in properties.items():
        is_numeric = name in _NUMERIC_PROPERTIES
        try:
            if name not in known:
                raise InvalidRequestError(f"it is none of {', '.join(known)}")
            if type(value) is not (int if is_numeric else str):
                raise InvalidRequestError(f"it must be {'an integer' if is_numeric else 'text'}")
            if name == "expiration" and not str(value).encode().isdigit():
                raise InvalidRequestError("it must be a whole number of milliseconds, as text")
            replace_properties(NO_PROPERTIES, **{name: value})
        except BrokerError as error:
            where = f"{name!r:.80} in 'dest-publish-properties'"
            raise InvalidRequestError(f"{where}: {error.detail}") from None
