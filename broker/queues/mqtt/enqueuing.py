"""Puts copies of published messages into their subscribers' queues, within the store's limits."""

from itertools import takewhile
from typing import NamedTuple

from broker.queues.mqtt import operations as op
from broker.queues.mqtt.copies import ON_SUBSCRIBE, QOS_MASK, RETAIN, SHARED, at_most, copies_of
from broker.queues.mqtt.messages import StoredMessages
from broker.queues.mqtt.state import MqttSessionState, SharedQueue, StoreState
from broker.queues.mqtt.subscriptions import SubscriptionIndex


class Recipient(NamedTuple):
    """The owner of a queue, and the flags of the copies that it is to get."""

    owner: MqttSessionState | SharedQueue
    flags: int


class Enqueuer:
    """Finds the queues for a message, says how many messages they have room for, and fills them."""

    def __init__(
        self, state: StoreState, messages: StoredMessages, subscriptions: SubscriptionIndex
    ) -> None:
        self._state, self._messages, self._subscriptions = state, messages, subscriptions

    def recipients(
        self, topic: str, qos: int, retain: bool, sender: str | None, includes_qos_0: bool = False
    ) -> list[Recipient]:
        """Sessions that get a message at QoS 0 are left out, unless `includes_qos_0`.

        Their copies go straight from the publisher's node to theirs.
        """
        clients, shared = self._subscriptions.match(topic, sender)
        sessions, found = self._state.sessions, []
        for client_id in sorted(clients) if qos or includes_qos_0 else ():
            options = clients[client_id]
            flags = min(qos, options.qos)
            if flags or (includes_qos_0 and sessions[client_id].connection):
                flags |= RETAIN if retain and options.retain_as_published else 0
                found.append(Recipient(sessions[client_id], flags))
        for name in sorted(shared):
            queue = self._state.shared[name]
            members = [sessions[client_id] for client_id in queue.members]
            flags = qos if any(member.subscriptions[name].qos for member in members) else 0
            if flags or any(member.connection for member in members):
                found.append(Recipient(queue, flags | SHARED | (RETAIN if retain else 0)))
        return found

    def refusal(self, recipients: list[Recipient], count: int, now_ms: int) -> op.Refused | None:
        """Whether a limit refuses some of that many messages. Copies at QoS 0 never cause that."""
        state, limits = self._state, self._state.limits
        owners = [owner for owner, flags in recipients if flags & QOS_MASK]
        if not owners:
            return None
        refused = None
        for owner in owners if limits.overflow == "reject-publish" else ():
            if len(owner.queue) + count > limits.queue_length:
                self._drop_expired(owner.queue, now_ms)
                if (room := max(0, limits.queue_length - len(owner.queue))) < count:
                    count = room
                    limit = f"its limit of {limits.queue_length} queued messages"
                    refused = op.Refused(f"{owner} has reached {limit}", count)
        if (room := max(0, limits.stored_messages - state.copy_count) // len(owners)) < count:
            limit = f"its limit of {limits.stored_messages} stored MQTT messages"
            refused = op.Refused(f"the vhost has reached {limit}", room)
        return refused

    def _drop_expired(self, queue: list[int], now_ms: int) -> None:
        expired = list(takewhile(lambda copy: self._messages.has_expired(copy, now_ms), queue))
        del queue[: len(expired)]
        self._messages.release(expired)

    def enqueue(self, recipients: list[Recipient], first_id: int, count: int) -> None:
        """Queue stored messages. Ask `refusal` first, since a full queue loses its copies."""
        state, limits = self._state, self._state.limits
        by_flags: dict[int, list[int]] = {}  # Queues share the integers.
        overflow: list[int] = []
        for owner, flags in recipients:
            if (copies := by_flags.get(flags)) is None:
                copies = by_flags[flags] = list(copies_of(first_id, count, flags))
            owner.queue += copies
            if (
                2 * len(owner.queue) > limits.queue_length
                or state.copy_count > limits.stored_messages
            ):
                overflow += self._trim(owner.queue, flags, count)
            if isinstance(owner, SharedQueue):
                state.ready_shared[owner.name] = None
            elif owner.connection:
                state.ready_sessions[owner.client_id] = None
        self._messages.add_copies(range(first_id, first_id + count), len(recipients))
        self._messages.release(overflow)
        state.dropped += len(overflow)

    def _trim(self, queue: list[int], flags: int, added: int) -> list[int]:
        """Remove and return the copies that are over a limit.

        Copies at QoS 0 may fill only half of a queue, so that they leave room for the others.
        """
        limits = self._state.limits
        if flags & QOS_MASK and limits.overflow == "drop-head":
            part = slice(max(0, len(queue) - limits.queue_length))
        elif flags & QOS_MASK:
            part = slice(max(limits.queue_length, len(queue) - added), None)
        else:
            has_room = self._state.copy_count <= limits.stored_messages
            part = slice(max(limits.queue_length // 2 if has_room else 0, len(queue) - added), None)
        removed = queue[part]
        del queue[part]
        return removed

    def retained_refusal(self, session: MqttSessionState, count: int) -> op.Refused | None:
        limits = self._state.limits
        if count and (
            len(session.queue) + count > limits.queue_length
            or self._state.copy_count + count > limits.stored_messages
        ):
            return op.Refused(f"the session has no room for {count} retained messages")
        return None

    def enqueue_retained(self, session: MqttSessionState, retained: list[int], qos: int) -> None:
        session.queue += [at_most(copy, qos) | RETAIN | ON_SUBSCRIBE for copy in retained]
        self._messages.duplicate(retained)
