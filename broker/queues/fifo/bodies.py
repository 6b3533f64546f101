"""Reads messages back from the log entries in which they were enqueued."""

from collections import OrderedDict
from typing import NamedTuple

from broker.formats.bcc import with_bcc
from broker.formats.convert import as_amqp091
from broker.model.message import Message
from broker.queues.fifo.operations import Enqueue, EnqueueWithBcc
from broker.queues.fifo.runs import entry_of, position_of
from raft.machine import EntryReader

CACHE_BYTES = 8 << 20
MESSAGE_OVERHEAD_BYTES = 200


class _DecodedEntry(NamedTuple):
    """The messages of one log entry."""

    messages: list[Message]
    bcc: dict[int, bytes]  # By position, for those that were published with the header.
    size_bytes: int


def _read_entry(read: EntryReader, index: int) -> _DecodedEntry:
    messages: list[Message] = []
    bcc: dict[int, bytes] = {}
    size_bytes = 0
    for operation in read(index):
        if isinstance(operation, Enqueue):
            start = len(messages)
            messages += as_amqp091(operation.wire_format, operation.messages)
            size_bytes += len(operation.messages)
            if isinstance(operation, EnqueueWithBcc):
                bcc.update(dict.fromkeys(range(start, len(messages)), operation.bcc))
                size_bytes += len(operation.bcc)
    return _DecodedEntry(messages, bcc, size_bytes + MESSAGE_OVERHEAD_BYTES * len(messages))


class BodyCache:
    """Caches partly delivered log entries, so that the node decodes each only once."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[object, int], _DecodedEntry] = OrderedDict()
        self._size_bytes = 0

    def messages(
        self, owner: object, read: EntryReader, first: int, count: int, show_bcc: bool = False
    ) -> list[Message]:
        """Return consecutive messages.

        `show_bcc` restores that header, so never set it for a consumer.
        """
        key, start = (owner, entry_of(first)), position_of(first)
        if entry := self._entries.pop(key, None):
            self._size_bytes -= entry.size_bytes
        else:
            entry = _read_entry(read, entry_of(first))
        if start + count < len(entry.messages):
            self._entries[key] = entry
            self._size_bytes += entry.size_bytes
            while self._size_bytes > CACHE_BYTES:
                self._size_bytes -= self._entries.popitem(last=False)[1].size_bytes
        messages = entry.messages[start : start + count]
        if show_bcc and entry.bcc:
            return [
                (address, with_bcc(properties, entry.bcc.get(position, b"")), body)
                for position, (address, properties, body) in enumerate(messages, start)
            ]
        return messages
