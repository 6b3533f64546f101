"""A client of the management API. It uses the standard library, which imports fastest."""

import http.client
import json
import os
import socket
import ssl
from base64 import b64encode
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit

import click

from broker.model.errors import FatalError
from broker.model.product import WARNINGS_HEADER
from broker.textfiles import printable

DEFAULT_URL = "http://127.0.0.1:15672"
CONNECT_TIMEOUT_S = 5
ANSWER_TIMEOUT_S = 120

Json = dict[str, Any]


class UnreachableError(FatalError):
    """The node could not be reached, or did not answer."""


class WaitTimeoutError(FatalError):
    """What a command waited for did not happen within its --timeout."""


class RefusalError(FatalError):
    """The API answered with an error status. The message is the node's reason."""

    def __init__(self, status: int, reason: str, details: Json | None = None) -> None:
        super().__init__(reason)
        self.status, self.details = status, details or {}


def path(template: str, *names: str) -> str:
    """Put a quoted name in place of each {}. An empty name would address another route."""
    if "" in names:
        raise FatalError("a name must not be empty")
    return template.format(*(quote(name, safe="", errors="surrogateescape") for name in names))


class ManagementClient:
    """Sends requests to one node's management API, and turns failures into readable errors."""

    url_advice = "--url or LEVERET_URL picks the node"
    login_advice = "set LEVERET_USER and LEVERET_PASSWORD"
    ca_option = "--cacert"

    def __init__(
        self, url: str, environment: Mapping[str, str], ca_file: str | None, timeout_s: float | None
    ) -> None:
        self._url = _parse(url)
        self._ca_file, self._timeout_s = ca_file, timeout_s or ANSWER_TIMEOUT_S
        self.login = _login(self._url, environment)
        self._token = "" if self._url.username else _token(environment)
        self._prefix = quote(self._url.path, safe="/%").rstrip("/").removesuffix("/api")
        self.address = f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}"

    def get(self, route: str, **query: str) -> Any:
        return self.call("GET", route, query=query)

    def call(
        self,
        method: str,
        route: str,
        body: object = None,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """The decoded answer, or None if it is empty. Raises FatalError."""
        content = None if body is None else json.dumps(body).encode()
        status, data = self.exchange(method, route, content, query, headers)
        return self.decode(method, route, status, data)

    def decode(self, method: str, route: str, status: int, data: bytes) -> Any:
        """The JSON of an answer from `exchange`. Raises RefusalError if that is an error."""
        try:
            answer = json.loads(data) if data or method == "GET" else None
        except (ValueError, RecursionError):
            raise FatalError(
                f"{self.address} answered {status} without JSON; is that the management API?"
            ) from None
        if status >= 300:
            details = answer if isinstance(answer, dict) else {}
            raise RefusalError(status, self._explain(status, route, details), details)
        return answer

    def exchange(
        self,
        method: str,
        route: str,
        content: bytes | None,
        query: Mapping[str, str] | None = None,
        extra: Mapping[str, str] | None = None,
    ) -> tuple[int, bytes]:
        """The status and the body of the answer. `extra` has further headers."""
        target = f"{self._prefix}/api/{route}" + (f"?{urlencode(query)}" if query else "")
        login = b64encode(":".join(self.login).encode(errors="surrogateescape")).decode()
        authorization = f"Bearer {self._token}" if self._token else f"Basic {login}"
        headers = {"Authorization": authorization, "Content-Type": "application/json"}
        headers |= extra or {}
        unknown = "" if method == "GET" else "; the change may still take effect"
        with closing(self._connect()) as connection:
            try:
                connection.request(method, target, content, headers)
                response = connection.getresponse()
                data = response.read()
            except TimeoutError:
                cause = f"did not answer within {self._timeout_s:g} s"
            except (OSError, http.client.HTTPException):
                cause = "gave no HTTP answer (is that the management port, and is TLS on?)"
            else:
                for warning in json.loads(response.getheader(WARNINGS_HEADER, "[]")):
                    click.echo(printable(f"Warning: {warning}"), err=True)
                return response.status, data
        raise UnreachableError(f"{self.address} {cause}{unknown}")

    def _connect(self) -> http.client.HTTPConnection:
        url, timeout_s = self._url, min(CONNECT_TIMEOUT_S, self._timeout_s)
        host = url.hostname or ""
        try:
            if url.scheme == "http":
                connection = http.client.HTTPConnection(host, url.port or 80, timeout_s)
            else:
                connection = http.client.HTTPSConnection(
                    host, url.port or 443, timeout=timeout_s, context=self._trust()
                )
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            raise FatalError(
                f"{self.address} is not trusted: {error.verify_message}; "
                f"name its CA with {self.ca_option}"
            ) from None
        except (OSError, UnicodeError, http.client.InvalidURL) as error:
            cause = getattr(error, "strerror", None) or error
            raise UnreachableError(
                f"cannot reach {self.address}: {cause}; {self.url_advice}"
            ) from None
        connection.sock.settimeout(self._timeout_s)
        return connection

    def _trust(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise FatalError(f"cannot use {self._ca_file} as a CA: {error.strerror}") from None

    def _explain(self, status: int, route: str, details: Json) -> str:
        reason = str(details.get("detail") or details.get("reason") or "")
        if status == 401 and reason.startswith(("Login failed", "Not_Authorized")):
            if self._token:
                return f"{self.address} refused the token in LEVERET_TOKEN; its log says why"
            return f"{self.address} refused the login of '{self.login[0]}'; {self.login_advice}"
        if status == 404 and reason in ("", "Not Found"):
            return f"{self.address} has no /api/{route}"
        return reason or f"{self.address} answered {status}"


class ControlSocketClient(ManagementClient):
    """Sends those requests to a local node's control socket, which needs no login."""

    def __init__(self, socket_path: str, timeout_s: float | None) -> None:
        super().__init__("http://localhost", {}, None, timeout_s)
        self.address = socket_path

    def _connect(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(self._timeout_s)
        try:
            _require_own(self.address)
            connection.sock.connect(self.address)
        except OSError as error:
            connection.close()
            if isinstance(error, PermissionError):
                raise FatalError(f"only the node's user and root may open {self.address}") from None
            cause = error.strerror or error
            raise UnreachableError(f"no node answers at {self.address}: {cause}") from None
        return connection


def _require_own(socket_path: str) -> None:
    """In a shared directory, another user's socket could pose as the node and collect passwords."""
    if (user := os.geteuid()) != 0 and os.lstat(socket_path).st_uid not in (0, user):
        raise PermissionError


def _parse(url: str) -> SplitResult:
    """Parse the URL. Errors do not quote it, since it may hold a password."""
    has_scheme = "://" in url
    try:
        parts = urlsplit(url.strip() if has_scheme else f"http://{url.strip()}")
        if parts.port is None and not has_scheme:
            parts = parts._replace(netloc=f"{parts.netloc}:{urlsplit(DEFAULT_URL).port}")
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in "".join(parts[2:]):
        raise FatalError(
            f"the URL should read like {DEFAULT_URL} or https://USER:PASSWORD@HOST:PORT, "
            "with any / ? # in the password percent-encoded"
        )
    return parts


def _login(url: SplitResult, environment: Mapping[str, str]) -> tuple[str, str]:
    """Take the login from the URL or the environment, or else use the default administrator's."""
    user = unquote(url.username or "") or environment.get("LEVERET_USER")
    password = unquote(url.password or "") or environment.get("LEVERET_PASSWORD")
    founder = _default_login(environment, "USER")
    if not password and user in (None, "", founder):
        password = _default_login(environment, "PASS")
    return user or founder, password or ""


def _token(environment: Mapping[str, str]) -> str:
    token = environment.get("LEVERET_TOKEN", "").strip().removeprefix("Bearer ")
    if not (token.isascii() and token.isprintable()):
        raise FatalError("LEVERET_TOKEN must hold an access token on one line")
    return token


def _default_login(environment: Mapping[str, str], part: str) -> str:
    ours, theirs = (environment.get(f"{name}_DEFAULT_{part}") for name in ("LEVERET", "RABBITMQ"))
    return ours or theirs or "guest"
