"""Asks the management API of the cluster that is being left: RabbitMQ, LavinMQ or Leveret."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from secrets import token_hex
from typing import Any
from urllib.parse import urlsplit

import trio

from broker.bridges.uri import BrokerUri, parse_uri
from broker.catalog.records import describe
from broker.cli.api import Json, ManagementClient, RefusalError, path
from broker.core.topology import RESERVED_PREFIX
from broker.model.errors import FatalError, InvalidRequestError
from cluster.network import Address

STATISTICS_LAG_S = 6  # RabbitMQ samples its queues every 5 s.
NO_STREAM_PROTOCOL = "none"
MQTT_PREFIX = "mqtt-subscription-"

QueueKey = tuple[str, str]  # The vhost and the name.


class _OldApi(ManagementClient):
    """A client whose errors name the options that are about the old cluster."""

    url_advice = "--from names the old cluster's management API"
    login_advice = "put an administrator's name and password in --from"
    ca_option = "--from-cacert"

    def _explain(self, status: int, route: str, details: Json) -> str:
        """RabbitMQ's words for a missing tag do not say which of the two clusters refused."""
        reason = super()._explain(status, route, details)
        if status == 401 and self.address not in reason:
            return f"{self.address} refused '{self.login[0]}': {reason}; {self.login_advice}"
        return reason


def number_in(row: Json, field: str) -> int:
    """RabbitMQ leaves out a figure that it has not sampled yet, or gives an empty string."""
    value = row.get(field)
    return value if isinstance(value, int) else 0


@dataclass
class OldQueue:
    """Describes one queue or stream as the old cluster lists it."""

    row: Json

    def __post_init__(self) -> None:
        self.vhost: str = self.row["vhost"]
        self.name: str = self.row["name"]
        self.key = self.vhost, self.name
        self.type: str = self.row.get("type") or self.option("queue-type") or "classic"
        self.kind = "stream" if self.type == "stream" else "queue"

    def __str__(self) -> str:
        return describe(self.kind, self.name, self.vhost)

    def option(self, key: str) -> Any:
        """The value of an argument, without its `x-`, or else of the policy's key."""
        policy = self.row.get("effective_policy_definition") or {}
        return (self.row.get("arguments") or {}).get(f"x-{key}", policy.get(key))

    @property
    def reason_to_stay(self) -> str | None:
        if self.row.get("exclusive"):
            return "it is exclusive to its connection"
        if self.name.startswith(MQTT_PREFIX) or "mqtt" in self.type:
            return "it is the session of an MQTT client"
        if self.option("internal-purpose") == "federation":
            return "it belongs to another cluster's federation link"
        if self.name.startswith(RESERVED_PREFIX):
            return "only a broker may give a queue this name"
        return None


