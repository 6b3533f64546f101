"""What a node offers to the clients of one protocol, and what it asks of them."""

from typing import NamedTuple

HANDSHAKE_TIMEOUT_S = 10
MECHANISMS = ("PLAIN", "AMQPLAIN", "ANONYMOUS", "EXTERNAL")


class PreambleError(Exception):
    """What must precede a client's protocol is missing or wrong."""


class WebSocketTerms(NamedTuple):
    """What a WebSocket's opening request must ask for, and how messages are sent."""

    subprotocols: tuple[str, ...]  # The preferred one comes first.
    prefers_text: bool
    path: str = "/ws"
    origins: tuple[str, ...] = ()  # The sites whose pages may connect. None listed allows all.


class ClientTerms(NamedTuple):
    """The terms of one protocol's connections. The defaults are those of AMQP."""

    heartbeat_s: int = 60
    frame_max: int = 131_072
    channel_max: int = 2047  # 0 is as many as the protocol can number.
    mechanisms: tuple[str, ...] = MECHANISMS
    handshake_timeout_s: float = HANDSHAKE_TIMEOUT_S
    expects_proxy_header: bool = False
    websocket: WebSocketTerms | None = None
    header_bytes: int = 0  # Read before a front end is chosen, on a port that protocols share.
    most_sessions: int = 64  # These two are for AMQP 1.0: on a connection, and in a session.
    most_links: int = 256


AMQP_TERMS, STREAM_TERMS = ClientTerms(), ClientTerms(frame_max=1 << 20)
OPTIONAL_TERMS = {
    "mqtt": ClientTerms(),
    "stomp": ClientTerms(),
    "web-mqtt": ClientTerms(websocket=WebSocketTerms(("mqtt", "mqttv3.1"), prefers_text=False)),
    "web-stomp": ClientTerms(
        websocket=WebSocketTerms(("v12.stomp", "v11.stomp", "v10.stomp"), prefers_text=True)
    ),
}
