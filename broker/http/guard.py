"""Who gets through to a route."""

import binascii
from base64 import b64decode
from collections.abc import Awaitable, Callable
from ipaddress import ip_address

from starlette.requests import Request
from starlette.responses import Response

from broker.amqp.errors import AmqpError
from broker.auth import LOOPBACK_USER, LoginError
from broker.catalog.records import UserRecord
from broker.http.calls import (
    ApiError,
    Call,
    Role,
    Route,
    error_response,
    from_amqp,
    not_authorized,
    unavailable,
)
from broker.node import Node

Endpoint = Callable[[Request], Awaitable[Response]]


def answering_errors(respond: Endpoint) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        try:
            return await respond(request)
        except AmqpError as error:
            response = error_response(from_amqp(error))
        except ApiError as error:
            response = error_response(error)
        # A page's own script shows its own login form, and not the browser's.
        is_from_script = request.headers.get("sec-fetch-dest") == "empty"
        if response.status_code == 401 and not is_from_script:
            response.headers["WWW-Authenticate"] = 'Basic realm="Leveret"'
        return response

    return endpoint


def guarded(node: Node, route: Route) -> Endpoint:
    async def respond(request: Request) -> Response:
        _refuse_cross_site(request)
        call = Call(node, request, await log_in(node, request))
        if not call.holds(route.role):
            raise not_authorized(f"this needs a user with the tag {' or '.join(route.role.value)}")
        if call.has("vhost"):
            await _require_vhost(call, is_reading=route.method == "GET")
        return await route.handler(call)

    return answering_errors(respond)


async def _require_vhost(call: Call, is_reading: bool) -> None:
    """Creating a vhost names it {name} in the path, so that it need not exist."""
    name = call.name("vhost")
    await call.catalog.find(lambda now: now.vhost(name))
    if not call.holds(Role.MONITORING if is_reading else Role.ADMINISTRATOR):
        call.access.require_vhost()


async def log_in(node: Node, request: Request) -> UserRecord:
    services = node.broker.services
    if not services.cluster.has_joined:
        raise unavailable("this node is waiting for its cluster")
    name, password = _credentials(request)
    host = request.client.host if request.client else ""
    try:
        user = await services.catalog.logins.check(name, password, host)
    except LoginError as error:
        services.log.warning("HTTP login refused", client=host, user=name[:255], cause=str(error))
        raise not_authorized("Login failed") from None
    if user.name == LOOPBACK_USER and not is_addressed_locally(node, request):
        raise not_authorized(f"{LOOPBACK_USER} may not log in through a host name; use localhost")
    return user


def _credentials(request: Request) -> tuple[str, bytes]:
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        raise not_authorized(
            "Login failed: send a user name and a password by Basic authentication"
        )
    try:
        name, _, password = b64decode(encoded).partition(b":")
        return name.decode(), password
    except (binascii.Error, ValueError):
        raise not_authorized("Login failed") from None


def is_addressed_locally(node: Node, request: Request) -> bool:
    """False for a site's own name, which its owner can point at a visitor's loopback address."""
    authority = request.headers.get("host", "").lower()
    host = authority.partition(":")[0]
    if authority.startswith("[") or "." not in host or host.endswith(".localhost"):
        return True
    try:
        ip_address(host)
    except ValueError:
        return host in (node.settings.name.lower(), node.settings.bind.lower())
    return True


def _refuse_cross_site(request: Request) -> None:
    """A browser adds remembered credentials to any page's requests, but says whose they are."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_own = site in ("same-origin", "none")
    else:
        origin = headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_own:
        raise ApiError(403, "forbidden", "requests from another site's pages are refused")
