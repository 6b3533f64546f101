"""The SASL mechanisms with which clients of AMQP and of the stream protocol log in."""

from broker.auth.credentials import (
    AnonymousCredentials,
    CertificateCredentials,
    Credentials,
    PasswordCredentials,
)
from broker.core.broker import Broker
from broker.formats.primitives import to_bytes
from broker.formats.tables import decode_table
from broker.transport.client_info import ClientInfo
from broker.transport.tls import certified_user


def offered_mechanisms(client: ClientInfo, broker: Broker) -> list[str]:
    """The configured mechanisms with which this client could log in."""
    is_usable = {"EXTERNAL": certified_user(client.socket), "ANONYMOUS": broker.allows_anonymous}
    return [each for each in client.terms.mechanisms if is_usable.get(each, True)]


def credentials_of(
    client: ClientInfo, mechanism: str, response: bytes
) -> Credentials | AnonymousCredentials:
    """Read a client's response for a configured mechanism. Bad AMQPLAIN raises BrokerError."""
    if mechanism == "EXTERNAL":
        return CertificateCredentials(certified_user(client.socket))
    if mechanism == "ANONYMOUS":
        return AnonymousCredentials()
    if mechanism == "PLAIN":
        return PasswordCredentials.from_sasl_plain(response)
    table = decode_table(response)
    return PasswordCredentials(
        str(table.get("LOGIN", "")), to_bytes(str(table.get("PASSWORD", "")))
    )
