"""Routes about replicas and nodes."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import trio
from msgspec import Struct
from starlette.responses import Response

from broker.catalog.records import QueueRecord
from broker.http.calls import (
    ApiError,
    Call,
    Handler,
    Json,
    bad_request,
    json_response,
    no_content,
    not_found,
    unavailable,
)
from broker.http.queues import find_queue
from broker.replication import name_of
from cluster.administration import QuorumError, ReplicaStatus
from cluster.registry import NON_VOTER, GroupRecord, RefusedError

TIMEOUT_S = 15
GROUPS_NAMED = 20
CHANGES_AT_ONCE = 32
_TYPES = ("quorum", "stream")

Part = Literal["promotable", "voter", "non_voter"]


class NodeBody(Struct):
    node: str
    membership: Part = "promotable"


class MoveBody(Struct):
    nodes: list[str]
    voters: int = 0  # 0: as many as now.


class GrowBody(Struct):
    vhost_pattern: str = ".*"
    queue_pattern: str = ".*"
    strategy: Literal["all", "even"] = "all"
    membership: Part = "promotable"


class RebalanceBody(Struct):
    type: Literal["all", "quorum", "stream", "classic"] = "all"
    vhost_pattern: str = ".*"
    queue_pattern: str = ".*"


@contextmanager
def _explained(call: Call, action: str) -> Iterator[None]:
    try:
        with trio.fail_after(TIMEOUT_S):
            yield
    except QuorumError as error:
        names = [name_of(call.catalog.now, group) for group in error.groups]
        more = f" and {len(names) - GROUPS_NAMED} more" if len(names) > GROUPS_NAMED else ""
        listed = ", ".join(names[:GROUPS_NAMED]) + more
        raise bad_request(f"cannot {action}: there would be no quorum for {listed}") from None
    except RefusedError as error:
        raise bad_request(f"cannot {action}: {error}") from None
    except trio.TooSlowError:
        reason = f"no majority answered the request to {action}, which may still take effect"
        raise unavailable(reason) from None


def _node(call: Call, name: str) -> str:
    if name not in call.broker.services.cluster.metadata.registry.nodes:
        raise not_found(f"'{name}' is not a node of this cluster")
    return name


def _group(call: Call, record: QueueRecord) -> GroupRecord:
    if group := call.broker.services.cluster.metadata.registry.groups.get(record.group):
        return group
    raise not_found(f"{record} has been deleted")


async def _replicated_queue(call: Call) -> QueueRecord:
    if (record := await find_queue(call)).type not in _TYPES:
        raise bad_request(f"{record} is classic: only an ha-mode policy changes its replicas")
    return record


async def _matching(call: Call, vhost_pattern: str, queue_pattern: str) -> list[QueueRecord]:
    vhosts, queues = call.catalog.pattern(vhost_pattern), call.catalog.pattern(queue_pattern)
    matching = []
    for record in list(call.catalog.now.queues.values()):
        await trio.lowlevel.checkpoint()
        for pattern, name in ((vhosts, record.vhost), (queues, record.name)):
            if (is_match := pattern.search(name)) is None:
                raise pattern.too_slow(name)
            if not is_match:
                break
        else:
            matching.append(record)
    return matching


# One queue's replicas


async def _add(call: Call, record: QueueRecord, node: str, part: Part) -> None:
    cluster = call.broker.services.cluster
    with _explained(call, f"add a replica of {record} on '{node}'"):
        is_standby = cluster.metadata.registry.node(node).role == NON_VOTER
        votes = part == "voter" or (part == "promotable" and not is_standby)
        await cluster.administration.add_replica(record.group, node, votes)


async def _delete(call: Call, record: QueueRecord, node: str) -> None:
    with _explained(call, f"delete the replica of {record} on '{node}'"):
        await call.broker.services.cluster.administration.delete_replica(record.group, node)


async def add_replica(call: Call) -> Response:
    record, body = await _replicated_queue(call), await call.body(NodeBody)
    await _add(call, record, body.node, body.membership)
    return no_content()


async def delete_replica(call: Call) -> Response:
    await _delete(call, await _replicated_queue(call), (await call.body(NodeBody)).node)
    return no_content()


async def move_replicas(call: Call) -> Response:
    record, body = await _replicated_queue(call), await call.body(MoveBody)
    if not 0 <= body.voters <= len(body.nodes):
        raise bad_request(f"{len(body.nodes)} nodes cannot have {body.voters} voters")
    voters = body.voters or _group(call, record).voters
    with _explained(call, f"move {record}"):
        await call.broker.services.cluster.administration.move(record.group, body.nodes, voters)
    return no_content()


async def quorum_status(call: Call) -> Response:
    record = await find_queue(call)
    replicas = await call.broker.services.cluster.administration.replicas([record.group])
    by_node = {replica.node: replica for replica in replicas}
    newest = max(replicas, key=lambda r: (r.term, r.is_leader, r.last_index), default=None)
    group = _group(call, record)
    # A replica that has left the group is listed no more, though it may not be deleted yet.
    members = newest.voters + newest.non_voters if newest else group.holders
    listed = [node for node in group.holders if node in group.nodes or node in members]
    return json_response([_describe(node, by_node.get(node), newest) for node in listed])


def _describe(node: str, own: ReplicaStatus | None, newest: ReplicaStatus | None) -> Json:
    part = None if newest is None else "voter" if node in newest.voters else "non_voter"
    if own is None or newest is None:
        return {"node": node, "state": "unreachable", "membership": part}
    return {
        "node": node,
        "state": "leader" if own is newest and own.is_leader else "follower",
        "membership": part,
        "term": own.term,
        "last_index": own.last_index,
        "synced_index": own.synced_index,
        "commit_index": own.commit_index,
        "applied_index": own.applied_index,
        "snapshot_index": own.snapshot_index,
        "lag": max(0, newest.commit_index - own.synced_index),
    }


# Many queues


async def _for_each(
    records: list[QueueRecord], change: Callable[[QueueRecord], Awaitable[None]]
) -> Response:
    """A queue that is refused holds up no other. The answer is an error if any was."""
    refusals: list[ApiError] = []
    waiting = iter(records)

    async def work() -> None:
        for record in waiting:
            try:
                await change(record)
            except ApiError as error:
                refusals.append(error)

    async with trio.open_nursery() as nursery:
        for _ in range(CHANGES_AT_ONCE):
            nursery.start_soon(work)
    if refusals:
        reasons = "; ".join(error.reason for error in refusals[:GROUPS_NAMED])
        reason = f"{len(refusals)} of {len(records)} queues were left as they are: {reasons}"
        raise ApiError(refusals[0].status, refusals[0].error, reason)
    return no_content()


def _of_type(call: Call, records: list[QueueRecord]) -> list[tuple[QueueRecord, list[str]]]:
    """Those of the type in the path, each with its nodes."""
    groups = call.broker.services.cluster.metadata.registry.groups
    kind = "stream" if "/queues/stream/" in call.request.scope["path"] else "quorum"
    return [(r, groups[r.group].nodes) for r in records if r.type == kind and r.group in groups]


async def grow(call: Call) -> Response:
    node, body = _node(call, call.name("node")), await call.body(GrowBody)
    matching = _of_type(call, await _matching(call, body.vhost_pattern, body.queue_pattern))
    records = [
        record
        for record, nodes in matching
        if node not in nodes and (body.strategy == "all" or len(nodes) % 2 == 0)
    ]
    return await _for_each(records, lambda record: _add(call, record, node, body.membership))


async def shrink(call: Call) -> Response:
    node = _node(call, call.name("node"))
    queues = _of_type(call, list(call.catalog.now.queues.values()))
    records = [record for record, nodes in queues if node in nodes]
    return await _for_each(records, lambda record: _delete(call, record, node))


async def rebalance(call: Call) -> Response:
    body, cluster = await call.body(RebalanceBody), call.broker.services.cluster
    matching = await _matching(call, body.vhost_pattern, body.queue_pattern)
    groups = cluster.metadata.registry.groups
    movable = [
        record.group
        for record in matching
        if body.type in ("all", record.type)
        and record.group in groups
        and len(groups[record.group].nodes) > 1
    ]
    with _explained(call, "rebalance"):
        await cluster.administration.rebalance(movable)
    return no_content()


# Nodes


async def drain(call: Call) -> Response:
    node = _node(call, call.name("node"))
    with _explained(call, f"drain '{node}'"):
        await call.broker.services.cluster.administration.drain(node, call.flag("force"))
    return no_content()


async def revive(call: Call) -> Response:
    node = _node(call, call.name("node"))
    with _explained(call, f"revive '{node}'"):
        await call.broker.services.cluster.administration.revive(node)
    return no_content()


async def forget(call: Call) -> Response:
    node = _node(call, call.name("node"))
    with _explained(call, f"forget '{node}'"):
        await call.broker.services.cluster.administration.forget(node, call.flag("force"))
    return no_content()


async def finalize_upgrade(call: Call) -> Response:
    with _explained(call, "finalize the upgrade"):
        await call.broker.services.cluster.upgrade.finalize()
    return no_content()


_BY_TYPE: list[tuple[str, str, Handler]] = [
    ("POST", "replicas/on/{node}/grow", grow),
    ("DELETE", "replicas/on/{node}/shrink", shrink),
    ("POST", "{vhost}/{queue}/replicas/add", add_replica),
    ("DELETE", "{vhost}/{queue}/replicas/delete", delete_replica),
    ("PUT", "{vhost}/{queue}/replicas", move_replicas),
    ("GET", "{vhost}/{queue}/status", quorum_status),
]

ROUTES: list[tuple[str, str, Handler]] = [
    *((verb, f"queues/{kind}/{path}", work) for kind in _TYPES for verb, path, work in _BY_TYPE),
    ("POST", "rebalance/queues", rebalance),
    ("POST", "upgrade/finalize", finalize_upgrade),
    ("POST", "nodes/{node}/drain", drain),
    ("POST", "nodes/{node}/revive", revive),
    ("DELETE", "nodes/{node}", forget),
]
