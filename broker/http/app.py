"""Puts the routes together as one web application."""

from collections.abc import Mapping, Sequence
from itertools import starmap
from string import punctuation
from urllib.parse import quote_from_bytes

import trio
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from broker import console
from broker.core.memory import MemoryBudget
from broker.http import health, metrics
from broker.http.authentication import RequestAuthenticator
from broker.http.calls import ApiError, Route, Routes, error_response, json_response, not_found
from broker.http.memory import HttpMemory, RequestMemory
from broker.http.node_status import LocalNode
from broker.http.prometheus import MetricsCollector
from broker.http.site import Site
from broker.http.writing import AnswerWriter
from broker.model.product import RABBITMQ_VERSION


def create_app(
    api_routes: Routes,
    logins: RequestAuthenticator,
    open_routes: Sequence[routing.Route],
    collector: MetricsCollector,
    node: LocalNode,
    budget: MemoryBudget,
    metrics_ports: Mapping[int, list[routing.Route]],
    site: Site,
) -> ASGIApp:
    """The API, the metrics and the console. Of two routes that match, the first is taken.

    The `open_routes` need no login. Each of the `metrics_ports` serves only its own routes.
    """

    async def readiness(_: Request) -> Response:
        """Needs no login: probes have none, and a starting node cannot check one."""
        return health.readiness(node)

    routes = [
        routing.Route("/api/health/checks/ready-to-serve-clients", readiness),
        routing.Route("/api/version", _version),
        routing.Route("/metrics", metrics.endpoint(collector, logins)),
        *open_routes,
        *console.routes(),
        *(
            routing.Route(f"/api/{r.path}", logins.endpoint(r), methods=[r.method])
            for r in starmap(Route, api_routes)
        ),
    ]
    memory = HttpMemory(budget)
    api = site.around(_within(memory, _application(routes)))
    by_port = {port: _within(memory, _application(its)) for port, its in metrics_ports.items()}

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        app = by_port.get(scope["server"][1], api) if scope.get("server") else api
        await app(scope, receive, send)

    return serve


def _within(shared_memory: HttpMemory, app: ASGIApp) -> ASGIApp:
    """Give each request its part of the memory budget, and its path as the routes expect it."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        memory = RequestMemory(shared_memory)
        try:
            with trio.CancelScope() as answering:
                writer = AnswerWriter(send, memory, answering)
                state = {"memory": memory, "writer": writer}
                scope = {**scope, "path": _routed_path(scope["raw_path"]), "state": state}
                await app(scope, receive, writer.send)
        finally:
            memory.release()

    return serve


def _application(routes: Sequence[routing.BaseRoute]) -> ASGIApp:
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    app.router.redirect_slashes = False
    return app


async def _version(_: Request) -> Response:
    """Needs no login, as in RabbitMQ. Any AMQP client is told the same before it logs in."""
    return json_response(RABBITMQ_VERSION)


def _routed_path(raw_path: bytes) -> str:
    """Still quoted, since names may hold slashes. Some tools give the default exchange no name."""
    parts = quote_from_bytes(raw_path, safe=punctuation).removesuffix("/").split("/")
    if parts[1:3] == ["api", "exchanges"] and parts[4:5] == [""]:
        parts[4] = "amq.default"
    return "/".join(parts) or "/"


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code == 404:
        return error_response(not_found())
    return error_response(ApiError(error.status_code, error.detail, error.detail))
