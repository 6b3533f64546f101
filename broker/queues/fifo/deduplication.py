"""De-duplication: the key that a message is known by, and the keys that a queue remembers."""

import struct
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from broker.formats.properties import read_headers, read_property
from broker.formats.tables import Table, canonical
from broker.model.errors import BrokerError
from broker.queues.fifo.rules import DeduplicationRule

KEY_BYTES = 16
NO_KEY = bytes(KEY_BYTES)
FORGOTTEN_PER_ENTRY = 10_000  # Limits the work per entry when many keys expire at once.

_RECORD = struct.Struct(f"<{KEY_BYTES}sq?")  # Key, when its message was stored, persistent.


def key_of(properties: bytes, header: str) -> bytes:
    """Return the message's de-duplication key.

    The key includes the x-death history, or a retry loop would drop the returning message.
    """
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
    """Remembers the keys of stored messages, oldest first. A duplicate does not renew its key."""

    def __init__(self, packed: bytes = b"") -> None:
        self._seen: OrderedDict[bytes, tuple[int, bool]] = OrderedDict(
            (key, (stored_ms, persistent))
            for key, stored_ms, persistent in _RECORD.iter_unpack(packed)
        )

    def pack(self) -> bytes:
        return b"".join([_RECORD.pack(key, *stamp) for key, stamp in self._seen.items()])

    def count_new(self, keys: list[bytes], start: int, rule: DeduplicationRule, now_ms: int) -> int:
        """How many of the keys from `start` on come before the first repeat."""
        oldest_ms = -1 if rule.ttl_ms is None else now_ms - rule.ttl_ms
        new: set[bytes] = set()
        for position in range(start, len(keys)):
            key = keys[position]
            if key in new or ((stamp := self._seen.get(key)) and stamp[0] > oldest_ms):
                return position - start
            if key != NO_KEY:
                new.add(key)
        return len(keys) - start

    def remember(
        self, keys: Iterable[bytes], persistent: bool, rule: DeduplicationRule, now_ms: int
    ) -> None:
        seen, stamp = self._seen, (now_ms, persistent)
        for key in keys:
            if key != NO_KEY:
                seen.pop(key, None)
                seen[key] = stamp
        while len(seen) > rule.max_keys:
            seen.popitem(last=False)
        if rule.ttl_ms is not None:
            self._forget_through(now_ms - rule.ttl_ms)

    def _forget_through(self, time_ms: int) -> None:
        for _ in range(min(FORGOTTEN_PER_ENTRY, len(self._seen))):
            if next(iter(self._seen.values()))[0] > time_ms:
                return
            self._seen.popitem(last=False)

    def drop_transient(self) -> None:
        """Forget the keys of transient messages, which are gone, so that they can be sent again."""
        self._seen = OrderedDict((key, stamp) for key, stamp in self._seen.items() if stamp[1])
