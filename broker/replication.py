"""Keeps the goal of each queue's and stream's replicas in line with its arguments and policy.

The metadata leader does this. The registry turns a goal into nodes, and keeps operators' choices.
"""

from collections.abc import Mapping
from typing import Any

import trio

from broker.amqp.fields import decode_table
from broker.catalog.catalog import Catalog
from broker.catalog.records import QueueRecord
from broker.queues.base import Services
from cluster.metadata import AimGroup
from cluster.placement import Goal
from cluster.registry import METADATA_GOAL, METADATA_GROUP

DEFAULT_VOTERS = 3
MAX_REPLICAS = 255
QUEUES_PER_TURN = 50
_SIZE_ARGUMENTS = ("x-quorum-initial-group-size", "x-initial-cluster-size")
_SIZE_KEYS = ("target-group-size", "initial-cluster-size")


def name_of(catalog: Catalog, group: int) -> str:
    if group == METADATA_GROUP:
        return "the cluster's metadata"
    record = catalog.queues.get(group) or catalog.delayed_exchanges.get(group)
    return str(record or f"group {group}")


def goal_of(record: QueueRecord, definition: Mapping[str, Any]) -> Goal:
    """Where an argument and a policy differ, the larger number wins."""
    arguments = decode_table(record.arguments)
    non_voters = _largest(0, arguments.get("x-non-voters"), definition.get("non-voters"))
    if record.type == "classic":
        return _mirrored_goal(definition, non_voters) if record.survives_restart else Goal(1)
    sizes = *map(arguments.get, _SIZE_ARGUMENTS), *map(definition.get, _SIZE_KEYS)
    return Goal(_largest(0, *sizes) or DEFAULT_VOTERS, non_voters)


def _largest(*values: object) -> int:
    return min(max(value for value in values if isinstance(value, int)), MAX_REPLICAS)


def _mirrored_goal(definition: Mapping[str, Any], non_voters: int) -> Goal:
    match definition.get("ha-mode"):
        case "all":
            return METADATA_GOAL
        case "exactly":
            # One mirror was meant to outlive a node, and that takes three votes.
            count = _largest(definition["ha-params"])
            return Goal(DEFAULT_VOTERS if count == 2 else count, non_voters)
        case "nodes":
            listed = definition["ha-params"]
            hosts = [name.partition("@")[2] for name in listed if "@" in name]
            return Goal(METADATA_GOAL.voters, everywhere=True, only=(*listed, *hosts))
    return Goal(1)


class Replication:
    def __init__(self, services: Services) -> None:
        self._cluster, self._catalog = services.cluster, services.catalog
        self._due: dict[int, None] = {}
        self._swept_version: int | None = None  # Of the policies; None unless this node leads.
        self._sleeper = trio.lowlevel.ParkingLot()
        self._cluster.on_metadata_change.append(self._on_metadata_change)
        self._cluster.on_group_changed.append(self._on_group_changed)

    @property
    def _is_in_charge(self) -> bool:
        return self._cluster.leader_of(METADATA_GROUP) == self._cluster.name

    def _on_metadata_change(self) -> None:
        """A new leader sweeps, since its first entry is a change too."""
        version = self._catalog.now.policy_version if self._is_in_charge else None
        if version is not None and version != self._swept_version:
            self._due |= dict.fromkeys(self._catalog.now.queues)
            self._sleeper.unpark()
        self._swept_version = version

    def _on_group_changed(self, group: int) -> None:
        """It is new, or a former leader's late request has given it an outdated goal."""
        if self._is_in_charge:
            self._due[group] = None
            self._sleeper.unpark()

    async def run(self) -> None:
        while True:
            if not self._due:
                await self._sleeper.park()
            due, self._due = self._due, {}
            for count, group in enumerate(due, 1):
                self._aim(group)
                if count % QUEUES_PER_TURN == 0:
                    await trio.lowlevel.checkpoint()

    def _aim(self, group_id: int) -> None:
        record = self._catalog.now.queues.get(group_id)
        group = self._cluster.metadata.registry.groups.get(group_id)
        if record and group and group.durable:
            goal = goal_of(record, self._catalog.definition_for(record))
            if goal != group.goal:
                self._cluster.submit(AimGroup(group_id, goal, self._cluster.working_nodes()))
