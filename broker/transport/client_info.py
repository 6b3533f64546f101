"""What is known of a client and of the terms that it agreed to, in any protocol."""

from dataclasses import dataclass, field

from broker.auth.credentials import Principal
from broker.formats.footprints import footprint_bytes
from broker.formats.tables import Table
from broker.transport.proxy import Ends
from broker.transport.terms import AMQP_TERMS, ClientTerms
from cluster.network import Socket

_NEEDED_PROPERTIES = ("capabilities", "connection_name")


@dataclass
class ClientInfo:
    """The facts about one connection. Its handshake fills in most of them."""

    socket: Socket
    connected_at_ms: int
    most_properties_bytes: int  # The most memory that the kept properties may take.
    terms: ClientTerms = AMQP_TERMS
    proxied: Ends | None = None
    http_authorization: bytes = field(default=b"", repr=False)  # Of a WebSocket's request.
    header: bytes = b""  # Its first bytes, if the terms ask for them before a front end starts.
    mechanism: str = ""
    properties: Table = field(default_factory=dict)
    frame_max: int = 0
    heartbeat_s: int = 0
    received_bytes: int = 0
    principal: Principal | None = None  # Only a bridge of this node comes with one.

    @property
    def ends(self) -> Ends:
        """The addresses that count, which behind a proxy are not those of the socket."""
        return self.proxied or Ends(self.socket.remote_address, self.socket.local_address)

    @property
    def name(self) -> str:
        return "{} -> {}".format(*self.ends)

    def keep_properties(self, properties: Table) -> None:
        """Keep as many properties as fit the limit, starting with those that the broker reads."""
        needed = {key: properties[key] for key in _NEEDED_PROPERTIES if key in properties}
        self.properties, size_bytes = {}, 0
        for key, value in (needed | properties).items():
            size_bytes += footprint_bytes(key, value)
            if size_bytes > self.most_properties_bytes:
                self.properties["omitted"] = "further properties exceed --memory-limit-bytes"
                return
            self.properties[key] = value

    def supports(self, capability: str) -> bool:
        capabilities = self.properties.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    def describe_addresses(self) -> dict[str, object]:
        """In the terms of the management API."""
        client, server = self.ends
        return {
            "peer_host": client.host,
            "peer_port": client.port,
            "host": server.host,
            "port": server.port,
        }
