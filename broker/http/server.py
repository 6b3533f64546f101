"""Runs the API on Hypercorn, in the node's own Trio run.

Connections are accepted here, because in Hypercorn's own loop an error in one would end the node,
and its certificate could not change.
"""

import logging
import socket
from contextlib import ExitStack
from functools import partial

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState

from broker.http.app import create_app
from broker.node import Node, cannot_listen
from broker.tls.certificates import Certificates
from broker.tls.sockets import HANDSHAKE_TIMEOUT_S

LISTEN_BACKLOG = 1024


async def serve(node: Node) -> None:
    app = ASGIWrapper(create_app(node))  # type: ignore[arg-type]  # Two ASGI typings.
    config, context = _config(), WorkerContext(max_requests=None)

    async def converse(certificates: Certificates | None, plain: trio.SocketStream) -> None:
        stream = _secured(plain, certificates) if certificates else plain
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_close_when_cancelled, plain)
                await TCPServer(app, config, context, ConnectionState({}), stream)  # type: ignore[arg-type]
                nursery.cancel_scope.cancel()
        except Exception:
            node.broker.services.log.debug("HTTP connection failed", exc_info=True)

    ports = {"http_port": None} | ({"https_port": node.certificates} if node.certificates else {})
    with ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            for setting, certificates in ports.items():
                listener = trio.SocketListener(stack.enter_context(_listen(node, setting)))
                nursery.start_soon(
                    trio.serve_listeners, partial(converse, certificates), [listener]
                )


def _config() -> Config:
    config = Config()
    config.errorlog = logging.getLogger("hypercorn")
    config.errorlog.setLevel(logging.WARNING)
    config.include_server_header = False
    config.ssl_handshake_timeout = HANDSHAKE_TIMEOUT_S
    return config


def _listen(node: Node, setting: str) -> trio.socket.SocketType:
    address = node.settings.listeners[setting]
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        raw = socket.create_server(
            address, family=family, backlog=LISTEN_BACKLOG, dualstack_ipv6=address.host == "::"
        )
    except OSError as error:
        raise cannot_listen(address, setting, error) from error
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
