"""Verbs about the replicas of queues and streams."""

import re
from collections import Counter
from collections.abc import Callable

import click

from broker.cli.api import Json, RefusalError, path
from broker.cli.ctl.verbs import RegexParameter, VerbSection
from broker.cli.output import count
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

section = VerbSection("Replicas")

_FIELDS = "vhost,name,type,leader,members,voters,online,replica_lag"
_REPLICA_COLUMNS = "node state membership term last_index commit_index snapshot_index lag"
_STREAM_FIELDS = ("first_offset", "committed_offset", "messages", "message_bytes", "segments")
_CAUGHT_UP_LAG = 100  # A busy queue's followers are always a few entries behind.
_STEADY_POLLS = 3
_REBALANCED = ("all", "quorum", "stream", "classic", "queues")


_membership = click.option(
    "--membership",
    type=click.Choice(["promotable", "voter", "non_voter"]),
    default="promotable",
    help="By default it gets a vote when it has caught up, unless its node is a non-voter.",
)
_no_wait = click.option("--no-wait", is_flag=True, help="Do not wait for the copying.")
_errors_only = click.option("--errors-only", is_flag=True, help="List only refused queues.")
_streams = click.option("--streams", is_flag=True, help="Streams too.")
_vhost_pattern = click.option("--vhost-pattern", type=RegexParameter(), default=".*")
_queue_pattern = click.option("--queue-pattern", type=RegexParameter(), default=".*")


def replicated_queues(remote: CommandContext) -> list[Json]:
    """Return the replicated queues and MQTT stores of all vhosts, with their replicas' nodes."""
    queues = remote.api.get("queues", columns=_FIELDS, mqtt_stores="true")
    return [queue for queue in queues if queue["type"] != "classic" or len(queue["members"]) > 1]


def _find(remote: CommandContext, name: str) -> Json:
    queue: Json = remote.api.get(path("queues/{}/{}", remote.vhost, name))
    return queue


def _route(queue: Json, action: str) -> str:
    kind = "stream" if queue["type"] == "stream" else "quorum"
    return path(f"queues/{kind}/{{}}/{{}}/{action}", queue["vhost"], queue["name"])


def _await_all(
    remote: CommandContext, label: str, queues: list[Json], is_done: Callable[[Json], bool]
) -> None:
    """Wait until `is_done` holds for every queue. A queue that is deleted counts as done."""
    names = {(queue["vhost"], queue["name"]) for queue in queues}
    narrowed = {"name": queues[0]["name"]} if len(queues) == 1 else {}

    def remaining() -> int:
        now = remote.api.get("queues", columns=_FIELDS, mqtt_stores="true", **narrowed)
        return sum((q["vhost"], q["name"]) in names and not is_done(q) for q in now)

    remote.wait(label, len(queues), remaining)


def _await_added(remote: CommandContext, queues: list[Json], node: Json, membership: str) -> None:
    name = node["name"]
    if not node["running"]:
        remote.out.remark(f"'{name}' is down, and will copy when it is back.")
        return
    votes = membership == "voter" or (membership == "promotable" and node["role"] == "voter")

    def is_done(queue: Json) -> bool:
        lag = queue.get("replica_lag", {}).get(name)
        is_current = queue["leader"] == name or (lag is not None and lag <= _CAUGHT_UP_LAG)
        return is_current and name in queue["online"] and (name in queue["voters"]) == votes

    _await_all(remote, f"Copying to '{name}'", queues, is_done)


def _await_removed(remote: CommandContext, queues: list[Json], node: str) -> None:
    _await_all(remote, f"Leaving '{node}'", queues, lambda queue: node not in queue["members"])


def _awaits_replicas(queue: Json) -> bool:
    """Whether a planned replica is yet to be added, or to get its vote on a node that answers."""
    planned = set(queue["planned_members"])
    lacks_votes = len(planned.intersection(queue["voters"])) < queue["planned_voters"]
    is_copying = not planned.intersection(queue["non_voters"]).isdisjoint(queue["online"])
    return not planned.issubset(queue["members"]) or (lacks_votes and is_copying)


def await_placement(remote: CommandContext, name: str) -> None:
    """Wait for the replicas that can arrive, and warn of those that cannot."""
    steady = 0

    def remaining() -> int:
        nonlocal steady
        # The plan follows a change of the queue after a moment, so one look is not enough.
        steady = 0 if _awaits_replicas(_find(remote, name)) else steady + 1
        return int(steady < _STEADY_POLLS)

    remote.wait(f"Placing the replicas of '{name}'", 1, remaining)
    queue = _find(remote, name)
    if queue["state"] != "running":
        remote.out.warning(f"'{name}' has no leader, so its replicas cannot change yet.")
    elif (voters := len(queue["voters"])) < queue["planned_voters"]:
        remote.out.warning(
            f"'{name}' has {voters} of {queue['planned_voters']} voters until its nodes answer."
        )


# One queue


@section.verb()
@click.argument("queue")
def quorum_status(remote: CommandContext, queue: str) -> None:
    """Show how far each replica of a queue is."""
    replicas = remote.api.get(_route(_find(remote, queue), "status"))
    remote.out.table(replicas, _REPLICA_COLUMNS.split())


@section.verb()
@click.argument("stream")
def stream_status(remote: CommandContext, stream: str) -> None:
    """Show a stream's offsets and size, and how far each replica is."""
    found = _find(remote, stream)
    if found["type"] != "stream":
        raise FatalError(f"'{stream}' is a {found['type']} queue; use quorum_status")
    extent = {field: found.get(field) for field in _STREAM_FIELDS}
    replicas = remote.api.get(_route(found, "status"))
    if remote.out.is_json:
        remote.out.json(extent | {"replicas": replicas})
        return
    remote.out.record(extent)
    remote.out.line()
    remote.out.table(replicas, _REPLICA_COLUMNS.split())


