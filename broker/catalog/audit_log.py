"""The audit log, which is part of the catalog's replicated state."""

from collections import OrderedDict
from collections.abc import Iterator
from enum import StrEnum
from heapq import merge
from operator import attrgetter
from typing import Any

from msgspec import Struct, msgpack

from broker.model.actor import Actor

LARGEST_DETAILS_BYTES = 16 << 10
SUMMARY_WINDOW_MS = 10 * 60 * 1000
NAMES_PER_SUMMARY = 5


class Section(StrEnum):
    """The parts of the audit log. Each has a limit of its own, so none can push out another."""

    ADMINISTRATION = "administration"  # Users, rights, vhosts, policies and forced actions.
    TOPOLOGY = "topology"  # Queues, exchanges and bindings, and purges and moves of messages.
    TEMPORARY = "temporary"  # The same for what ends by itself, in summary.
    LOGINS = "logins"  # Failed logins, in summary.


LIMITS_BYTES = {
    Section.ADMINISTRATION: 1 << 20,
    Section.TOPOLOGY: 1 << 20,
    Section.TEMPORARY: 128 << 10,
    Section.LOGINS: 128 << 10,
}
_SUMMARISED = Section.TEMPORARY, Section.LOGINS


class Event(Struct, array_like=True):
    """Says what has happened. The keys and details are those of RabbitMQ's event exchange."""

    key: str
    details: dict[str, Any]  # Never a secret. Only what JSON can hold.
    section: Section = Section.ADMINISTRATION
    count: int = 1


class AuditEntry(Struct, array_like=True):
    """One event, or a summary of similar ones, with who caused it, where and when."""

    id: int  # Rises with each event. A summary has that of its latest one.
    time_ms: int
    first_time_ms: int
    node: str
    actor: Actor
    event: Event


class StoredAuditLog(Struct):
    """The audit log as a snapshot stores it."""

    last_id: int
    sections: dict[Section, dict[bytes, bytes]]


_decode_entry = msgpack.Decoder(AuditEntry).decode


class _SectionEntries:
    """Keeps one section's newest entries. They stay encoded, so a snapshot only copies them."""

    def __init__(self, limit_bytes: int, entries: dict[bytes, bytes]) -> None:
        self.by_key, self._limit_bytes = OrderedDict(entries), limit_bytes
        self._size_bytes = sum(map(len, entries.values()))

    def remove(self, key: bytes) -> bytes:
        entry = self.by_key.pop(key, b"")
        self._size_bytes -= len(entry)
        return entry

    def append(self, key: bytes, entry: bytes) -> None:
        self.by_key[key] = entry
        self._size_bytes += len(entry)
        while self._size_bytes > self._limit_bytes:
            self.remove(next(iter(self.by_key)))


class AuditLog:
    """Records events, and forgets the oldest of a section that is full."""

    def __init__(self, stored: StoredAuditLog | None = None) -> None:
        self._last_id = stored.last_id if stored else 0
        self._sections = {
            section: _SectionEntries(limit_bytes, stored.sections[section] if stored else {})
            for section, limit_bytes in LIMITS_BYTES.items()
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AuditLog) and self.stored() == other.stored()

    def add(self, event: Event, actor: Actor, node: str, time_ms: int) -> None:
        self._last_id, node = self._last_id + 1, actor.node or node
        entry = AuditEntry(self._last_id, time_ms, time_ms, node, actor, _bounded(event))
        section, key = self._sections[event.section], msgpack.encode(entry.id)
        if event.section in _SUMMARISED:
            window = time_ms // SUMMARY_WINDOW_MS
            who = actor.user, actor.host, actor.protocol, node
            key = msgpack.encode((event.key, event.details.get("vhost"), who, window))
            _summarise(entry, section.remove(key))
        section.append(key, msgpack.encode(entry))

    def newest_first(self) -> Iterator[AuditEntry]:
        """The entries as of now. Each is decoded only when it is asked for."""
        copies = [[*reversed(section.by_key.values())] for section in self._sections.values()]
        decoded = (map(_decode_entry, entries) for entries in copies)
        return iter(merge(*decoded, key=attrgetter("id"), reverse=True))

    def stored(self) -> StoredAuditLog | None:
        """None while it is empty, as it is at machine version 1."""
        sections = {name: dict(each.by_key) for name, each in self._sections.items()}
        return StoredAuditLog(self._last_id, sections) if self._last_id else None


def _bounded(event: Event) -> Event:
    if len(msgpack.encode(event.details)) <= LARGEST_DETAILS_BYTES:
        return event
    names: dict[str, str] = {
        key: str(event.details[key])[:255] for key in ("vhost", "name") if key in event.details
    }
    details = names | {"omitted": f"details over {LARGEST_DETAILS_BYTES} bytes"}
    return Event(event.key, details, event.section, event.count)


def _summarise(entry: AuditEntry, encoded_earlier: bytes) -> None:
    """Reduce the entry to its vhost and the latest names, and add the earlier summary to it."""
    event, count = entry.event, entry.event.count
    names: list[str] = []
    if encoded_earlier:
        earlier = _decode_entry(encoded_earlier)
        entry.first_time_ms, count = earlier.first_time_ms, count + earlier.event.count
        names = earlier.event.details.get("latest", [])
    details: dict[str, Any] = {key: value for key, value in event.details.items() if key == "vhost"}
    if name := event.details.get("name", event.details.get("destination_name")):
        details["latest"] = [*(each for each in names if each != name), name][-NAMES_PER_SUMMARY:]
    entry.event = Event(event.key, details, event.section, count)
