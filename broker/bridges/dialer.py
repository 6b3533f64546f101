"""Opens a socket to another broker, with TLS if its URI says so."""

import os
import ssl
from pathlib import Path

import trio

from broker.bridges.errors import RemoteError
from broker.bridges.uri import BrokerUri
from broker.transport.tls import EncryptedSocket, new_client_context
from cluster.network import Network, Socket

CONNECT_TIMEOUT_MS = 10_000


class Dialer:
    """Connects to the broker that a URI names."""

    def __init__(self, network: Network) -> None:
        self._network = network

    async def dial(self, uri: BrokerUri) -> Socket:
        """The caller must close the socket. Raises RemoteError."""
        timeout_s = connect_timeout_s(uri)
        with trio.move_on_after(timeout_s):
            try:
                if uri.scheme == "amqps":
                    return await self._dial_with_tls(uri)
                return await self._network.connect(uri.address)
            except OSError as error:
                raise RemoteError(f"cannot connect to {uri}: {_cause(error)}") from error
        raise RemoteError(f"cannot connect to {uri}: no answer within {timeout_s:g} s")

    async def _dial_with_tls(self, uri: BrokerUri) -> Socket:
        context = await trio.to_thread.run_sync(_context_for, uri, abandon_on_cancel=True)
        name = uri.query.get("server_name_indication", uri.host)
        if name == "disable":
            name, context.check_hostname = None, False
        plain = await self._network.connect(uri.address)
        try:
            return await EncryptedSocket.dial(plain, context, name)
        except BaseException:
            plain.close()
            raise


def connect_timeout_s(uri: BrokerUri) -> float:
    return (int(uri.query.get("connection_timeout", 0)) or CONNECT_TIMEOUT_MS) / 1000


def _context_for(uri: BrokerUri) -> ssl.SSLContext:
    """Read the files anew for each connection, so that renewed ones take effect."""
    ca, cert, key = (
        Path(path) if (path := uri.query.get(name)) else None
        for name in ("cacertfile", "certfile", "keyfile")
    )
    context = new_client_context(ca, cert, key, uri.query.get("password"))
    if uri.query.get("verify") == "verify_none":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _cause(error: OSError) -> str:
    is_system_error = error.errno is not None and error.errno > 0
    return os.strerror(error.errno or 0) if is_system_error else error.strerror or str(error)
