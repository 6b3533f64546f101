"""Nodes change release one at a time while clients work, and every message is accounted for."""

import contextlib
from random import Random

import pytest
import trio
from trio.to_thread import run_sync

from chaos.clusters.base import wait_for
from chaos.clusters.processes import CHECKOUT
from chaos.history import Confirmed, select
from chaos.trial import run_trial
from chaos.workloads import WORKLOADS
from chaos.workloads.base import TargetCluster
from chaos.workloads.queue_features import feature_workloads
from chaos.workloads.streams import StreamTraffic
from cluster.network import LocalNetwork
from raft.machine import MACHINE_VERSION
from tests.contract.support import bodies, receive
from tests.contract.wire import confirming, declare, publish
from tests.upgrade.releases import (
    OLD_MACHINE_VERSION,
    PATIENCE_S,
    await_completed_upgrade,
    ctl,
    machine_version,
    runs_old_release,
    start_from,
)
from tests.upgrade.support import (
    await_all_replicas,
    complaints,
    connection_to,
    force_checkpoint,
    found_on_old_release,
    planned_cluster,
)

HOLD = "--hold-upgrade"
MESSAGES_PER_S = 15  # From each of about a dozen publishers.
LOAD = [
    *(WORKLOADS[name] for name in ("quorum", "classic", "churn", "ledger")),
    StreamTraffic("stream"),
    *(
        each
        for each in feature_workloads(clocks_are_right=True)
        if each.name in ("rejected", "delayed")
    ),
]

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def cluster(old_release):
    with contextlib.ExitStack() as stack:
        found_on_old_release(planned := planned_cluster(stack), old_release)
        yield planned


class Backlog:
    """Messages that nobody reads until the end, so that each must outlast every later step."""

    KINDS = ("quorum", "classic", "stream")

    def __init__(self, nodes):
        self._nodes, self._sent = nodes, []
        with connection_to(nodes[0]) as connection:
            for kind in self.KINDS:
                declare(connection.channel(), f"backlog.{kind}", kind)
        self.grow()

    def grow(self):
        """It publishes through every node, which shows that the present mix of releases works."""
        for node in self._nodes:
            batch = [b"%d" % (len(self._sent) + number) for number in range(5)]
            with connection_to(node) as connection:
                for kind in self.KINDS:
                    publish(confirming(connection), f"backlog.{kind}", *batch, delivery_mode=2)
            self._sent += batch

    def check(self):
        for node, kind in zip(self._nodes, self.KINDS, strict=True):
            start = {"x-stream-offset": "first"} if kind == "stream" else None
            with connection_to(node) as connection:
                wanted = connection.channel(), f"backlog.{kind}", len(self._sent)
                got = receive(*wanted, timeout=PATIENCE_S, linger=0.2, arguments=start)
            assert bodies(got) == self._sent


def under_load(cluster, operate):
    """Clients use every node while `operate(backlog)` runs. Then all that they saw is checked."""
    backlog = Backlog(cluster.nodes)
    addresses = [node.amqp_address for node in cluster.nodes]
    target = TargetCluster(LocalNetwork(""), addresses, messages_per_s=MESSAGES_PER_S)

    outcome = trio.run(run_trial, LOAD, target, lambda: run_sync(operate, backlog), Random(1))

    assert outcome.failures() == []
    for name, history in outcome.histories.items():
        assert len(list(select(history, Confirmed))) > 20, name
    backlog.check()
    assert [complaints(node) for node in cluster.nodes] == [[], [], []]


def restart(cluster, node, source, *, hold=False, kill=False):
    """Move one node to the release in `source` as the runbook says, or else after a SIGKILL."""
    if kill:
        node.kill()
    else:
        # A drain is refused for as long as the node that restarted before is catching up.
        wait_for(lambda: not node.api("POST", f"nodes/{node.name}/drain"), "a drain", PATIENCE_S)
        assert node.terminate() == 0
    node.command = [word for word in node.command if word != HOLD] + [HOLD] * hold
    start_from(source, node)
    cluster.wait_ready()
    assert runs_old_release(node) == (source != CHECKOUT)
    await_all_replicas(node)


