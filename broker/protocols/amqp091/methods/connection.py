"""The methods that open, tune and close a connection."""

from msgspec import field

from broker.formats.field_codecs import BIT, SHORT_TEXT
from broker.formats.tables import Table
from broker.protocols.amqp091.layout import (
    Long,
    LongText,
    Method,
    Octet,
    Short,
    ShortText,
    method,
)


@method(10, 10)
class ConnectionStart(Method):
    """Opens the handshake with the server's properties and login mechanisms."""

    version_major: Octet = 0
    version_minor: Octet = 9
    server_properties: Table = field(default_factory=dict)
    mechanisms: LongText = "PLAIN"
    locales: LongText = "en_US"


@method(10, 11)
class ConnectionStartOk(Method):
    """Carries the client's properties, its chosen mechanism and its credentials."""

    client_properties: Table = field(default_factory=dict)
    mechanism: str = "PLAIN"
    response: bytes = b""
    locale: str = "en_US"


@method(10, 20)
class ConnectionSecure(Method):
    """Asks the client for a further login step. Leveret never sends it."""

    challenge: bytes = b""


@method(10, 21)
class ConnectionSecureOk(Method):
    """Carries the client's answer to a further login step."""

    response: bytes = b""


@method(10, 30)
class ConnectionTune(Method):
    """Proposes the server's limits on channels and frames, and a heartbeat interval."""

    channel_max: Short = 0
    frame_max: Long = 0
    heartbeat: Short = 0


@method(10, 31)
class ConnectionTuneOk(Method):
    """Gives the limits and the heartbeat interval that the client has chosen."""

    channel_max: Short = 0
    frame_max: Long = 0
    heartbeat: Short = 0


@method(10, 40, after=[SHORT_TEXT, BIT])
class ConnectionOpen(Method):
    """Names the virtual host that the client wants to use."""

    virtual_host: str = "/"


@method(10, 41, after=[SHORT_TEXT])
class ConnectionOpenOk(Method):
    """Tells the client that the connection is ready."""


@method(10, 50)
class ConnectionClose(Method):
    """Starts closing the connection from either side, and gives the reason."""

    reply_code: Short = 200
    reply_text: ShortText = ""
    class_id: Short = 0
    method_id: Short = 0


@method(10, 51)
class ConnectionCloseOk(Method):
    """Confirms a connection.close, after which the socket may be closed."""


@method(10, 60)
class ConnectionBlocked(Method):
    """Tells the client that its publishes are held back, and why."""

    reason: ShortText = ""


@method(10, 61)
class ConnectionUnblocked(Method):
    """Tells the client that its publishes are accepted again."""


@method(10, 70)
class ConnectionUpdateSecret(Method):
    """Offers a renewed token, which replaces the one that the client logged in with."""

    new_secret: bytes = b""
    reason: ShortText = ""


@method(10, 71)
class ConnectionUpdateSecretOk(Method):
    """Acknowledges a renewed credential."""
