"""De-duplication: the key that a message is known by, and the keys that a queue remembers."""

import struct
from collections.abc import Iterable
from hashlib import blake2b

from broker.formats.convert import as_plain
from broker.formats.properties import read_headers, read_property
from broker.formats.tables import Table, canonical
from broker.model.errors import BrokerError
from broker.queues.fifo.rules import DeduplicationRule

KEY_BYTES = 16
NO_KEY = bytes(KEY_BYTES)
FORGOTTEN_PER_ENTRY = 10_000  # Limits the work per entry when many keys expire at once.

_RECORD = struct.Struct(f"<{KEY_BYTES}sq?")  # Key, when its message was stored, persistent.
RECORD_BYTES = _WIDTH = _RECORD.size
_SUPERSEDED = _RECORD.pack(NO_KEY, 0, False)


def key_of(properties: bytes, header: str) -> bytes:
    """Return the message's de-duplication key.

    The key includes the x-death history, or a retry loop would drop the returning message.
    """
    properties = as_plain(properties)
    try:
        headers = read_headers(properties)
    except BrokerError:
        headers = {}
    identity = headers.get(header)
    if identity is None:
        identity = read_property(properties, "message_id")
    if identity is None:
        return NO_KEY
    known_by = canonical({"id": identity, "deaths": _deaths(headers)})
    return blake2b(known_by, digest_size=KEY_BYTES).digest()


def _deaths(headers: Table) -> list[list[object]]:
    history = headers.get("x-death")
    return [
        [death.get("queue"), death.get("reason"), death.get("count")]
        for death in (history if isinstance(history, list) else ())
        if isinstance(death, dict)
    ]


def split_keys(packed: bytes) -> list[bytes]:
    return [packed[at : at + KEY_BYTES] for at in range(0, len(packed), KEY_BYTES)]


class SeenKeys:
    """Remembers the keys of stored messages, oldest first. A duplicate does not renew its key.

    The records stay packed as a snapshot stores them, so that taking one only copies bytes.
    """

    def __init__(self, packed: bytes = b"") -> None:
        self._load(packed)

    def _load(self, packed: bytes) -> None:
        self._records = bytearray(packed)
        # Where each key's record is, counting from the first record that was ever kept.
        self._offsets = {packed[at : at + KEY_BYTES]: at for at in range(0, len(packed), _WIDTH)}
        self._forgotten_bytes = 0

    def pack(self) -> bytes:
        records = bytes(self._records)
        if len(records) == _WIDTH * len(self._offsets):
            return records
        each = (records[at : at + _WIDTH] for at in range(0, len(records), _WIDTH))
        return b"".join([record for record in each if record != _SUPERSEDED])

    def _stored_ms(self, offset: int) -> int:
        stored_ms: int = _RECORD.unpack_from(self._records, offset - self._forgotten_bytes)[1]
        return stored_ms

    def count_new(self, keys: list[bytes], start: int, rule: DeduplicationRule, now_ms: int) -> int:
        """How many of the keys from `start` on come before the first repeat."""
        oldest_ms = -1 if rule.ttl_ms is None else now_ms - rule.ttl_ms
        offsets, new = self._offsets, set[bytes]()
        for position in range(start, len(keys)):
            key = keys[position]
            if key in new or (key in offsets and self._stored_ms(offsets[key]) > oldest_ms):
                return position - start
            if key != NO_KEY:
                new.add(key)
        return len(keys) - start

    def remember(
        self, keys: Iterable[bytes], persistent: bool, rule: DeduplicationRule, now_ms: int
    ) -> None:
        records, offsets = self._records, self._offsets
        for key in keys:
            if key in offsets:  # It has expired, so its record will soon leave from the front.
                at = offsets[key] - self._forgotten_bytes
                records[at : at + _WIDTH] = _SUPERSEDED
            if key != NO_KEY:
                offsets[key] = self._forgotten_bytes + len(records)
                records += _RECORD.pack(key, now_ms, persistent)
        too_many = len(offsets) - rule.max_keys
        if too_many > 0:
            self._forget_oldest(too_many, now_ms)
        if rule.ttl_ms is not None:
            self._forget_oldest(FORGOTTEN_PER_ENTRY, now_ms - rule.ttl_ms)

    def restore(self, packed: bytes, rule: DeduplicationRule) -> None:
        """Remember records from `pack`, with the times that they had."""
        for key, stored_ms, persistent in _RECORD.iter_unpack(packed):
            self.remember([key], persistent, rule, stored_ms)

    def _forget_oldest(self, count: int, through_ms: int) -> None:
        """Forget up to `count` keys that were stored no later than that."""
        size_bytes = 0
        for key, stored_ms, _ in _RECORD.iter_unpack(self._records):
            if key != NO_KEY:
                if not count or stored_ms > through_ms:
                    break
                del self._offsets[key]
                count -= 1
            size_bytes += _WIDTH
        del self._records[:size_bytes]
        self._forgotten_bytes += size_bytes

    def drop_transient(self) -> None:
        """Forget the keys of transient messages, which are gone, so that they can be sent again."""
        records = _RECORD.iter_unpack(self._records)
        self._load(b"".join([_RECORD.pack(*record) for record in records if record[2]]))
