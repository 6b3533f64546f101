"""The exchange that a federation link declares at its upstream, and the rule that ends loops."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Final, Self

from broker.formats.properties import read_headers
from broker.formats.tables import Table
from broker.model.errors import BrokerError, InvalidRequestError
from broker.routing.direct import FanoutMatcher
from broker.routing.matcher import D

UPSTREAM_TYPE: Final = "x-federation-upstream"
RECEIVED_FROM: Final = "x-received-from"  # A message's header, with a table for each hop.
MAX_HOPS, DOWNSTREAM_NAME, DOWNSTREAM_VHOST = (
    "x-max-hops",
    "x-downstream-name",
    "x-downstream-vhost",
)


def has_visited(hops: list[object], cluster: object, vhost: object) -> bool:
    return any(
        isinstance(hop, dict) and (hop.get("cluster-name"), hop.get("vhost")) == (cluster, vhost)
        for hop in hops
        if cluster is not None
    )


def may_travel_on(headers: Table, max_hops: int, cluster: object, vhost: object) -> bool:
    """Whether a message may cross one more link, to that vhost of that cluster."""
    hops = headers.get(RECEIVED_FROM)
    if not isinstance(hops, list):
        return True
    return len(hops) < max_hops and not has_visited(hops, cluster, vhost)


class UpstreamMatcher(FanoutMatcher[D]):
    """Routes to all of its destinations the messages that may travel on to the downstream."""

    reads_properties = True
    _max_hops: int
    _downstream: tuple[object, object]

    @classmethod
    def for_exchange(cls, arguments: Table) -> Self:
        if type(max_hops := arguments.get(MAX_HOPS)) is not int:
            raise InvalidRequestError(f"Argument {MAX_HOPS} is missing, or is not an integer")
        matcher = cls()
        matcher._max_hops = max_hops
        matcher._downstream = arguments.get(DOWNSTREAM_NAME), arguments.get(DOWNSTREAM_VHOST)
        return matcher

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        if RECEIVED_FROM.encode() in properties:
            with suppress(BrokerError):
                if not may_travel_on(read_headers(properties), self._max_hops, *self._downstream):
                    return []
        return super().match(keys, properties)
