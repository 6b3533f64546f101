"""Puts numbers and names into the sentences of findings."""

import shlex
from collections.abc import Iterable

from broker.catalog.mqtt_routes import MQTT_STORE
from broker.catalog.records import QueueRecord, describe
from broker.routing import DELAYED_TYPE

_BYTE_UNITS = (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))
_TIME_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(size_bytes: float) -> str:
    for unit, unit_bytes in _BYTE_UNITS:
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:.1f} {unit}"
    return count(round(size_bytes), "byte")


def duration(seconds: float) -> str:
    for unit, unit_s in _TIME_UNITS:
        if seconds >= 2 * unit_s:
            return count(round(seconds / unit_s), unit)
    return f"{int(seconds)} s"


def names(nodes: Iterable[str]) -> str:
    *others, last = (f"'{node}'" for node in sorted(nodes))
    return f"{', '.join(others)} and {last}" if others else last


def subject(queue: QueueRecord) -> str:
    kinds = {DELAYED_TYPE: "delayed exchange", "stream": "stream", MQTT_STORE: "MQTT store"}
    return describe(kinds.get(queue.type, "queue"), queue.name, queue.vhost)


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def command(verb: str, *arguments: str, vhost: str = "/") -> str:
    """A command that is safe to paste into a shell, whatever the names in it."""
    options = [] if vhost == "/" else [f"--vhost={vhost}"]
    if any(argument.startswith("-") for argument in arguments):
        options.append("--")
    return f"`{shlex.join(['leveret', 'ctl', verb, *options, *arguments])}`"
