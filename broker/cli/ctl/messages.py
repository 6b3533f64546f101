"""Verbs that look at messages, and move, replay or remove them."""

from contextlib import suppress

import click

from broker.cli.api import Json, RefusalError, UnreachableError, path
from broker.cli.ctl.verbs import Columns, IntervalParameter, VerbSection
from broker.cli.output import count
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

section = VerbSection("Messages")

_MOVE_BATCH = 1000
_BEFORE_THE_UPGRADE = 404, 409  # What the first release answers to `moves`, and a later one.
_REASONS = "rejected", "expired", "maxlen", "delivery_limit"

_count_option = click.option(
    "--count", "limit", type=click.IntRange(1), help="Default: all that are ready now."
)
_id_option = click.option(
    "--id", "message_id", type=click.IntRange(0), help="Refuse unless it is this one, from peek."
)
_no_wait_option = click.option("--no-wait", is_flag=True, help="Start it, and return at once.")


def _route(remote: CommandContext, queue: str) -> str:
    return path("queues/{}/{}", remote.vhost, queue)


@section.verb()
@click.argument("queue")
@click.argument("position", type=click.IntRange(1), default=1)
def peek(remote: CommandContext, queue: str, position: int) -> None:
    """Show a ready message without taking it. The first has POSITION 1."""
    route = _route(remote, queue)
    offset = remote.api.get(route).get("first_offset", 0) + position - 1
    found = remote.api.get(f"{route}/messages", offset=str(offset), count="1")
    if not found:
        raise FatalError(f"queue '{queue}' has no ready message at position {position}")
    remote.out.record(found[0])


@section.verb()
@click.argument("queue")
@click.argument("position", type=click.IntRange(1))
@_id_option
def delete_message(
    remote: CommandContext, queue: str, position: int, message_id: int | None
) -> None:
    """Remove one ready message for good. The first has POSITION 1."""
    query = {} if message_id is None else {"id": str(message_id)}
    remote.api.call("DELETE", f"{_route(remote, queue)}/messages/{position - 1}", query=query)
    remote.out.done(f"Deleted the message at position {position} of '{queue}'.")


@section.verb()
@click.argument("source")
@click.argument("destination")
@_count_option
@click.option("--position", type=click.IntRange(1), help="Only this message. The first is 1.")
@_id_option
@_no_wait_option
def move_messages(
    remote: CommandContext,
    source: str,
    destination: str,
    limit: int | None,
    position: int | None,
    message_id: int | None,
    no_wait: bool,
) -> None:
    """Move messages to another queue, in order and each exactly once."""
    route = _route(remote, source)
    if (ready := (queue := remote.api.get(route)).get("messages_ready")) is None:
        raise FatalError(f"queue '{source}' has no leader")
    remote.api.get(_route(remote, destination))
    offset, total = position and position - 1, 1 if position else min(ready, limit or ready)
    _warn_of_limits(
        remote, destination, total, queue.get("message_bytes_ready", 0) * total // (ready or 1)
    )
    body = {"destination": destination, "count": limit, "offset": offset, "id": message_id}
    try:
        started = remote.api.call("POST", f"{route}/moves", body)
    except RefusalError as error:
        if error.status not in _BEFORE_THE_UPGRADE or position or no_wait:
            raise
        moved = _move_in_batches(remote, route, destination, total)
    else:
        if no_wait:
            _say_started(remote, source, started)
            return
        moved = _follow(remote, source, started, "Moving messages", total)
    remote.out.done(f"Moved {count(moved, 'message')} from '{source}' to '{destination}'.")


def _warn_of_limits(remote: CommandContext, queue: str, messages: int, body_bytes: int) -> None:
    query = {"messages": str(messages), "bytes": str(body_bytes)}
    with suppress(RefusalError):  # The first release has no such route.
        capacity = remote.api.call("GET", f"{_route(remote, queue)}/capacity", query=query)
        for warning in capacity["warnings"]:
            remote.out.warning(f"Warning: {warning}")


