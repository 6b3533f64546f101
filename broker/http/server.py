"""Runs the API on Hypercorn, in the node's own Trio run."""

import logging
import socket

from hypercorn.config import Config
from hypercorn.trio import serve as serve_asgi

from broker.http.app import create_app
from broker.node import Node, cannot_listen
from cluster.network import Address


async def serve(node: Node) -> None:
    address = Address(node.settings.bind, node.settings.http_port)
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise cannot_listen(address, "http_port", error) from error
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logging.getLogger("hypercorn")
    config.errorlog.setLevel(logging.WARNING)
    config.graceful_timeout = 0
    config.include_server_header = False
    await serve_asgi(create_app(node), config)  # type: ignore[arg-type]  # Two ASGI typings.
