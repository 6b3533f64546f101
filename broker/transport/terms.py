"""What a node offers to the clients of one protocol, and what it asks of them."""

from typing import NamedTuple

HANDSHAKE_TIMEOUT_S = 10
MECHANISMS = ("PLAIN", "AMQPLAIN", "EXTERNAL")


class ClientTerms(NamedTuple):
    """The terms of one protocol's connections. The defaults are those of AMQP."""

    heartbeat_s: int = 60
    frame_max: int = 131_072
    channel_max: int = 2047  # 0 is as many as the protocol can number.
    mechanisms: tuple[str, ...] = MECHANISMS
    handshake_timeout_s: float = HANDSHAKE_TIMEOUT_S
    expects_proxy_header: bool = False


AMQP_TERMS, STREAM_TERMS = ClientTerms(), ClientTerms(frame_max=1 << 20)
