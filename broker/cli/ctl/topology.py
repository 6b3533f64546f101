"""Verbs about queues, exchanges and bindings."""

import re
from typing import Any

import click

from broker.cli.api import path
from broker.cli.ctl.verbs import Columns, VerbSection
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError
from broker.node.sizes import parse_size

section = VerbSection("Queues and exchanges")

DEFAULT_PARTITIONS = 3
_ISO_DURATION = re.compile(r"P(?=.*\d)(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)S)?)?")

_QUEUE_COLUMNS = Columns(
    "name messages",
    "type state durable auto_delete exclusive arguments policy operator_policy "
    "effective_policy_definition messages_ready messages_unacknowledged message_bytes consumers "
    "leader members online voters non_voters replica_lag publish_rate deliver_rate",
    {
        "pid": "node",  # Scripts read the node's name out of RabbitMQ's pid.
        "publish_rate": "message_stats.publish_details.rate",
        "deliver_rate": "message_stats.deliver_get_details.rate",
    },
)


@section.verb(epilog=_QUEUE_COLUMNS.describe())
@click.argument("chosen", nargs=-1, metavar="[COLUMN]...")
@click.option("--online", is_flag=True, help="Those that have a leader.")
@click.option("--offline", is_flag=True, help="Those that have none.")
@click.option("--local", is_flag=True, help="Those that this node leads.")
def list_queues(
    remote: CommandContext, chosen: tuple[str, ...], online: bool, offline: bool, local: bool
) -> None:
    """List a vhost's queues and streams."""
    fields = ",".join(["state", "node", *_QUEUE_COLUMNS.fields(chosen).values()])
    queues = remote.api.get(path("queues/{}", remote.vhost), columns=fields)
    if online != offline:
        queues = [queue for queue in queues if (queue.get("state") == "running") == online]
    if local:
        node = remote.node()
        queues = [queue for queue in queues if queue.get("node") == node]
    _QUEUE_COLUMNS.show(remote, queues, chosen)


section.listing(
    "list_exchanges",
    "List a vhost's exchanges.",
    "exchanges/{}",
    Columns("name type", "durable auto_delete internal arguments policy"),
)

_BINDING_COLUMNS = Columns(
    "source_name source_kind destination_name destination_kind routing_key arguments",
    fields={
        "source_name": "source",
        "destination_name": "destination",
        "destination_kind": "destination_type",
    },
)


@section.verb(epilog=_BINDING_COLUMNS.describe())
@click.argument("chosen", nargs=-1, metavar="[COLUMN]...")
def list_bindings(remote: CommandContext, chosen: tuple[str, ...]) -> None:
    """List a vhost's bindings."""
    bindings = remote.api.get(path("bindings/{}", remote.vhost))
    _BINDING_COLUMNS.show(
        remote, [{**each, "source_kind": "exchange"} for each in bindings], chosen
    )


@section.verb()
@click.argument("queue")
def purge_queue(remote: CommandContext, queue: str) -> None:
    """Remove a queue's ready messages."""
    remote.api.call("DELETE", path("queues/{}/{}/contents", remote.vhost, queue))
    remote.out.done(f"Purged queue '{queue}' in vhost '{remote.vhost}'.")


@section.verb()
@click.argument("queue")
@click.option("-e", "--if-empty", is_flag=True, help="Only if it has no ready messages.")
@click.option("--strict", is_flag=True, help="Only if it has no messages, ready or not.")
@click.option("-u", "--if-unused", is_flag=True, help="Only if it has no consumers.")
def delete_queue(
    remote: CommandContext, queue: str, if_empty: bool, strict: bool, if_unused: bool
) -> None:
    """Delete a queue or stream, with its messages."""
    conditions = {"if-empty": if_empty or strict, "strict": strict, "if-unused": if_unused}
    query = {name: "true" for name, is_set in conditions.items() if is_set}
    remote.api.call("DELETE", path("queues/{}/{}", remote.vhost, queue), query=query)
    remote.out.done(f"Deleted queue '{queue}' in vhost '{remote.vhost}'.")


@section.verb()
@click.argument("name")
@click.option("--partitions", type=int, help="How many. Default: 3.")
@click.option("--binding-keys", "--routing-keys", metavar="KEY,...", help="One partition for each.")
@click.option("--max-length-bytes", metavar="SIZE", help="For each partition, as in 20GB.")
@click.option("--max-age", metavar="AGE", help="As in 7D, or in ISO 8601: P7D, PT10M.")
@click.option("--stream-max-segment-size-bytes", metavar="SIZE")
@click.option("--leader-locator", metavar="client-local|balanced")
@click.option("--initial-cluster-size", type=int, help="Voters of each partition.")
def add_super_stream(
    remote: CommandContext,
    name: str,
    partitions: int | None,
    binding_keys: str | None,
    **given: Any,
) -> None:
    """Create a partitioned stream: an exchange, and a stream for each key."""
    arguments = dict(_stream_argument(*each) for each in given.items() if each[1] is not None)
    if partitions is None and binding_keys is None:
        partitions = DEFAULT_PARTITIONS
    body = {"partitions": partitions, "binding-keys": binding_keys, "arguments": arguments}
    remote.api.call("PUT", path("stream/super-streams/{}/{}", remote.vhost, name), body)
    remote.out.done(f"Created super stream '{name}' in vhost '{remote.vhost}'.")


def _stream_argument(option: str, value: Any) -> tuple[str, Any]:
    if option.endswith("_bytes"):
        try:
            value = parse_size(value)
        except ValueError as error:
            raise FatalError(
                f"--{option.replace('_', '-')} {value!r} is not valid: {error}"
            ) from None
    elif option == "max_age" and (duration := _ISO_DURATION.fullmatch(value)):
        parts = zip(duration.groups("0"), (86_400, 3600, 60, 1), strict=True)
        value = f"{sum(int(count) * unit_s for count, unit_s in parts)}s"
    name = "queue_leader_locator" if option == "leader_locator" else option
    return "x-" + name.replace("_", "-"), value


@section.verb()
@click.argument("name")
def delete_super_stream(remote: CommandContext, name: str) -> None:
    """Delete a super stream, with its partitions and their messages."""
    remote.api.call("DELETE", path("stream/super-streams/{}/{}", remote.vhost, name))
    remote.out.done(f"Deleted super stream '{name}' in vhost '{remote.vhost}'.")