def switch(cluster, node, source, backlog, **manner):
    """Restart the node and let it lead again, so that each release both leads and follows."""

    def leads_a_replicated_queue():
        node.api("POST", "rebalance/queues", timeout_s=PATIENCE_S)
        queues = node.api("GET", "queues")
        return any(each["leader"] == node.name and len(each["voters"]) > 1 for each in queues)

    restart(cluster, node, source, **manner)
    wait_for(leads_a_replicated_queue, f"{node.name} to lead again", PATIENCE_S)
    backlog.grow()


def test_a_rolling_upgrade_loses_nothing_and_completes_by_itself(cluster):
    def upgrade(backlog):
        *others, last = cluster.nodes
        for node in others:
            switch(cluster, node, CHECKOUT, backlog)
            assert machine_version(node) == OLD_MACHINE_VERSION
        force_checkpoint(cluster)
        switch(cluster, last, CHECKOUT, backlog)
        await_completed_upgrade(cluster.nodes)
        backlog.grow()
        # This node now replays a log that changes its machine version part of the way through.
        switch(cluster, others[0], CHECKOUT, backlog, kill=True)

    under_load(cluster, upgrade)


LARGEST = 2**63 - 1
EXTREMES = {
    "quorum": {"max_length": LARGEST, "delivery_limit": -LARGEST, "consumer_timeout": 0},
    "classic": {"max_length_bytes": LARGEST},
    "stream": {"stream_max_segment_size_bytes": 0},
}


def declare_extremes(node):
    """The old release refuses these numbers from clients, but must work with them once stored."""
    times = {"message-ttl": LARGEST, "expires": LARGEST}
    policy = {"pattern": "^extreme", "definition": times, "priority": LARGEST}
    node.api("PUT", "policies/%2F/extreme", policy)
    with connection_to(node) as connection:
        for kind, arguments in EXTREMES.items():
            declare(connection.channel(), f"extreme.{kind}", kind, **arguments)


def use_extremes(node):
    assert "amq.rabbitmq.trace" not in [each["name"] for each in node.api("GET", "exchanges")]
    with connection_to(node) as connection:
        for kind in EXTREMES:
            publish(channel := confirming(connection), f"extreme.{kind}", b"1", b"2")
            start = {"x-stream-offset": "first"} if kind == "stream" else None
            got = receive(channel, f"extreme.{kind}", 2, timeout=PATIENCE_S, arguments=start)
            assert bodies(got) == [b"1", b"2"]


def test_a_held_upgrade_can_be_taken_back_node_by_node(cluster, old_release):
    def there_and_back(backlog):
        for node in cluster.nodes:
            switch(cluster, node, CHECKOUT, backlog, hold=True)
        declare_extremes(cluster.nodes[0])
        force_checkpoint(cluster)  # The old release must read today's snapshots and segments too.
        backlog.grow()
        for described in cluster.nodes[0].api("GET", "nodes"):
            assert described["machine_version"] == OLD_MACHINE_VERSION
        for node in cluster.nodes:
            switch(cluster, node, old_release, backlog, kill=node is cluster.nodes[1])
        use_extremes(cluster.nodes[0])

    under_load(cluster, there_and_back)


def test_the_old_release_is_refused_once_the_upgrade_is_finalized(cluster, old_release):
    n1, n2, n3 = cluster.nodes
    backlog = Backlog(cluster.nodes)
    for node in (n1, n2):
        restart(cluster, node, CHECKOUT, hold=True)
    too_soon = ctl(n1, "finalize_upgrade")
    assert too_soon.returncode != 0 and n3.name in too_soon.stderr
    restart(cluster, n3, CHECKOUT, hold=True)
    assert [machine_version(node) for node in cluster.nodes] == [OLD_MACHINE_VERSION] * 3

    finalized = ctl(n1, "finalize_upgrade")
    assert finalized.returncode == 0, finalized.stderr
    await_completed_upgrade(cluster.nodes)
    backlog.grow()

    assert n2.terminate() == 0
    n2.command.remove(HOLD)
    start_from(old_release, n2)
    assert n2.wait_exit(PATIENCE_S) == 1
    reason = n2.log().splitlines()[-1]
    # It either meets the new version in its own log, or is told by its peers.
    assert f"machine version {MACHINE_VERSION}" in reason
    assert "newer than this release" in reason or "upgrade it" in reason
    assert "Traceback" not in n2.log()

    restart(cluster, n2, CHECKOUT, kill=True)  # The attempt has done its data no harm.
    backlog.check()
