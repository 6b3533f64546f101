"""Routing leases: a node's proof that its metadata has every change that a client was told of.

A node asks the metadata leader for a read index every second. Once it has applied that index, it
holds a lease for LEASE_S from the moment when it asked. A change is answered only when each node
has applied it or can no longer hold a lease that lacks it. So a publish costs no round trip.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf

import trio
from msgspec import Struct

from cluster.applied_reports import REPORT_WAIT_S, AppliedReports
from cluster.messenger import PeerMessenger, Procedure
from cluster.registry import METADATA_GROUP, Registry
from raft.periods import period_end

RENEW_S = 1.0
LEASE_S = 3.0  # Long enough to replace a frozen leader before a renewal is overdue.
HOLD_S = 0.98 * LEASE_S  # The holder's clock may run slower than the others'.
SPREAD_TIMEOUT_S = 2.0  # How long a change waits for a node that is reachable but behind.


class NodesBehind(Struct):
    """The nodes that are not known to have applied the entry at `index`."""

    index: int
    nodes: list[str]


AWAIT_APPLIED = Procedure("await-applied", int, bool)
AWAIT_MIRRORED = Procedure("await-mirrored", int, bool)  # Asked of a node's own secondaries.
AWAIT_LEASES = Procedure("await-leases", NodesBehind, bool)


class RoutingLease:
    """Renews this node's lease, and says whether it holds one."""

    def __init__(self, catch_up: Callable[[], Awaitable[None]]) -> None:
        self.on_renewed: list[Callable[[], None]] = []
        self._catch_up = catch_up
        self.expires_at = -inf
        self._now = trio.lowlevel.current_clock().current_time  # It is read for every batch.

    @property
    def is_held(self) -> bool:
        return self._now() < self.expires_at

    async def run(self) -> None:
        while True:
            asked_at, renew_at = trio.current_time(), period_end(RENEW_S)
            await self._catch_up()
            self.extend(asked_at + HOLD_S)
            await trio.sleep_until(renew_at)

    def extend(self, expires_at: float) -> None:
        """The view must have every change that was answered before this lease was asked for."""
        is_renewal, self.expires_at = expires_at > self.expires_at, expires_at
        if is_renewal and self.is_held:  # The answer may have taken longer than the lease lasts.
            for listener in self.on_renewed:
                listener()


class ChangeBarrier:
    """Delays the answer to a change until every node has applied it or lost its lease."""

    def __init__(
        self,
        messenger: PeerMessenger,
        reports: AppliedReports,
        registry: Callable[[], Registry],
        wait_applied: Callable[[int], Awaitable[object]],
        working_nodes: Callable[[], list[str]],
    ) -> None:
        self._messenger, self._reports, self._registry = messenger, reports, registry
        self._wait_applied, self._working_nodes = wait_applied, working_nodes
        self._passed_index = 0
        messenger.serve(AWAIT_LEASES, self._wait_for_leases)

    async def reach_nodes(self, index: int) -> list[str]:
        """Wait for the reachable nodes to apply `index`. Returns the members that have not."""
        applied = set(self._reports.nodes_at(index))
        if silent := [node for node in self._working_nodes() if node not in applied]:
            timeout_s = SPREAD_TIMEOUT_S - REPORT_WAIT_S
            applied.update(await self._messenger.call_all(AWAIT_APPLIED, index, timeout_s, silent))
        await self._wait_applied(index)
        return [node for node in self._registry().nodes if node not in applied]

    async def wait_as_author(self, index: int) -> None:
        """As `wait`, for a change of this node that has just been committed."""
        committed_by = trio.current_time()
        await self._reports.wait(index, self._working_nodes())
        await self.wait(index, committed_by)

    async def wait(self, index: int, committed_by: float) -> None:
        """Wait until no node can hold a lease without the entry at `index`.

        The entry was already committed at the time `committed_by`. Any lease that lacks it was
        requested before then, which bounds the wait.
        """
        if index <= self._passed_index or trio.current_time() >= committed_by + LEASE_S:
            await self._wait_applied(index)
            return
        if missing := await self.reach_nodes(index):
            with trio.move_on_at(committed_by + LEASE_S):
                while not await self._ask_leader(NodesBehind(index, missing)):
                    await trio.sleep(RENEW_S / 4)
        self._passed_index = max(self._passed_index, index)

    async def _ask_leader(self, unconfirmed: NodesBehind) -> bool:
        with suppress(ConnectionError):
            if leader := self._messenger.raft.leader_router.leaders.get(METADATA_GROUP):
                return await self._messenger.call(leader.node, AWAIT_LEASES, unconfirmed)
        return False

    async def _wait_for_leases(self, unconfirmed: NodesBehind) -> bool:
        """On the leader, wait until each node has applied the entry or its lease has expired.

        Only the leader knows when each node last renewed, so that a long-dead node delays nothing.
        """
        await self._wait_applied(unconfirmed.index)
        replica = self._messenger.raft.replicas.get(METADATA_GROUP)
        if replica is None or replica.leadership is None:
            return False

        async def wait_for_node(node: str, expires_at: float) -> None:
            with trio.move_on_at(expires_at):
                try:
                    await self._messenger.call(node, AWAIT_APPLIED, unconfirmed.index)
                except ConnectionError:
                    await trio.sleep_forever()

        async with trio.open_nursery() as nursery:
            for node in unconfirmed.nodes:
                nursery.start_soon(wait_for_node, node, replica.last_read_at(node) + LEASE_S)
        return True
