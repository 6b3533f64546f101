"""Finds out, without changing anything, what a migration would move and what it would leave."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

import trio

from broker.bridges.errors import RemoteError
from broker.cli.api import Json
from broker.cli.backups.client import ClusterClient
from broker.cli.backups.definitions import DefinitionsImport
from broker.cli.backups.restoring import require_restorable
from broker.cli.migration.connections import Connections, connections_to
from broker.cli.migration.mover import Mover, MoverContext
from broker.cli.migration.old_cluster import (
    STATISTICS_LAG_S,
    OldCluster,
    OldQueue,
    QueueKey,
    number_in,
)
from broker.cli.migration.queues import QueueMover
from broker.cli.migration.streams import StreamCopier
from broker.cli.output import Output
from broker.model.errors import FatalError

NOT_DECLARED = "its definition is not imported"
CONCURRENT_QUEUES = 8
OVERHEAD_BYTES = 100  # Of a stored message: RabbitMQ counts only the bodies.


@dataclass
class PlannedQueue:
    """Says what one queue would bring."""

    queue: OldQueue
    messages: int
    size_bytes: int | None  # None until the old cluster has sampled it.
    replicas: int
    problem: str | None


@dataclass
class Survey:
    """Holds what was found in both clusters."""

    identity: int
    definitions: Json  # Without the entries that are left out.
    refused: list[str]  # Why Leveret cannot take each of those.
    imported: DefinitionsImport
    changes: list[Json]  # The rows of the import's dry run.
    old_exchanges: list[Json]
    new_overview: Json
    new_nodes: list[Json]
    stream_dialect: str
    planned: list[PlannedQueue] = field(default_factory=list)
    staying: list[tuple[OldQueue, str]] = field(default_factory=list)


def mover_for(queue: OldQueue, context: MoverContext) -> Mover:
    return (StreamCopier if queue.kind == "stream" else QueueMover)(queue, context)


async def for_each(movers: Iterable[Mover], job: Callable[[Mover], Awaitable[None]]) -> None:
    rest = iter(movers)

    async def work() -> None:
        for mover in rest:
            await job(mover)

    async with trio.open_nursery() as nursery:
        for _ in range(CONCURRENT_QUEUES):
            nursery.start_soon(work)


async def take_survey(old: OldCluster, target: ClusterClient, out: Output) -> Survey:
    cluster = await require_restorable(target)
    if old.is_leveret and (await old.get("backup"))["cluster_id"] == cluster["cluster_id"]:
        raise FatalError(f"{old.address} and {target.address} are the same cluster")
    queues, definitions = await old.queues(), await old.get("definitions")
    leave_out(definitions, {each.key for each in queues if each.reason_to_stay})
    refused, replicas = await drop_refused(definitions, target)
    imported = DefinitionsImport(target, out, definitions)
    survey = Survey(
        await old.identity(),
        definitions,
        refused,
        imported,
        await imported.check(),
        await old.get("exchanges"),
        await target.json("GET", "overview"),
        await target.json("GET", "nodes"),
        cluster["stream_dialect"],
    )
    moving = []
    for queue in queues:
        if reason := queue.reason_to_stay or (queue.key not in replicas and NOT_DECLARED):
            survey.staying.append((queue, reason))
        else:
            moving.append(queue)
    async with connections_to(old) as connections:
        await _require_access(old, connections, moving)
        context = MoverContext(old, connections, target, survey.identity, trio.Event())
        movers = [mover_for(queue, context) for queue in moving]

        async def inspect(mover: Mover) -> None:
            await mover.count()
            if mover.left and mover.queue.vhost not in imported.new_vhosts:
                await mover.check()

        await for_each(movers, inspect)
    if any(_size_of(each) is None for each in movers):
        await trio.sleep(STATISTICS_LAG_S)
        rows = {each.key: each.row for each in await old.queues()}
        for queue in moving:
            queue.row = rows.get(queue.key, queue.row)
    survey.planned = [
        PlannedQueue(each.queue, each.left, _size_of(each), replicas[each.queue.key], each.problem)
        for each in movers
    ]
    return survey


def leave_out(definitions: Json, queues: set[QueueKey]) -> None:
    definitions["queues"] = [
        each for each in definitions["queues"] if (each["vhost"], each["name"]) not in queues
    ]
    definitions["bindings"] = [
        each
        for each in definitions["bindings"]
        if each["destination_type"] != "queue" or (each["vhost"], each["destination"]) not in queues
    ]


async def drop_refused(
    definitions: Json, target: ClusterClient
) -> tuple[list[str], dict[QueueKey, int]]:
    """Remove the entries that Leveret cannot take. Returns why, and each queue's replicas."""
    reasons: list[str] = []
    while True:
        answer = await target.json(
            "POST", "definitions", definitions, dry_run="true", strict="false", survey="true"
        )
        if not answer["refused"]:
            return reasons, {(q["vhost"], q["name"]): q["replicas"] for q in answer["queues"]}
        reasons += [without_index(each["reason"]) for each in answer["refused"]]
        for each in reversed(answer["refused"]):
            del definitions[each["section"]][each["index"]]


def without_index(label: str) -> str:
    """The cluster names an entry by its place in a file, which the user has never seen."""
    return re.sub(r"\[\d+\]", "", label, count=1)


async def _require_access(
    old: OldCluster, connections: Connections, queues: list[OldQueue]
) -> None:
    for queue in {each.vhost: each for each in queues}.values():
        try:
            await connections.to(queue)
        except RemoteError as error:
            advice = "--from-amqp names the old cluster's AMQP address and login"
            if error.code and "vhost" in error.detail:
                advice = "give that user permissions in every vhost of the old cluster"
            raise FatalError(f"{error.detail}; {advice} (nothing was changed)") from None
    if old.stream_address and (stream := next((q for q in queues if q.kind == "stream"), None)):
        try:
            async with connections.for_streams(stream.vhost):
                pass
        except RemoteError as error:
            advice = "--from-stream names the old cluster's port for the stream protocol"
            raise FatalError(f"{error.detail}; {advice} (nothing was changed)") from None


def _size_of(mover: Mover) -> int | None:
    if not mover.left:
        return 0
    if isinstance(mover, StreamCopier):
        return mover.left * (mover.message_bytes + OVERHEAD_BYTES)
    if not (sampled := number_in(mover.queue.row, "messages")):
        return None
    return mover.left * (number_in(mover.queue.row, "message_bytes") // sampled + OVERHEAD_BYTES)
