"""An MQTT store's retained messages and persistent sessions at one index, for a backup."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Raw, msgpack

from broker.formats.backups import Item, QueuedRun, State
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.copies import POSITION_BITS, QOS_MASK, RECEIVED
from broker.queues.mqtt.messages import StoredMessages
from broker.queues.mqtt.state import Block, MqttSessionState, StoreState
from storage.log import ReplicaLog

STATE_NAME = "mqtt"
TOPICS_PER_ITEM = 500
COPIES_PER_ITEM = 10_000


class MqttCapture:
    """Copies a store's state, and later lists it and reads its messages from the log.

    Encoding is by far the quickest way to copy many sessions in one turn.
    """

    def __init__(self, state: StoreState, log: ReplicaLog) -> None:
        self.messages, self.arguments, self._log = len(state.messages), dict[str, str](), log
        self._state = StoreState(
            retained=state.retained.copy(),
            messages=state.messages.copy(),
            expires_ms=state.expires_ms.copy(),
        )
        self._stored = StoredMessages(self._state)
        self._blocks = msgpack.encode(state.blocks)
        self._sessions = msgpack.encode(list(state.sessions.values()))
        self._shared = {name: each.queue[:] for name, each in state.shared.items()}
        self._last_read: tuple[int, list[op.StoredRun]] = 0, []
        self.items = self._list() if state.sessions or state.retained else iter(())

    def _list(self) -> Iterator[Item]:
        state = self._state
        state.blocks = msgpack.decode(self._blocks, type=dict[int, Block])
        for index, block in state.blocks.items():
            for run in self._runs_of(index):
                count, expires_ms = (
                    len(run.publication.payloads),
                    state.expires_ms.get(run.first_id),
                )
                yield QueuedRun(run.first_id, count, block.stored_ms, due_ms=expires_ms)
        for part in self._parts():
            yield State(STATE_NAME, msgpack.encode(part))

    def _parts(self) -> Iterator[op.SavedPart]:
        retained = iter(self._state.retained.items())
        while some := dict(islice(retained, TOPICS_PER_ITEM)):
            yield op.SavedRetained(some)
        for encoded in msgpack.decode(self._sessions, type=list[Raw]):
            if (session := msgpack.decode(encoded, type=MqttSessionState)).is_persistent:
                yield _saved(session)
                yield from _queue_parts(session.client_id, False, session.queue)
        for name, queue in self._shared.items():
            yield from _queue_parts(name, True, queue)
        yield op.SavedEnd()

    def read(self, first: int, count: int) -> bytes:
        for run in self._runs_of(first >> POSITION_BITS):
            if 0 <= (start := first - run.first_id) <= len(run.publication.payloads) - count:
                payloads = run.publication.payloads[start : start + count]
                return msgpack.encode(run.publication.with_payloads(payloads))
        raise LookupError(f"the capture lacks {count} messages from {first} on")

    def _runs_of(self, block: int) -> list[op.StoredRun]:
        if self._last_read[0] != block:
            self._last_read = block, self._stored.read(block, self._operations_at)
        return self._last_read[1]

    def _operations_at(self, index: int) -> list[op.Operation]:
        return op.CODEC.request(self._log.entries(index, 0)[0].data).operations


def _saved(session: MqttSessionState) -> op.SavedSession:
    """The packet ids of the client's own QoS 2 publishes are left out.

    It may use them again after the backup, and a restored one would then swallow a new message.
    """
    in_flight = {
        packet_id: copy
        for packet_id, copy in session.in_flight.items()
        if copy & QOS_MASK or copy == RECEIVED
    }
    numbers = in_flight, session.shared_from, session.last_packet_id
    return op.SavedSession(session.client_id, session.expiry_ms, session.subscriptions, *numbers)


def _queue_parts(owner: str, is_shared: bool, queue: list[int]) -> Iterator[op.SavedQueue]:
    for start in range(0, len(queue), COPIES_PER_ITEM):
        yield op.SavedQueue(owner, is_shared, queue[start : start + COPIES_PER_ITEM])
