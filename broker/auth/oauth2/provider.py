"""What a node knows of one identity provider: its signing keys and its endpoints."""

from collections.abc import Mapping
from math import inf
from typing import Any

import msgspec
import trio
from structlog.typing import FilteringBoundLogger

from broker.auth.addresses import is_trusted_url
from broker.auth.credentials import BackendError, LoginError
from broker.auth.monitor import SLOW_S, ServerMonitor
from broker.auth.oauth2.keys import SigningKey, keys_in_set, read_key_file
from broker.auth.options import DISCOVERY_PATH, ProviderOptions
from broker.auth.web import WebAnswer, WebClient, host_of

FETCH_PAUSE_S = 5  # After one fetch of the keys, whatever tokens arrive.
KEYS_LIFE_S = 300  # Then they are fetched again, so that a key which was withdrawn stops working.
MOST_ANSWER_BYTES = 1 << 20


class IdentityProvider:
    """Holds a provider's keys, and fetches them again when they are old or one is missing."""

    def __init__(
        self,
        options: ProviderOptions,
        timeout_s: float,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        """Raises FatalError."""
        self.options, self._nursery = options, nursery
        self._static_keys = {name: read_key_file(path) for name, path in options.signing_keys}
        self._fetched_keys: dict[str, SigningKey] = {}
        self._fetched_s = self._tried_s = -inf
        self._fetching: trio.Event | None = None
        self._failure = ""
        self._has_key_set = bool(options.jwks_url or options.issuer)
        self._client = WebClient(options.tls, MOST_ANSWER_BYTES)
        where = f" at {host_of(options.jwks_url or options.issuer)}" if self._has_key_set else ""
        self.monitor = ServerMonitor(f"the identity provider{where}", timeout_s, log)

    # Keys

    async def key(self, key_id: str | None) -> SigningKey:
        """Raises LoginError."""
        if key := self._static_keys.get(key_id or self.options.default_key):
            return key
        if self._find(key_id) is None:
            await self.refresh()
        elif trio.current_time() > self._fetched_s + KEYS_LIFE_S and not self.monitor.is_hindering:
            with trio.move_on_after(SLOW_S):  # The old keys serve while the provider is down.
                await self.refresh()
        if key := self._find(key_id):
            return key
        if self._failure:
            raise BackendError(self._failure)
        raise LoginError("the token's key is unknown" if key_id else "the token names no key")

    def _find(self, key_id: str | None) -> SigningKey | None:
        keys = self._fetched_keys | self._static_keys
        if wanted := key_id or self.options.default_key:
            return keys.get(wanted)
        return next(iter(keys.values())) if len(keys) == 1 else None

    async def refresh(self) -> None:
        """Fetch the keys, unless that was just done. A client that leaves does not cancel it."""
        is_due = self._has_key_set and trio.current_time() >= self._tried_s + FETCH_PAUSE_S
        if is_due and self._fetching is None:
            self._fetching = trio.Event()
            self._nursery.start_soon(self._fetch_keys, self._fetching)
        if self._fetching is not None:
            await self._fetching.wait()

    async def _fetch_keys(self, done: trio.Event) -> None:
        try:
            async with self.monitor.request():
                url = self.options.jwks_url or endpoint(await self.discover(), "jwks_uri")
                listed = (await self._get(url, "its key set")).get("keys")
                if not isinstance(listed, list):
                    raise BackendError("its key set has no list of keys")
                self._fetched_keys = keys_in_set(listed)
            self._fetched_s, self._failure = trio.current_time(), ""
        except BackendError as error:
            self._failure = str(error)
        self._fetching, self._tried_s = None, trio.current_time()
        done.set()

    # Requests. The caller makes them within `monitor.request()`.

    async def discover(self, url: str = "") -> dict[str, Any]:
        """The discovery document, with the endpoints that the settings override."""
        options = self.options
        usual = options.issuer and f"{options.issuer.rstrip('/')}/{DISCOVERY_PATH}"
        url = url or options.discovery_url or usual
        found = await self._get(url, "its discovery document") if url else {}
        return found | dict(options.endpoints)

    async def post(
        self, url: str, fields: Mapping[str, str], login: tuple[str, str] | None
    ) -> WebAnswer:
        return await self._client.send("POST", url, fields, login)

    async def _get(self, url: str, what: str) -> dict[str, Any]:
        status, body = await self._client.send("GET", url)
        if status != 200:
            raise BackendError(f"it answered with status {status} for {what}")
        return json_object(body, what)


def json_object(body: bytes, what: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise BackendError(f"{what} is not a JSON object") from None


def endpoint(document: Mapping[str, Any], name: str) -> str:
    url = document.get(name)
    if not (isinstance(url, str) and is_trusted_url(url)):
        raise BackendError(f"its discovery document has no https URL as {name}")
    return url
