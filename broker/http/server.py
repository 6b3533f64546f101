"""Runs the API on Hypercorn, in the node's own Trio run.

Connections are accepted here, because in Hypercorn's own loop an error in one would end the node,
and its certificate could not change.
"""

import logging
from collections.abc import Mapping
from functools import partial

import trio
from hypercorn.config import Config
from starlette.types import ASGIApp
from structlog.typing import FilteringBoundLogger

from broker.http.connection import HttpConnection, ServerLoad
from broker.transport.certificates import Certificates
from broker.transport.descriptors import SocketBudget
from broker.transport.tls import HANDSHAKE_TIMEOUT_S
from cluster.network import Address, listening_socket

# Hypercorn's queue must hold two events even if nobody reads them: the end of the request and the
# end of the connection.
QUEUED_READS = 2
LISTEN_BACKLOG = 1024


async def serve(
    application: ASGIApp,
    sockets: Mapping[trio.socket.SocketType, Certificates | None],
    budget: SocketBudget,
    most_connections: int,
    log: FilteringBoundLogger,
) -> None:
    """Each listening socket that has certificates speaks HTTPS."""
    config, load = _config(), ServerLoad(most_connections)

    async def serve_connection(certificates: Certificates | None, plain: trio.SocketStream) -> None:
        """Trio closes the socket afterwards."""
        is_admitted = budget.take(is_http=True)
        try:
            if is_admitted:
                stream = _secured(plain, certificates) if certificates else plain
                await HttpConnection(application, config, load, stream).run()
        except Exception:
            log.debug("HTTP connection failed", exc_info=True)
        finally:
            load.free_connections.release()
            if is_admitted:
                budget.release()

    async with trio.open_nursery() as nursery:
        for listening, certificates in sockets.items():
            listener = _LimitedListener(trio.SocketListener(listening), load.free_connections)
            nursery.start_soon(
                trio.serve_listeners, partial(serve_connection, certificates), [listener]
            )


class _LimitedListener(trio.abc.Listener[trio.SocketStream]):
    """Leaves clients in the kernel's backlog while the node has no place for a connection."""

    def __init__(self, listener: trio.SocketListener, places: trio.Semaphore) -> None:
        self._listener, self._places = listener, places

    async def accept(self) -> trio.SocketStream:
        """The caller releases the connection's place."""
        await self._places.acquire()
        try:
            return await self._listener.accept()
        except BaseException:
            self._places.release()
            raise

    async def aclose(self) -> None:
        await self._listener.aclose()


def _config() -> Config:
    config = Config()
    config.errorlog = logging.getLogger("hypercorn")
    config.errorlog.setLevel(logging.WARNING)
    config.include_server_header = False
    config.max_app_queue_size = QUEUED_READS
    config.ssl_handshake_timeout = HANDSHAKE_TIMEOUT_S
    return config


def listen(address: Address) -> trio.socket.SocketType:
    """Raises OSError."""
    return trio.socket.from_stdlib_socket(listening_socket(address, LISTEN_BACKLOG))


def _secured(plain: trio.SocketStream, certificates: Certificates) -> trio.abc.Stream:
    context = certificates.current.http
    return trio.SSLStream(plain, context, server_side=True, https_compatible=True)
