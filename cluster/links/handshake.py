"""The handshake that identifies a peer, and decides whether to accept its connection.

After TLS the dialler greets, the acceptor greets back, and the dialler confirms. Both check the
same two greetings by the same rules, so both can say why a connection is refused.
"""

from collections.abc import Callable

import msgspec
import trio

from cluster.links.connection import Connection
from cluster.links.errors import PeerError
from cluster.links.framing import Payload
from raft.workers import WorkerId, node_of, number_of

OLDEST_VERSION = 1
NEWEST_VERSION = 1
_MAX_GREETING_BYTES = 4096


class Hello(msgspec.Struct, frozen=True):
    """Identifies a worker to a peer: its name, and the ids of its node and cluster."""

    name: str
    node_id: int
    boot_id: int
    cluster_id: int  # 0 until the node belongs to a cluster.
    disk_report: bytes = b""  # For the layer above, which compares disks before it links.
    worker_count: int = 1

    @property
    def worker(self) -> WorkerId:
        return WorkerId(node_of(self.name), number_of(self.name), self.worker_count)


class Greeting(msgspec.Struct, frozen=True):
    """Opens a connection with the sender's `Hello`, its versions and the connection's purpose.

    It is JSON whose unknown fields are ignored, so that any two versions can read each other's.
    """

    hello: Hello
    port: int  # Where the sender listens.
    oldest_version: int
    newest_version: int
    # The dialler sets these two. The name is None if it calls an address and wants no link.
    expected_name: str | None = None
    is_bulk: bool = False


async def greet(connection: Connection, ours: Callable[[], Greeting], silence_s: float) -> Greeting:
    """Run the dialler's side. Raises ConnectionError, or TooSlowError after `silence_s`."""
    connection.flush()
    while not connection.is_secure:
        await _read(connection, silence_s)
    greeting = ours()
    connection.send(msgspec.json.encode(greeting))
    answer = _decode(await _next_message(connection, silence_s))
    _check_compatible(dialler=greeting, acceptor=answer, peer=answer.hello.name)
    connection.send(b"")
    return answer


async def answer(
    connection: Connection, ours: Callable[[], Greeting], silence_s: float
) -> Greeting:
    """Run the acceptor's side. It raises the same errors as `greet`."""
    greeting = _decode(await _next_message(connection, silence_s))
    reply = ours()
    connection.send(msgspec.json.encode(reply))
    _check_compatible(dialler=greeting, acceptor=reply, peer=greeting.hello.name)
    await _next_message(connection, silence_s)  # A dialler that has given up never confirms.
    return greeting


def _check_compatible(dialler: Greeting, acceptor: Greeting, peer: str) -> None:
    caller, callee = dialler.hello, acceptor.hello
    if caller.name == callee.name:
        cause = f"both ends are named {caller.name!r}: each node needs its own name and address"
    elif dialler.expected_name not in (None, callee.name):
        cause = (
            f"{caller.name!r} dialled the address of {dialler.expected_name!r} and reached "
            f"{callee.name!r}: check its list of peers"
        )
    elif caller.cluster_id and callee.cluster_id and caller.cluster_id != callee.cluster_id:
        cause = (
            f"{caller.name!r} belongs to cluster {caller.cluster_id:x} and {callee.name!r} to "
            f"cluster {callee.cluster_id:x}: check their data directories and lists of peers"
        )
    elif max(dialler.oldest_version, acceptor.oldest_version) > min(
        dialler.newest_version, acceptor.newest_version
    ):
        cause = f"{_versions(dialler)} and {_versions(acceptor)}: upgrade the older node"
    else:
        return
    raise PeerError(cause, peer)


def _versions(greeting: Greeting) -> str:
    oldest, newest = greeting.oldest_version, greeting.newest_version
    return f"{greeting.hello.name!r} speaks link protocol versions {oldest} to {newest}"


def _decode(payload: Payload) -> Greeting:
    if len(payload) > _MAX_GREETING_BYTES:
        raise PeerError(f"its greeting is longer than {_MAX_GREETING_BYTES} bytes")
    try:
        greeting = msgspec.json.decode(payload, type=Greeting)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PeerError("its greeting is malformed") from error
    if not 0 < greeting.port < 65536:
        raise PeerError("its greeting names an impossible port")
    return greeting


async def _next_message(connection: Connection, silence_s: float) -> Payload:
    while not connection.inbox:
        await _read(connection, silence_s)
    return connection.inbox.popleft()


async def _read(connection: Connection, silence_s: float) -> None:
    with trio.fail_after(silence_s):
        await connection.read()
