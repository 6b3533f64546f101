"""A node's HTTP requests to an identity provider or an HTTP backend."""

import logging
from base64 import b64encode
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
import trio

from broker.auth.client_tls import client_context
from broker.auth.credentials import BackendError
from broker.auth.options import ClientTls
from broker.model.product import PRODUCT

MOST_CONNECTIONS = 16
_CLOSED_EARLY = httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError

# At the debug level it logs the headers of answers, which may repeat a password.
logging.getLogger("httpcore").setLevel(logging.WARNING)


class WebAnswer(NamedTuple):
    """A server's answer, read to its end."""

    status: int
    body: bytes


class WebClient:
    """Sends requests over a few kept connections. The caller sets the deadline.

    It uses httpx's transport without its client. The client would log each URL, which may hold a
    password, and would send one user's cookies with the next user's request.
    """

    def __init__(self, tls: ClientTls, most_answer_bytes: int) -> None:
        limits = httpx.Limits(max_connections=MOST_CONNECTIONS)
        self._transport = httpx.AsyncHTTPTransport(verify=client_context(tls), limits=limits)
        self._extensions = {"sni_hostname": tls.server_name} if tls.server_name else {}
        self._most_answer_bytes = most_answer_bytes
        # The pool's own queue is scanned whole for each request.
        self._connections = trio.Semaphore(MOST_CONNECTIONS)

    async def send(
        self,
        method: str,
        url: str,
        fields: Mapping[str, str | bytes] | None = None,
        login: tuple[str, str] | None = None,
    ) -> WebAnswer:
        """Raises BackendError. A redirect is not followed, and a closed connection retried once."""
        try:
            request = self._request(method, httpx.URL(url), fields or {}, login)
            async with self._connections:
                try:
                    return await self._exchange(request)
                except _CLOSED_EARLY:  # The server may close an idle connection as we reuse it.
                    return await self._exchange(request)
        except httpx.ConnectError as error:
            raise BackendError(f"it cannot be reached ({_first_cause(error)})") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            # The error's text may quote the request.
            raise BackendError(f"it gave no HTTP answer ({type(error).__name__})") from None

    def _request(
        self,
        method: str,
        url: httpx.URL,
        fields: Mapping[str, str | bytes],
        login: tuple[str, str] | None,
    ) -> httpx.Request:
        headers, form = {"User-Agent": PRODUCT}, urlencode(fields).encode()
        if login := login or ((url.username, url.password) if url.userinfo else None):
            headers["Authorization"] = f"Basic {b64encode(':'.join(login).encode()).decode()}"
        if method == "POST":
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        elif form:
            url, form = url.copy_with(query=b"&".join(filter(None, [url.query, form]))), b""
        return httpx.Request(
            method, url, headers=headers, content=form, extensions=self._extensions
        )

    async def _exchange(self, request: httpx.Request) -> WebAnswer:
        response, body = await self._transport.handle_async_request(request), bytearray()
        try:
            async for piece in response.aiter_raw():
                body += piece
                if len(body) > self._most_answer_bytes:
                    status, most = response.status_code, self._most_answer_bytes
                    raise BackendError(f"its answer with status {status} is over {most} bytes")
        finally:
            await response.aclose()
        return WebAnswer(response.status_code, bytes(body))


def _first_cause(error: BaseException) -> str:
    """Only the innermost error says that a certificate was not trusted, or a port closed."""
    if isinstance(error, BaseExceptionGroup):
        return _first_cause(error.exceptions[0])
    inner = error.__cause__ or error.__context__
    return _first_cause(inner) if inner else str(error)


def host_of(url: str) -> str:
    """The part of a URL that may be logged."""
    parsed = httpx.URL(url)
    return f"{parsed.scheme}://{parsed.netloc.decode()}"
