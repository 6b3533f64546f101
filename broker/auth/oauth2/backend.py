"""Logs in clients that give an access token as their password."""

import re
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import jwt
import trio
from structlog.typing import FilteringBoundLogger

from broker.auth.backend import MAX_NAME_CHARACTERS, Backend
from broker.auth.credentials import (
    Credentials,
    LoginError,
    Origin,
    PasswordCredentials,
    Principal,
)
from broker.auth.oauth2.console import ConsoleLogin
from broker.auth.oauth2.keys import SigningKey
from broker.auth.oauth2.provider import IdentityProvider
from broker.auth.oauth2.scopes import Claims, ScopeRights, scopes_in, tags_in, words_in
from broker.auth.options import OAUTH2, ResourceServer

MAX_TOKEN_BYTES = 64 << 10
CLOCK_SKEW_S = 60  # A new token must work even if the provider's clock is ahead of the node's.
USER_CLAIMS = "sub", "client_id"
UNNAMED_USER = "unknown"  # As in RabbitMQ.

_SHAPE = re.compile(rb"[\w-]+\.[\w-]+\.[\w-]*")


class _Token(NamedTuple):
    """A token whose signature has not been checked."""

    encoded: bytes
    header: dict[str, Any]
    claims: Claims


class TokenBackend(Backend):
    """Checks a token's signature, audience and lifetime, and reads its user, tags and rights."""

    def __init__(
        self,
        servers: Sequence[ResourceServer],
        timeout_s: float,
        now_ms: Callable[[], int],
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        self._servers, self._now_ms = servers, now_ms
        self._providers = {
            options: IdentityProvider(options, timeout_s, nursery, log)
            for options in dict.fromkeys(server.provider for server in servers)
        }
        self.monitors = [provider.monitor for provider in self._providers.values()]

    def console_logins(self, random: Random) -> list[ConsoleLogin]:
        return [
            ConsoleLogin(server.audience, server.console, self._providers[server.provider], random)
            for server in self._servers
            if server.console
        ]

    def claimed_user(self, credentials: PasswordCredentials) -> str | None:
        """Tokens often come with one user name, and a bad one must not delay other users."""
        try:
            token = _parse(credentials)
        except LoginError:
            return None
        preferred = [claim for server in self._servers for claim in server.user_claims]
        return _user_in(token.claims, preferred)

    async def log_in(self, credentials: Credentials, origin: Origin) -> Principal:
        token = _parse(credentials)
        claims, server = token.claims, self._server_for(token.claims)
        await self._check_signature(token, server)
        if server.verifies_issuer and claims.get("iss") != server.provider.issuer:
            raise LoginError(f"the token's issuer is not {server.provider.issuer}")
        expires_at_ms = self._check_lifetime(claims, server)
        if len(name := _user_in(claims, server.user_claims)) > MAX_NAME_CHARACTERS:
            raise LoginError(f"the token's user name has over {MAX_NAME_CHARACTERS} characters")
        scopes = scopes_in(claims, server)
        rights = ScopeRights(scopes, claims)
        return Principal(name, tags_in(scopes), rights, OAUTH2, OAUTH2, origin, True, expires_at_ms)

    async def authorize(self, user: Principal, credentials: Credentials) -> Principal:
        """As in RabbitMQ, the token's user name and tags do not count."""
        token = await self.log_in(credentials, user.origin)
        return token._replace(name=user.name, tags=user.tags, login_backend=user.login_backend)

    def _server_for(self, claims: Claims) -> ResourceServer:
        audiences = words_in(claims.get("aud"))
        found = [server for server in self._servers if server.audience in audiences]
        found = found or [server for server in self._servers if not server.verifies_audience]
        if len(found) != 1:
            ours = ", ".join(server.audience for server in self._servers)
            raise LoginError(f"the token's audience must include exactly one of: {ours}")
        return found[0]

    async def _check_signature(self, token: _Token, server: ResourceServer) -> None:
        provider, key_id = self._providers[server.provider], token.header.get("kid")
        if _is_signed_by(token, await provider.key(key_id), server):
            return
        await provider.refresh()  # Some providers replace a key and keep its id.
        if not _is_signed_by(token, await provider.key(key_id), server):
            raise LoginError("the token's signature is wrong, or its algorithm is not allowed")

    def _check_lifetime(self, claims: Claims, server: ResourceServer) -> int | None:
        """Returns when the token expires."""
        now_s = self._now_ms() / 1000
        expires_s, starts_s = _time_in(claims, "exp"), _time_in(claims, "nbf")
        if starts_s is not None and starts_s > now_s + CLOCK_SKEW_S:
            raise LoginError(f"the token is valid only in {starts_s - now_s:.0f} s")
        if expires_s is None:
            if server.requires_expiry:
                raise LoginError("the token has no exp claim")
            return None
        if expires_s <= now_s:
            raise LoginError(f"the token expired {now_s - expires_s:.0f} s ago")
        return int(expires_s * 1000)


def _parse(credentials: Credentials) -> _Token:
    # A token that was read from a file often ends with a line break.
    encoded = credentials.password.strip() if isinstance(credentials, PasswordCredentials) else b""
    if len(encoded) > MAX_TOKEN_BYTES:
        raise LoginError(f"the token is over {MAX_TOKEN_BYTES} bytes")
    try:
        if _SHAPE.fullmatch(encoded):
            parts = jwt.decode_complete(encoded, options={"verify_signature": False})
            if isinstance(parts["header"].get("kid", ""), str):  # Older PyJWT does not check it.
                return _Token(encoded, parts["header"], parts["payload"])
    except (jwt.PyJWTError, ValueError, RecursionError):
        pass
    raise LoginError("the password is no signed JWT")


def _is_signed_by(token: _Token, key: SigningKey, server: ResourceServer) -> bool:
    allowed = [each for each in key.algorithms if each in (server.provider.algorithms or [each])]
    try:
        return bool(allowed and jwt.PyJWS().decode(token.encoded, key.key, allowed))
    except (jwt.PyJWTError, ValueError, TypeError):
        return False


def _time_in(claims: Claims, name: str) -> float | None:
    if (value := claims.get(name)) is None:
        return None
    if type(value) not in (int, float) or not abs(value) < 1e15:  # Also false for NaN.
        raise LoginError(f"the token's {name} claim is not a time")
    return float(value)


def _user_in(claims: Claims, preferred: Sequence[str]) -> str:
    names = (claims.get(claim) for claim in (*preferred, *USER_CLAIMS))
    name = next((each for each in names if isinstance(each, str) and each), UNNAMED_USER)
    return name.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
