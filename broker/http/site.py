"""Fits the API and the console into an operator's site: a path prefix, and other sites' pages."""

from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

ANY_ORIGIN = "*"
FROM_ALLOWED_ORIGIN = "leveret.from_allowed_origin"  # Keys in a request's scope.
FROM_OPERATOR = "leveret.from_operator"  # The request came over the control socket.


class Site(NamedTuple):
    """Says under which path the management ports also answer, and whose pages may call them."""

    path_prefix: str = ""
    origins: tuple[str, ...] = ()
    preflight_max_age_s: int = 1800

    def around(self, app: ASGIApp) -> ASGIApp:
        if self.path_prefix:
            app = _also_under(self.path_prefix, app)
        return _open_to(self.origins, self.preflight_max_age_s, app) if self.origins else app


def _also_under(prefix: str, app: ASGIApp) -> ASGIApp:
    """The paths without the prefix stay, since probes and commands use them."""
    bare, directory = prefix.encode(), f"{prefix}/".encode()

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["raw_path"]
        if path == bare:  # The console's links are relative, so its address needs the slash.
            await RedirectResponse(f"{prefix}/", 302)(scope, receive, send)
        elif path.startswith(directory) and FROM_OPERATOR not in scope:
            await app({**scope, "raw_path": path.removeprefix(bare)}, receive, send)
        else:
            await app(scope, receive, send)

    return serve


def _open_to(origins: tuple[str, ...], max_age_s: int, app: ASGIApp) -> ASGIApp:
    """Only a site that is named may read answers to a login that the browser has remembered."""
    is_open_to_all = ANY_ORIGIN in origins

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin", "null")
        is_allowed = origin != "null" and (is_open_to_all or origin in origins)
        await app({**scope, FROM_ALLOWED_ORIGIN: is_allowed}, receive, send)

    return CORSMiddleware(
        serve,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials=not is_open_to_all,
        max_age=max_age_s,
    )
