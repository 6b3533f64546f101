"""Gives queued copies their packet ids, and tells the connections' workers to deliver them."""

from itertools import islice

from broker.queues.mqtt import operations as op
from broker.queues.mqtt.copies import FLAG_BITS, ON_SUBSCRIBE, RETAIN, at_most
from broker.queues.mqtt.messages import StoredMessages
from broker.queues.mqtt.retained import RetainedMessages
from broker.queues.mqtt.state import MqttSessionState, SharedQueue, StoreState
from raft.machine import ApplyContext

# A session has more copies checked out than its client accepts at once, so that its connection need
# not wait for a commit before it sends the next. Each takes memory there, hence the limit.
MAX_IN_FLIGHT = 1024
SPARE_IN_FLIGHT = 32
MAX_PACKET_ID = 0xFFFF
# The work of one entry, in copies. The leader proposes more entries for the rest.
COPIES_PER_ENTRY = 20_000
SESSION_COST = 10


class Checkout:
    """Moves copies from the queues to connected sessions that have room, after each entry."""

    def __init__(
        self, state: StoreState, messages: StoredMessages, retained: RetainedMessages
    ) -> None:
        self._state, self._messages, self._retained = state, messages, retained
        self._outgoing: dict[str, list[op.Delivery]] = {}  # By worker.

    @property
    def is_unfinished(self) -> bool:
        return bool(self._state.ready_sessions or self._state.ready_shared)

    def wake(self, session: MqttSessionState) -> None:
        """Note that the session may have room for more."""
        state = self._state
        if session.queue:
            state.ready_sessions[session.client_id] = None
        for name in session.subscriptions if state.shared else ():
            if name in state.shared and state.shared[name].queue:
                state.ready_shared[name] = None

    def repeat(self, session: MqttSessionState) -> op.Delivery | None:
        """What an earlier connection left unanswered, under the same packet ids."""
        packet_ids = list(session.in_flight)
        return self._delivery(session, packet_ids, is_repeated=True) if packet_ids else None

    def finish_entry(self, context: ApplyContext) -> None:
        state = self._state
        budget = COPIES_PER_ENTRY
        for name in _first(state.ready_shared):
            if budget > 0:
                del state.ready_shared[name]
                budget -= self._share_out(state.shared[name], context.time_ms)
        budget = COPIES_PER_ENTRY
        for client_id in _first(state.ready_sessions):
            if budget > 0:
                del state.ready_sessions[client_id]
                budget -= self._check_out(state.sessions[client_id], context.time_ms)
        outgoing, self._outgoing = self._outgoing, {}
        for worker, deliveries in outgoing.items():
            context.tell(worker, op.Deliveries(deliveries))

    def _check_out(self, session: MqttSessionState, now_ms: int) -> int:
        """Returns the work done."""
        if not session.connection:
            return 1
        most = min(MAX_IN_FLIGHT, 2 * session.receive_maximum + SPARE_IN_FLIGHT)
        taken = session.queue[: max(0, most - len(session.in_flight))]
        del session.queue[: len(taken)]
        if copies := self._still_wanted(taken, now_ms):
            self._send(session, [_number(session, copy) for copy in copies])
        if len(copies) < len(taken):
            self.wake(session)
        return SESSION_COST + len(taken)

    def _still_wanted(self, copies: list[int], now_ms: int) -> list[int]:
        """Release the copies that have expired, and those of retained messages since replaced."""
        messages, retained_ids = self._messages, self._retained.message_ids
        may_expire, wanted = bool(self._state.expires_ms), []
        for copy in copies:
            if (copy & ON_SUBSCRIBE and copy >> FLAG_BITS not in retained_ids) or (
                may_expire and messages.has_expired(copy, now_ms)
            ):
                messages.release([copy])
            else:
                wanted.append(copy)
        return wanted

    def _share_out(self, shared: SharedQueue, now_ms: int) -> int:
        """Offer copies to the members in turn, until none has room. Returns the work done."""
        given: dict[str, list[int]] = {}
        sessions, members = self._state.sessions, shared.members
        taken = offers = misses = 0
        while taken < min(len(shared.queue), MAX_IN_FLIGHT) and misses < len(members):
            shared.turn, offers = (shared.turn + 1) % len(members), offers + 1
            member = sessions[members[shared.turn]]
            most = min(member.receive_maximum, MAX_IN_FLIGHT)
            if not member.connection or len(member.in_flight) >= most:
                misses += 1
                continue
            for copy in self._still_wanted([shared.queue[taken]], now_ms):
                options = member.subscriptions[shared.name]
                copy = at_most(copy if options.retain_as_published else copy & ~RETAIN, options.qos)
                member.shared_from[packet_id := _number(member, copy)] = shared.name
                given.setdefault(member.client_id, []).append(packet_id)
            taken, misses = taken + 1, 0
        del shared.queue[:taken]
        if taken == MAX_IN_FLIGHT and shared.queue:
            self._state.ready_shared[shared.name] = None
        for client_id, packet_ids in given.items():
            self._send(sessions[client_id], packet_ids)
        return offers + SESSION_COST * len(given)

    def _send(self, session: MqttSessionState, packet_ids: list[int]) -> None:
        assert session.connection is not None
        delivery = self._delivery(session, packet_ids, is_repeated=False)
        self._outgoing.setdefault(session.connection[0], []).append(delivery)

    def _delivery(
        self, session: MqttSessionState, packet_ids: list[int], is_repeated: bool
    ) -> op.Delivery:
        assert session.connection is not None
        copies = [session.in_flight[packet_id] for packet_id in packet_ids]
        expires_ms = {}
        if known := self._state.expires_ms:
            ids = (copy >> FLAG_BITS for copy in copies)
            expires_ms = {each: known[each] for each in ids if each in known}
        return op.Delivery(session.connection[1], is_repeated, packet_ids, copies, expires_ms)


def _first(ready: dict[str, None]) -> list[str]:
    return list(islice(ready, COPIES_PER_ENTRY // SESSION_COST))


def _number(session: MqttSessionState, copy: int) -> int:
    """Put the copy in flight under the next free packet id."""
    packet_id = session.last_packet_id % MAX_PACKET_ID + 1
    while packet_id in session.in_flight:
        packet_id = packet_id % MAX_PACKET_ID + 1
    session.in_flight[packet_id], session.last_packet_id = copy, packet_id
    return packet_id
