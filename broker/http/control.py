"""Serves the API on a Unix socket, without a login, to the user that the node runs as."""

import errno
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from broker.http.calls import no_content
from broker.http.site import FROM_OPERATOR

MOST_CONNECTIONS = 16  # They do not count against the ports', so busy ports fail no health check.


@contextmanager
def listening(path: Path) -> Iterator[trio.socket.SocketType]:
    """Listen at `path`, and remove it afterwards. Raises OSError."""
    _remove_abandoned(path)
    with socket.socket(socket.AF_UNIX) as raw:
        raw.bind(str(path))
        try:
            path.chmod(0o600)  # Nobody can connect before `listen`.
            raw.listen()
            with trio.socket.from_stdlib_socket(raw) as listener:
                yield listener
        finally:
            path.unlink(missing_ok=True)


def _remove_abandoned(path: Path) -> None:
    """Remove the socket that a killed node has left. Anything else stays, and `bind` fails."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()


def create_app(api: ASGIApp, stop_node: Callable[[], None]) -> ASGIApp:
    """The API with the local operator's rights, and a route that no port has."""

    async def stop(_: Request) -> Response:
        stop_node()
        return no_content()

    async def as_operator(scope: Scope, receive: Receive, send: Send) -> None:
        await api({**scope, FROM_OPERATOR: True}, receive, send)

    routes = [Route("/api/control/stop", stop, methods=["POST"])]
    return Router(routes, redirect_slashes=False, default=as_operator)
