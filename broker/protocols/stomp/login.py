"""CONNECT: agrees on a version and on heart-beats, logs the client in and opens its session."""

import re

from broker.auth.credentials import (
    AnonymousCredentials,
    CertificateCredentials,
    Credentials,
    PasswordCredentials,
)
from broker.auth.logins import LoginError
from broker.core.broker import Broker
from broker.core.counters import STOMP
from broker.core.guard import Guard
from broker.core.session import Session
from broker.formats.primitives import to_bytes
from broker.model.errors import NotAllowedError
from broker.protocols.stomp.errors import StompError
from broker.protocols.stomp.frames import VERSIONS, Frame
from broker.protocols.stomp.options import StompOptions
from broker.transport.client_info import ClientInfo
from broker.transport.tls import certified_user

REFUSED = "Bad CONNECT"


def choose_version(frame: Frame) -> str:
    accepted = [each.strip() for each in frame.headers.get("accept-version", "1.0").split(",")]
    if not (common := [each for each in VERSIONS if each in accepted]):
        raise StompError("Version mismatch", f"Supported versions are {','.join(VERSIONS)}")
    return common[-1]


def choose_heartbeats(frame: Frame) -> tuple[int, int]:
    """The seconds between the broker's heart-beats, and between the client's. 0 is never."""
    text = frame.headers.get("heart-beat", "0,0")
    if not (found := re.fullmatch(r" *([0-9]{1,12}) *, *([0-9]{1,12}) *", text)):
        raise StompError(REFUSED, "heart-beat must be two numbers of milliseconds, as in 0,5000")
    client_sends_ms, client_wants_ms = map(int, found.groups())
    return -(-client_wants_ms // 1000), -(-client_sends_ms // 1000)


async def log_in(
    frame: Frame, client: ClientInfo, broker: Broker, options: StompOptions, guard: Guard
) -> Session:
    client.mechanism, credentials = _credentials(frame, client, options)
    # No other header is kept, since one could hold a secret.
    name = {"connection_name": frame.headers["client-id"]} if "client-id" in frame.headers else {}
    client.keep_properties({"product": "STOMP client", **name})
    try:
        principal = await broker.authenticate(credentials, client.ends.client.host, STOMP)
        return await broker.open(principal, frame.headers.get("host", options.default_vhost), guard)
    except LoginError:
        raise StompError(REFUSED, "Access refused. The broker's log has the cause.") from None
    except NotAllowedError as error:
        raise StompError(REFUSED, error.detail) from None


def _credentials(
    frame: Frame, client: ClientInfo, options: StompOptions
) -> tuple[str, Credentials | AnonymousCredentials]:
    """Also says where they come from, in the API's words."""
    if options.uses_http_login and client.http_authorization:
        if given := PasswordCredentials.from_http_header(client.http_authorization):
            return "http_header", given
        raise StompError(REFUSED, "the Authorization header is not of the Basic or the Bearer kind")
    if "login" in frame.headers:
        password = to_bytes(frame.headers.get("passcode", ""))
        return "stomp_headers", PasswordCredentials(frame.headers["login"], password)
    if options.logs_in_by_certificate and (user := certified_user(client.socket)):
        return "ssl", CertificateCredentials(user)
    if options.default_user:
        password = options.default_password.encode()
        return "config", PasswordCredentials(options.default_user, password)
    return "config", AnonymousCredentials()
