"""Turns a message into a dead letter, with the history that RabbitMQ's clients read in x-death."""

from typing import Any, NamedTuple

from broker.formats.address import address, split_address
from broker.formats.bcc import BCC, keys_in, pack_bcc
from broker.formats.properties import edit_headers, read_headers, read_property, replace_properties
from broker.formats.tables import Table, Timestamp
from broker.model.errors import BrokerError
from broker.model.message import Message
from broker.queues.fifo.operations import DeadLetterReason


class DeadLetter(NamedTuple):
    """A message as it is forwarded, with what decides where it goes."""

    message: Message
    keys: list[str]
    barred_queues: list[str]  # Going there would close a cycle in which nobody rejected it.
    bcc: bytes  # The keys that stay hidden beside it, in case it dies again.


def dead_letter(
    message: Message,
    queue: str,
    death: DeadLetterReason,
    exchange: str,
    key: str | None,
    now_ms: int,
) -> DeadLetter:
    old_address, properties, body = message
    old_exchange, old_key = split_address(old_address)
    try:
        headers = read_headers(properties)
    except BrokerError:  # It cannot carry a history, and without one a cycle could not be cut.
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
    if key is not None:  # It replaces all of the message's own.
        old_keys, blind_keys = [key], []
    letter = address(exchange, old_keys[0]), edit_headers(properties, changes, remove=[BCC]), body
    return DeadLetter(letter, old_keys + blind_keys, _barred_queues(history), pack_bcc(blind_keys))


def _with_event(history: Any, event: Table) -> list[Table]:
    """Newest first, one entry per queue and reason. Clients may have put anything there."""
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


def _barred_queues(history: list[Table]) -> list[str]:
    barred = []
    for entry in history:
        if entry.get("reason") == "rejected":
            break
        barred.append(str(entry.get("queue")))
    return barred
