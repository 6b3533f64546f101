"""A trial on a real cluster, with what the nemesis did and what the nodes logged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import trio

from chaos.clusters.base import Cluster, Node
from chaos.nemesis import Fault, LeaderChange, Nemesis
from chaos.trial import Outcome, run_trial
from chaos.workloads import WORKLOADS
from chaos.workloads.base import Target
from cluster.network import LocalNetwork

WATCHED_QUEUE = "quorum"  # Faults strike the leader of this workload's queue.


@dataclass(frozen=True)
class Plan:
    seed: int
    faults: int
    kinds: Sequence[str] = ()
    workloads: Sequence[str] = tuple(WORKLOADS)
    messages_per_s: float = 200


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    faults: Sequence[Fault]
    leaders: Sequence[LeaderChange]
    logs: Mapping[str, str]
    mishaps: Sequence[str]  # What went wrong with nodes, whether or not clients noticed.

    def failures(self) -> list[str]:
        return [*self.mishaps, *self.outcome.failures()]


def run_experiment(
    cluster: Cluster[Node], plan: Plan, announce: Callable[[Fault], object] = lambda _: None
) -> Result:
    random = Random(plan.seed)
    nemesis = Nemesis(cluster, WATCHED_QUEUE, plan.kinds, plan.faults, random)
    addresses = [node.amqp_address for node in cluster.nodes]
    target = Target(LocalNetwork(""), addresses, cluster.nodes[0].login, plan.messages_per_s)
    workloads = [WORKLOADS[name] for name in dict.fromkeys([WATCHED_QUEUE, *plan.workloads])]
    outcome = trio.run(run_trial, workloads, target, partial(nemesis.run, announce), random)

    logs = {node.name: node.log() for node in cluster.nodes}
    mishaps = [nemesis.failure] if nemesis.failure else []
    mishaps += [f"{node.name} is not running" for node in cluster.nodes if not node.is_running()]
    mishaps += [f"{name} logged a traceback" for name, log in logs.items() if "Traceback (" in log]
    return Result(outcome, nemesis.faults, nemesis.leaders, logs, mishaps)
