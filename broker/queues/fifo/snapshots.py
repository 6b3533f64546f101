"""The form in which a snapshot stores a queue's state."""

from typing import Any

from msgspec import Struct, convert, field, msgpack

from broker.model.restore_mark import RestoreMark
from broker.queues.fifo.annotations import AddedAnnotations
from broker.queues.fifo.backlog import ReturnedMessages
from broker.queues.fifo.forwarding_backlogs import ForwardingBacklogs
from broker.queues.fifo.holders import HoldersState
from broker.queues.fifo.moves import MovesState
from broker.queues.fifo.state import QueueState
from broker.queues.fifo.transfers import Transfers


class StoredQueue(Struct, omit_defaults=True):
    """A snapshot's content. Without its optional fields it is what machine version 1 writes."""

    state: QueueState
    holders: HoldersState
    seen_keys: bytes
    backlogs: ForwardingBacklogs | None = field(default=None, name="parking")
    relocated: dict[int, int] = {}
    restore: RestoreMark | None = None
    annotations: AddedAnnotations | None = None
    transfers: Transfers | None = None
    moves: MovesState | None = None


def _store_returned(returned: ReturnedMessages) -> ReturnedMessages.Stored:
    return ReturnedMessages.Stored([*returned])


def _restore_returned(_: type, stored: Any) -> ReturnedMessages:
    return ReturnedMessages(convert(stored, ReturnedMessages.Stored).runs)


def encode_snapshot(stored: StoredQueue) -> bytes:
    return msgpack.encode(stored, enc_hook=_store_returned)


def decode_snapshot(state: bytes) -> StoredQueue:
    return msgpack.decode(state, type=StoredQueue, dec_hook=_restore_returned)
