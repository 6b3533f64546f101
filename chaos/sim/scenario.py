"""The definition of a scenario. Each module of `scenarios` has one, named `SCENARIO`."""

import importlib
import pkgutil
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from chaos.sim import scenarios
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.nemesis import Fault
from chaos.workloads.base import Workload
from cluster.partitions import MODES

Action = Callable[[SimulatedCluster], Awaitable[None]]


def usual_nodes(random: Random) -> list[dict[str, Any]]:
    """Choose the nodes' settings. Three nodes are likeliest: they find most bugs at least cost."""
    (count,) = random.choices((3, 4, 5, 7), (76, 12, 9, 3))
    zones = random.choice(([""], ["a", "b", "c"]))
    shared = {"partition_handling": random.choice(MODES), "promote_after": random.choice((1, 30))}
    return [{"zone": zones[number % len(zones)], **shared} for number in range(count)]


@dataclass(frozen=True)
class Scenario:
    """Names the workloads, the nodes and the faults of one kind of seed.

    Everything random must come from `cluster.random`, or from a workload's `context.random`.
    """

    # Called once the cluster has been founded.
    workloads: Callable[[SimulatedCluster], Sequence[Workload]]
    # Drawn among the usual faults, while others are active: any node may be down or paused.
    actions: Sequence[Action] = ()
    # The settings of each founder.
    nodes: Callable[[Random], Sequence[dict[str, Any]]] = usual_nodes
    # The names of usual faults to leave out.
    without: Sequence[str] = ()
    # Faults that every seed of this scenario may draw, whichever of the usual ones it has.
    faults: Sequence[Fault] = ()
    # Runs last, on the healed cluster, and fails the seed by raising AssertionError.
    check: Action | None = None
    # A second cluster, `cluster.peer`, is founded too, and has faults of its own at the same time.
    has_peer: bool = False
    messages_per_s: float = 10
    weight: int = 1  # Its share of the seeds.


def discover() -> dict[str, Scenario]:
    names = sorted(module.name for module in pkgutil.iter_modules(scenarios.__path__))
    return {n: importlib.import_module(f"{scenarios.__name__}.{n}").SCENARIO for n in names}
