"""A connection's unsent bytes, and the share of memory that they are charged to."""

from contextlib import asynccontextmanager

import trio
import trio.testing

from broker.core.memory import ALLOWANCE_BYTES, STALL_S, MemoryShare
from broker.transport.output import CONGESTED_BYTES, SocketOutput
from raft.scheduler import BatchScheduler

MIB = 1 << 20


class Reader:
    """A client's socket, which takes only what `take` has allowed."""

    def __init__(self):
        self.window_bytes, self.errors, self._writable = 0, [], trio.lowlevel.ParkingLot()

    async def take(self, size_bytes):
        self.window_bytes += size_bytes
        self._writable.unpark()
        await idle()

    def try_send(self, data):
        self.window_bytes -= (sent_bytes := min(self.window_bytes, len(data)))
        return sent_bytes

    def try_send_parts(self, parts):
        return self.try_send(b"".join(parts))

    async def wait_writable(self):
        if not self.window_bytes:
            await self._writable.park()

    def limit_unsent(self, size_bytes):
        self.kernel_bytes = size_bytes


idle = trio.testing.wait_all_tasks_blocked


@asynccontextmanager
async def connections(count, share):
    async with trio.open_nursery() as nursery:
        nursery.start_soon((scheduler := BatchScheduler()).run)
        pairs = [(r := Reader(), SocketOutput(r, scheduler, share)) for _ in range(count)]
        for reader, output in pairs:
            output.on_stalled = reader.errors.append
            nursery.start_soon(output.writer.run)
        yield pairs
        nursery.cancel_scope.cancel()


def run(test):
    def plain():
        trio.run(test, MemoryShare("output", 8 * MIB), clock=trio.testing.MockClock(0, 1))

    return plain


def send_when_room(output, size_bytes):
    def send():
        if output.has_room_for(size_bytes, send):
            output.write(bytes(size_bytes))

    send()


@run
async def test_a_buffer_is_charged_until_its_last_byte_has_left(share):
    async with connections(1, share) as [(reader, output)]:
        output.write(bytes(CONGESTED_BYTES + 1))
        assert output.is_congested(lambda: None)
        await reader.take(CONGESTED_BYTES)
        assert share.used_bytes == CONGESTED_BYTES + 1
        await reader.take(1)
        assert share.used_bytes == 0


@run
async def test_room_goes_to_connections_in_order_and_small_messages_never_wait(share):
    async with connections(4, share) as pairs:
        outputs = [output for _, output in pairs]
        for output, size_bytes in zip(outputs, (6 * MIB, 9 * MIB, MIB, 100), strict=True):
            send_when_room(output, size_bytes)
            await idle()
        assert [output.sent_bytes for output in outputs] == [6 * MIB, 0, 0, 100]
        await pairs[0][0].take(6 * MIB)
        assert (share.used_bytes, outputs[2].sent_bytes) == (9 * MIB, 0)
        await pairs[1][0].take(9 * MIB)
        assert share.used_bytes == outputs[2].sent_bytes == MIB


@run
async def test_a_client_is_closed_only_if_it_takes_nothing_while_another_waits(share):
    async with connections(3, share) as [(stalled, first), (slow, second), (_, third)]:

        async def pass_time():
            for _ in range(2 * STALL_S):
                share.end_stalls()
                await slow.take(20_000)
                await trio.sleep(1)

        send_when_room(first, 4 * MIB)
        send_when_room(second, 4 * MIB)
        await pass_time()
        assert not stalled.errors
        send_when_room(third, MIB)
        await pass_time()
        assert "'output' share" in stalled.errors[0].detail
        assert not slow.errors


@run
async def test_unread_replies_stop_requests_but_one_large_delivery_does_not(share):
    async with connections(2, share) as [(reader, output), (_, other)]:
        send_when_room(output, 3 * MIB)
        await idle()
        output.write(bytes(2 * ALLOWANCE_BYTES))
        assert not output.has_too_many_replies
        other.write(bytes(6 * MIB))
        assert output.has_too_many_replies
        await reader.take(4 * MIB)
        assert not output.has_too_many_replies
