"""Reads messages back from the log entries that brought them."""

from collections import OrderedDict

from msgspec import msgpack

from broker.amqp.message import Message
from broker.queues.operations import Enqueue
from broker.queues.runs import entry_of, position_of
from raft.machine import EntryReader

CACHE_BYTES = 8 << 20
MESSAGE_OVERHEAD_BYTES = 200

_decode = msgpack.Decoder(list[Message]).decode


class BodyCache:
    """A node's decoded entries that are partly delivered, so that each is decoded once."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[object, int], tuple[list[Message], int]] = OrderedDict()
        self._size_bytes = 0

    def messages(self, owner: object, read: EntryReader, first: int, count: int) -> list[Message]:
        key, start = (owner, entry_of(first)), position_of(first)
        messages, size_bytes = self._entries.pop(key, ([], 0))
        self._size_bytes -= size_bytes
        if not messages:
            for operation in read(entry_of(first)):
                if isinstance(operation, Enqueue):
                    messages += _decode(operation.messages)
                    size_bytes += len(operation.messages)
            size_bytes += MESSAGE_OVERHEAD_BYTES * len(messages)
        if start + count < len(messages):
            self._entries[key] = messages, size_bytes
            self._size_bytes += size_bytes
            while self._size_bytes > CACHE_BYTES:
                self._size_bytes -= self._entries.popitem(last=False)[1][1]
        return messages[start : start + count]
