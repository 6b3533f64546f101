"""Named producers and a group of single active consumers, while real leaders are killed."""

from functools import partial
from random import Random

import trio

from chaos.history import Confirmed, select
from chaos.nemesis import Nemesis
from chaos.trial import run_trial
from chaos.workloads import WORKLOADS
from chaos.workloads.base import TargetCluster
from cluster.network import LocalNetwork

KILLS = 3


def test_each_message_is_stored_once_and_none_is_skipped(cluster):
    workload, random = WORKLOADS["ledger"], Random(1)
    nemesis = Nemesis(cluster, workload.partitions[0], ["kill"], KILLS, random)
    target = TargetCluster(LocalNetwork(""), [node.amqp_address for node in cluster.nodes])

    outcome = trio.run(run_trial, [workload], target, partial(nemesis.run, print), random)

    assert (nemesis.failure, len(nemesis.faults), outcome.failures()) == ("", KILLS, [])
    assert len(list(select(outcome.histories[workload.name], Confirmed))) > 500
