"""Verbs about connections, channels and consumers."""

import click

from broker.cli.api import RefusalError, path
from broker.cli.ctl.verbs import Columns, VerbSection
from broker.cli.output import count
from broker.cli.remote import CommandContext

section = VerbSection("Clients")

section.listing(
    "list_connections",
    "List connections, on all nodes.",
    "connections",
    Columns(
        "user peer_host peer_port state",
        "name node vhost channels ssl protocol timeout frame_max client_properties connected_at",
        {"pid": "name"},
    ),
)
section.listing(
    "list_stomp_connections",
    "List STOMP connections, on all nodes.",
    "connections",
    Columns("name user protocol", "client_id node vhost state ssl timeout connected_at"),
    protocol="STOMP",
)
section.listing(
    "list_mqtt_connections",
    "List MQTT connections, on all nodes.",
    "connections",
    Columns(
        "client_id name user protocol",
        "node vhost state ssl timeout connected_at subscriptions messages_unacknowledged",
        {"conn_name": "name"},
    ),
    protocol="MQTT",
)
section.listing(
    "list_mqtt_sessions",
    "List a vhost's MQTT sessions, connected or not.",
    "mqtt/sessions/{}",
    Columns("client_id connected messages subscriptions", "expiry_interval_s expires_at"),
)
section.listing(
    "list_mqtt_retained",
    "List the topics of a vhost's retained MQTT messages.",
    "mqtt/retained/{}",
    Columns("topic qos size_bytes", "expires_at"),
)
section.listing(
    "list_channels",
    "List channels, on all nodes.",
    "channels",
    Columns(
        "name user consumer_count messages_unacknowledged",
        "connection number node vhost confirm transactional prefetch_count messages_uncommitted",
        {"pid": "name", "connection": "connection_details.name"},
    ),
)
section.listing(
    "list_amqp10_connections",
    "List AMQP 1.0 connections, on all nodes.",
    "connections",
    Columns("name user container_id", "node vhost state channels ssl timeout connected_at"),
    protocol="1-0",
)
section.listing(
    "list_sessions",
    "List the sessions of AMQP 1.0 connections, on all nodes.",
    "sessions",
    Columns(
        "connection_name channel_number user outgoing_unsettled_deliveries",
        "node vhost handle_max next_incoming_id next_outgoing_id remote_incoming_window",
    ),
)
_LINK_COLUMNS = Columns(
    "connection_name link_name direction address credit",
    "channel_number handle delivery_count user node vhost",
)


@section.verb(
    "list_links",
    "List the links of AMQP 1.0 connections, on all nodes.",
    epilog=_LINK_COLUMNS.describe(),
)
@click.argument("chosen", nargs=-1, metavar="[COLUMN]...")
def list_links(remote: CommandContext, chosen: tuple[str, ...]) -> None:
    rows = [
        session | link | {"direction": direction, "address": link[f"{end}_address"]}
        for session in remote.api.get("sessions")
        for direction, end in (("incoming", "target"), ("outgoing", "source"))
        for link in session[f"{direction}_links"]
    ]
    _LINK_COLUMNS.show(remote, rows, chosen)


section.listing(
    "list_consumers",
    "List a vhost's consumers.",
    "consumers/{}",
    Columns(
        "queue_name channel consumer_tag ack_required prefetch_count active arguments",
        "exclusive activity_status",
        {
            "queue_name": "queue.name",
            "channel": "channel_details.name",
            "channel_pid": "channel_details.name",
        },
    ),
)
section.listing(
    "list_stream_consumers",
    "List a vhost's stream consumers, with their positions.",
    "stream/consumers/{}",
    Columns(
        "stream consumer_tag messages_consumed offset offset_lag active",
        "node tracked messages_unacknowledged prefetch_count",
        {"stream": "queue.name", "messages_consumed": "consumed"},
    ),
)
section.listing(
    "list_stream_connections",
    "List a vhost's connections in the stream protocol.",
    "stream/connections/{}",
    Columns("name user state", "node ssl timeout frame_max client_properties connected_at"),
)
section.listing(
    "list_stream_publishers",
    "List a vhost's publishers in the stream protocol.",
    "stream/publishers/{}",
    Columns(
        "stream publisher_id reference messages_published messages_confirmed",
        "connection",
        {
            "stream": "queue.name",
            "messages_published": "published",
            "messages_confirmed": "confirmed",
            "connection": "connection_details.name",
        },
    ),
)


def _close(remote: CommandContext, name: str, explanation: str) -> None:
    reason = ascii(explanation)[1:-1]  # A header holds only ASCII, on one line.
    remote.api.call("DELETE", path("connections/{}", name), headers={"X-Reason": reason})


def _close_each(remote: CommandContext, names: list[str], explanation: str) -> None:
    with remote.out.progress("Closing connections", len(names)) as show:
        for done, name in enumerate(names, 1):
            try:
                _close(remote, name, explanation)
            except RefusalError as error:
                if error.status != 404:  # A 404 means that the connection has already closed.
                    raise
            show(done)
    remote.out.done(f"Closed {count(len(names), 'connection')}.")


@section.verb()
@click.argument("name")
@click.argument("explanation")
def close_connection(remote: CommandContext, name: str, explanation: str) -> None:
    """Close the connection that `list_connections name` calls NAME."""
    _close(remote, name, explanation)
    remote.out.done(f"Closed connection '{name}'.")


@section.verb()
@click.argument("client_id")
def delete_mqtt_session(remote: CommandContext, client_id: str) -> None:
    """Delete an MQTT session with its messages, and close its connection."""
    remote.api.call("DELETE", path("mqtt/sessions/{}/{}", remote.vhost, client_id))
    remote.out.done(f"Deleted the MQTT session '{client_id}'.")


@section.verb()
@click.argument("explanation")
@click.option("--global", "everywhere", is_flag=True, help="Whatever their vhost.")
@click.option("--limit", type=click.IntRange(0), default=0, help="At most so many. 0: all.")
def close_all_connections(
    remote: CommandContext, explanation: str, everywhere: bool, limit: int
) -> None:
    """Close a node's connections to a vhost."""
    node = remote.node()
    names = [
        each["name"]
        for each in remote.api.get("connections", columns="name,node,vhost")
        if each["node"] == node and (everywhere or each["vhost"] == remote.vhost)
    ]
    _close_each(remote, names[: limit or None], explanation)


@section.verb()
@click.argument("user")
@click.argument("explanation")
def close_all_user_connections(remote: CommandContext, user: str, explanation: str) -> None:
    """Close a user's connections, on all nodes."""
    connections = remote.api.get("connections", columns="name,user")
    _close_each(remote, [each["name"] for each in connections if each["user"] == user], explanation)
