"""Joining: a node that nobody dials calls a member, and says where it can be reached.

A new node does this. So does one that has moved, or that has no leader and may be forgotten.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping

from msgspec import Struct, msgpack
from structlog.typing import FilteringBoundLogger

from cluster import metadata, node_changes
from cluster.identity import FoundingRecord
from cluster.leases import AWAIT_APPLIED
from cluster.links import MalformedMessage
from cluster.messenger import PeerMessenger, decode
from cluster.network import Address
from cluster.node_storage import NodeStorage
from cluster.registry import NodeRecord, RefusedError, Registry

ATTEMPTS_PER_WARNING = 10


class JoinAccepted(Struct, tag="Admitted"):
    """Admits a node, and tells it the cluster's founding record and members."""

    founding: FoundingRecord
    nodes: list[NodeRecord]


class JoinRefused(Struct, tag="Refused"):
    """Tells a node why it may not join."""

    reason: str


class JoinDeferred(Struct, tag="NotNow"):
    """Tells a node to try again, because the asked node has no current metadata."""


class _Answer(Struct):
    """Wraps the answer to a join request for encoding."""

    verdict: JoinAccepted | JoinRefused | JoinDeferred


class JoinHandler:
    """Answers a node's request to join the cluster."""

    def __init__(
        self,
        messenger: PeerMessenger,
        storage: NodeStorage,
        current_registry: Callable[[], Registry | None],
        change: Callable[[metadata.Operation], Awaitable[object]],
    ) -> None:
        self._messenger, self._storage = messenger, storage
        self._current_registry, self._change = current_registry, change
        messenger.links.answer_call = self._answer

    async def _answer(self, request: bytes) -> bytes:
        try:
            answer = _Answer(await self._admit(decode(request, metadata.NodeStarted)))
        except RefusedError as refusal:
            answer = _Answer(JoinRefused(str(refusal)))
        return msgpack.encode(answer)

    async def _admit(self, join_request: metadata.NodeStarted) -> JoinAccepted | JoinDeferred:
        node, founding = join_request.node, self._storage.identity.founding
        registry = self._current_registry()
        if registry is None or founding is None:
            return JoinDeferred()
        node_changes.check_admissible(
            registry, node, join_request.supported_version, join_request.was_member
        )
        known, linked = registry.nodes.get(node.name), self._messenger.peers.get(node.name)
        if known and linked and known.node_id == linked.node_id:
            # The first release sends no boot id.
            is_other_boot = join_request.boot_id not in (0, linked.boot_id)
            is_other = linked.node_id != node.node_id or is_other_boot
            if is_other and await self._is_running(node.name):
                raise RefusedError(f"a running node is already named {node.name}; change --name")
        if known is None or _id_and_address(known) != _id_and_address(node):
            await self._change(join_request)
        return JoinAccepted(founding, list(registry.nodes.values()))

    async def _is_running(self, node: str) -> bool:
        """Call the node, because a link stays up for a second after its peer has lost power."""
        try:
            return await self._messenger.call(node, AWAIT_APPLIED, 0)
        except ConnectionError:
            return False


def _id_and_address(node: NodeRecord) -> tuple[int, str, int]:
    return node.node_id, node.host, node.port


class AddressBook:
    """Keeps the other nodes' addresses for dialling, and sends them join requests.

    The addresses are stored outside the log, which cannot be trusted until the peers are reached.
    """

    def __init__(
        self,
        messenger: PeerMessenger,
        storage: NodeStorage,
        peers: Mapping[str, Address],
        seed: Address | None,
        log: FilteringBoundLogger,
    ) -> None:
        self._links, self._storage, self._seed, self._log = messenger.links, storage, seed, log
        self._name = storage.identity.name
        self._attempts, self._is_founder = 0, seed is None and self._name in peers
        self._linked = messenger.peers
        # Until the registry is current the flags come first, as all nodes may have moved at once.
        self._untried = dict(storage.identity.others)
        self._dial({**storage.identity.others, **peers})

    def _dial(self, addresses: Mapping[str, Address]) -> None:
        self._addresses = {name: at for name, at in addresses.items() if name != self._name}
        self._links.set_addresses(self._addresses)

    def dial_also(self, addresses: Mapping[str, Address]) -> None:
        if not addresses.keys() <= {self._name, *self._addresses}:
            self._dial({**addresses, **self._addresses})

    def try_other_addresses(self) -> None:
        """Where flags and stored addresses differ, either may be outdated, so they take turns."""
        swapped = {name: at for name, at in self._untried.items() if name not in self._linked}
        self._untried |= {name: self._addresses[name] for name in swapped}
        self._dial(self._addresses | swapped)

    def follow(self, nodes: Iterable[NodeRecord]) -> None:
        self._untried = {}
        others = {n.name: Address(n.host, n.port) for n in nodes if n.name != self._name}
        self._storage.amend_identity(others=others)
        if others != self._addresses:
            self._dial(others)

    async def ask_to_join(self, join_request: metadata.NodeStarted) -> JoinAccepted | None:
        """Send a join request to the next known address. Raises RefusedError if it is refused."""
        addresses = [*filter(None, [self._seed]), *self._addresses.values()]
        if not addresses:
            return None
        address = addresses[self._attempts % len(addresses)]
        self._attempts += 1
        try:
            answer = await self._links.call_address(address, msgpack.encode(join_request))
            verdict = decode(answer, _Answer).verdict
        except (ConnectionError, MalformedMessage) as error:
            self._note_failure(address, str(error))
            return None
        if isinstance(verdict, JoinRefused):
            raise RefusedError(verdict.reason)
        if isinstance(verdict, JoinDeferred):
            self._note_failure(address, "that node has no majority yet")
            return None
        self.follow(verdict.nodes)
        return verdict

    def _note_failure(self, address: Address, cause: str) -> None:
        is_first = self._attempts % ATTEMPTS_PER_WARNING == 1
        if is_first and not self._is_founder and not self._storage.identity.founding:
            self._log.warning("cannot join yet", through=str(address), cause=cause)
