"""Reads the PROXY protocol's header, in which a load balancer names the client behind it.

It takes no byte beyond the header, so TLS or the client's protocol can read on from there.
"""

import re
import struct
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from broker.transport.terms import PreambleError
from cluster.network import Address, Socket

V2_SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"
V2_LOCAL, V2_PROXY = 0x20, 0x21  # The version and the command share a byte.
V2_ENDS = {0x11: struct.Struct(">4s4sHH"), 0x21: struct.Struct(">16s16sHH")}  # TCP over IPv4, IPv6.
V1_MOST_BYTES = 107
SKIP_BYTES = 4096

_V1_LINE = re.compile(r"PROXY TCP([46]) ([0-9a-fA-F.:]+) ([0-9a-fA-F.:]+) ([0-9]+) ([0-9]+)\r\n")


class Ends(NamedTuple):
    """The addresses of the connection that the client made to the proxy."""

    client: Address
    server: Address


class ProxyHeaderError(PreambleError):
    """A connection did not begin with a valid header."""


async def read_header(socket: Socket) -> Ends | None:
    """None means that the proxy speaks for itself, as in a health check.

    Raises ProxyHeaderError, or ConnectionError if the peer hangs up. The caller sets a deadline.
    """
    start = await _read(socket, 6)
    if start == b"PROXY ":
        return await _read_v1(socket, start)
    if V2_SIGNATURE.startswith(start) and start + await _read(socket, 6) == V2_SIGNATURE:
        return await _read_v2(socket)
    raise ProxyHeaderError("it sent no PROXY header, which proxy_protocol requires")


async def _read_v1(socket: Socket, line: bytes) -> Ends | None:
    while not line.endswith(b"\n") and len(line) < V1_MOST_BYTES:
        line += await _read(socket, 1)
    if line.startswith(b"PROXY UNKNOWN") and line.endswith(b"\r\n"):
        return None
    try:
        if not (found := _V1_LINE.fullmatch(line.decode("ascii"))):
            raise ValueError
        parse = IPv4Address if found[1] == "4" else IPv6Address
        return Ends(*(Address.parse(f"[{parse(found[at])}]:{found[at + 2]}") for at in (2, 3)))
    except ValueError:
        raise ProxyHeaderError("its PROXY header of version 1 is malformed") from None


async def _read_v2(socket: Socket) -> Ends | None:
    command, family, size_bytes = struct.unpack(">BBH", await _read(socket, 4))
    layout = V2_ENDS.get(family) if command == V2_PROXY else None
    if command not in (V2_LOCAL, V2_PROXY) or (layout and size_bytes < layout.size):
        raise ProxyHeaderError("its PROXY header of version 2 is malformed")
    ends = None
    if layout:
        client, server, client_port, server_port = layout.unpack(await _read(socket, layout.size))
        hosts = str(ip_address(client)), str(ip_address(server))
        ends = Ends(Address(hosts[0], client_port), Address(hosts[1], server_port))
        size_bytes -= layout.size
    while size_bytes:  # Optional fields, of which none is needed.
        size_bytes -= len(await _read(socket, min(size_bytes, SKIP_BYTES)))
    return ends


async def _read(socket: Socket, size_bytes: int) -> bytes:
    data = b""
    while (missing := size_bytes - len(data)) > 0:
        if not (more := socket.try_receive(missing) or await socket.receive(missing)):
            raise ConnectionError("the peer hung up")
        data += more
    return data
