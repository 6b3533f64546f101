"""Verbs about queues, exchanges and bindings."""

import click

from broker.cli.api import path
from broker.cli.ctl.verbs import Columns, Subject
from broker.cli.remote import Remote

subject = Subject("Queues and exchanges")

_QUEUE_COLUMNS = Columns(
    "name messages",
    "type state durable auto_delete exclusive arguments policy operator_policy "
    "effective_policy_definition messages_ready messages_unacknowledged message_bytes consumers "
    "leader members online voters non_voters replica_lag publish_rate deliver_rate",
    {
        "publish_rate": "message_stats.publish_details.rate",
        "deliver_rate": "message_stats.deliver_get_details.rate",
    },
)


@subject.verb(epilog=_QUEUE_COLUMNS.describe())
@click.argument("chosen", nargs=-1, metavar="[COLUMN]...")
@click.option("--online", is_flag=True, help="Those that have a leader.")
@click.option("--offline", is_flag=True, help="Those that have none.")
@click.option("--local", is_flag=True, help="Those that this node leads.")
def list_queues(
    remote: Remote, chosen: tuple[str, ...], online: bool, offline: bool, local: bool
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


subject.listing(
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


@subject.verb(epilog=_BINDING_COLUMNS.describe())
@click.argument("chosen", nargs=-1, metavar="[COLUMN]...")
def list_bindings(remote: Remote, chosen: tuple[str, ...]) -> None:
    """List a vhost's bindings."""
    bindings = remote.api.get(path("bindings/{}", remote.vhost))
    _BINDING_COLUMNS.show(
        remote, [{**each, "source_kind": "exchange"} for each in bindings], chosen
    )


@subject.verb()
@click.argument("queue")
def purge_queue(remote: Remote, queue: str) -> None:
    """Remove a queue's ready messages."""
    remote.api.call("DELETE", path("queues/{}/{}/contents", remote.vhost, queue))
    remote.out.done(f"Purged queue '{queue}' in vhost '{remote.vhost}'.")


@subject.verb()
@click.argument("queue")
@click.option("-e", "--if-empty", is_flag=True, help="Only if it has no messages.")
@click.option("-u", "--if-unused", is_flag=True, help="Only if it has no consumers.")
def delete_queue(remote: Remote, queue: str, if_empty: bool, if_unused: bool) -> None:
    """Delete a queue or stream, with its messages."""
    conditions = {"if-empty": if_empty, "if-unused": if_unused}
    query = {name: "true" for name, is_set in conditions.items() if is_set}
    remote.api.call("DELETE", path("queues/{}/{}", remote.vhost, queue), query=query)
    remote.out.done(f"Deleted queue '{queue}' in vhost '{remote.vhost}'.")
