"""The API's routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from broker.http import membership, nodes, queues, streams
from broker.http.calls import ApiError, Handler, endpoint, error_response, json_response
from broker.node import Node

ROUTES: list[tuple[str, str, Handler]] = [
    *membership.ROUTES,
    *nodes.ROUTES,
    *queues.ROUTES,
    *streams.ROUTES,
]


def create_app(node: Node) -> ASGIApp:
    async def readiness(_: Request) -> Response:
        """Needs no login: probes have none, and a starting node cannot check one."""
        if node.is_ready:
            return json_response({"status": "ok"})
        return json_response({"status": "failed", "reason": "starting or stopping"}, 503)

    routes = [Route("/api/health/checks/ready-to-serve-clients", readiness)]
    for method, path, handler in ROUTES:
        routes.append(Route(f"/api/{path}", endpoint(node, handler), methods=[method]))
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})

    async def by_raw_path(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope = {**scope, "path": scope["raw_path"].decode("latin-1").removesuffix("/")}
        await app(scope, receive, send)

    return by_raw_path


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return error_response(ApiError(error.status_code, error.detail, error.detail))