class OldCluster:
    """Knows the old cluster's addresses and identity, and reads its lists. It changes nothing."""

    def __init__(
        self,
        url: str,
        amqp_uri: str | None,
        stream: str | None,
        ca_file: str | None,
        timeout_s: float | None,
    ) -> None:
        try:
            self._api = api = _OldApi(url, {}, ca_file, timeout_s)
        except FatalError as error:
            raise FatalError(f"--from names the old cluster's management API: {error}") from None
        self.address = api.address
        self.client_name = f"leveret migrate {token_hex(4)}"  # Of its connections and consumers.
        self.overview: Json = api.get("overview")
        if not isinstance(self.overview, dict) or "listeners" not in self.overview:
            raise FatalError(f"{self.address} does not show its listeners; {api.login_advice}")
        self.is_leveret = "leveret_version" in self.overview
        self.is_lavinmq = "lavinmq_version" in self.overview
        try:
            self._uri = parse_uri(amqp_uri) if amqp_uri else self._default_uri(ca_file)
        except InvalidRequestError as error:
            raise FatalError(f"--from-amqp: {error.detail}") from None
        if self._uri.host is None:
            raise FatalError("--from-amqp: the URI has no host")
        if self._uri.user is None:
            self._uri = replace(self._uri, user=api.login[0], password=api.login[1])
        self.stream_address = self._stream_address(stream)  # None if streams are read over AMQP.

    def _default_uri(self, ca_file: str | None) -> BrokerUri:
        """The same host, at the port of its listener. A login from `https` goes only over TLS."""
        url = urlsplit(self.address)
        scheme, protocol = ("amqps", "amqp/ssl") if url.scheme == "https" else ("amqp", "amqp")
        query = {"cacertfile": ca_file} if ca_file else {}
        return BrokerUri(scheme, url.hostname, self._port_of(protocol), "/", None, None, query)

    def _stream_address(self, given: str | None) -> Address | None:
        """It has the login and the TLS settings of AMQP."""
        if given == NO_STREAM_PROTOCOL:
            return None
        protocol, usual = ("stream/ssl", 5551) if self._uri.scheme == "amqps" else ("stream", 5552)
        port = self._port_of(protocol) or usual
        if given is None:
            has_any = self._port_of("stream") or self._port_of("stream/ssl")
            return Address(self._uri.address.host, port) if has_any else None
        with suppress(InvalidRequestError):
            if (uri := parse_uri(f"amqp://{given}")).host and uri.user is None:
                return Address(uri.host, uri.port or port)
        raise FatalError(f"--from-stream must be HOST:PORT, or {NO_STREAM_PROTOCOL}")

    def _port_of(self, protocol: str) -> int | None:
        listeners = [each for each in self.overview["listeners"] if each["protocol"] == protocol]
        listeners.sort(key=lambda each: each.get("node") != self.overview.get("node"))
        return int(listeners[0]["port"]) if listeners else None

    def may_be_named(self, name: object) -> bool:
        """Until a RabbitMQ cluster is named, each node gives its own name, with the full host."""
        own = self.overview.get("cluster_name")
        if name is None or own in (None, name):
            return True
        nodes = {each.get("node") or "" for each in self.overview["listeners"]}
        starts = tuple(node.partition("@")[0] + "@" for node in nodes)
        return len(nodes) > 1 and str(own).startswith(starts) and str(name).startswith(starts)

    def uri_of(self, vhost: str) -> BrokerUri:
        return replace(self._uri, vhost=vhost)

    def __str__(self) -> str:
        product = "Leveret" if self.is_leveret else "LavinMQ" if self.is_lavinmq else "RabbitMQ"
        return f"{product} {self.overview.get(f'{product.lower()}_version')} at {self.address}"

    async def get(self, route: str, **query: str) -> Any:
        request = partial(self._api.get, route, **query)
        try:
            return await trio.to_thread.run_sync(request, abandon_on_cancel=True)
        except RefusalError as error:
            reason = f"the old cluster refused GET /api/{route}: {error}"
            raise RefusalError(error.status, reason) from None

    async def queues(self, **query: str) -> list[OldQueue]:
        return [OldQueue(row) for row in await self.get("queues", **query)]

    async def unacknowledged(self) -> dict[QueueKey, int]:
        """With this query RabbitMQ asks each queue, instead of showing its last sample."""
        queues = await self.queues(disable_stats="true", enable_queue_totals="true")
        return {each.key: number_in(each.row, "messages_unacknowledged") for each in queues}

    async def identity(self) -> int:
        """A number that is the same in every run, so that a stream recognises its source."""
        found = {each["name"]: each["value"] for each in await self.get("global-parameters")}
        name = found.get("internal_cluster_id") or self.overview.get("cluster_name") or self.address
        return int.from_bytes(sha256(str(name).encode()).digest()[:7])

    async def tracking(self, stream: OldQueue) -> Json | None:
        """A stream's stored offsets and producers' sequences, or None if it cannot show them."""
        try:
            found: Json = await self.get(path("stream/{}/{}/tracking", *stream.key))
        except RefusalError as error:
            if error.status in (400, 404, 405):  # Its plugin is off, or its statistics are.
                return None
            raise
        return found

    async def consumers(self) -> dict[QueueKey, list[str]]:
        """The addresses of each queue's consumers, without those of this command."""
        found = defaultdict(list)
        for each in await self.get("consumers"):
            if each["consumer_tag"] != self.client_name:
                address = _address_of(each.get("channel_details") or {})
                found[each["queue"]["vhost"], each["queue"]["name"]].append(address)
        return found

    async def clients(self) -> list[str]:
        """A description of each connection that is not one of this command."""
        found = []
        for each in await self.get("connections"):
            name = (each.get("client_properties") or {}).get("connection_name")
            if name != self.client_name:
                named = f" ('{name}')" if name else ""
                place = f"{_address_of(each)}{named} in vhost '{each.get('vhost')}'"
                found.append(f"user '{each.get('user')}' from {place}")
        return sorted(found)


def _address_of(row: Json) -> str:
    """A shovel inside the broker has no socket."""
    has_socket = isinstance(row.get("peer_port"), int)
    return f"{row['peer_host']}:{row['peer_port']}" if has_socket else "inside the broker"
