"""Who gets through to a route."""

import binascii
from base64 import b64decode
from collections.abc import Awaitable, Callable
from ipaddress import ip_address

from starlette.requests import Request
from starlette.responses import Response

from broker.auth.credentials import LOCAL_OPERATOR, PasswordCredentials, Principal
from broker.auth.logins import LoginError
from broker.catalog.view import CatalogView
from broker.core.broker import Broker
from broker.http.calls import (
    NOT_OWN_OBJECT,
    NOT_OWN_VHOST,
    ApiError,
    ApiRequest,
    EvenWithoutVHost,
    Role,
    Route,
    api_error_of,
    error_response,
    not_authorized,
    unavailable,
)
from broker.http.node_status import LocalNode
from broker.http.site import FROM_ALLOWED_ORIGIN, FROM_OPERATOR
from broker.model.actor import acting_as
from broker.model.errors import BrokerError, NotFoundError

Endpoint = Callable[[Request], Awaitable[Response]]


def answering_errors(respond: Endpoint) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        try:
            return await respond(request)
        except BrokerError as error:
            response = error_response(api_error_of(error))
        except ApiError as error:
            response = error_response(error)
        # A page's own script shows its own login form, and not the browser's.
        is_from_script = request.headers.get("sec-fetch-dest") == "empty"
        if response.status_code == 401 and not is_from_script:
            response.headers["WWW-Authenticate"] = 'Basic realm="Leveret"'
        return response

    return endpoint


class RequestAuthenticator:
    """Logs in the caller of each request, and lets through only those who hold the route's role."""

    def __init__(self, broker: Broker, catalog: CatalogView, node: LocalNode) -> None:
        self._broker, self._catalog, self._node = broker, catalog, node

    def endpoint(self, route: Route) -> Endpoint:
        async def respond(request: Request) -> Response:
            _refuse_cross_site(request)
            call = ApiRequest(request, await self.log_in(request), self._broker, self._catalog)
            if not call.holds(route.role):
                raise route.role.refusal(call.user)
            if call.has("vhost"):
                await _require_vhost(route, call)
            with acting_as(call.user.actor):
                return await _answer_within_memory(route, call)

        return answering_errors(respond)

    @property
    def can_check_logins(self) -> bool:
        return self._catalog.has_joined

    async def log_in(self, request: Request) -> Principal:
        if not self.can_check_logins:
            raise unavailable("this node is waiting for its cluster")
        if FROM_OPERATOR in request.scope:
            return LOCAL_OPERATOR
        host = request.client.host if request.client else ""
        try:
            user = await self._broker.authenticate(_credentials(request), host)
        except LoginError:
            raise _login_failed() from None
        if self._broker.is_loopback_user(user.name) and not self.is_addressed_locally(request):
            raise not_authorized(f"{user.name} may not log in through a host name; use localhost")
        return user

    def is_addressed_locally(self, request: Request) -> bool:
        """False for a site's own name, which its owner can point at a visitor's loopback."""
        authority = request.headers.get("host", "").lower()
        host = authority.partition(":")[0]
        if authority.startswith("[") or "." not in host or host.endswith(".localhost"):
            return True
        try:
            ip_address(host)
        except ValueError:
            return host in (self._node.name.lower(), self._node.bind.lower())
        return True


async def _answer_within_memory(route: Route, call: ApiRequest) -> Response:
    """Run the route's handler, and charge a GET's answer to the memory budget.

    If there is no room, the answer is dropped so that it holds no memory during the wait. The
    handler runs again once that much is reserved.
    """
    response = await route.handler(call)
    if route.method != "GET" or call.memory.try_reserve_answer(size_bytes := len(response.body)):
        return response
    del response
    await call.memory.reserve_answer(size_bytes)
    return await route.handler(call)


async def _require_vhost(route: Route, call: ApiRequest) -> None:
    """Creating a vhost names it {name} in the path, so that it need not exist."""
    name = call.name("vhost")
    try:
        await call.catalog.find(lambda now: now.vhost(name))
    except NotFoundError as error:
        if isinstance(route.handler, EvenWithoutVHost):
            return
        if route.method in ("PUT", "POST"):
            raise ApiError(404, "not_found", error.detail, "vhost_not_found") from None
        raise
    reaches_all = call.holds(Role.MONITORING if route.method == "GET" else Role.ADMINISTRATOR)
    if not (reaches_all or call.is_member_of(name)):
        raise not_authorized(
            f"access to vhost '{name}' refused for user '{call.user.name}'",
            NOT_OWN_OBJECT if route.role is Role.POLICYMAKER else NOT_OWN_VHOST,
        )


def _login_failed(advice: str = "") -> ApiError:
    return ApiError(401, "not_authorized", f"Login failed{advice}", "Not_Authorized")


def _credentials(request: Request) -> PasswordCredentials:
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        raise _login_failed(": send a user name and a password by Basic authentication")
    try:
        name, _, password = b64decode(encoded).partition(b":")
        return PasswordCredentials(name.decode(), password)
    except (binascii.Error, ValueError):
        raise _login_failed() from None


def _refuse_cross_site(request: Request) -> None:
    """A browser adds remembered credentials to any page's requests, but says whose they are."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_own = site in ("same-origin", "none")
    else:
        origin = headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == headers.get("host")
    if not (is_own or request.scope.get(FROM_ALLOWED_ORIGIN)):
        raise ApiError(403, "forbidden", "requests from another site's pages are refused")
