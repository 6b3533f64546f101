"""A store's sessions: which connection has each, and what each subscribes to."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from broker.queues.mqtt.copies import QOS_MASK
from broker.queues.mqtt.messages import StoredMessages
from broker.queues.mqtt.operations import ConnectionEnded, Subscription
from broker.queues.mqtt.state import ConnectionKey, MqttSessionState, SharedQueue, StoreState
from broker.queues.mqtt.subscriptions import SubscriptionIndex
from broker.routing.mqtt_filters import split_shared
from raft.machine import ApplyContext


class SessionTable:
    """Changes the sessions, and keeps the indexes of their connections and subscriptions."""

    def __init__(self, state: StoreState, messages: StoredMessages) -> None:
        self._state, self._messages = state, messages
        self.subscriptions = SubscriptionIndex()
        # The filters whose use has changed. This is not replicated, and the leader tasks empty it.
        self.changed_filters: dict[str, None] = {}
        self._connected: dict[str, dict[int, MqttSessionState]] = {}  # By worker and connection.
        for session in state.sessions.values():
            if session.connection:
                worker, connection = session.connection
                self._connected.setdefault(worker, {})[connection] = session
            for name, subscription in session.subscriptions.items():
                if name not in state.shared:
                    self.subscriptions.put(name, session.client_id, subscription)
        for name in state.shared:
            self.subscriptions.put_shared(split_shared(name)[1], name, exists=True)

    # Connections

    def of(self, worker: str, connection: int) -> MqttSessionState | None:
        return self._connected[worker].get(connection) if worker in self._connected else None

    def workers(self) -> Iterable[str]:
        return sorted(self._connected)

    def connected_at(self, worker: str) -> list[MqttSessionState]:
        return [session for _, session in sorted(self._connected.get(worker, {}).items())]

    def attach(self, client_id: str, key: ConnectionKey) -> MqttSessionState:
        session = self._state.sessions.setdefault(client_id, MqttSessionState(client_id))
        session.connection = worker, connection = key
        self._connected.setdefault(worker, {})[connection] = session
        return session

    def detach(self, session: MqttSessionState, now_ms: int) -> None:
        assert session.connection is not None
        worker, connection = session.connection
        del self._connected[worker][connection]
        if not self._connected[worker]:
            del self._connected[worker]
        session.connection, session.disconnected_ms = None, now_ms
        # A copy at QoS 0 may have been sent, and must not be sent twice.
        at_qos_0 = [
            each for each, copy in session.in_flight.items() if copy and not copy & QOS_MASK
        ]
        for packet_id in at_qos_0:
            session.shared_from.pop(packet_id, None)
        self._messages.release([session.in_flight.pop(packet_id) for packet_id in at_qos_0])

    def evict(self, context: ApplyContext, session: MqttSessionState, is_taken_over: bool) -> None:
        """End its connection, if it has one."""
        if session.connection:
            worker, connection = session.connection
            context.tell(worker, ConnectionEnded(connection, is_taken_over))
            self.detach(session, context.time_ms)

    def take_back(self, session: MqttSessionState, packet_ids: list[int]) -> None:
        """Return copies that are in flight to the front of the queues that they came from."""
        own = []
        for packet_id in reversed(packet_ids):
            if not session.in_flight.get(packet_id):
                continue
            copy = session.in_flight.pop(packet_id)
            if shared := self._state.shared.get(session.shared_from.pop(packet_id, "")):
                shared.queue.insert(0, copy)
                self._state.ready_shared[shared.name] = None
            else:
                own.append(copy)
        session.queue[:0] = reversed(own)

    def end(self, session: MqttSessionState) -> None:
        """Discard a session that has no connection. Its will is the caller's to publish."""
        # Another member may get a shared copy only at QoS 1, since this one may have processed it.
        in_flight = session.in_flight
        self.take_back(session, [n for n in session.shared_from if in_flight[n] & QOS_MASK == 1])
        for name in list(session.subscriptions):
            self.unsubscribe(session, name)
        self._messages.release([*session.queue, *filter(None, in_flight.values())])
        del self._state.sessions[session.client_id]
        self._state.ready_sessions.pop(session.client_id, None)

    # Subscriptions

    def subscribe(self, session: MqttSessionState, name: str, subscription: Subscription) -> None:
        group, topic_filter = split_shared(name)
        with self._noting_change(topic_filter):
            if group is None:
                self.subscriptions.put(topic_filter, session.client_id, subscription)
            elif name not in session.subscriptions:
                shared = self._state.shared.setdefault(name, SharedQueue(name))
                shared.members.append(session.client_id)
                self.subscriptions.put_shared(topic_filter, name, exists=True)
        session.subscriptions[name] = subscription

    def unsubscribe(self, session: MqttSessionState, name: str) -> None:
        del session.subscriptions[name]
        group, topic_filter = split_shared(name)
        with self._noting_change(topic_filter):
            if group is None:
                self.subscriptions.put(topic_filter, session.client_id, None)
                return
            shared = self._state.shared[name]
            shared.members.remove(session.client_id)
            if not shared.members:
                del self._state.shared[name]
                self._state.ready_shared.pop(name, None)
                self._messages.release(shared.queue)
                self.subscriptions.put_shared(topic_filter, name, exists=False)

    @contextmanager
    def _noting_change(self, topic_filter: str) -> Iterator[None]:
        before = self.subscriptions.use_of(topic_filter)
        yield
        if self.subscriptions.use_of(topic_filter) != before:
            self._state.routes_version += 1
            self.changed_filters[topic_filter] = None