def _move_in_batches(remote: CommandContext, route: str, destination: str, total: int) -> int:
    moved = 0
    with remote.out.progress("Moving messages", total) as show:
        while moved < total:
            batch = {"destination": destination, "count": min(_MOVE_BATCH, total - moved)}
            answer = remote.api.call("POST", f"{route}/move", batch)
            show(moved := moved + answer["moved"])
            if answer["refusal"]:
                raise FatalError(f"stopped after {count(moved, 'message')}: {answer['refusal']}")
            if not answer["moved"]:
                break
    return moved


def _parse_headers(_ctx: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> Json:
    headers = dict(pair.partition("=")[::2] for pair in given if "=" in pair)
    if len(headers) < len(given):
        raise click.BadParameter("give NAME=VALUE, and each name only once")
    return headers


@section.verb()
@click.argument("source", metavar="QUEUE")
@click.option("--reason", type=click.Choice(_REASONS), help="Only those that died so.")
@click.option("--queue", metavar="NAME", help="Only those that died in this queue.")
@click.option("--header", "headers", multiple=True, metavar="NAME=VALUE", callback=_parse_headers)
@click.option("--older-than", "older_than_ms", type=IntervalParameter(), help="As in 30m or 7D.")
@click.option("--newer-than", "newer_than_ms", type=IntervalParameter())
@_count_option
@_no_wait_option
def replay_dead_letters(
    remote: CommandContext, source: str, limit: int | None, no_wait: bool, **filters: object
) -> None:
    """Return each dead letter to the queue that it died in, and to no other."""
    started = remote.api.call(
        "POST", f"{_route(remote, source)}/replay", filters | {"count": limit}
    )
    if no_wait:
        _say_started(remote, source, started)
        return
    ready = started["ready_at_start"]
    moved = _follow(remote, source, started, "Replaying dead letters", min(ready, limit or ready))
    others = f" It left {count(ready - moved, 'other message')}." if ready > moved else ""
    remote.out.done(f"Replayed {count(moved, 'dead letter')} from '{source}'.{others}")


def _say_started(remote: CommandContext, source: str, move: Json) -> None:
    remote.out.done(f"Started move {move['id']} of '{source}'; list_moves shows how far it is.")


def _follow(remote: CommandContext, source: str, move: Json, label: str, total: int) -> int:
    """Show progress, and return how many were moved. Ctrl-C cancels the move."""
    route = f"{_route(remote, source)}/moves/{move['id']}"
    try:
        with remote.out.progress(label, total) as show:
            for _ in remote.polls(f"move {move['id']}, which carries on"):
                move = remote.api.get(route)
                show(min(move["moved"], total))
                if move["state"] != "running":
                    break
    except KeyboardInterrupt:
        remote.api.call("DELETE", route)
        raise
    except (UnreachableError, RefusalError) as error:
        raise FatalError(f"{error}; move {move['id']} carries on, see list_moves") from None
    causes = [*move["refusals"].values(), *["it was cancelled"] * (move["state"] == "cancelled")]
    if causes:
        raise FatalError(f"stopped after {count(move['moved'], 'message')}: {'; '.join(causes)}")
    return int(move["moved"])


@section.verb()
@click.argument("queue")
def list_moves(remote: CommandContext, queue: str) -> None:
    """List a queue's running and recent moves and replays."""
    columns = Columns("id kind destination state moved under_way refusals")
    columns.show(remote, remote.api.get(f"{_route(remote, queue)}/moves"))


@section.verb()
@click.argument("queue")
@click.argument("move", metavar="ID", type=click.IntRange(1))
def cancel_move(remote: CommandContext, queue: str, move: int) -> None:
    """Stop a move or a replay. The messages that it has not moved stay in their order."""
    report = remote.api.call("DELETE", f"{_route(remote, queue)}/moves/{move}")
    state = "stops after the batch under way" if report["state"] == "running" else "has ended"
    remote.out.done(f"Move {move} {state}, with {count(report['moved'], 'message')} moved.")
