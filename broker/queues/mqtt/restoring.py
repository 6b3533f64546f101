"""The MQTT store's rules for a restore, which loads each part of a backup exactly once."""

from broker.model.restore_mark import RestoreMark
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.checkout import Checkout
from broker.queues.mqtt.copies import FLAG_BITS, FLAG_MASK, QOS_MASK, RECEIVED
from broker.queues.mqtt.deadlines import RETAINED, SESSION, Deadlines
from broker.queues.mqtt.messages import StoredMessages
from broker.queues.mqtt.retained import RetainedMessages
from broker.queues.mqtt.sessions import SessionTable
from broker.queues.mqtt.state import MqttSessionState, StoreState
from raft.machine import ApplyContext

RELEASES_PER_ENTRY = 10_000


class Restorer:
    """Loads a backup's messages, and then the sessions and retained topics that refer to them.

    The restore holds a copy of each message until its end. What was admitted once is not refused
    by the store's limits.
    """

    def __init__(
        self,
        state: StoreState,
        messages: StoredMessages,
        retained: RetainedMessages,
        sessions: SessionTable,
        checkout: Checkout,
        deadlines: Deadlines,
    ) -> None:
        self._state, self._messages, self._retained = state, messages, retained
        self._sessions, self._checkout, self._deadlines = sessions, checkout, deadlines

    def begin(self, begin: op.BeginRestore) -> op.Restored | op.Refused:
        state = self._state
        if state.restore_mark and state.restore_mark.source == begin.source:
            return self.check(begin.source)
        if (state.sessions or state.retained) and not begin.may_merge:
            held = f"{len(state.sessions)} sessions and {len(state.retained)} retained messages"
            return op.Refused(f"it already holds {held}")
        if not begin.is_trial:
            self._end()
            state.restore_mark = RestoreMark(begin.source)
        return op.Restored(0, 0)

    def check(self, source: int) -> op.Restored | op.Refused:
        mark = self._state.restore_mark
        if mark is None or mark.source != source:
            return op.Refused("another backup is being loaded into it")
        return op.Restored(mark.position, self._state.routes_version)

    def load(self, context: ApplyContext, restore: op.Restore, first_id: int) -> op.Refused | None:
        """`first_id` is the new id of the first message, if the part has messages."""
        state, part = self._state, restore.part
        if restore.mark != state.restore_mark:
            return None
        if not all(copy >> FLAG_BITS in state.restored_ids for copy in copies_in(part)):
            return op.Refused("a part names a message which the backup lacks")
        state.restore_mark = RestoreMark(restore.mark.source, restore.mark.position + 1)
        match part:
            case op.SavedMessages():
                self._load_messages(context, part, first_id)
            case op.SavedRetained():
                self._load_retained(part)
            case op.SavedSession():
                self._load_session(context, part)
            case op.SavedQueue():
                self._load_queue(part)
            case op.SavedEnd():
                self._end()
        return None

    def _load_messages(self, context: ApplyContext, saved: op.SavedMessages, first_id: int) -> None:
        state, ids = self._state, range(first_id, first_id + len(saved.publication.payloads))
        self._messages.store(context, first_id, saved.publication)
        for saved_id, message_id in enumerate(ids, saved.first_id):
            if state.restored_ids.setdefault(saved_id, message_id) != message_id:
                state.ids_to_release.append(message_id)
        if saved.expires_ms is not None:
            state.expires_ms.update(dict.fromkeys(ids, saved.expires_ms))

    def _load_retained(self, saved: op.SavedRetained) -> None:
        """A topic that has a message now keeps it, since that one is newer."""
        for topic, copy in saved.copies.items():
            message_id = self._state.restored_ids[copy >> FLAG_BITS]
            if topic not in self._state.retained and message_id not in self._retained.message_ids:
                self._retained.put(topic, message_id, copy & QOS_MASK)
                self._deadlines.watch(RETAINED, topic)

    def _load_session(self, context: ApplyContext, saved: op.SavedSession) -> None:
        """A client that has a new session must connect again, so that its rights are checked."""
        session = self._state.sessions.get(saved.client_id)
        if session is None:
            session = MqttSessionState(saved.client_id, saved.expiry_ms)
            session.disconnected_ms, session.last_packet_id = context.time_ms, saved.last_packet_id
            for packet_id, copy in saved.in_flight.items():
                session.in_flight[packet_id] = copy and self._adopt([copy])[0]
                if name := saved.shared_from.get(packet_id):
                    session.shared_from[packet_id] = name
            self._state.sessions[saved.client_id] = session
        elif session.is_persistent:
            self._sessions.evict(context, session, is_taken_over=False)
            session.queue += self._adopt([*filter(None, saved.in_flight.values())])
        else:
            return
        for name, subscription in saved.subscriptions.items():
            if name not in session.subscriptions:
                self._sessions.subscribe(session, name, subscription)
        self._deadlines.watch(SESSION, session.client_id)

    def _load_queue(self, saved: op.SavedQueue) -> None:
        state = self._state
        if saved.is_shared and (shared := state.shared.get(saved.owner)):
            shared.queue += self._adopt(saved.copies)
            state.ready_shared[shared.name] = None
        session = None if saved.is_shared else state.sessions.get(saved.owner)
        if session and session.is_persistent:
            session.queue += self._adopt(saved.copies)
            self._checkout.wake(session)

    def _adopt(self, saved: list[int]) -> list[int]:
        ids = self._state.restored_ids
        copies = [ids[copy >> FLAG_BITS] << FLAG_BITS | copy & FLAG_MASK for copy in saved]
        self._messages.duplicate(copies)
        return copies

    def _end(self) -> None:
        self._state.ids_to_release += self._state.restored_ids.values()
        self._state.restored_ids.clear()

    def finish_entry(self) -> None:
        if ids := self._state.ids_to_release:
            self._messages.release([each << FLAG_BITS for each in ids[-RELEASES_PER_ENTRY:]])
            del ids[-RELEASES_PER_ENTRY:]


def copies_in(part: op.SavedPart) -> list[int]:
    match part:
        case op.SavedRetained():
            return list(part.copies.values())
        case op.SavedSession():
            return [copy for copy in part.in_flight.values() if copy != RECEIVED]
        case op.SavedQueue():
            return part.copies
    return []
