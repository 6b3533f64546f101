"""Checks the value of a shovel, an upstream or a set before it is stored."""

import msgspec

from broker.bridges.shovel_definition import read_shovel
from broker.bridges.upstreams import ALL_UPSTREAMS, read_upstream, read_upstream_set
from broker.bridges.uri import BrokerUri
from broker.catalog.bridges import SHOVEL, UPSTREAM, PutBridgeParameter
from broker.model.errors import InvalidRequestError

MAX_VALUE_BYTES = 64 << 10


def checked_parameter(
    vhost: str, component: str, name: str, value: object, is_stopped: bool | None
) -> tuple[PutBridgeParameter, list[BrokerUri]]:
    """The change that stores it, and the URIs in it. Raises InvalidRequestError."""
    if len(json := msgspec.json.encode(value)) > MAX_VALUE_BYTES:
        raise InvalidRequestError(f"the value is larger than {MAX_VALUE_BYTES} bytes")
    uris = []
    if component == SHOVEL:
        shovel = read_shovel(value)
        uris = [*shovel.source_uris, *shovel.destination_uris]
    elif component == UPSTREAM:
        uris = read_upstream(value).uris(vhost)
    elif name == ALL_UPSTREAMS:
        raise InvalidRequestError(f"the set '{name}' is built in, and holds every upstream")
    elif is_stopped:
        raise InvalidRequestError("a set cannot be stopped, but each of its upstreams can")
    else:
        read_upstream_set(value)
    return PutBridgeParameter(vhost, component, name, json, is_stopped), uris
