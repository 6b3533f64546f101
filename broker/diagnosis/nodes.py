"""Finds what every node knows of the others: who is unreachable or drained, and their alarms."""

from collections.abc import Iterator

from broker.catalog.catalog import Catalog
from broker.core.flow_control import DISK, FlowControl
from broker.diagnosis.wording import command, duration, names
from broker.model.findings import Finding, Report, Severity
from cluster.interface import (
    CLOCK_SKEW,
    DISK_HUNG,
    LOG_CONFLICT,
    MetadataView,
    NodeHealth,
    PartitionStatus,
    Peers,
)
from raft.replica import WallClock


class NodeCheck:
    """Examines the nodes and the links between them, as seen from this one."""

    def __init__(
        self,
        peers: Peers,
        metadata: MetadataView[Catalog],
        health: NodeHealth,
        flow: FlowControl,
        clock: WallClock,
    ) -> None:
        self._peers, self._metadata, self._health = peers, metadata, health
        self._flow, self._clock = flow, clock

    async def diagnose(self, report: Report) -> None:
        statuses = await self._health.partition_statuses()
        if self._health.is_cut_off:
            report.add_for_everyone(_cut_off(self._peers.node, self._health.is_paused))
        for name, node in self._metadata.registry.nodes.items():
            for resource in self._flow.alarms.get(name, ()):
                report.add_for_everyone(self._alarm(name, resource))
            for finding in (*self._unreachable(name, statuses), *self._faults(name)):
                report.add(finding)
            if node.is_draining:
                report.add(_drained(name))

    def _unreachable(self, node: str, statuses: dict[str, PartitionStatus]) -> Iterator[Finding]:
        since_ms = {
            other: status.unreachable_since_ms[node]
            for other, status in statuses.items()
            if node in status.unreachable_since_ms
        }
        if not since_ms:
            return
        if len(since_ms) < len(statuses):
            why = "It is running, so the network between them, or their trust, is at fault."
        else:
            why = "It is stopped or frozen, or the network to it is cut."
        absent = duration(max(0, self._clock() - max(since_ms.values())) / 1000)
        yield Finding(
            "node_unreachable",
            Severity.PROBLEM,
            f"Node '{node}' has been out of reach of {names(since_ms)} for {absent}.",
            why,
            "Check its process and its cluster port, and search the logs for 'link refused'. If it "
            f"is gone for good, replace it, or run {command('forget_cluster_node', node)}.",
            node=node,
        )

    def _alarm(self, node: str, resource: str) -> Finding:
        whose = "all nodes" if self._health.is_working_voter(node) else "that node"
        what = f"Publishers on {whose} are blocked by the {resource} alarm of node '{node}'."
        if resource == DISK:
            why = "Its free disk is below its limit, or leaves no room for new messages."
            advice = "Consume or purge the longest queues, shorten streams, or enlarge the disk."
            return Finding("disk_alarm", Severity.PROBLEM, what, why, advice, node=node)
        why = "It uses more memory than its limit, or its disk is far behind with writing."
        advice = "Close unused connections, delete unused queues, or raise its memory limit."
        return Finding("memory_alarm", Severity.PROBLEM, what, why, advice, node=node)

    def _faults(self, node: str) -> Iterator[Finding]:
        alarms = self._health.fault_alarms(node)
        if DISK_HUNG in alarms:
            yield Finding(
                "disk_hung",
                Severity.PROBLEM,
                f"The disk of node '{node}' does not answer.",
                "A sync has not returned, so the node counts as failed and refuses new clients.",
                "Check the volume and the kernel's log. The node resumes when the disk does.",
                node=node,
            )
        if CLOCK_SKEW in alarms:
            yield Finding(
                "clock_skew",
                Severity.RISK,
                f"The clock of node '{node}' is skewed: it disagrees with the majority's.",
                "The cluster follows the majority. If most clocks go wrong, messages expire at "
                "the wrong time.",
                "Repair the time synchronization on that machine.",
                node=node,
            )
        if LOG_CONFLICT in alarms:
            yield Finding(
                "log_conflict",
                Severity.PROBLEM,
                f"Node '{node}' has committed entries that a leader contradicts.",
                "Other nodes were probably restored from old disks, and lack confirmed messages.",
                "Copy the directory damaged/ out of its data directory, since it may have the only "
                "copy of those messages. Then restart the node.",
                node=node,
            )


def _cut_off(node: str, is_paused: bool) -> Finding:
    effect = "It refuses clients" if is_paused else "It serves only what needs no majority"
    return Finding(
        "node_cut_off",
        Severity.PROBLEM,
        f"Node '{node}', which gave this diagnosis, cannot reach a majority of the cluster.",
        f"Too many nodes are down, or it is on the smaller side of a partition. {effect}.",
        "Ask another node too. Bring back the missing nodes, or repair the network.",
        node=node,
    )


def _drained(node: str) -> Finding:
    return Finding(
        "node_drained",
        Severity.RISK,
        f"Node '{node}' is drained.",
        "It refuses clients and gives up its leaders, so the other nodes have more to do.",
        f"When its maintenance is over, restart it or run {command('revive', node)}.",
        node=node,
    )
