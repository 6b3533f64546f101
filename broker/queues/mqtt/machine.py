"""The replicated state of one vhost's MQTT clients. It reads only that state and each entry."""

from collections.abc import Callable, Iterable
from itertools import dropwhile
from typing import Any

from msgspec import msgpack

from broker.formats.mqtt import Publication
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.checkout import Checkout
from broker.queues.mqtt.copies import FLAG_BITS, QOS_MASK, RECEIVED, copies_of
from broker.queues.mqtt.deadlines import RETAINED, SESSION, Deadlines
from broker.queues.mqtt.enqueuing import Enqueuer
from broker.queues.mqtt.messages import StoredMessages
from broker.queues.mqtt.restoring import Restorer
from broker.queues.mqtt.retained import RetainedMessages
from broker.queues.mqtt.sessions import SessionTable
from broker.queues.mqtt.state import MqttSessionState, StoreState, Will
from broker.routing.mqtt_filters import SHARE_PREFIX
from raft.machine import ApplyContext, EntryReader
from storage.ranges import IndexRanges

DEADLINES_PER_ENTRY = 500
COPIES_PER_DEADLINE = 100  # Ending a session costs one deadline more for each so many copies.
MAX_WILLS_TO_FORWARD = 1_000_000
SEND_RETAINED, SEND_RETAINED_IF_NEW = 0, 1  # Values of a subscription's Retain Handling.

_decode_state = msgpack.Decoder(StoreState).decode


