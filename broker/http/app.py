"""The API's routes."""

from string import punctuation
from urllib.parse import quote_from_bytes

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker import console
from broker.http import (
    bindings,
    clients,
    definitions,
    exchanges,
    health,
    membership,
    messages,
    metrics,
    nodes,
    parameters,
    policies,
    queues,
    streams,
    users,
    vhosts,
)
from broker.http.calls import ApiError, Route, error_response
from broker.http.guard import guarded
from broker.monitoring.browsing import PeekReporter
from broker.monitoring.clients import ClientReporter
from broker.monitoring.vitals import VitalsReporter
from broker.node import Node

ROUTES = [
    Route(*route)
    for routes in (
        membership.ROUTES,
        streams.ROUTES,
        nodes.ROUTES,
        health.ROUTES,
        vhosts.ROUTES,
        users.ROUTES,
        policies.ROUTES,
        parameters.ROUTES,
        exchanges.ROUTES,
        queues.ROUTES,
        bindings.ROUTES,
        messages.ROUTES,
        clients.ROUTES,
        definitions.ROUTES,
    )
    for route in routes
]

# Answers hold users' text, which a browser must never run, frame or keep.
SAFETY_HEADERS = {
    b"x-content-type-options": b"nosniff",
    b"content-security-policy": b"default-src 'none'; frame-ancestors 'none'",
    b"cache-control": b"no-store",
}


def create_app(node: Node) -> ASGIApp:
    """Also makes the node answer other nodes' questions about it."""
    _start_reporting(node)

    async def readiness(_: Request) -> Response:
        """Needs no login: probes have none, and a starting node cannot check one."""
        return health.readiness(node)

    routes = [
        routing.Route("/api/health/checks/ready-to-serve-clients", readiness),
        routing.Route("/metrics", metrics.endpoint(node)),
        *console.routes(),
        *(routing.Route(f"/api/{r.path}", guarded(node, r), methods=[r.method]) for r in ROUTES),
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


def _start_reporting(node: Node) -> None:
    broker = node.broker
    ClientReporter(broker, node.clients)
    PeekReporter(broker)
    VitalsReporter(node)
    broker.services.nursery.start_soon(broker.status.sample_forever)


def _routed_path(raw_path: bytes) -> str:
    """Still quoted, since names may hold slashes. Some tools give the default exchange no name."""
    parts = quote_from_bytes(raw_path, safe=punctuation).removesuffix("/").split("/")
    if parts[1:3] == ["api", "exchanges"] and parts[4:5] == [""]:
        parts[4] = "amq.default"
    return "/".join(parts) or "/"


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return error_response(ApiError(error.status_code, error.detail, error.detail))
