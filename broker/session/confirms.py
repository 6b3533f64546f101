"""Numbers a channel's publishes, and confirms them with as few frames as possible."""

from collections import deque

from broker.amqp.frames import confirm_frame
from broker.session.link import ClientLink


class Ticket:
    """Consecutive publishes."""

    __slots__ = ("accepted", "count", "first", "is_answered")

    def __init__(self, first: int, count: int) -> None:
        self.first, self.count = first, count
        self.accepted: int | None = None
        self.is_answered = False


class Confirms:
    def __init__(self, link: ClientLink, channel: int) -> None:
        self._link, self._channel = link, channel
        self._next_tag = 1
        self._open: deque[Ticket] = deque()
        self._resolved: list[Ticket] = []
        self._is_closed = False

    def issue(self, count: int) -> Ticket:
        ticket = Ticket(self._next_tag, count)
        self._next_tag += count
        self._open.append(ticket)
        return ticket

    def resolve(self, ticket: Ticket, accepted: int) -> None:
        """The first `accepted` of its messages are safe, and the rest were refused."""
        ticket.accepted = accepted
        if not self._resolved:
            self._link.turn.soon(self.flush)
        self._resolved.append(ticket)

    def close(self) -> None:
        self.flush()
        self._is_closed = True

    def flush(self) -> None:
        """Nacks go first, so that one ack can cover all that is left up to the oldest open tag."""
        resolved, self._resolved = self._resolved, []
        if self._is_closed or not resolved:
            return
        covered_tag = 0
        while self._open and (accepted := self._open[0].accepted) is not None:
            ticket = self._open.popleft()
            if accepted and not ticket.is_answered:
                covered_tag = ticket.first + accepted - 1
        frames = []
        for ticket in resolved:
            ticket.is_answered = True
            first_refused = ticket.first + (ticket.accepted or 0)
            first = ticket.first if ticket.first > covered_tag else first_refused
            for tag in range(first, ticket.first + ticket.count):
                frames.append(confirm_frame(self._channel, tag, False, tag < first_refused))
        if covered_tag:
            is_single = len(resolved) == 1 and resolved[0].count == 1
            frames.append(confirm_frame(self._channel, covered_tag, not is_single, True))
        self._link.write(b"".join(frames))
