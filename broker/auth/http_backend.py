"""Asks a company's own web service about logins and rights, with RabbitMQ's four requests."""

from collections.abc import Mapping

from structlog.typing import FilteringBoundLogger

from broker.auth.backend import Backend, require_usable
from broker.auth.credentials import BackendError, Credentials, LoginError, Origin, Principal
from broker.auth.monitor import ServerMonitor
from broker.auth.options import HTTP_BACKEND, HttpOptions
from broker.auth.rights import Question, Rights, variables_of
from broker.auth.web import WebClient, host_of

MOST_ANSWER_BYTES = 16 << 10
SUCCESS = 200, 201
FORBIDDEN = 403


class HttpBackend(Backend):
    """Sends the user request at login, and the other three as rights are needed."""

    def __init__(self, options: HttpOptions, log: FilteringBoundLogger) -> None:
        self._options, self._client = options, WebClient(options.tls, MOST_ANSWER_BYTES)
        server = f"the HTTP backend at {host_of(options.urls['user'])}"
        self.monitors = [ServerMonitor(server, options.timeout_s, log)]

    async def log_in(self, credentials: Credentials, origin: Origin) -> Principal:
        name, tags = await self._check_user(credentials, origin)
        return self._with_rights(Principal(name, tags, None, HTTP_BACKEND, origin=origin))

    async def authorize(self, user: Principal, credentials: Credentials) -> Principal:
        """As in RabbitMQ, the service gets the user request too, and its tags do not count."""
        await self._check_user(credentials._replace(name=user.name), user.origin)
        return self._with_rights(user)

    def _with_rights(self, user: Principal) -> Principal:
        return user._replace(rights=_HttpRights(self, user), rights_backend=HTTP_BACKEND)

    async def _check_user(
        self, credentials: Credentials, origin: Origin
    ) -> tuple[str, tuple[str, ...]]:
        name, password = require_usable(credentials)
        secret = {} if password is None else {"password": password}
        if (tags := await self.ask("user", {"username": name, **secret, **origin.details})) is None:
            raise LoginError("the HTTP backend denied it")
        return name, tags

    async def ask(self, kind: str, fields: Mapping[str, str | bytes]) -> tuple[str, ...] | None:
        """The words after `allow`, or None for `deny`. Raises BackendError."""
        async with self.monitors[0].request():
            if not (url := self._options.urls.get(kind)):
                raise BackendError(f"the settings have no URL for its {kind} requests")
            status, body = await self._client.send(self._options.method.upper(), url, fields)
            if status == FORBIDDEN:  # As a failure, it would leave open connections their rights.
                return None
            if status not in SUCCESS:
                raise BackendError(f"it answered a {kind} request with status {status}")
            verdict, *words = body.decode("utf-8-sig", "replace").lower().split() or [""]
            if verdict not in ("allow", "deny"):  # The body is not shown, as it may be an echo.
                raise BackendError(f"it answered a {kind} request with neither allow nor deny")
        return tuple(words) if verdict == "allow" else None


class _HttpRights(Rights):
    """Puts each question about one user to the service."""

    def __init__(self, backend: HttpBackend, user: Principal) -> None:
        self._backend, self._user = backend, user

    def decide(self, question: Question) -> None:
        return None

    async def ask(self, question: Question) -> bool:
        user = self._user
        fields = variables_of(question, user.name, user.origin.details)
        kind = {None: "vhost", "topic": "topic"}.get(fields.get("resource"), "resource")
        if kind == "vhost":
            fields["ip"] = user.origin.host
        return await self._backend.ask(kind, fields | {"tags": " ".join(user.tags)}) is not None

    def describe(self) -> list[str]:
        return ["The HTTP backend is asked about each queue, exchange and topic."]
