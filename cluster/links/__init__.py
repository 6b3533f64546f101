"""Links between nodes: ordered messages over h2 and mutual TLS, with failure detection."""

from cluster.links.bulk import BulkStream
from cluster.links.credentials import Credentials, CredentialsError
from cluster.links.errors import MalformedMessage
from cluster.links.framing import MAX_PAYLOAD_BYTES, Payload
from cluster.links.handshake import Hello
from cluster.links.links import Links
from cluster.links.session import MAX_BACKLOG_BYTES, LinkHandler

__all__ = [
    "MAX_BACKLOG_BYTES",
    "MAX_PAYLOAD_BYTES",
    "BulkStream",
    "Credentials",
    "CredentialsError",
    "Hello",
    "LinkHandler",
    "Links",
    "MalformedMessage",
    "Payload",
]
