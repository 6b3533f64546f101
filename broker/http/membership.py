"""Routes about replicas and nodes."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import trio
from msgspec import Struct
from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.catalog.events import event_about
from broker.catalog.mqtt_routes import MQTT_STORE
from broker.catalog.records import QueueRecord
from broker.diagnosis.mistakes import few_voters
from broker.diagnosis.replicas import USEFUL_VOTERS, should_outlive_a_failure
from broker.http.calls import (
    ApiError,
    ApiRequest,
    Json,
    Routes,
    bad_request,
    json_response,
    no_content,
    not_found,
    unavailable,
)
from broker.http.queues import find_queue_or_mqtt_store
from broker.http.warnings import with_warnings
from broker.pacing import paced
from cluster.interface import (
    NON_VOTER,
    ClusterAdmin,
    GroupRecord,
    MetadataView,
    Peers,
    QuorumError,
    RefusedError,
    ReplicaStatus,
)

TIMEOUT_S = 15
GROUPS_NAMED = 20
CHANGES_AT_ONCE = 32
_TYPES = ("quorum", "stream")
_RABBITMQ_NAMES = {
    "Node Name": "node",
    "Raft State": "state",
    "Membership": "membership",
    "Last Log Index": "last_index",
    "Last Written": "synced_index",
    "Last Applied": "applied_index",
    "Commit Index": "commit_index",
    "Snapshot Index": "snapshot_index",
    "Term": "term",
}

Membership = Literal["promotable", "voter", "non_voter"]


class NodeBody(Struct):
    """The node on which to add or delete a replica, and whether the replica votes."""

    node: str
    membership: Membership = "promotable"


class MoveBody(Struct):
    """The nodes that a queue's replicas should be on."""

    nodes: list[str]
    voters: int = 0  # 0: as many as now.


class GrowBody(Struct):
    """Which queues get a replica on a node."""

    vhost_pattern: str = ".*"
    queue_pattern: str = ".*"
    strategy: Literal["all", "even"] = "all"
    membership: Membership = "promotable"


class RebalanceBody(Struct):
    """Which queues' leaders to spread over the nodes."""

    type: Literal["all", "quorum", "stream", "classic"] = "all"
    vhost_pattern: str = ".*"
    queue_pattern: str = ".*"


@contextmanager
def _explaining_errors(call: ApiRequest, action: str) -> Iterator[None]:
    try:
        with trio.fail_after(TIMEOUT_S):
            yield
    except QuorumError as error:
        named, others = error.groups[:GROUPS_NAMED], len(error.groups) - GROUPS_NAMED
        more = f" and {others} more" if others > 0 else ""
        listed = ", ".join(map(call.catalog.now.describe_group, named)) + more
        raise bad_request(f"cannot {action}: there would be no quorum for {listed}") from None
    except RefusedError as error:
        raise bad_request(f"cannot {action}: {error}") from None
    except trio.TooSlowError:
        reason = f"no majority answered the request to {action}, which may still take effect"
        raise unavailable(reason) from None


async def _record(call: ApiRequest, queue: QueueRecord, key: str, **details: object) -> None:
    await call.catalog.record_event(event_about(queue, key, **details))


async def _replicated_queue(call: ApiRequest) -> QueueRecord:
    if (record := await find_queue_or_mqtt_store(call)).type not in (*_TYPES, MQTT_STORE):
        raise bad_request(f"{record} is classic: only an ha-mode policy changes its replicas")
    return record


def _queues_and_mqtt_stores(call: ApiRequest) -> list[QueueRecord]:
    now = call.catalog.now
    return [*now.queues.values(), *(each.record.as_queue() for each in now.mqtt_stores.values())]


async def _matching(call: ApiRequest, vhost_pattern: str, queue_pattern: str) -> list[QueueRecord]:
    vhosts, queues = call.catalog.pattern(vhost_pattern), call.catalog.pattern(queue_pattern)
    matching = []
    async for record in paced(_queues_and_mqtt_stores(call)):
        for pattern, name in ((vhosts, record.vhost), (queues, record.name)):
            if (is_match := pattern.search(name)) is None:
                raise pattern.too_slow(name)
            if not is_match:
                break
        else:
            matching.append(record)
    return matching


def _describe(node: str, own: ReplicaStatus | None, newest: ReplicaStatus | None) -> Json:
    membership = None if newest is None else "voter" if node in newest.voters else "non_voter"
    if own is None or newest is None:
        return {"node": node, "state": "unreachable", "membership": membership}
    return {
        "node": node,
        "state": "leader" if own is newest and own.is_leader else "follower",
        "membership": membership,
        "term": own.term,
        "last_index": own.last_index,
        "synced_index": own.synced_index,
        "commit_index": own.commit_index,
        "applied_index": own.applied_index,
        "snapshot_index": own.snapshot_index,
        "lag": max(0, newest.commit_index - own.synced_index),
    }


