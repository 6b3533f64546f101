"""What is read from one client's socket."""

from collections.abc import Callable
from functools import partial

import trio

from broker.core.memory import (
    ALLOWANCE_BYTES,
    LARGE_INPUT_BYTES,
    STALL_S,
    MemoryBudget,
    MemoryShare,
    Reservation,
)
from broker.model.errors import BrokerError, MemoryLimitError
from broker.transport.client_info import ClientInfo
from cluster.network import Readable
from raft.turns import current_turn

READ_BYTES = 256 << 10
SMALL_READ_BYTES = 4 << 10  # When memory or the turn's time is short.


class SocketInput:
    """Reads from a client only as far as the memory budget and the event loop have room."""

    def __init__(self, client: ClientInfo, memory: MemoryBudget, socket: Readable) -> None:
        self.on_stalled: Callable[[BrokerError], None] = lambda error: None
        self.may_stall = True
        self.largest_request_bytes = memory.largest_request_bytes
        self._client, self._socket, self._turn = client, socket, current_turn()
        self._small, self._large = (
            Reservation(share, partial(self._report_stall, share))
            for share in (memory.small_input, memory.large_input)
        )
        self._is_bulk_sender = False
        self._refused_bytes, self._admission = 0, trio.lowlevel.ParkingLot()

    def wait_behind(self, obstacle: Callable[[], Reservation | None]) -> None:
        """Count the input as stalled whenever the output that `obstacle` returns has stalled."""
        self._small.obstacle = self._large.obstacle = obstacle

    def try_admit(self, needed_bytes: int) -> bool:
        """Reserve what the client's unfinished input will take once all of it has arrived."""
        if needed_bytes <= ALLOWANCE_BYTES:
            self.release()
            return True
        wanted, other = self._reservations_for(needed_bytes)
        if is_admitted := wanted.try_resize(needed_bytes):
            other.release()
        else:
            self._refused_bytes = needed_bytes
        return is_admitted

    async def admit(self) -> None:
        """Wait for what `try_admit` has refused. If cancelled, it keeps its place."""
        while self._refused_bytes > ALLOWANCE_BYTES:
            wanted, other = self._reservations_for(self._refused_bytes)
            if wanted.try_resize(self._refused_bytes, self._wake):
                other.release()
                return
            await self._admission.park()
        self.close()

    def need_only(self, needed_bytes: int) -> None:
        """Lower what `admit` waits for."""
        self._refused_bytes = needed_bytes
        self._wake()

    def _wake(self) -> None:
        self._admission.unpark()

    def _reservations_for(self, size_bytes: int) -> tuple[Reservation, Reservation]:
        is_large = size_bytes > LARGE_INPUT_BYTES or self._large.size_bytes > 0
        return (self._large, self._small) if is_large else (self._small, self._large)

    def hold(self, size_bytes: int) -> None:
        """Charge input that has been read and must wait, unless that much is reserved."""
        if size_bytes > max(ALLOWANCE_BYTES, self._small.size_bytes + self._large.size_bytes):
            self._small.force(size_bytes - self._large.size_bytes)

    def keep_only(self, held_bytes: int) -> None:
        """Give back what is reserved beyond this, so that others get their turn."""
        if held_bytes <= ALLOWANCE_BYTES:
            self.release()
        elif held_bytes <= LARGE_INPUT_BYTES:
            self._large.release()
            self._small.force(held_bytes)
        elif held_bytes < self._large.size_bytes:
            self._large.force(held_bytes)

    def release(self) -> None:
        if self._small.size_bytes or self._large.size_bytes:
            self.close()

    def close(self) -> None:
        """Release all, and stop waiting for more."""
        self._small.release()
        self._large.release()

    @property
    def has_large_message(self) -> bool:
        return self._large.size_bytes > 0

    async def receive(self) -> bytes:
        """Returns no bytes once the client has gone."""
        small, large, turn = self._small, self._large, self._turn
        data = None
        while data is None:
            small.awaits_client = large.awaits_client = True
            await self._socket.wait_readable()
            small.awaits_client = large.awaits_client = False
            is_late = turn.is_over()
            if is_late and self._may_cause_much_work():
                await turn.wait()
                is_late = False
            data = self._read(is_late)
        return data

    @property
    def has_reservation(self) -> bool:
        return self._small.size_bytes > 0 or self._large.size_bytes > 0

    async def receive_each(self, take: Callable[[bytes], bool]) -> bool:
        """Pass each read to `take`, until that returns False. Returns False if the client has gone.

        This is far cheaper than `receive`. It is for input that has no reservation, so `take` must
        return False when it needs one.
        """
        turn, is_open, needs_turn = self._turn, True, False

        def read(is_late: bool) -> bool:
            nonlocal is_open
            if (data := self._read(is_late)) is None:
                return True
            is_open = bool(data)
            return is_open and take(data)

        def on_readable() -> bool:
            nonlocal needs_turn
            is_late = turn.is_over()
            needs_turn = is_late and self._may_cause_much_work()
            return not needs_turn and read(is_late)

        await self._socket.serve_reads(on_readable)
        if needs_turn:
            await turn.wait()
            read(is_late=False)
        return is_open

    def _read(self, is_late: bool) -> bytes | None:
        data = self._socket.try_receive(SMALL_READ_BYTES if is_late else self._read_bytes())
        if data:
            self._is_bulk_sender = (size_bytes := len(data)) >= SMALL_READ_BYTES
            self._client.received_bytes += size_bytes
            self._small.moved_bytes = self._large.moved_bytes = self._client.received_bytes
        return data

    def _may_cause_much_work(self) -> bool:
        """Whether the next read may cause much work.

        A small read can too, if it completes a large frame or if very many clients send at once.
        """
        return self._is_bulk_sender or self.has_reservation or self._turn.is_long_over()

    def _read_bytes(self) -> int:
        if self._large.size_bytes or self._small.share.has_room_for(READ_BYTES):
            return READ_BYTES
        return min(READ_BYTES, max(SMALL_READ_BYTES, self._small.size_bytes))

    def _report_stall(self, share: MemoryShare) -> None:
        if (output := self._small.obstacle()) and output.awaits_client:
            what = "this client sends requests, and has not read their answers"
        elif self.may_stall:
            what = "a half-sent message has stalled"
        else:
            return
        cause = f"{what} for {STALL_S} s while other clients wait"
        self.on_stalled(MemoryLimitError(f"{cause}, and {share.describe_limit()}"))
