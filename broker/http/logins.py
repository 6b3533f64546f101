"""Routes about logging in: the console's steps at an identity provider, and trying a login."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from broker.auth.access import rights_of
from broker.auth.credentials import BackendError, LoginError, PasswordCredentials, Principal
from broker.auth.rights import RIGHTS, ResourceKind
from broker.auth.throttle import LoginThrottle
from broker.core.broker import Broker
from broker.http.authentication import answering_errors, refuse_cross_site, with_known_vhosts
from broker.http.calls import (
    ApiRequest,
    Json,
    Routes,
    bad_request,
    checked_name,
    decode_json,
    is_member,
    json_response,
    not_authorized,
    not_found,
    unavailable,
)
from broker.http.reading import receive_body

if TYPE_CHECKING:
    from broker.auth.oauth2.console import ConsoleLogin

MAX_STEP_BYTES = 32 << 10
MOST_RESOURCES = 100
TRIAL = "trial"  # In the place of a protocol, in the counts and the log of logins.


class StepBody(Struct):
    """What the console sends for one step of its login."""

    id: str
    redirect_uri: str
    code: str = ""
    verifier: str = ""
    refresh_token: str = ""


class ConsoleLoginRoutes:
    """Serves a browser that has not logged in yet, so its routes need no login."""

    def __init__(self, logins: "Sequence[ConsoleLogin]", hides_password_form: bool) -> None:
        self._logins = {login.audience: login for login in logins}
        self._offers_password = not (logins and hides_password_form)
        self._throttle = LoginThrottle()

    def routes(self) -> list[routing.Route]:
        return [
            routing.Route("/api/auth", self.describe),
            routing.Route("/api/auth/oauth2/begin", answering_errors(self.begin), methods=["POST"]),
            routing.Route(
                "/api/auth/oauth2/token", answering_errors(self.redeem), methods=["POST"]
            ),
        ]

    async def describe(self, _: Request) -> Response:
        providers = [{"id": name, "label": each.label} for name, each in self._logins.items()]
        offers = {"providers": providers, "offers_password": self._offers_password}
        return json_response({"oauth_enabled": bool(providers), **offers})

    async def begin(self, request: Request) -> Response:
        login, body = await self._read(request)
        try:
            return _unstored(await login.begin(body.redirect_uri))
        except BackendError as error:
            raise unavailable(str(error)) from None

    async def redeem(self, request: Request) -> Response:
        """Bad codes are slowed as bad passwords are, so that they cannot flood the provider."""
        login, body = await self._read(request)
        grant = {"grant_type": "refresh_token", "refresh_token": body.refresh_token}
        if not body.refresh_token:
            grant = {
                "grant_type": "authorization_code",
                "code": body.code,
                "code_verifier": body.verifier,
                "redirect_uri": body.redirect_uri,
            }
        host = request.client.host if request.client else ""
        try:
            async with self._throttle.attempt((host,), repr(grant).encode()):
                return _unstored(await login.redeem(grant, body.redirect_uri))
        except BackendError as error:
            raise unavailable(str(error)) from None
        except LoginError as error:
            raise not_authorized(f"Login failed: {error}") from None

    async def _read(self, request: Request) -> "tuple[ConsoleLogin, StepBody]":
        refuse_cross_site(request)
        body = decode_json(
            await receive_body(request, request.state.memory, MAX_STEP_BYTES), StepBody
        )
        if body.id not in self._logins:
            raise not_found("the console has no such identity provider")
        return self._logins[body.id], body


def _unstored(content: object) -> Response:
    response = json_response(content)
    response.headers["Cache-Control"] = "no-store"
    return response


class TrialBody(Struct):
    """A login to try, and what to ask about its rights."""

    user: str
    password: str
    vhost: str = "/"
    queues: list[str] = []
    exchanges: list[str] = []


class LoginTrialRoutes:
    """Shows an administrator which backend accepts a login, and which rights result."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def routes(self) -> Routes:
        return [("POST", "auth/trial", self.try_login)]

    async def try_login(self, call: ApiRequest) -> Response:
        body = await call.body(TrialBody)
        host = "127.0.0.1" if call.user.is_operator else call.user.origin.host
        credentials = PasswordCredentials(body.user, body.password.encode())
        try:
            user = await self._broker.authenticate(credentials, host, TRIAL)
        except LoginError as error:
            raise not_authorized(f"failed to authenticate user '{error.user}': {error}") from None
        user = await with_known_vhosts(user, names := sorted(call.catalog.now.vhosts))
        return json_response(
            {
                "name": user.name,
                "login_backend": user.login_backend,
                "rights_backend": user.rights_backend,
                "tags": user.tags,
                "expires_at": user.expires_at_ms,
                "vhosts": [name for name in names if is_member(user, call.catalog, name)],
                "rules": rights_of(user, call.catalog).describe(),
                "resources": await self._rights_to(user, body),
            }
        )

    async def _rights_to(self, user: Principal, body: TrialBody) -> list[Json]:
        named: dict[ResourceKind, list[str]] = {"queue": body.queues, "exchange": body.exchanges}
        if len(body.queues) + len(body.exchanges) > MOST_RESOURCES:
            raise bad_request(f"one trial may name at most {MOST_RESOURCES} queues and exchanges")
        access = self._broker.open_for_request(user, checked_name("vhost", body.vhost)).access
        return [
            {
                "kind": kind,
                "name": checked_name(kind, name),
                "rights": [right for right in RIGHTS if await access.allows(right, kind, name)],
            }
            for kind, names in named.items()
            for name in names
        ]
