"""What is written to one client's socket."""

from cluster.network import Socket, SocketWriter
from raft.scheduler import BatchScheduler, Job

CONGESTED_BYTES = 1 << 20  # With this much unsent, consumers get no more credit.


class SocketOutput:
    """Gathers a connection's frames into few system calls, and tells when the client lags."""

    def __init__(self, socket: Socket, scheduler: BatchScheduler) -> None:
        self.writer, self.scheduler = SocketWriter(socket), scheduler
        self.sent_bytes = 0
        self.has_sent = False  # Since the heartbeat task last looked.
        self.writer.on_drained = self._on_drained
        self._frames: list[bytes | memoryview] = []
        self._waiting_for_drain: dict[Job, None] = {}

    def is_congested(self, on_drained: Job) -> bool:
        """If so, `on_drained` is called once the client has caught up."""
        if self.writer.backlog_bytes <= CONGESTED_BYTES:
            return False
        self._waiting_for_drain[on_drained] = None
        return True

    def _on_drained(self) -> None:
        waiting, self._waiting_for_drain = self._waiting_for_drain, {}
        for callback in waiting:
            callback()

    def write(self, frames: bytes | memoryview) -> None:
        """Everything written in one turn of the scheduler leaves in one system call."""
        if not self._frames:
            self.scheduler.last(self.flush)
        self._frames.append(frames)

    def flush(self) -> None:
        if self._frames:
            frames, self._frames = self._frames, []
            self.writer.send(data := b"".join(frames))
            self.sent_bytes += len(data)
            self.has_sent = True
