"""What is written to one client's socket."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from broker.core.memory import ALLOWANCE_BYTES, STALL_S, MemoryShare, Reservation
from broker.model.errors import BrokerError, MemoryLimitError
from cluster.network import Socket, SocketWriter
from raft.scheduler import BatchScheduler, Job

CONGESTED_BYTES = 1 << 20  # With this much unsent, a client gets no more deliveries.
# With this much of unsent replies, or a quarter of the share, a client's requests are not read.
MAX_REPLY_BYTES = 64 << 20
# With this much unsent, or a quarter of the share, a client's direct replies are dropped.
MAX_BUFFERED_BYTES = 16 << 20
# A socket's unsent bytes in the kernel are limited to the share's size divided by this, because a
# cgroup counts them too.
KERNEL_FRACTION = 128
_JOINED_BYTES = 64 << 10  # More is given to the socket in parts, which saves a copy.


class SocketOutput:
    """Gathers a connection's frames into few system calls, and charges them to the memory budget.

    A write always succeeds, so whoever has much to send must ask `has_room_for` first.
    """

    def __init__(self, socket: Socket, scheduler: BatchScheduler, share: MemoryShare) -> None:
        self.writer, self.scheduler = SocketWriter(socket), scheduler
        self.on_stalled: Callable[[BrokerError], None] = lambda error: None
        self.sent_bytes = 0
        self.has_sent = False  # Since the heartbeat task last looked.
        self.writer.on_progress = self._on_progress
        socket.limit_unsent(share.limit_bytes // KERNEL_FRACTION)
        self._frames: list[bytes | memoryview] = []
        self._gathered_bytes = 0  # The bytes in `_frames`, plus those that are set aside.
        # A partly sent buffer stays in memory whole, so this is reset only when the writer's
        # backlog is empty.
        self._backlog_bytes = 0
        self._reply_bytes = 0  # The part of the backlog that was written despite congestion.
        self._share, self.unsent = share, Reservation(share, self._report_stall)
        self._waiting: OrderedDict[Job, int] = OrderedDict()  # With the room that each needs.
        # Reserves room for the first waiting job, and keeps it while that job is `_woken`.
        self._room = Reservation(share)
        self._woken: Job | None = None

    # Asking for room

    @property
    def unsent_bytes(self) -> int:
        return self._gathered_bytes + self._backlog_bytes

    @property
    def room_bytes(self) -> int:
        """How much to send now, for a caller that can cut its work to size.

        It shrinks as the share fills, so it takes many stalled clients to use that up.
        """
        share = self._share
        if self._is_congested or not share.has_room_for(ALLOWANCE_BYTES):
            return max(0, ALLOWANCE_BYTES - self.unsent_bytes)
        return max(ALLOWANCE_BYTES, (share.limit_bytes - share.used_bytes) // 8)

    @property
    def _is_congested(self) -> bool:
        """When memory is short, a client must take all that it was sent before it gets more."""
        if self._backlog_bytes and 2 * self._share.used_bytes > self._share.limit_bytes:
            return True
        return self._gathered_bytes + self._backlog_bytes > CONGESTED_BYTES

    def is_congested(self, on_drained: Job) -> bool:
        """If so, `on_drained` is called once the client has caught up."""
        if not self._is_congested:
            return False
        self._waiting.setdefault(on_drained, 0)
        return True

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        """Whether about that much may be read, encoded and written now, without an await between.

        If not, `on_room` is called once it may. It must then ask again, at once or from a job that
        it schedules with `soon`, and pass an equal `on_room`.
        """
        if self.unsent_bytes + size_bytes <= ALLOWANCE_BYTES:
            return True
        if not self._is_congested:
            if on_room == self._woken and size_bytes <= self._room.size_bytes:
                self._woken = None
                return True
            if self._share.has_room_for(size_bytes):
                return True
            self._wake_soon()
        self._waiting[on_room] = size_bytes
        return False

    def stop_waiting(self, on_room: Job) -> None:
        if self._waiting.pop(on_room, None) is not None:
            self._wake_soon()

    def set_aside(self, size_bytes: int) -> None:
        """Keep room that was just granted, for bytes that come later."""
        self._gathered_bytes += size_bytes
        self._charge()

    def give_back(self, size_bytes: int) -> None:
        """Undo `set_aside`, just before or after writing those bytes.

        Waiting jobs get the room only after the current job.
        """
        self._gathered_bytes -= size_bytes
        self._reply_bytes -= size_bytes  # They had room, so they do not count as a reply.
        self.scheduler.soon(self._on_progress)

    def may_buffer(self, size_bytes: int) -> bool:
        """Whether to accept messages that are already in memory and would otherwise be dropped."""
        unsent_bytes = self.unsent_bytes
        if unsent_bytes + size_bytes <= ALLOWANCE_BYTES:
            return True
        most_bytes = min(MAX_BUFFERED_BYTES, self._share.limit_bytes // 4)
        return unsent_bytes < most_bytes and not self._is_share_overdrawn

    def may_return(self, size_bytes: int) -> bool:
        """Whether to accept a mandatory publish now.

        If it is unroutable it is returned at once, and that write cannot wait for room.
        """
        return size_bytes <= ALLOWANCE_BYTES or not self._is_share_overdrawn

    @property
    def _is_share_overdrawn(self) -> bool:
        return self._share.used_bytes > self._share.limit_bytes

    def _wake_soon(self) -> None:
        self.scheduler.next(self._wake)

    def _wake(self) -> None:
        """Call those that wait, in order, for as long as there is room."""
        self._woken = None
        while self._waiting and not self._is_congested:
            on_room, size_bytes = next(iter(self._waiting.items()))
            is_free = not size_bytes or self.unsent_bytes + size_bytes <= ALLOWANCE_BYTES
            if not (is_free or self._room.try_resize(size_bytes, self._wake_soon)):
                return
            del self._waiting[on_room]
            self._woken = None if is_free else on_room
            on_room()
            if self._woken or self.scheduler.turn.is_over():
                self._wake_soon()  # It keeps its room until the jobs that it scheduled have run.
                return
            self._room.release()
        self._room.release()

    # Writing

    def write(self, frames: bytes | memoryview) -> None:
        """Everything written in one turn of the scheduler leaves in one system call."""
        if not self._frames:
            self.scheduler.last(self.flush)
        if self._backlog_bytes and self._is_congested:
            self._reply_bytes += len(frames)
        self._frames.append(frames)
        self._gathered_bytes += len(frames)
        if self._gathered_bytes > ALLOWANCE_BYTES:
            self._charge()

    def write_uncopied(self, parts: Sequence[bytes | memoryview]) -> None:
        """For the frames of a large message, which are slices of its body."""
        size_bytes = sum(map(len, parts))
        if self._backlog_bytes and self._is_congested:
            self._reply_bytes += size_bytes
        self.flush()
        self.writer.send_each(parts)
        self._on_sent(size_bytes)

    def flush(self) -> None:
        if not (frames := self._frames):
            return
        self._frames = []
        if self._gathered_bytes <= _JOINED_BYTES:
            self.writer.send(data := b"".join(frames))
            size_bytes = len(data)
        else:
            self.writer.send_parts(frames)
            size_bytes = sum(map(len, frames))
        self._gathered_bytes -= size_bytes
        self._on_sent(size_bytes)

    def _on_sent(self, size_bytes: int) -> None:
        self.sent_bytes += size_bytes
        self.has_sent = True
        if self.writer.backlog_bytes:
            self._backlog_bytes += size_bytes
        if self._backlog_bytes or self.unsent.size_bytes or self._waiting:
            self._on_progress()

    def _on_progress(self) -> None:
        backlog_bytes = self.writer.backlog_bytes
        self.unsent.awaits_client = backlog_bytes > 0
        self.unsent.moved_bytes = self.sent_bytes - backlog_bytes
        if not backlog_bytes:
            self._backlog_bytes = self._reply_bytes = 0
        self._charge()
        if self._waiting:
            self._wake_soon()

    def _charge(self) -> None:
        unsent_bytes = self.unsent_bytes
        self.unsent.force(unsent_bytes if unsent_bytes > ALLOWANCE_BYTES else 0)

    # Clients that do not read

    @property
    def has_too_many_replies(self) -> bool:
        """Whether to read no more requests, because the client has not taken the answers."""
        if self._reply_bytes <= ALLOWANCE_BYTES:
            return False
        most_bytes = min(MAX_REPLY_BYTES, self._share.limit_bytes // 4)
        return self._reply_bytes > most_bytes or not self._share.has_room_for(0)

    def _report_stall(self) -> None:
        cause = f"this client has stopped reading for {STALL_S} s while other clients wait"
        self.on_stalled(MemoryLimitError(f"{cause}, and {self._share.describe_limit()}"))

    async def finish(self) -> None:
        """Send what must follow the protocol's last frame. Over TCP that is nothing."""

    def close(self) -> None:
        """Stop waiting for room. The writer's end gives back the memory of the backlog."""
        self._waiting.clear()
        self._room.release()
