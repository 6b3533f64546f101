"""Runs a trial on a real cluster, and records the faults and the nodes' logs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import trio

from chaos.clusters.base import Cluster, Node
from chaos.nemesis import FaultRecord, LeaderChange, Nemesis
from chaos.trial import TrialOutcome, run_trial
from chaos.workloads import WORKLOADS
from chaos.workloads.base import TargetCluster
from cluster.network import LocalNetwork

WATCHED_QUEUE = "quorum"  # Faults strike the leader of this workload's queue.


@dataclass(frozen=True)
class ExperimentPlan:
    """The settings of one run on a real cluster: its seed, faults, workloads and rate."""

    seed: int
    faults: int
    kinds: Sequence[str] = ()
    workloads: Sequence[str] = tuple(WORKLOADS)
    messages_per_s: float = 200


@dataclass(frozen=True)
class ExperimentResult:
    """What a run on a real cluster produced: the checkers' results, the faults and the logs."""

    outcome: TrialOutcome
    faults: Sequence[FaultRecord]
    leaders: Sequence[LeaderChange]
    logs: Mapping[str, str]
    node_failures: Sequence[str]  # What went wrong with nodes, whether or not clients noticed.

    def failures(self) -> list[str]:
        return [*self.node_failures, *self.outcome.failures()]


def run_experiment(
    cluster: Cluster[Node],
    plan: ExperimentPlan,
    announce: Callable[[FaultRecord], object] = lambda _: None,
) -> ExperimentResult:
    random = Random(plan.seed)
    nemesis = Nemesis(cluster, WATCHED_QUEUE, plan.kinds, plan.faults, random)
    addresses = [node.amqp_address for node in cluster.nodes]
    target = TargetCluster(LocalNetwork(""), addresses, cluster.nodes[0].login, plan.messages_per_s)
    workloads = [WORKLOADS[name] for name in dict.fromkeys([WATCHED_QUEUE, *plan.workloads])]
    outcome = trio.run(run_trial, workloads, target, partial(nemesis.run, announce), random)

    logs = {node.name: node.log() for node in cluster.nodes}
    node_failures = [nemesis.failure] if nemesis.failure else []
    node_failures += [
        f"{node.name} is not running" for node in cluster.nodes if not node.is_running()
    ]
    node_failures += [
        f"{name} logged a traceback" for name, log in logs.items() if "Traceback (" in log
    ]
    return ExperimentResult(outcome, nemesis.faults, nemesis.leaders, logs, node_failures)
