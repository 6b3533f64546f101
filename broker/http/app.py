"""Puts the routes together as one web application."""

from itertools import starmap
from string import punctuation
from urllib.parse import quote_from_bytes

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker import console
from broker.http import health, metrics
from broker.http.authentication import RequestAuthenticator
from broker.http.calls import ApiError, Route, Routes, error_response
from broker.http.node_status import LocalNode
from broker.http.prometheus import MetricsCollector

# Answers hold users' text, which a browser must never run, frame or keep.
SAFETY_HEADERS = {
    b"x-content-type-options": b"nosniff",
    b"content-security-policy": b"default-src 'none'; frame-ancestors 'none'",
    b"cache-control": b"no-store",
}


def create_app(
    api_routes: Routes, logins: RequestAuthenticator, collector: MetricsCollector, node: LocalNode
) -> ASGIApp:
    """The API, the metrics and the console. Of two routes that match, the first is taken."""

    async def readiness(_: Request) -> Response:
        """Needs no login: probes have none, and a starting node cannot check one."""
        return health.readiness(node)

    routes = [
        routing.Route("/api/health/checks/ready-to-serve-clients", readiness),
        routing.Route("/metrics", metrics.endpoint(collector, logins)),
        *console.routes(),
        *(
            routing.Route(f"/api/{r.path}", logins.endpoint(r), methods=[r.method])
            for r in starmap(Route, api_routes)
        ),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    app.router.redirect_slashes = False

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = list({**SAFETY_HEADERS, **dict(message["headers"])}.items())
            await send(message)

        if scope["type"] == "http":
            scope = {**scope, "path": _routed_path(scope["raw_path"])}
        await app(scope, receive, send_safely)

    return serve


def _routed_path(raw_path: bytes) -> str:
    """Still quoted, since names may hold slashes. Some tools give the default exchange no name."""
    parts = quote_from_bytes(raw_path, safe=punctuation).removesuffix("/").split("/")
    if parts[1:3] == ["api", "exchanges"] and parts[4:5] == [""]:
        parts[4] = "amq.default"
    return "/".join(parts) or "/"


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return error_response(ApiError(error.status_code, error.detail, error.detail))
