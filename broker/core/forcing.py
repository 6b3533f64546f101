"""Chooses the replica from which a queue without a majority continues, and says what is lost."""

from datetime import UTC, datetime
from typing import NamedTuple

from broker.catalog.changes import ForceQueue
from broker.catalog.records import QueueRecord, not_found
from broker.catalog.versions import require_second_version
from broker.catalog.view import CatalogView
from broker.model.errors import BrokerError, InvalidRequestError, UnavailableError
from cluster.interface import (
    COPIED_PERCENT,
    FIND_SURVIVOR,
    GroupRecord,
    NodeHealth,
    Peers,
    RaftGroups,
    Survivor,
)
from raft.workers import node_of

SURVEY_TIMEOUT_S = 30  # Each survivor replays its log.
PROGRESS_TIMEOUT_S = 2


class ForcePlan(NamedTuple):
    """The change that forces a queue online, and the replicas that were considered."""

    change: ForceQueue
    chosen: Survivor
    survivors: list[Survivor]  # The most complete first.
    missing: list[str]  # The other nodes that should have a replica.

    @property
    def warning(self) -> str:
        chosen = self.chosen
        last = datetime.fromtimestamp(chosen.last_write_ms / 1000, UTC)
        return (
            f"It continues from {chosen.node}, with {chosen.figures['messages']:,} message(s). "
            f"The last write that reached {chosen.node} was at {last:%Y-%m-%d %H:%M:%S} UTC. "
            "Confirmed messages that did not reach it are lost, and acknowledged ones may be "
            "delivered again. All other replicas are deleted, also on nodes that return later."
        )


class QueueForcing:
    """Plans how to force a queue online, and reports how far the copy has got."""

    def __init__(
        self, peers: Peers, groups: RaftGroups, health: NodeHealth, catalog: CatalogView
    ) -> None:
        self._peers, self._groups, self._health, self._catalog = peers, groups, health, catalog

    async def plan(self, vhost: str, name: str, node: str | None = None) -> ForcePlan:
        """Choose the most complete survivor, or the one on `node`. Raises BrokerError."""
        require_second_version("forcing a queue online", self._catalog.machine_version)
        if not await self._catalog.catch_up():
            raise UnavailableError(
                "this node cannot reach a majority of the cluster; if that is gone for good, "
                "see `leveret recover --help`"
            )
        queue = self._catalog.now.vhost(vhost).queue_or_mqtt_store(name)
        group = self.group_of(queue)
        origin, holders = group.origin or group.id, group.holders
        self._require_no_leader(queue)
        if await self.copied_percent(queue) is not None:
            raise _refusal(queue, f"it has been forced, and {holders[0]} is still copying it")
        survivors = await self._find_survivors(queue, origin, holders)
        self._require_no_leader(queue)  # Its voters may have returned meanwhile.
        chosen = _choose(queue, survivors, node)
        missing = [each for each in holders if all(each != s.node for s in survivors)]
        change = ForceQueue(group.id, origin, chosen.node, chosen.worker_count)
        return ForcePlan(change, chosen, survivors, missing)

    def _require_no_leader(self, queue: QueueRecord) -> None:
        if self.has_leader(queue):
            raise _refusal(queue, "it has a leader, and needs no forcing")

    async def _find_survivors(
        self, queue: QueueRecord, origin: int, holders: list[str]
    ) -> list[Survivor]:
        """The most complete comes first. No replica is given up while any node can reach it."""
        asked = self._peers.workers()
        answers = await self._peers.call_all(FIND_SURVIVOR, origin, SURVEY_TIMEOUT_S, asked)
        silent = {node_of(worker) for worker in asked if worker not in answers}
        for node in await self._health.running_nodes():
            if node in holders and (node in silent or node not in answers):
                raise _refusal(
                    queue,
                    f"{node} is running, and did not answer {self._peers.node}; its replica may "
                    f"have more messages, so ask through another node, or stop {node} first",
                )
        survivors = [survivor for answer in answers.values() for survivor in answer]
        return sorted(survivors, key=lambda each: (-each.last_term, -each.last_index, each.node))

    def group_of(self, queue: QueueRecord) -> GroupRecord:
        if group := self._groups.record_of(queue.group):
            return group
        raise not_found("queue", queue.name, queue.vhost)

    def has_leader(self, queue: QueueRecord) -> bool:
        return self._groups.leader_of(queue.group) is not None

    async def copied_percent(self, queue: QueueRecord) -> int | None:
        """None unless the queue has been forced, and a reachable node is copying it."""
        if not self.group_of(queue).origin:
            return None
        answers = await self._peers.call_all(COPIED_PERCENT, queue.group, PROGRESS_TIMEOUT_S)
        return next((percent for answer in answers.values() for percent in answer), None)


def _choose(queue: QueueRecord, survivors: list[Survivor], node: str | None) -> Survivor:
    if not survivors:
        raise _refusal(
            queue, "no reachable node has a usable replica; bring one back, or delete it"
        )
    if _can_elect(survivors):
        raise _refusal(queue, "a majority of its voters is running, and needs no forcing")
    chosen = next((each for each in survivors if node in (None, each.node)), None)
    if chosen is None:
        names = ", ".join(each.node for each in survivors)
        raise _refusal(queue, f"'{node}' has no usable replica; there is one on {names}")
    if chosen.free_bytes < chosen.size_bytes:
        raise _refusal(
            queue,
            f"{chosen.node} needs {chosen.size_bytes:,} bytes for a copy of it, and has only "
            f"{chosen.free_bytes:,} free",
        )
    return chosen


def _can_elect(survivors: list[Survivor]) -> bool:
    """The most complete log has the newest configuration."""
    voters = survivors[0].voters
    votes = sum(voters.get(each.node) == each.incarnation for each in survivors)
    return 2 * votes > len(voters) or any(each.is_leader for each in survivors)


def _refusal(queue: QueueRecord, reason: str) -> BrokerError:
    return InvalidRequestError(f"cannot force {queue} online: {reason}")
