"""Who gets through to a route."""

from collections.abc import Awaitable, Callable, Iterable
from ipaddress import ip_address

from starlette.requests import Request
from starlette.responses import Response

from broker.auth.credentials import (
    LOCAL_OPERATOR,
    BackendError,
    LoginError,
    PasswordCredentials,
    Principal,
)
from broker.auth.rights import KnownRights, Question, VHostQuestion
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
from broker.pacing import paced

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

    def __init__(
        self, broker: Broker, catalog: CatalogView, node: LocalNode, takes_only_tokens: bool
    ) -> None:
        self._broker, self._catalog, self._node = broker, catalog, node
        self._takes_only_tokens = takes_only_tokens

    def endpoint(self, route: Route) -> Endpoint:
        async def respond(request: Request) -> Response:
            refuse_cross_site(request)
            call = ApiRequest(request, await self.log_in(request), self._broker, self._catalog)
            if not call.holds(route.role):
                raise route.role.refusal(call.user)
            if call.has("vhost"):
                await _require_vhost(route, call)
            elif not call.holds(Role.MONITORING):  # A listing then covers the caller's vhosts.
                call.user = await with_known_vhosts(call.user, list(self._catalog.now.vhosts))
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
            user = await self._broker.authenticate(
                _credentials(request, self._takes_only_tokens), host
            )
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


async def with_known_vhosts(user: Principal, vhosts: Iterable[str]) -> Principal:
    """Ask the user's backend about these vhosts now, so that a route need not wait for it."""
    if (rights := user.rights) is None:
        return user
    answers: dict[Question, bool] = {}
    try:
        async for vhost in paced(vhosts):
            decided = rights.decide(question := VHostQuestion(vhost))
            answers[question] = await rights.ask(question) if decided is None else decided
    except BackendError:
        raise unavailable(f"the login backend of user '{user.name}' does not answer") from None
    return user._replace(rights=KnownRights(rights, answers))


async def _require_vhost(route: Route, call: ApiRequest) -> None:
    """Creating a vhost names it {name} in the path, so that it need not exist.

    A user who may not list all vhosts gets the same refusal whether or not this one exists.
    """
    name, missing = call.name("vhost"), None
    try:
        await call.catalog.find(lambda now: now.vhost(name))
    except NotFoundError as error:
        missing = error
    reaches_all = call.holds(Role.MONITORING if route.method == "GET" else Role.ADMINISTRATOR)
    if not (reaches_all or (missing and call.holds(Role.MONITORING))):
        call.user = await with_known_vhosts(call.user, [name])
        if not call.is_member_of(name):
            raise not_authorized(
                f"access to vhost '{name}' refused for user '{call.user.name}'",
                NOT_OWN_OBJECT if route.role is Role.POLICYMAKER else NOT_OWN_VHOST,
            )
    if missing and not isinstance(route.handler, EvenWithoutVHost):
        if route.method in ("PUT", "POST"):
            raise ApiError(404, "not_found", missing.detail, "vhost_not_found")
        raise missing


def _login_failed(advice: str = "") -> ApiError:
    return ApiError(401, "not_authorized", f"Login failed{advice}", "Not_Authorized")


def _credentials(request: Request, takes_only_tokens: bool) -> PasswordCredentials:
    header = request.headers.get("authorization", "").encode("latin-1")
    credentials = PasswordCredentials.from_http_header(header)
    if takes_only_tokens and (credentials is None or credentials.name):
        raise _login_failed(": this node takes only bearer tokens")
    if credentials is None:
        raise _login_failed(": send a user name and a password by Basic authentication")
    return credentials


def refuse_cross_site(request: Request) -> None:
    """A browser adds remembered credentials to any page's requests, but says whose they are."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_own = site in ("same-origin", "none")
    else:
        origin = headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == headers.get("host")
    if not (is_own or request.scope.get(FROM_ALLOWED_ORIGIN)):
        raise ApiError(403, "forbidden", "requests from another site's pages are refused")