class MqttMachine:
    """Applies the operations of an MQTT store."""

    def __init__(self) -> None:
        self._first_id = 0  # Of the messages in the operation being applied.
        self._adopt(StoreState())

    def _adopt(self, state: StoreState) -> None:
        self.state = state
        self.messages = StoredMessages(state)
        self.retained = RetainedMessages(state, self.messages)
        self.sessions = SessionTable(state, self.messages)
        self._enqueuer = Enqueuer(state, self.messages, self.sessions.subscriptions)
        self._checkout = Checkout(state, self.messages, self.retained)
        self._deadlines = Deadlines(state)
        self._restorer = Restorer(
            state, self.messages, self.retained, self.sessions, self._checkout, self._deadlines
        )

    def apply(self, context: ApplyContext, operation: op.Operation) -> op.Notice | None:
        if publication := op.publication_in(operation):
            self._first_id = self.messages.number(context, publication)
        if handler := _HANDLERS.get(type(operation)):
            return handler(self, context, operation)
        of_connection: Any = operation
        if session := self.sessions.of(context.node, of_connection.connection):
            return _SESSION_HANDLERS[type(operation)](self, context, session, operation)
        return op.Fenced()

    def finish_entry(self, context: ApplyContext) -> None:
        self.messages.finish_entry(context)
        self._restorer.finish_entry()
        self._meet_deadlines(context)
        self._checkout.finish_entry(context)

    def next_deadline_ms(self) -> int | None:
        """When the machine next needs an entry, even if no client sends one."""
        has_work = self._checkout.is_unfinished or self.state.ids_to_release
        return 0 if has_work else self._deadlines.next_ms

    def _meet_deadlines(self, context: ApplyContext) -> None:
        budget = DEADLINES_PER_ENTRY
        for kind, key in self._deadlines.take_due(context.time_ms):
            if kind == RETAINED:
                self.retained.clear(key)
            else:
                budget -= len(self.state.sessions[key].queue) // COPIES_PER_DEADLINE
                self._catch_up(context, self.state.sessions[key])
            if (budget := budget - 1) <= 0:
                return

    # Connections and sessions

    def _connect(self, context: ApplyContext, connect: op.Connect) -> op.Notice:
        state = self.state
        if former := state.sessions.get(connect.client_id):
            collects = former.subscriptions or former.queue or former.in_flight
            if collects and former.is_persistent and not connect.may_consume:
                return op.Fenced()
            self.sessions.evict(context, former, is_taken_over=True)
            if connect.clean_start:
                former.expiry_ms = 0
            self._catch_up(context, former)
        elif len(state.sessions) >= state.limits.sessions:
            return op.Refused(
                f"the vhost has reached its limit of {state.limits.sessions} sessions"
            )
        is_resumed = connect.client_id in state.sessions
        session = self.sessions.attach(connect.client_id, (context.node, connect.connection))
        session.expiry_ms, session.receive_maximum = connect.expiry_ms, connect.receive_maximum
        self._discard_will(session)
        if will := connect.will:
            self.messages.store(context, self._first_id, will)
            fields = will.topic, will.qos, will.retain, not will.payloads[0], will.expiry_ms
            session.will = Will(self._first_id, *fields, connect.will_delay_ms)
        self._checkout.wake(session)
        known = dict(session.subscriptions), list(session.unreleased)
        return op.Connected(is_resumed, *known, self._checkout.repeat(session))

    def _disconnect(
        self, context: ApplyContext, session: MqttSessionState, disconnect: op.Disconnect
    ) -> None:
        session.expiry_ms = disconnect.expiry_ms
        if not disconnect.keeps_will:
            self._discard_will(session)
        unsent = dropwhile(disconnect.first_unsent.__ne__, session.in_flight)
        self.sessions.take_back(session, list(unsent))
        self.sessions.detach(session, context.time_ms)
        self._catch_up(context, session)

    def _catch_up(self, context: ApplyContext, session: MqttSessionState) -> None:
        """For a session without a connection, publish its will and end it, if either is due."""
        will, ends_ms, now_ms = session.will, session.ends_ms, context.time_ms
        if has_ended := ends_ms is not None and ends_ms <= now_ms:
            self.sessions.end(session)
        if will and (has_ended or session.disconnected_ms + will.delay_ms <= now_ms):
            session.will = None
            self._publish_will(context, session.client_id, will)
        self._deadlines.watch(SESSION, session.client_id)

    def _delete_session(self, context: ApplyContext, delete: op.DeleteSession) -> op.Fenced | None:
        if (session := self.state.sessions.get(delete.client_id)) is None:
            return op.Fenced()
        self.sessions.evict(context, session, is_taken_over=False)
        session.expiry_ms = 0
        self._catch_up(context, session)
        return None

    def dependents(self) -> Iterable[str]:
        return self.sessions.workers()

    def abandon(self, context: ApplyContext, node: str) -> None:
        """The sessions' deadlines then publish their wills, a limited number in each entry."""
        if sessions := self.sessions.connected_at(node):
            context.tell(node, op.ConnectionsDropped())
        for session in sessions:
            self.sessions.detach(session, context.time_ms)
            self._deadlines.watch(SESSION, session.client_id)

    # Wills

    def _discard_will(self, session: MqttSessionState) -> None:
        if session.will:
            self.messages.release([session.will.message_id << FLAG_BITS])
            session.will = None

    def _publish_will(self, context: ApplyContext, sender: str, will: Will) -> None:
        """Even subscribers at QoS 0 get it from their queues.

        It thus precedes whatever the client publishes when it returns.
        """
        state, message_id = self.state, will.message_id
        self._start_expiry(context, message_id, 1, will.expiry_ms)
        recipients = self._enqueuer.recipients(
            will.topic, will.qos, will.retain, sender, includes_qos_0=True
        )
        self._enqueuer.enqueue(recipients, message_id, 1)
        size_bytes = 0 if will.is_empty else self.messages.size_of(message_id << FLAG_BITS)
        if will.retain and not self.retained.refusal(will.topic, size_bytes):
            self._retain(will.topic, None if will.is_empty else message_id, will.qos)
        if len(state.wills_to_forward) < MAX_WILLS_TO_FORWARD:
            state.wills_to_forward[message_id] = None
        else:
            self.messages.release([message_id << FLAG_BITS])

    def _forget_wills(self, context: ApplyContext, forget: op.ForgetWills) -> None:
        for message_id in forget.message_ids:
            if message_id in self.state.wills_to_forward:
                del self.state.wills_to_forward[message_id]
                self.messages.release([message_id << FLAG_BITS])

    # Subscribing

    def _subscribe(
        self, context: ApplyContext, session: MqttSessionState, subscribe: op.Subscribe
    ) -> op.Subscribed | op.Refused:
        name, most = subscribe.filter, self.state.limits.subscriptions
        is_new = name not in session.subscriptions
        if is_new and len(session.subscriptions) >= most:
            return op.Refused(f"a session may have at most {most} subscriptions")
        handling, is_shared = subscribe.retain_handling, name.startswith(SHARE_PREFIX)
        is_wanted = handling == SEND_RETAINED or (handling == SEND_RETAINED_IF_NEW and is_new)
        retained = self.retained.matching(name) if is_wanted and not is_shared else []
        if refused := self._enqueuer.retained_refusal(session, len(retained)):
            return refused
        self.sessions.subscribe(session, name, subscribe.subscription)
        self._enqueuer.enqueue_retained(session, retained, subscribe.subscription.qos)
        self._checkout.wake(session)
        return op.Subscribed(self.state.routes_version)

    def _unsubscribe(
        self, context: ApplyContext, session: MqttSessionState, unsubscribe: op.Unsubscribe
    ) -> None:
        for name in unsubscribe.filters:
            if name in session.subscriptions:
                self.sessions.unsubscribe(session, name)

    def _acknowledge(
        self, context: ApplyContext, session: MqttSessionState, acknowledge: op.Acknowledge
    ) -> None:
        in_flight, done = session.in_flight, []
        for packet_id in acknowledge.received:
            if (copy := in_flight.get(packet_id, RECEIVED)) & QOS_MASK == 2:
                in_flight[packet_id] = RECEIVED
                done.append(copy)
        done += [in_flight.pop(packet_id, RECEIVED) for packet_id in acknowledge.completed]
        for packet_id in acknowledge.completed if session.shared_from else ():
            session.shared_from.pop(packet_id, None)
        self.messages.release(filter(None, done))
        self._checkout.wake(session)

    # Publishing

    def _publish(self, context: ApplyContext, publish: op.Publish) -> op.Notice | None:
        publication, first_id = publish.publication, self._first_id
        topic, qos, count = publication.topic, publication.qos, len(publication.payloads)
        sender = self.sessions.of(context.node, publish.connection)
        if publish.connection and qos and not sender:
            return op.Fenced()  # The client may be sending it again on its new connection.
        sender_id = sender.client_id if sender else None
        recipients = self._enqueuer.recipients(topic, qos, publication.retain, sender_id)
        if refused := self._enqueuer.refusal(recipients, count, context.time_ms):
            if not (count := refused.accepted):
                return refused
            publication = publication.with_payloads(publication.payloads[:count])
        is_retained = publication.retain
        if is_retained and (reason := self.retained.refusal(topic, _retained_size(publication))):
            refused, is_retained = op.Refused(reason), False
            if qos:
                return refused
        if recipients or is_retained:
            self.messages.store(context, first_id, publication)
            self._start_expiry(context, first_id, count, publication.expiry_ms)
            self._enqueuer.enqueue(recipients, first_id, count)
            if is_retained:
                self._retain(topic, first_id + count - 1 if publication.payloads[-1] else None, qos)
            self.messages.release(copies_of(first_id, count, 0))
        if sender:
            sender.unreleased.update(dict.fromkeys(publish.packet_ids[:count]))
        return refused

    def _start_expiry(
        self, context: ApplyContext, first_id: int, count: int, expiry_ms: int | None
    ) -> None:
        if expiry_ms is not None:
            ids = range(first_id, first_id + count)
            self.state.expires_ms.update(dict.fromkeys(ids, context.time_ms + expiry_ms))

    def _retain(self, topic: str, message_id: int | None, qos: int) -> None:
        """A message without a payload, given as None, clears the topic."""
        if message_id is None:
            self.retained.clear(topic)
        else:
            self.retained.put(topic, message_id, qos)
            self._deadlines.watch(RETAINED, topic)

    def _release(
        self, context: ApplyContext, session: MqttSessionState, release: op.Release
    ) -> None:
        for packet_id in release.packet_ids:
            session.unreleased.pop(packet_id, None)

    # The store as a whole

    def _configure(self, context: ApplyContext, configure: op.Configure) -> None:
        self.state.limits = configure.limits

    def _raise_routes_version(self, context: ApplyContext, raising: op.RaiseRoutesVersion) -> None:
        self.state.routes_version = max(self.state.routes_version, raising.above) + 1

    def _restore(self, context: ApplyContext, restore: op.Restore) -> op.Refused | None:
        return self._restorer.load(context, restore, self._first_id)

    def forget_unreleased(self) -> None:
        """For a replica that is forced online. Clients may since have used those ids again."""
        for session in self.state.sessions.values():
            session.unreleased.clear()

    def attach_bodies(self, body: op.Notice, read: EntryReader, node: str) -> op.Notice:
        """No notice has bodies. `MessageReader` gets them when a connection has room."""
        return body

    def figures(self) -> dict[str, int]:
        state = self.state
        return {
            "sessions": len(state.sessions),
            "subscriptions": self.sessions.subscriptions.count,
            "shared_subscriptions": len(state.shared),
            "messages": state.copy_count,
            "retained_messages": len(state.retained),
            "retained_bytes": self.retained.size_bytes,
            "dropped_messages": state.dropped,
        }

    def snapshot(self) -> tuple[bytes, IndexRanges]:
        return msgpack.encode(self.state), self.messages.live_entries()

    def restore(self, state: bytes) -> None:
        self._adopt(_decode_state(state))


