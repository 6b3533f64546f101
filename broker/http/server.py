"""Runs the API on Hypercorn, in the node's own Trio run.

Connections are accepted here, because in Hypercorn's own loop an error in one would end the node,
and its certificate could not change.
"""

import logging
import socket
from collections.abc import Mapping
from functools import partial

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp
from structlog.typing import FilteringBoundLogger

from broker.transport.certificates import Certificates
from broker.transport.descriptors import SocketBudget
from broker.transport.tls import HANDSHAKE_TIMEOUT_S
from cluster.network import Address

LISTEN_BACKLOG = 1024


async def serve(
    application: ASGIApp,
    sockets: Mapping[trio.socket.SocketType, Certificates | None],
    budget: SocketBudget,
    log: FilteringBoundLogger,
) -> None:
    """Each listening socket that has certificates speaks HTTPS."""
    app = ASGIWrapper(application)  # type: ignore[arg-type]  # Two ASGI typings.
    config, context = _config(), WorkerContext(max_requests=None)

    async def serve_connection(certificates: Certificates | None, plain: trio.SocketStream) -> None:
        if not budget.take(is_http=True):
            return  # Trio closes the socket.
        stream = _secured(plain, certificates) if certificates else plain
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_close_when_cancelled, plain)
                await TCPServer(app, config, context, ConnectionState({}), stream)  # type: ignore[arg-type]
                nursery.cancel_scope.cancel()
        except Exception:
            log.debug("HTTP connection failed", exc_info=True)
        finally:
            budget.release()

    async with trio.open_nursery() as nursery:
        for listening, certificates in sockets.items():
            listener = trio.SocketListener(listening)
            nursery.start_soon(
                trio.serve_listeners, partial(serve_connection, certificates), [listener]
            )


def _config() -> Config:
    config = Config()
    config.errorlog = logging.getLogger("hypercorn")
    config.errorlog.setLevel(logging.WARNING)
    config.include_server_header = False
    config.ssl_handshake_timeout = HANDSHAKE_TIMEOUT_S
    return config


def listen(address: Address) -> trio.socket.SocketType:
    """Raises OSError."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    raw = socket.create_server(
        address, family=family, backlog=LISTEN_BACKLOG, dualstack_ipv6=address.host == "::"
    )
    return trio.socket.from_stdlib_socket(raw)


def _secured(plain: trio.SocketStream, certificates: Certificates) -> trio.abc.Stream:
    context = certificates.current.http
    return trio.SSLStream(plain, context, server_side=True, https_compatible=True)


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its sends, so a client that reads nothing could keep the node running."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()
