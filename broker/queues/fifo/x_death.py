"""Turns a message into a dead letter, with the history that RabbitMQ's clients read in x-death."""

from typing import Any, NamedTuple

from broker.formats.address import address, split_address
from broker.formats.bcc import BCC, keys_in, pack_bcc
from broker.formats.properties import edit_headers, read_headers, read_property, replace_properties
from broker.formats.tables import Table, Timestamp
from broker.model.errors import BrokerError
from broker.model.message import Message
from broker.queues.fifo.operations import DeadLetterReason


class RepublishedMessage(NamedTuple):
    """A message as it is forwarded, with what decides where it goes."""

    message: Message
    keys: list[str]
    cycle_queues: list[str]  # Routing to these would close a cycle that includes no rejection.
    bcc: bytes  # The BCC keys, kept in case the message is dead-lettered again.


def dead_letter(
    message: Message,
    queue: str,
    death: DeadLetterReason,
    exchange: str,
    key: str | None,
    now_ms: int,
) -> RepublishedMessage:
    old_address, properties, body = message
    old_exchange, old_key = split_address(old_address)
    try:
        headers = read_headers(properties)
    # Unreadable headers are dropped, since cycles cannot be detected without x-death.
    except BrokerError:
        headers, properties = {}, replace_properties(properties, headers=None)
    old_keys, blind_keys = [old_key, *keys_in(headers, "CC")], keys_in(headers, BCC)
    event: Table = {
        "count": 1,
        "reason": death.name.lower(),
        "queue": queue,
        "time": Timestamp(now_ms // 1000),
        "exchange": old_exchange,
        "routing-keys": old_keys,
    }
    if (expiration := read_property(properties, "expiration")) is not None:
        event["original-expiration"] = expiration
        properties = replace_properties(properties, expiration=None)
    history = _with_event(headers.get("x-death"), event)
    changes: Table = {"x-death": history}
    for part in ("queue", "reason", "exchange"):
        changes[f"x-last-death-{part}"] = event[part]
        if f"x-first-death-{part}" not in headers:
            changes[f"x-first-death-{part}"] = event[part]
    if key is not None:  # The dead-letter routing key replaces all of the message's keys.
        old_keys, blind_keys = [key], []
    letter = address(exchange, old_keys[0]), edit_headers(properties, changes, remove=[BCC]), body
    return RepublishedMessage(
        letter, old_keys + blind_keys, _cycle_queues(history), pack_bcc(blind_keys)
    )


def _with_event(history: Any, event: Table) -> list[Table]:
    """Add an event to the x-death history: newest first, one entry per queue and reason.

    A client may have put anything in that header.
    """
    entries = history if isinstance(history, list) else []
    others = []
    for entry in entries:
        if not isinstance(entry, dict) or type(entry.get("count")) is not int:
            continue
        if (entry.get("queue"), entry.get("reason")) == (event["queue"], event["reason"]):
            event = {**event, **entry, "count": min(entry["count"], 1 << 62) + 1}
        else:
            others.append(entry)
    return [event, *others]


def _cycle_queues(history: list[Table]) -> list[str]:
    cycle_queues = []
    for entry in history:
        if entry.get("reason") == "rejected":
            break
        cycle_queues.append(str(entry.get("queue")))
    return cycle_queues