def _under_rabbitmq_names(row: Json) -> Json:
    return {name: row[key] for name, key in _RABBITMQ_NAMES.items() if key in row}


async def _for_each(
    records: list[QueueRecord], change: Callable[[QueueRecord], Awaitable[None]]
) -> Response:
    """A queue that is refused holds up no other. The answer is an error if any was."""
    refusals: list[ApiError] = []  # The first few.
    waiting, refused = iter(records), 0

    async def work() -> None:
        nonlocal refused
        async for record in paced(waiting):
            try:
                await change(record)
            except ApiError as error:
                refused += 1
                if refused <= GROUPS_NAMED:
                    refusals.append(error)

    async with trio.open_nursery() as nursery:
        for _ in range(CHANGES_AT_ONCE):
            nursery.start_soon(work)
    if refusals:
        reasons = "; ".join(error.reason for error in refusals)
        reason = f"{refused} of {len(records)} queues were left as they are: {reasons}"
        raise ApiError(refusals[0].status, refusals[0].error, reason)
    return no_content()


class MembershipRoutes:
    """Changes where queues' replicas are, and which nodes are in service."""

    def __init__(self, admin: ClusterAdmin, metadata: MetadataView[Catalog], peers: Peers) -> None:
        self._admin, self._metadata, self._peers = admin, metadata, peers

    def routes(self) -> Routes:
        return [
            *(route for kind in _TYPES for route in self._routes_for(kind)),
            ("POST", "rebalance/queues", self.rebalance),
            ("POST", "upgrade/finalize", self.finalize_upgrade),
            ("POST", "nodes/{node}/drain", self.drain),
            ("POST", "nodes/{node}/revive", self.revive),
            ("DELETE", "nodes/{node}", self.forget),
        ]

    def _routes_for(self, kind: str) -> Routes:
        path = f"queues/{kind}/"
        return [
            ("POST", path + "replicas/on/{node}/grow", self.grow),
            ("DELETE", path + "replicas/on/{node}/shrink", self.shrink),
            ("POST", path + "{vhost}/{queue}/replicas/add", self.add_replica),
            ("DELETE", path + "{vhost}/{queue}/replicas/delete", self.delete_replica),
            ("PUT", path + "{vhost}/{queue}/replicas", self.move_replicas),
            ("GET", path + "{vhost}/{queue}/status", self.quorum_status),
        ]

    def _node(self, call: ApiRequest) -> str:
        name = call.name("node")
        if name not in self._metadata.registry.nodes:
            raise not_found(f"'{name}' is not a node of this cluster")
        return name

    def _group(self, record: QueueRecord) -> GroupRecord:
        if group := self._metadata.registry.groups.get(record.group):
            return group
        raise not_found(f"{record} has been deleted")

    async def _add(
        self, call: ApiRequest, record: QueueRecord, node: str, membership: Membership
    ) -> None:
        verb = "add a"
        if node in self._group(record).nodes:
            verb = "demote the" if membership == "non_voter" else "promote the"
        with _explaining_errors(call, f"{verb} replica of {record} on '{node}'"):
            is_standby = self._metadata.registry.node(node).role == NON_VOTER
            votes = membership == "voter" or (membership == "promotable" and not is_standby)
            await self._admin.add_replica(record.group, node, votes)
        await _record(call, record, "queue.replica.added", node=node, voter=votes)

    async def _delete(self, call: ApiRequest, record: QueueRecord, node: str) -> None:
        with _explaining_errors(call, f"delete the replica of {record} on '{node}'"):
            await self._admin.delete_replica(record.group, node)
        await _record(call, record, "queue.replica.deleted", node=node)

    def _few_voters(self, record: QueueRecord) -> Iterator[str]:
        voters = self._group(record).voters
        if voters < USEFUL_VOTERS and should_outlive_a_failure(record, self._metadata.registry):
            yield few_voters(record, voters)

    def _if_unreachable(self, node: str) -> Iterator[str]:
        if node not in self._peers.reachable():
            yield f"Node '{node}' cannot be reached, so only its mark as drained has changed."

    async def add_replica(self, call: ApiRequest) -> Response:
        record, body = await _replicated_queue(call), await call.body(NodeBody)
        await self._add(call, record, body.node, body.membership)
        return with_warnings(no_content(), self._few_voters(record))

    async def delete_replica(self, call: ApiRequest) -> Response:
        record = await _replicated_queue(call)
        await self._delete(call, record, (await call.body(NodeBody)).node)
        return with_warnings(no_content(), self._few_voters(record))

    async def move_replicas(self, call: ApiRequest) -> Response:
        record, body = await _replicated_queue(call), await call.body(MoveBody)
        if not 0 <= body.voters <= len(body.nodes):
            raise bad_request(f"{len(body.nodes)} nodes cannot have {body.voters} voters")
        voters = body.voters or self._group(record).voters
        with _explaining_errors(call, f"move {record}"):
            await self._admin.move(record.group, body.nodes, voters)
        await _record(call, record, "queue.replicas.moved", nodes=body.nodes, voters=voters)
        return no_content()

    async def quorum_status(self, call: ApiRequest) -> Response:
        record = await find_queue_or_mqtt_store(call)
        replicas = await self._admin.replicas([record.group])
        by_node = {replica.node: replica for replica in replicas}
        newest = max(replicas, key=lambda r: (r.term, r.is_leader, r.last_index), default=None)
        group = self._group(record)
        # A replica that has left the group is listed no more, though it may not be deleted yet.
        members = newest.voters + newest.non_voters if newest else group.holders
        listed = [node for node in group.holders if node in group.nodes or node in members]
        rows = [_describe(node, by_node.get(node), newest) for node in listed]
        version = {"Machine Version": self._metadata.registry.state.version}
        return json_response([row | _under_rabbitmq_names(row) | version for row in rows])

    def _of_type(
        self, call: ApiRequest, records: list[QueueRecord]
    ) -> list[tuple[QueueRecord, list[str]]]:
        """Those of the type in the path, each with its nodes. MQTT stores count as quorum."""
        groups = self._metadata.registry.groups
        is_for_streams = "/queues/stream/" in call.request.scope["path"]
        kinds = ("stream",) if is_for_streams else ("quorum", MQTT_STORE)
        return [
            (r, groups[r.group].nodes) for r in records if r.type in kinds and r.group in groups
        ]

    async def grow(self, call: ApiRequest) -> Response:
        node, body = self._node(call), await call.body(GrowBody)
        matching = self._of_type(
            call, await _matching(call, body.vhost_pattern, body.queue_pattern)
        )
        records = [
            record
            for record, nodes in matching
            if node not in nodes and (body.strategy == "all" or len(nodes) % 2 == 0)
        ]
        return await _for_each(
            records, lambda record: self._add(call, record, node, body.membership)
        )

    async def shrink(self, call: ApiRequest) -> Response:
        node = self._node(call)
        queues = self._of_type(call, _queues_and_mqtt_stores(call))
        records = [record for record, nodes in queues if node in nodes]
        return await _for_each(records, lambda record: self._delete(call, record, node))

    async def rebalance(self, call: ApiRequest) -> Response:
        body = await call.body(RebalanceBody)
        matching = await _matching(call, body.vhost_pattern, body.queue_pattern)
        groups = self._metadata.registry.groups
        movable = [
            record.group
            for record in matching
            if body.type in ("all", record.type)
            and record.group in groups
            and len(groups[record.group].nodes) > 1
        ]
        with _explaining_errors(call, "rebalance"):
            await self._admin.rebalance(movable)
        await call.catalog.record("leaders.rebalanced", queues=len(movable))
        return no_content()

    async def drain(self, call: ApiRequest) -> Response:
        node = self._node(call)
        with _explaining_errors(call, f"drain '{node}'"):
            await self._admin.drain(node, call.flag("force"))
        await call.catalog.record("node.drained", name=node, force=call.flag("force"))
        return with_warnings(no_content(), self._if_unreachable(node))

    async def revive(self, call: ApiRequest) -> Response:
        node = self._node(call)
        with _explaining_errors(call, f"revive '{node}'"):
            await self._admin.revive(node)
        await call.catalog.record("node.revived", name=node)
        return with_warnings(no_content(), self._if_unreachable(node))

    async def forget(self, call: ApiRequest) -> Response:
        node = self._node(call)
        with _explaining_errors(call, f"forget '{node}'"):
            await self._admin.forget(node, call.flag("force"))
        await call.catalog.record("node.forgotten", name=node, force=call.flag("force"))
        return no_content()

    async def finalize_upgrade(self, call: ApiRequest) -> Response:
        with _explaining_errors(call, "finalize the upgrade"):
            await self._admin.finalize_upgrade()
        await call.catalog.record("upgrade.finalized")
        return no_content()