def _declare_member_verbs(noun: str, holder: str) -> None:
    @section.verb(f"add_{noun}", f"Give a {holder} a replica on NODE, or change whether it votes.")
    @click.argument("queue")
    @click.argument("target", metavar="NODE")
    @_membership
    @_no_wait
    def add(
        remote: CommandContext, queue: str, target: str, membership: str, no_wait: bool
    ) -> None:
        found, node = _find(remote, queue), remote.find_node(target)
        body = {"node": target, "membership": membership}
        remote.api.call("POST", _route(found, "replicas/add"), body)
        if not no_wait:
            _await_added(remote, [found], node, membership)
        remote.out.done(f"Added a replica of '{queue}' on '{target}'.")

    @section.verb(f"delete_{noun}", f"Remove a {holder}'s replica from NODE.")
    @click.argument("queue")
    @click.argument("target", metavar="NODE")
    @_no_wait
    def delete(remote: CommandContext, queue: str, target: str, no_wait: bool) -> None:
        found = _find(remote, queue)
        remote.api.call("DELETE", _route(found, "replicas/delete"), {"node": target})
        if not no_wait:
            _await_removed(remote, [found], target)
        remote.out.done(f"Deleted the replica of '{queue}' on '{target}'.")


_declare_member_verbs("member", "quorum queue")
_declare_member_verbs("replica", "stream")


# Many queues


def _change_each(
    remote: CommandContext, queues: list[Json], method: str, action: str, body: Json
) -> list[Json]:
    """Send the request for each queue, note its result, and return those that succeeded."""
    with remote.out.progress("Asking the queues", len(queues)) as show:
        for done, queue in enumerate(queues, 1):
            try:
                remote.api.call(method, _route(queue, action), body)
                queue["result"] = "ok"
            except RefusalError as error:
                queue["result"] = str(error)
            show(done)
    return [queue for queue in queues if queue["result"] == "ok"]


def _report(remote: CommandContext, queues: list[Json], errors_only: bool) -> None:
    refused = [queue for queue in queues if queue["result"] != "ok"]
    remote.out.table(refused if errors_only else queues, ["vhost", "name", "result"])
    if refused:
        raise FatalError(f"{len(refused):,} of {count(len(queues), 'queue')} refused")


def _of_type(remote: CommandContext, streams: bool) -> list[Json]:
    kinds = ("quorum", "mqtt", "stream") if streams else ("quorum", "mqtt")
    return [queue for queue in replicated_queues(remote) if queue["type"] in kinds]


@section.verb()
@click.argument("target", metavar="NODE")
@click.argument("selector", type=click.Choice(["all", "even"]))
@_vhost_pattern
@_queue_pattern
@_membership
@_streams
@_errors_only
@_no_wait
def grow(
    remote: CommandContext,
    target: str,
    selector: str,
    vhost_pattern: re.Pattern[str],
    queue_pattern: re.Pattern[str],
    membership: str,
    **flags: bool,
) -> None:
    """Add a replica on NODE to all quorum queues, or to those with an even number."""
    node = remote.find_node(target)
    queues = [
        queue
        for queue in _of_type(remote, flags["streams"])
        if vhost_pattern.search(queue["vhost"]) and queue_pattern.search(queue["name"])
        if target not in queue["members"] and (selector == "all" or len(queue["members"]) % 2 == 0)
    ]
    body = {"node": target, "membership": membership}
    grown = _change_each(remote, queues, "POST", "replicas/add", body)
    if not flags["no_wait"]:
        _await_added(remote, grown, node, membership)
    _report(remote, queues, flags["errors_only"])


@section.verb()
@click.argument("target", metavar="NODE")
@_streams
@_errors_only
@_no_wait
def shrink(
    remote: CommandContext, target: str, streams: bool, errors_only: bool, no_wait: bool
) -> None:
    """Remove all quorum queues' replicas from NODE."""
    remote.find_node(target)
    queues = [queue for queue in _of_type(remote, streams) if target in queue["members"]]
    shrunk = _change_each(remote, queues, "DELETE", "replicas/delete", {"node": target})
    if not no_wait:
        _await_removed(remote, shrunk, target)
    _report(remote, queues, errors_only)


@section.verb()
@click.argument("kind", type=click.Choice(_REBALANCED), default="all")
@click.option("--vhost-pattern", metavar="PATTERN", default=".*")
@click.option("--queue-pattern", metavar="PATTERN", default=".*")
def rebalance(remote: CommandContext, kind: str, **patterns: str) -> None:
    """Spread the leaders evenly over the nodes."""
    kind = "all" if kind == "queues" else kind  # As rabbitmqadmin says it.
    remote.api.call("POST", "rebalance/queues", {"type": kind, **patterns})
    remote.out.remark("Waiting for the leaders to settle ...")
    leaders: list[str | None] = []
    steady = 0
    for _ in remote.polls("the leaders to settle"):
        earlier = leaders
        leaders = [q["leader"] for q in replicated_queues(remote) if kind in ("all", q["type"])]
        steady = steady + 1 if leaders == earlier else 0
        if steady == _STEADY_POLLS:
            break
    led = Counter(leaders)
    rows = [
        {"node": node["name"], "leaders": led[node["name"]]} for node in remote.api.get("nodes")
    ]
    remote.out.table(rows, ["node", "leaders"])
