"""The node's part in the console's login: the authorization code flow with PKCE (RFC 7636).

The browser keeps the state, the verifier and the tokens, so any node can serve any step. The node
makes the requests to the provider, so that the page needs no client secret and no other origin.
"""

import hashlib
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from math import inf
from random import Random
from typing import Any
from urllib.parse import quote_plus, urlencode

import trio

from broker.auth.credentials import BackendError, LoginError
from broker.auth.oauth2.provider import (
    FETCH_PAUSE_S,
    KEYS_LIFE_S,
    IdentityProvider,
    endpoint,
    json_object,
)
from broker.auth.options import ConsoleClient

_TOKEN_FIELDS = "access_token", "refresh_token", "expires_in"
_ERRORS = (  # Those of RFC 6749, which are safe to show.
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope"),
    *("unauthorized_client", "unsupported_grant_type"),
)


class ConsoleLogin:
    """Sends a browser to one identity provider, and exchanges the code that it brings back."""

    def __init__(
        self, audience: str, client: ConsoleClient, provider: IdentityProvider, random: Random
    ) -> None:
        self.audience, self.label = audience, client.label
        self._client, self._provider, self._random = client, provider, random
        self._document: dict[str, Any] = {}
        self._failure, self._next_fetch_s, self._fetching = "", -inf, trio.Lock()

    async def begin(self, redirect_uri: str) -> dict[str, str]:
        """Where to send the browser, and what it must keep. Raises BackendError."""
        state, verifier = (_base64(self._random.randbytes(32)) for _ in range(2))
        fields = {
            **dict(self._client.authorization_parameters),
            "response_type": "code",
            "client_id": self._client.client_id,
            "redirect_uri": redirect_uri,
            "scope": self._client.scopes,
            "state": state,
            "code_challenge": _base64(hashlib.sha256(verifier.encode()).digest()),
            "code_challenge_method": "S256",
        }
        url = _with_query(endpoint(await self._endpoints(), "authorization_endpoint"), fields)
        return {"url": url, "state": state, "verifier": verifier}

    async def redeem(self, grant: Mapping[str, str], redirect_uri: str) -> dict[str, Any]:
        """Exchange a code or a refresh token for tokens. Raises LoginError."""
        client, document = self._client, await self._endpoints()
        fields = {**dict(client.token_parameters), **grant, "client_id": client.client_id}
        login = (quote_plus(client.client_id), quote_plus(client.secret)) if client.secret else None
        async with self._provider.monitor.request():
            url = endpoint(document, "token_endpoint")
            status, body = await self._provider.post(url, fields, login)
            if status not in (200, 400, 401, 403):
                raise BackendError(f"its token endpoint answered with status {status}")
            answer = json_object(body, "the answer of its token endpoint")
        if status != 200 or not isinstance(answer.get("access_token"), str):
            cause = answer["error"] if answer.get("error") in _ERRORS else f"status {status}"
            raise LoginError(f"the identity provider gave no token ({cause})")
        tokens = {name: answer[name] for name in _TOKEN_FIELDS if name in answer}
        if "end_session_endpoint" in document and "id_token" in answer:
            leaving = {
                "client_id": client.client_id,
                "id_token_hint": str(answer["id_token"]),
                "post_logout_redirect_uri": redirect_uri,
            }
            tokens["logout_url"] = _with_query(endpoint(document, "end_session_endpoint"), leaving)
        return tokens

    async def _endpoints(self) -> dict[str, Any]:
        """Anybody can begin a login, so the document is not fetched for each."""
        async with self._fetching:
            if trio.current_time() >= self._next_fetch_s:
                self._failure = "the request for the identity provider's endpoints was given up"
                try:
                    async with self._provider.monitor.request():
                        self._document = await self._provider.discover(self._client.discovery_url)
                    self._failure = ""
                except BackendError as error:
                    self._failure = str(error)
                finally:
                    pause_s = FETCH_PAUSE_S if self._failure else KEYS_LIFE_S
                    self._next_fetch_s = trio.current_time() + pause_s
        if not self._document:
            raise BackendError(self._failure)
        return self._document


def _base64(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def _with_query(url: str, fields: Mapping[str, str]) -> str:
    return url + ("&" if "?" in url else "?") + urlencode(fields)
