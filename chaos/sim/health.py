"""Checks whether a cluster has recovered. Each check yields the problems that remain."""

from collections.abc import Iterator

from broker.node.worker_wiring import WorkerWiring
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.node import SimulatedNode
from cluster.registry import GroupRecord


def group_records(cluster: SimulatedCluster) -> list[GroupRecord]:
    node = cluster.best_informed()
    return list(node.parts.cluster.metadata.registry.groups.values()) if node else []


def missing_copies(cluster: SimulatedCluster) -> Iterator[str]:
    """Yield each group that lacks a leader, a voter or a member.

    A replica that is still being refilled does not count as a voter.
    """
    records = group_records(cluster)
    if not records:
        yield "no node knows of any group"
    for record in records:
        if not record.lost:
            yield from _missing_votes(cluster, record)


def _missing_votes(cluster: SimulatedCluster, record: GroupRecord) -> Iterator[str]:
    replicas, leader = cluster.replicas(record.id), cluster.leader_of(record.id)
    if leader is None:
        yield f"group {record.id} has no leader"
        return
    core = replicas[leader].core
    voting = [n for n, r in replicas.items() if core.config.counts(n.name, r.log.incarnation)]
    if not (core.may_reconfigure and len(voting) == len(core.config.voters) == record.voters):
        yield f"group {record.id} wants {record.voters} voters, but has {voting} of {core.config}"
    elif sorted(core.config.members) != sorted(record.nodes) or record.leaving:
        yield f"group {record.id} has the members {core.config.members}, but is {record}"


def _memory_leaks(parts: WorkerWiring) -> Iterator[str]:
    for share in parts.memory.shares:
        if share.used_bytes:
            yield f"{share.used_bytes} bytes of its share {share.name}"
    for peer, window in parts.cluster.raft.outbox.windows.items():
        if window.size_bytes and peer in parts.cluster.messenger.peers:
            yield f"{window.size_bytes} bytes of its window for {peer}"
    if size_bytes := parts.cluster.raft.leader_router.payloads.held_bytes:
        yield f"{size_bytes} bytes of shared payloads"


def _worker_problems(node: SimulatedNode, nodes: list[SimulatedNode]) -> Iterator[str]:
    """Each worker has a link to every other, and the same metadata as its primary."""
    primary, others = node.parts.cluster.metadata, sum(each.worker_count for each in nodes) - 1
    if node.worker_count != node.settings.workers:
        yield f"{node} runs {node.worker_count} workers, but should run {node.settings.workers}"
    for worker in node.workers[1:]:
        member = worker.cluster
        if len(member.messenger.linked) != others:
            yield f"{member.own.name} has links only to {list(member.messenger.linked)}"
        if (member.metadata.registry.state, member.metadata.catalog.snapshot()) != (
            primary.registry.state,
            primary.catalog.snapshot(),
        ):
            yield f"{member.own.name} has other metadata than its primary"


def convergence_problems(cluster: SimulatedCluster) -> Iterator[str]:
    """Yield each way in which replicas differ, or still hold departed clients or groups."""
    nodes = [node for node in cluster.nodes if not node.stays_off]
    yield from (f"{node} does not serve clients" for node in nodes if not node.is_ready)
    yield from missing_copies(cluster)
    records = [record for record in group_records(cluster) if not record.lost]
    for node in nodes:
        wanted = sorted(record.id for record in records if node.name in record.nodes)
        if sorted(node.groups) != wanted:
            yield f"{node} runs the groups {sorted(node.groups)}, but should run {wanted}"
        if node.is_ready:
            leaks = (leak for worker in node.workers for leak in _memory_leaks(worker))
            yield from (f"{node} still holds {leak}" for leak in leaks)
            yield from _worker_problems(node, nodes)
    for record in records:
        replicas = cluster.replicas(record.id)
        indexes = {node: replica.state.index for node, replica in replicas.items()}
        if len(set(indexes.values())) > 1:
            yield f"the replicas of group {record.id} stand at {indexes}"
        elif len({replica.compactor.capture().state for replica in replicas.values()}) > 1:
            yield f"the replicas of group {record.id} differ at {indexes}"
        elif holders := [n for replica in replicas.values() for n in replica.machine.dependents()]:
            yield f"group {record.id} holds something for a client of {holders[0]} that has gone"
