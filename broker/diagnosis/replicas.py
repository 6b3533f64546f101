"""Finds the groups that have stopped, or that one failure would stop."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from broker.catalog.records import QueueRecord
from broker.core.statistics import GroupStatus
from broker.diagnosis.wording import capitalized, command, count, names, subject
from broker.model.findings import Finding, Severity
from cluster.interface import NON_VOTER, GroupRecord, Registry

USEFUL_VOTERS = 3  # The fewest that outlive a failure.


def unavailable(
    queue: QueueRecord, group: GroupRecord, reachable: list[str], outage: str | None
) -> Finding:
    """For a queue of which no leader answers."""
    it, vhost, name = capitalized(subject(queue)), queue.vhost, queue.name
    if group.lost:
        return Finding(
            "queue_lost", Severity.PROBLEM, f"{it} is lost.", *_loss(queue, group), vhost, name
        )
    absent = [node for node in group.nodes if node not in reachable]
    advice = "Bring those nodes back, which loses nothing."
    if group.origin:
        why = "It has been forced online, and is still being copied."
        advice = f"Wait for node '{group.nodes[0]}' to finish, and read its log if it does not."
    elif len(absent) == len(group.nodes):
        why = f"It has a copy only on {names(absent)}, which this node cannot reach."
    elif 2 * len(absent) >= group.voters:
        why = f"Too many of its replicas are out of reach: those on {names(absent)}."
        advice += " If they are gone for good, see `leveret ctl force_queue_online QUEUE`."
    else:
        why = f"{capitalized(outage)}." if outage else "No leader of it answers."
        advice = "Ask again in a moment. If it is still stopped, read the logs of its nodes."
        advice += " If most have lost their data, see `leveret ctl force_queue_online QUEUE`."
    return Finding(
        "queue_unavailable",
        Severity.PROBLEM,
        f"{it} has stopped: it confirms and delivers nothing.",
        why,
        advice,
        vhost,
        name,
    )


def _loss(queue: QueueRecord, group: GroupRecord) -> tuple[str, str]:
    """Why a queue is lost, and what to do. Deleting it would also delete what has survived."""
    force = command("force_queue_online", queue.name, vhost=queue.vhost)
    if group.origin:
        return (
            f"It could not be forced online: {group.lost}.",
            f"Its old replicas are kept. Run {force} again, with `--from` another survivor.",
        )
    delete = command("delete_queue", queue.name, vhost=queue.vhost)
    return (
        f"No voter has its data any more: {group.lost}.",
        f"If it had a non-voter, {force} continues from that. Otherwise run {delete}, so that "
        "clients can declare it anew.",
    )


def should_outlive_a_failure(queue: QueueRecord | None, registry: Registry) -> bool:
    """A single node, or a classic queue with one copy, is what somebody chose."""
    return queue is not None and queue.type != "classic" and len(registry.nodes) >= USEFUL_VOTERS


def is_at_risk(queue: QueueRecord | None, status: GroupStatus, registry: Registry) -> bool:
    is_replicated = len(status.voters) > 1 or should_outlive_a_failure(queue, registry)
    return is_replicated and status.spare_voters <= 0


def risks(queue: QueueRecord | None, status: GroupStatus, registry: Registry) -> Iterator[Finding]:
    """For a queue that has a leader, or for the metadata if `queue` is None."""
    it = capitalized(subject(queue)) if queue else "The cluster's metadata"
    about = partial(Finding, vhost=queue.vhost, queue=queue.name) if queue else Finding
    if is_at_risk(queue, status, registry):
        what = f"{it} is one failure from stopping."
        yield about("quorum_at_risk", Severity.RISK, what, *_lack_of_voters(status, registry))
    if zone := _decisive_zone(status.voters, registry):
        yield about(
            "voters_share_zone",
            Severity.RISK,
            f"{it} would stop with zone '{zone}'.",
            "So many of its voters share that zone that the others are no majority.",
            _how_to_spread(queue, registry),
        )
    if (group := registry.groups.get(status.group)) and (barred := _needed_barred(group, registry)):
        yield about(
            "replica_barred",
            Severity.RISK,
            f"{it} has fewer replicas than it asks for.",
            f"An operator has deleted its replica on {names(barred)}, and no other node is free.",
            "Add a node, or bring that replica back with `leveret ctl add_member`, `add_replica` "
            "or `grow`.",
        )


def _how_to_spread(queue: QueueRecord | None, registry: Registry) -> str:
    zones = {node.zone for node in registry.nodes.values() if node.role != NON_VOTER}
    if len(zones) < USEFUL_VOTERS:
        return "To outlive a zone, the cluster needs nodes with the role `voter` in three zones."
    # `add_member` and `grow` do not act on classic queues.
    means = ", by `non-voters` in a policy" if queue and queue.type == "classic" else ""
    return f"Give it a replica in each of three zones{means}. Votes then spread by themselves."


def _needed_barred(group: GroupRecord, registry: Registry) -> list[str]:
    """The nodes that would hold the replicas that a group lacks, but for an operator's deletion."""
    goal = group.override or group.goal
    if len(group.nodes) >= goal.voters + goal.non_voters:
        return []
    return [name for name in group.barred if name in registry.nodes and name not in group.nodes]


def _lack_of_voters(status: GroupStatus, registry: Registry) -> tuple[str, str]:
    """Why a group has no voter to spare, and what to do."""
    voters = count(len(status.voters), "voter")
    if silent := [node for node in status.voters if node not in status.online]:
        return (
            f"It has {voters}, and gets no answer from {names(silent)}.",
            "Bring that voter back or replace it, and stop no other node meanwhile.",
        )
    return (
        f"It has only {voters}, and it takes {USEFUL_VOTERS} to outlive a failure.",
        "Give it replicas on more nodes, with `leveret ctl add_member` or `add_replica`."
        if sum(node.role != NON_VOTER for node in registry.nodes.values()) >= USEFUL_VOTERS
        else "Add a node to the cluster.",
    )


def _decisive_zone(voters: list[str], registry: Registry) -> str | None:
    """A zone that several voters share, and without which they have no majority."""
    if len({node.zone for node in registry.nodes.values()}) < 2:
        return None
    zones = Counter(registry.nodes[node].zone for node in voters if node in registry.nodes)
    for zone, sharing in zones.items():
        if zone and sharing > 1 and 2 * sharing >= len(voters):
            return zone
    return None
