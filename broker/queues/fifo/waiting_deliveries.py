"""Deliveries that are checked out, and whose bodies are read once their client has room.

Credit alone cannot bound a client's memory, since any number of consumers may share a socket, and
each may always be sent one message.
"""

from bisect import bisect_right
from collections import deque
from functools import partial
from itertools import accumulate
from typing import Protocol

import trio
from msgspec.structs import replace

from broker.model.message import Message
from broker.queues.base import OutputRoom
from broker.queues.fifo import operations as op
from broker.queues.fifo.delivery_bodies import BodyRequest, DeliveryBodies
from raft.client import GroupClient

PIECE_BYTES = 1 << 20
REDELIVERED_PIECE_MESSAGES = 500  # Each may need its headers edited.
RETRY_S = 0.2


class DeliveryRecipient(Protocol):
    """A consumer or a `basic.get`, as its waiting deliveries see it."""

    @property
    def timeout_s(self) -> float:
        """How long a delivery may wait for room."""

    def on_ready(self, piece: op.Delivery, messages: list[Message]) -> None:
        """Send these now."""

    def on_given_up(self, deliveries: list[op.Delivery]) -> None:
        """These will not be sent, so return them to the queue."""


class _Waiting:
    """What is left of one delivery."""

    __slots__ = ("next_bytes", "notice", "rest", "since_s")

    def __init__(self, delivery: op.Delivery, notice: int) -> None:
        self.rest, self.notice = replace(delivery, messages=[]), notice
        self.since_s = trio.current_time()
        self.next_bytes = 0  # The size of the next message, if it is known to be far above average.

    def piece(self, room_bytes: int) -> op.Delivery:
        """The first messages that should fit, going by their average size, and at least one."""
        rest = self.rest
        if self.next_bytes:
            return replace(rest, count=1, size_bytes=self.next_bytes)
        count = max(1, min(room_bytes, PIECE_BYTES) * rest.count // max(1, rest.size_bytes))
        count = min(count, REDELIVERED_PIECE_MESSAGES) if rest.returns else count
        if count >= rest.count:
            return rest
        return replace(rest, count=count, size_bytes=rest.size_bytes * count // rest.count)

    def take(self, piece: op.Delivery, messages: list[Message]) -> op.Delivery:
        """Remove and return the first messages of a piece that has been read.

        Sizes were only estimated, so this takes the messages that fit twice the estimate, which may
        be none.
        """
        rest = self.rest
        if piece.count == rest.count:
            self.rest = replace(rest, count=0)
            return rest
        totals = list(accumulate([len(properties) + len(body) for _, properties, body in messages]))
        count = bisect_right(totals, 2 * piece.size_bytes)
        self.next_bytes = 0 if count else totals[0]
        size_bytes = min(totals[count - 1], rest.size_bytes) if count else 0
        self.rest = replace(
            rest,
            first=rest.first + count,
            count=rest.count - count,
            size_bytes=rest.size_bytes - size_bytes,
        )
        return replace(rest, count=count, size_bytes=size_bytes)


class WaitingDeliveries:
    """Passes one holder's deliveries on in order, in pieces for which its client has room."""

    def __init__(
        self,
        bodies: DeliveryBodies,
        client: GroupClient,
        room: OutputRoom,
        recipient: DeliveryRecipient,
        with_bcc: bool = False,
    ) -> None:
        self.count = 0  # Of messages.
        self._bodies, self._client, self._room, self._recipient = bodies, client, room, recipient
        self._with_bcc = with_bcc
        self._waiting: deque[_Waiting] = deque()
        self._is_fetching = False
        self._failed_fetches = 0

    def read_at_once(self, delivery: op.Delivery) -> list[Message] | None:
        """Return the messages of a new delivery, or None if the caller must `add` it to wait."""
        if self._waiting or delivery.size_bytes > self._room.room_bytes:
            return None
        if delivery.returns and delivery.count > REDELIVERED_PIECE_MESSAGES:
            return None
        notice = self._client.notices_received
        return delivery.messages or self._bodies.read(self._request_for(delivery, notice))

    def add(self, delivery: op.Delivery) -> None:
        """Queue the delivery that has just arrived, and send what the client has room for."""
        self._waiting.append(waiting := _Waiting(delivery, self._client.notices_received))
        self.count += delivery.count
        if len(self._waiting) == 1:
            self._send(delivery.messages)
        elif delivery.messages:
            self._bodies.keep(waiting, delivery.messages, delivery.size_bytes)

    def take_all(self) -> list[op.Delivery]:
        """Send none of what waits, and return it."""
        waiting, self._waiting, self.count = self._waiting, deque(), 0
        for each in waiting:
            self._bodies.take(each)
        self._room.stop_waiting(self._send)
        self._bodies.timers.cancel(self)
        return [each.rest for each in waiting]

    def give_up(self) -> None:
        if deliveries := self.take_all():
            self._recipient.on_given_up(deliveries)

    def _request_for(self, piece: op.Delivery, notice: int) -> BodyRequest:
        bodies, group = self._bodies, self._client.group
        return BodyRequest(group, bodies.worker, bodies.boot_id, notice, piece, self._with_bcc)

    def _send(self, pushed: list[Message] | None = None) -> None:
        """Send waiting deliveries while there is room.

        `pushed` holds the bodies of the first delivery, if the leader sent them with it.
        """
        scheduler = self._bodies.scheduler
        while self._waiting:
            first = self._waiting[0]
            at_hand, pushed = pushed or self._bodies.take(first), None
            sent = 0 if self._is_fetching else self._send_piece(first, at_hand)
            if len(at_hand) > (sent or 0) and self._waiting:
                self._bodies.keep(first, at_hand[sent:], first.rest.size_bytes)
            if sent is None or self._is_fetching:
                return
            if self._waiting and scheduler.turn.is_over():
                scheduler.next(self._send)
                return

    def _send_piece(self, first: _Waiting, at_hand: list[Message]) -> int | None:
        """Returns how many messages it has sent, or None if it must wait for room."""
        piece = first.piece(self._room.room_bytes)
        if not self._room.has_room_for(piece.size_bytes, self._send):
            left_s = first.since_s + self._recipient.timeout_s - trio.current_time()
            self._bodies.timers.call_within(self, left_s, self._check_timeout)
            return None
        request = self._request_for(piece, first.notice)
        messages = at_hand[: piece.count] or self._bodies.read(request)
        if messages is not None:
            return self._pass_on(first, piece, messages)
        self._is_fetching = True
        self._room.set_aside(piece.size_bytes)
        self._bodies.fetch(request, self._failed_fetches, partial(self._on_fetched, first, piece))
        return 0

    def _pass_on(self, first: _Waiting, piece: op.Delivery, messages: list[Message]) -> int:
        if not messages:  # The queue has revoked the holder.
            self.give_up()
            return 0
        piece = first.take(piece, messages)
        self.count -= piece.count
        if not first.rest.count:
            self._waiting.popleft()
            self._bodies.timers.cancel(self)
        if piece.count:
            self._recipient.on_ready(piece, messages[: piece.count])
        return piece.count

    def _on_fetched(
        self, first: _Waiting, piece: op.Delivery, messages: list[Message] | None
    ) -> None:
        self._is_fetching = False
        if self._waiting and self._waiting[0] is first:
            if messages is not None:
                self._failed_fetches = 0
                self._pass_on(first, piece, messages)
            elif self._client.is_gone or not self._bodies.may_find(self._client.group):
                self.give_up()
            else:
                self._failed_fetches += 1
        self._room.give_back(piece.size_bytes)
        if messages is None and self._waiting:
            self._bodies.timers.call_within(self, RETRY_S, self._check_timeout)
        else:
            self._send()

    def _check_timeout(self) -> None:
        """A client that never reads must not keep messages from other consumers for ever."""
        now_s = trio.current_time()
        if self._waiting and now_s >= self._waiting[0].since_s + self._recipient.timeout_s:
            self.give_up()
        else:
            self._send()
