"""How a node that nobody dials gets in: it visits a member, and tells where it can be reached.

A new node does so, and so does one that has moved, or that has lost touch and may be forgotten.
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

VISITS_PER_WARNING = 10


class JoinAccepted(Struct, tag="Admitted"):
    founding: FoundingRecord
    nodes: list[NodeRecord]


class JoinRefused(Struct, tag="Refused"):
    reason: str


class JoinDeferred(Struct, tag="NotNow"):
    """The visited node cannot speak for a cluster at present."""


class _Answer(Struct):
    verdict: JoinAccepted | JoinRefused | JoinDeferred


class JoinHandler:
    """The member's half."""

    def __init__(
        self,
        messenger: PeerMessenger,
        storage: NodeStorage,
        current_registry: Callable[[], Registry | None],
        change: Callable[[metadata.Operation], Awaitable[object]],
    ) -> None:
        self._messenger, self._storage = messenger, storage
        self._current_registry, self._change = current_registry, change
        messenger.links.answer_visit = self._answer

    async def _answer(self, request: bytes) -> bytes:
        try:
            answer = _Answer(await self._admit(decode(request, metadata.NodeStarted)))
        except RefusedError as refusal:
            answer = _Answer(JoinRefused(str(refusal)))
        return msgpack.encode(answer)

    async def _admit(self, application: metadata.NodeStarted) -> JoinAccepted | JoinDeferred:
        node, founding = application.node, self._storage.identity.founding
        registry = self._current_registry()
        if registry is None or founding is None:
            return JoinDeferred()
        node_changes.check_admissible(
            registry, node, application.supported_version, application.was_member
        )
        known, linked = registry.nodes.get(node.name), self._messenger.peers.get(node.name)
        if known and linked and known.node_id == linked.node_id:
            # The first release sends no boot id.
            is_other = linked.node_id != node.node_id or application.boot_id not in (
                0,
                linked.boot_id,
            )
            if is_other and await self._is_running(node.name):
                raise RefusedError(f"a running node is already named {node.name}; change --name")
        if known is None or _whereabouts(known) != _whereabouts(node):
            await self._change(application)
        return JoinAccepted(founding, list(registry.nodes.values()))

    async def _is_running(self, node: str) -> bool:
        """A link alone proves nothing: it outlives a machine that lost power by a second."""
        try:
            return await self._messenger.call(node, AWAIT_APPLIED, 0)
        except ConnectionError:
            return False


def _whereabouts(node: NodeRecord) -> tuple[int, str, int]:
    return node.node_id, node.host, node.port


class AddressBook:
    """Where the other nodes are. It is stored, since the log cannot be trusted without them."""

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
        self._visits = 0
        # Until the cluster has spoken, the flags win: all nodes may have moved at once.
        self._dial({**storage.identity.others, **peers})

    def _dial(self, addresses: Mapping[str, Address]) -> None:
        self._addresses = {name: at for name, at in addresses.items() if name != self._name}
        self._links.set_addresses(self._addresses)

    def follow(self, nodes: Iterable[NodeRecord]) -> None:
        others = {n.name: Address(n.host, n.port) for n in nodes if n.name != self._name}
        self._storage.amend_identity(others=others)
        if others != self._addresses:
            self._dial(others)

    async def apply(self, application: metadata.NodeStarted) -> JoinAccepted | None:
        """Visit the next known address. Raises RefusedError if the cluster will not have us."""
        addresses = [*filter(None, [self._seed]), *self._addresses.values()]
        if not addresses:
            return None
        address = addresses[self._visits % len(addresses)]
        self._visits += 1
        try:
            answer = await self._links.visit(address, msgpack.encode(application))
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
        is_first = self._visits % VISITS_PER_WARNING == 1
        if is_first and address == self._seed and not self._storage.identity.founding:
            self._log.warning("cannot join yet", through=str(address), cause=cause)
