"""What one session sends, within the window of transfer frames that its client grants."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from operator import itemgetter

from broker.core.memory import ALLOWANCE_BYTES, STALL_S, MemoryShare, Reservation
from broker.model.errors import MemoryLimitError
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.composite import Composite
from broker.protocols.amqp10.errors import Condition, ConditionError
from broker.protocols.amqp10.frames import Parts, Payload, TransferEncoder, frame
from broker.transport.output import CONGESTED_BYTES, SocketOutput
from raft.scheduler import Job

# The client's frames are paced by link credit and by the socket, so this window never closes.
WINDOW_FRAMES = 1 << 30
UNCOPIED_BYTES = 2 << 20  # More is sent in slices, without being copied into one buffer.


class _Waiting:
    """A link's deliveries that wait for the window, or a job that must follow them."""

    __slots__ = ("frames", "job", "link", "messages", "next_number")

    def __init__(
        self, link: TransferEncoder, first_number: int, messages: list[Payload], job: Job | None
    ) -> None:
        self.link, self.next_number, self.job = link, first_number, job
        self.messages = deque(messages)
        self.frames: deque[Parts] = deque()  # The rest of the first message, once it has begun.


class SessionOutput:
    """Sends a session's frames, and tells the core when there is room for more deliveries.

    The core numbers deliveries when it makes them. They get their ids only when they are sent, so
    that the ids have no gaps if a link is detached while its deliveries wait.
    """

    def __init__(
        self, socket: SocketOutput, share: MemoryShare, channel: int, frame_max: int, begin: p.Begin
    ) -> None:
        self.channel, self.frame_max, self.scheduler = channel, frame_max, socket.scheduler
        self.next_incoming_id, self.next_outgoing_id = begin.next_outgoing_id, 0
        self.remote_incoming_window = begin.incoming_window
        self.remote_outgoing_window = begin.outgoing_window
        self._socket, self._is_closed = socket, False
        self._waiting: deque[_Waiting] = deque()
        self._waiting_bytes, self._memory = 0, Reservation(share, self._report_stall)
        self._on_emptied: dict[Job, None] = {}
        self._next_delivery_id = 0  # This does not wrap around.
        # From each of these ids on, a delivery's number is greater than its id by that much.
        self._offsets = [(0, 1)]

    # Frames other than transfers

    def send(self, body: Composite) -> None:
        if len(data := frame(self.channel, body)) > self.frame_max:
            detail = f"the answering {body.NAME} does not fit a frame of {self.frame_max} bytes"
            self._socket.on_stalled(ConditionError(Condition.FRAME_SIZE_TOO_SMALL, detail))
        else:
            self.write(data)

    def write(self, frames: bytes) -> None:
        if not self._is_closed:
            self._socket.write(frames)

    def send_flow(
        self,
        handle: int | None = None,
        delivery_count: int | None = None,
        credit: int | None = None,
        available: int | None = None,
        drain: bool = False,
    ) -> None:
        flow = p.Flow(
            next_incoming_id=self.next_incoming_id & p.MAX_UINT,
            incoming_window=WINDOW_FRAMES,
            next_outgoing_id=self.next_outgoing_id & p.MAX_UINT,
            outgoing_window=WINDOW_FRAMES,
            handle=handle,
            delivery_count=None if delivery_count is None else delivery_count & p.MAX_UINT,
            link_credit=credit,
            available=available,
            drain=drain,
        )
        self.send(flow)

    def on_flow(self, flow: p.Flow) -> None:
        unseen = p.serial_difference(self.next_outgoing_id, flow.next_incoming_id or 0)
        self.remote_incoming_window = max(0, flow.incoming_window - max(0, unseen))
        self.remote_outgoing_window = flow.outgoing_window
        if self._waiting:
            self._send_waiting()

    # Transfers

    def transfer(self, link: TransferEncoder, first_number: int, messages: list[Payload]) -> None:
        count, delivery_id = len(messages), self._next_delivery_id
        if self._is_closed:
            return
        is_free = not self._waiting and count <= self.remote_incoming_window
        if is_free and (parts := link.whole(delivery_id & p.MAX_UINT, messages)):
            self._issue_ids(first_number, count)
            self._write_transfers(parts, count)
            return
        self._waiting.append(_Waiting(link, first_number, messages, None))
        self._waiting_bytes += sum([len(head) + len(body) for head, body in messages])
        self._send_waiting()

    def after_transfers(self, link: TransferEncoder, job: Job) -> None:
        """Run `job` once the link's deliveries so far have been sent."""
        if any(each.link is link for each in self._waiting):
            self._waiting.append(_Waiting(link, 0, [], job))
        else:
            job()

    def drop_transfers(self, link: TransferEncoder) -> None:
        dropped = [
            message for each in self._waiting if each.link is link for message in each.messages
        ]
        self._waiting_bytes -= sum([len(head) + len(body) for head, body in dropped])
        self._waiting = deque(each for each in self._waiting if each.link is not link)
        self._send_waiting()

    def _send_waiting(self) -> None:
        parts: Parts = []
        frames = 0
        while self._waiting:
            first = self._waiting[0]
            while first.messages and frames < self.remote_incoming_window:
                parts += self._next_frame(first)
                frames += 1
            if first.messages:
                break
            if job := self._waiting.popleft().job:
                self._write_transfers(parts, frames)
                parts, frames = [], 0
                job()
        self._write_transfers(parts, frames)
        self._memory.force(self._waiting_bytes if self._waiting_bytes > ALLOWANCE_BYTES else 0)
        self._memory.awaits_client = bool(self._waiting)
        while self._on_emptied and not self._waiting:
            self.scheduler.soon(self._on_emptied.popitem()[0])

    def _next_frame(self, waiting: _Waiting) -> Parts:
        if not waiting.frames:
            delivery_id = self._issue_ids(waiting.next_number, 1) & p.MAX_UINT
            waiting.frames += waiting.link.split(delivery_id, waiting.messages[0])
            waiting.next_number += 1
        parts = waiting.frames.popleft()
        self._memory.moved_bytes += sum(map(len, parts))
        if not waiting.frames:
            self._waiting_bytes -= sum(map(len, waiting.messages.popleft()))
        return parts

    def _write_transfers(self, parts: Parts, frames: int) -> None:
        self.next_outgoing_id += frames
        self.remote_incoming_window -= frames
        if frames * self.frame_max > UNCOPIED_BYTES < sum(map(len, parts)):
            self._socket.write_uncopied(parts)
        elif parts:
            self._socket.write(b"".join(parts))

    def _issue_ids(self, first_number: int, count: int) -> int:
        first_id = self._next_delivery_id
        self._next_delivery_id += count
        if first_number - first_id != self._offsets[-1][1]:
            self._offsets.append((first_id, first_number - first_id))
        return first_id

    def numbers_of(self, first_id: int, last_id: int) -> Iterator[tuple[int, int]]:
        """Yield the first and last number of each run of deliveries that was sent with these ids.

        The numbers between two runs are those of deliveries that the client has never seen.
        """
        offsets, newest = self._offsets, self._next_delivery_id - 1
        first = newest + p.serial_difference(first_id, newest)
        last = min(newest, first + (last_id - first_id) % 2**32)
        position = max(0, bisect_right(offsets, first, key=itemgetter(0)) - 1)
        for (start, offset), (stop, _) in pairwise([*offsets[position:], (last + 1, 0)]):
            if (start := max(start, first)) > last:
                return
            yield start + offset, min(stop - 1, last) + offset

    def forget_settled_ids(self, is_unsettled_between: Callable[[int, int], bool]) -> None:
        """Drop each offset without which its ids would still lead to no unsettled number.

        Its ids then take the offset before it, so the numbers that they reach start lower.
        """
        offsets, kept = self._offsets, self._offsets[:1]
        for (start, offset), following in pairwise(offsets[1:]):
            if is_unsettled_between(start + kept[-1][1], sum(following) - 1):
                kept.append((start, offset))
        self._offsets = kept + offsets[1:][-1:]

    def close(self) -> None:
        """Send nothing more."""
        self._is_closed = True
        self._waiting.clear()
        self._on_emptied.clear()
        self._memory.release()

    def _report_stall(self) -> None:
        cause = f"a session's window has been closed for {STALL_S} s while other clients wait"
        limit = self._memory.share.describe_limit()
        self._socket.on_stalled(MemoryLimitError(f"{cause}, and {limit}"))

    # As the core's `ClientOutput`

    @property
    def room_bytes(self) -> int:
        return 0 if self._waiting else self._socket.room_bytes

    def _must_wait(self, on_emptied: Job) -> bool:
        if self._waiting:
            self._on_emptied[on_emptied] = None
        return bool(self._waiting)

    def is_congested(self, on_drained: Job) -> bool:
        return self._must_wait(on_drained) or self._socket.is_congested(on_drained)

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        return not self._must_wait(on_room) and self._socket.has_room_for(size_bytes, on_room)

    def stop_waiting(self, on_room: Job) -> None:
        self._on_emptied.pop(on_room, None)
        self._socket.stop_waiting(on_room)

    def set_aside(self, size_bytes: int) -> None:
        self._socket.set_aside(size_bytes)

    def give_back(self, size_bytes: int) -> None:
        self._socket.give_back(size_bytes)

    def may_buffer(self, size_bytes: int) -> bool:
        return self._waiting_bytes < CONGESTED_BYTES and self._socket.may_buffer(size_bytes)
