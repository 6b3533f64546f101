"""Forms that publish and get messages."""

import os
import sys
from base64 import b64decode, b64encode
from typing import BinaryIO

import click

from broker.cli.api import Json, path
from broker.cli.ctl.admin.forms import Forms, json_option, required
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

forms = Forms()

MAX_PAYLOAD_BYTES = 23 << 20  # In base64, that nearly fills the largest request.
_ACK_MODES = click.Choice(
    ["ack_requeue_true", "ack_requeue_false", "reject_requeue_true", "reject_requeue_false"]
)
_COLUMNS = (
    "routing_key exchange message_count payload payload_bytes payload_encoding properties "
    "redelivered"
)


def _read_payload(file: BinaryIO) -> bytes:
    if len(payload := file.read(MAX_PAYLOAD_BYTES + 1)) > MAX_PAYLOAD_BYTES:
        raise FatalError(f"the payload is larger than the limit of {MAX_PAYLOAD_BYTES >> 20} MiB")
    return payload


def _publish(
    remote: CommandContext, encoded: bytes, exchange: str, routing_key: str, properties: Json
) -> None:
    """The node answers once the message's queues have confirmed it."""
    route = path("exchanges/{}/{}/publish", remote.vhost, exchange or "amq.default")
    payload = {"payload": encoded.decode("latin-1"), "payload_encoding": "base64"}
    body = {"routing_key": routing_key, "properties": properties, **payload}
    answer = remote.api.call("POST", route, body)
    if remote.out.is_json:
        remote.out.json(answer)
    elif answer["routed"]:
        remote.out.done("Message published")
    else:
        remote.out.line("Message published but NOT routed")


@forms.add("publish")
@required("--routing-key")
@click.option("--exchange", default="")
@click.option("--payload", help="Default: standard input.")
@click.option("--payload-encoding", type=click.Choice(["string", "base64"]), default="string")
@json_option("--properties", default="{}")
def publish(
    remote: CommandContext,
    payload: str | None,
    payload_encoding: str,
    exchange: str,
    routing_key: str,
    properties: Json,
) -> None:
    """Publish one message. `publish message` is version 2's form."""
    data = _read_payload(sys.stdin.buffer) if payload is None else os.fsencode(payload)
    encoded = data if payload_encoding == "base64" else b64encode(data)
    _publish(remote, encoded, exchange, routing_key, properties)


@forms.add("publish message")
@click.option("--routing-key", "-k", default="")
@click.option("--exchange", "-e", default="")
@click.option("--payload", "-m", default="test", show_default=True)
@click.option("--payload-file", "-f", type=click.File("rb"), help="Or - for standard input.")
@json_option("--properties", "-p", default="{}")
def publish_message(
    remote: CommandContext,
    payload: str,
    payload_file: BinaryIO | None,
    exchange: str,
    routing_key: str,
    properties: Json,
) -> None:
    """Publish one message."""
    data = _read_payload(payload_file) if payload_file else os.fsencode(payload)
    _publish(remote, b64encode(data), exchange, routing_key, properties)


def _get(remote: CommandContext, queue: str, count: int, mode: str, encoding: str) -> list[Json]:
    body = {"count": count, "ackmode": mode, "encoding": encoding}
    route = path("queues/{}/{}/get", remote.vhost, queue)
    messages: list[Json] = remote.api.call("POST", route, body)
    return messages


@forms.add("get")
@required("--queue")
@click.option("--count", type=click.IntRange(1), default=1)
@click.option("--ackmode", type=_ACK_MODES, default="ack_requeue_true", show_default=True)
@click.option("--requeue", type=bool, default=True, hidden=True)  # Before RabbitMQ 3.7.
@click.option("--encoding", type=click.Choice(["auto", "base64"]), default="auto")
# It is opened first, so that no message is taken which cannot be saved.
@click.option("--payload-file", type=click.File("ab", lazy=False), help="For one message's body.")
def get(
    remote: CommandContext,
    queue: str,
    count: int,
    ackmode: str,
    requeue: bool,
    encoding: str,
    payload_file: BinaryIO | None,
) -> None:
    """Show messages, and by default put them back. `get messages` is version 2's form."""
    mode, columns = ackmode if requeue else ackmode.replace("true", "false"), _COLUMNS.split()
    if payload_file is None:
        remote.out.table(_get(remote, queue, count, mode, encoding), columns)
        return
    if count > 1:
        raise click.UsageError("payload_file holds only one message, so count must be 1")
    if not (messages := _get(remote, queue, 1, mode, "base64")):
        raise FatalError(f"queue '{queue}' has no ready message")
    try:
        if os.path.isfile(payload_file.name):
            payload_file.truncate(0)
        payload_file.write(b64decode(messages[0]["payload"]))
        payload_file.flush()
    except OSError as error:
        remote.out.table(messages, columns)  # It may be the only copy now.
        raise FatalError(f"cannot write {payload_file.name}: {error.strerror}") from None
    remote.out.table(messages, [c for c in columns if c not in ("payload", "payload_encoding")])


@forms.add("get messages")
@required("--queue", "-q")
@click.option("--count", "-c", type=click.IntRange(1), default=1)
@click.option("--ack-mode", "-a", type=_ACK_MODES, default="ack_requeue_false", show_default=True)
def get_messages(remote: CommandContext, queue: str, count: int, ack_mode: str) -> None:
    """Show messages, and by default remove them."""
    remote.out.table(_get(remote, queue, count, ack_mode, "auto"), _COLUMNS.split())
