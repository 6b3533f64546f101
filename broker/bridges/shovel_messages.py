"""What a shovel changes in a message: its address, some properties, and two headers."""

from broker.bridges.bridge import BridgeContext
from broker.bridges.ends import Deliveries
from broker.bridges.rewriting import readable, rewritten, with_hop
from broker.bridges.shovel_definition import ShovelDefinition
from broker.bridges.uri import BrokerUri
from broker.catalog.bridges import BridgeKey
from broker.formats.address import address, split_address
from broker.formats.properties import edit_headers, replace_properties


class ShovelRewriter:
    """Applies a shovel's `dest-` keys to the messages that it forwards."""

    def __init__(
        self,
        key: BridgeKey,
        shovel: ShovelDefinition,
        source: BrokerUri,
        destination: BrokerUri,
        context: BridgeContext,
    ) -> None:
        self._shovel, self._clock = shovel, context.clock
        self._overrides = dict(shovel.dest_publish_properties)
        self._adds_headers = shovel.dest_add_forward_headers or shovel.dest_add_timestamp_header
        self._hop = {
            "shovelled-by": context.cluster_name(),
            "shovel-type": "dynamic",
            "shovel-name": key.name,
            "shovel-vhost": key.vhost,
            "src-uri": str(source),
            "dest-uri": str(destination),
            **shovel.describe_ends(),
        }

    def rewrite(self, runs: list[Deliveries]) -> list[Deliveries]:
        edit = self._edit if self._overrides or self._adds_headers else None
        return rewritten(runs, self._readdress, edit)

    def _readdress(self, former: bytes) -> bytes:
        shovel = self._shovel
        if shovel.dest_keep_offsets:  # A copy of a stream shows where each message was published.
            return former
        if shovel.dest_queue:
            return address("", shovel.dest_queue)
        exchange, key = split_address(former)
        return address(
            exchange if shovel.dest_exchange is None else shovel.dest_exchange,
            key if shovel.dest_exchange_key is None else shovel.dest_exchange_key,
        )

    def _edit(self, properties: bytes, _address: bytes, _redelivered: bool) -> bytes:
        if self._shovel.dest_address:
            return self._annotate(properties)
        properties = replace_properties(properties, **self._overrides)
        if self._adds_headers:
            properties, headers = readable(properties)
            if self._shovel.dest_add_forward_headers:
                properties = with_hop(properties, headers, "x-shovelled", self._hop)
            if self._shovel.dest_add_timestamp_header:
                now_s = self._clock() // 1000
                properties = edit_headers(properties, {"x-shovelled-timestamp": now_s})
        return properties

    def _annotate(self, properties: bytes) -> bytes:
        """For an AMQP 1.0 destination, RabbitMQ has annotations in place of the two headers."""
        added: dict[str, object] = {}
        if self._shovel.dest_add_forward_headers:
            names = "shovelled-by", "shovel-type", "shovel-name"
            added |= {f"x-opt-{name}": self._hop[name] for name in names}
        if self._shovel.dest_add_timestamp_header:
            added["x-opt-shovelled-timestamp"] = self._clock()
        return edit_headers(readable(properties)[0], added)