def _retained_size(publication: Publication) -> int:
    payload = publication.payloads[-1]
    return len(payload) + publication.overhead_bytes if payload else 0


_HANDLERS: dict[type, Callable[[MqttMachine, ApplyContext, Any], op.Notice | None]] = {
    op.Connect: MqttMachine._connect,
    op.Publish: MqttMachine._publish,
    op.RefusePublish: lambda *_: op.Refused("the disk of the MQTT store's leader is full"),
    op.Configure: MqttMachine._configure,
    op.Tick: lambda *_: None,
    op.RaiseRoutesVersion: MqttMachine._raise_routes_version,
    op.Relocate: lambda machine, context, relocate: machine.messages.relocate(context, relocate),
    op.ForgetWills: MqttMachine._forget_wills,
    op.DeleteSession: MqttMachine._delete_session,
    op.BeginRestore: lambda machine, _, begin: machine._restorer.begin(begin),
    op.Restore: MqttMachine._restore,
    op.CheckRestore: lambda machine, _, check: machine._restorer.check(check.source),
}
_SESSION_HANDLERS: dict[
    type, Callable[[MqttMachine, ApplyContext, MqttSessionState, Any], op.Notice | None]
] = {
    op.Disconnect: MqttMachine._disconnect,
    op.Subscribe: MqttMachine._subscribe,
    op.Unsubscribe: MqttMachine._unsubscribe,
    op.Acknowledge: MqttMachine._acknowledge,
    op.Release: MqttMachine._release,
}
