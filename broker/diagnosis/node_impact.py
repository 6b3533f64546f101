"""Says what the absence of one node means for each queue that it holds."""

from collections import Counter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from broker.catalog.catalog import Catalog
from broker.core.statistics import GROUPS_PER_CALL, GroupStatistics, GroupStatus
from broker.model.findings import MOST_OF_A_KIND
from broker.pacing import paced
from cluster.interface import GroupRecord, MetadataView

Fate = Literal["only_copy", "down", "at_risk"]


class AffectedGroup(Struct):
    """A queue, or another Raft group, and how it fares without the node."""

    fate: Fate
    description: str
    vhost: str | None = None
    queue: str | None = None


class NodeImpact(Struct):
    """The first few groups of each fate, and how many there are in all."""

    affected: list[AffectedGroup]
    totals: dict[Fate, int]


async def impact_of(
    node: str, metadata: MetadataView[Catalog], statistics: GroupStatistics
) -> NodeImpact:
    """If the node is running, this is what would happen if it stopped."""
    groups = paced(list(metadata.registry.groups.values()))
    held = [group async for group in groups if group.is_held_by(node) and not group.lost]
    survey, affected, totals = statistics.survey(), [], Counter[Fate]()
    for start in range(0, len(held), GROUPS_PER_CALL):
        batch = held[start : start + GROUPS_PER_CALL]
        statuses, catalog = await survey.gather([group.id for group in batch]), metadata.catalog
        for group in batch:
            if fate := _fate(node, group, statuses.get(group.id)):
                totals[fate] += 1
                if totals[fate] <= MOST_OF_A_KIND:
                    queue = catalog.queues.get(group.id)
                    names = (queue.vhost, queue.name) if queue else ()
                    affected.append(AffectedGroup(fate, catalog.describe_group(group.id), *names))
    return NodeImpact(affected, dict(totals))


def _fate(node: str, group: GroupRecord, status: GroupStatus | None) -> Fate | None:
    if group.holders == [node]:
        return "only_copy"
    if status is None:
        return "down"
    if node not in status.voters:
        return None
    spare = replace(status, online=[each for each in status.online if each != node]).spare_voters
    return "down" if spare < 0 else "at_risk" if spare == 0 else None
