"""Verbs that look at messages, and move them."""

import click

from broker.cli.api import path
from broker.cli.ctl.verbs import VerbSection
from broker.cli.output import count
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

section = VerbSection("Messages")

_MOVE_BATCH = 1000


@section.verb()
@click.argument("queue")
@click.argument("position", type=click.IntRange(1), default=1)
def peek(remote: CommandContext, queue: str, position: int) -> None:
    """Show a ready message without taking it. The first has POSITION 1."""
    route = path("queues/{}/{}", remote.vhost, queue)
    offset = remote.api.get(route).get("first_offset", 0) + position - 1
    found = remote.api.get(f"{route}/messages", offset=str(offset), count="1")
    if not found:
        raise FatalError(f"queue '{queue}' has no ready message at position {position}")
    remote.out.record(found[0])


@section.verb()
@click.argument("source")
@click.argument("destination")
@click.option("--count", "limit", type=click.IntRange(1), help="Default: all that are ready now.")
def move_messages(remote: CommandContext, source: str, destination: str, limit: int | None) -> None:
    """Move messages to another queue, each only once that has confirmed it."""
    route = path("queues/{}/{}", remote.vhost, source)
    if (ready := remote.api.get(route).get("messages_ready")) is None:
        raise FatalError(f"queue '{source}' has no leader")
    remote.api.get(path("queues/{}/{}", remote.vhost, destination))
    total, moved = min(ready, limit or ready), 0
    with remote.out.progress("Moving messages", total) as show:
        while moved < total:
            batch = {"destination": destination, "count": min(_MOVE_BATCH, total - moved)}
            answer = remote.api.call("POST", f"{route}/move", batch)
            show(moved := moved + answer["moved"])
            if answer["refusal"]:
                raise FatalError(f"stopped after {count(moved, 'message')}: {answer['refusal']}")
            if not answer["moved"]:
                break
    remote.out.done(f"Moved {count(moved, 'message')} from '{source}' to '{destination}'.")
