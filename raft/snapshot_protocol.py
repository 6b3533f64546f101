"""InstallSnapshot: sends a snapshot and its live entries to a follower that is too far behind."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import TypeVar

import trio
from msgspec import DecodeError, Struct, msgpack

from raft.leadership import ENTRY_OVERHEAD_BYTES
from raft.machine import PreparesRestores, as_machine_error
from raft.outbox import BulkStream
from raft.replica import Replica
from raft.sessions import machine_state_in
from raft.turns import current_turn, paced
from storage.entry import Entry, Snapshot
from storage.ranges import IndexRanges

CHUNK_BYTES = 1 << 20
CHUNK_ENTRIES = 1000  # A chunk is read, and written, without a pause.
LARGE_ENTRY_BYTES = 2 << 20
STALL_S = 300


class SnapshotOffer(Struct, tag="Offer"):
    """Opens a transfer, by naming the last entry that the leader's snapshot covers."""

    group: int
    leader_term: int
    index: int
    term: int


class SnapshotAccepted(Struct, tag="Accepted"):
    """Tells the leader that the follower needs the snapshot."""

    held_through: int  # The follower already has the live entries up to here.


class SnapshotEntries(Struct, tag="Entries"):
    """Carries some of the log entries that the snapshot still refers to."""

    entries: list[Entry]


class SnapshotChunk(Struct, tag="Piece"):
    """Carries part of the encoded snapshot."""

    data: bytes
    is_last: bool


class SnapshotFinished(Struct, tag="Finished"):
    """The follower now holds the offered entry, whether or not it needed the snapshot."""


TransferMessage = (
    SnapshotOffer | SnapshotAccepted | SnapshotEntries | SnapshotChunk | SnapshotFinished
)
_decoder = msgpack.Decoder(TransferMessage)
_Step = TypeVar("_Step")


@contextmanager
def _unless_stalled() -> Iterator[None]:
    """Time out a step, since a transfer that hangs would hold a slot and pin entries."""
    with trio.move_on_after(STALL_S):
        yield
        return
    raise ConnectionError("the snapshot transfer has stalled")


async def _send(stream: BulkStream, step: bytes) -> None:
    with _unless_stalled():
        await stream.send(step)


async def _expect(stream: BulkStream, *expected: type[_Step]) -> _Step:
    try:
        with _unless_stalled():
            step = _decoder.decode(await stream.receive())
    except DecodeError as error:
        raise ConnectionError(f"malformed snapshot transfer: {error}") from error
    if not isinstance(step, expected):
        raise ConnectionError(f"unexpected {type(step).__name__} in a snapshot transfer")
    return step


def _chunks(replica: Replica, indexes: IndexRanges) -> Iterator[list[Entry]]:
    chunk, size_bytes = [], 0
    for index in indexes:
        chunk.append(replica.log.entry(index))
        size_bytes += len(chunk[-1].data) + ENTRY_OVERHEAD_BYTES
        if size_bytes >= CHUNK_BYTES or len(chunk) >= CHUNK_ENTRIES:
            yield chunk
            chunk, size_bytes = [], 0
    if chunk:
        yield chunk


async def _send_entries(stream: BulkStream, chunk: list[Entry]) -> int:
    """Send the chunk and empty it, so that only one copy waits. Returns the bytes sent."""
    payload = msgpack.encode(SnapshotEntries(chunk))
    chunk.clear()
    await _send(stream, payload)
    return len(payload)


async def send_snapshot(
    stream: BulkStream,
    replica: Replica,
    node: str,
    check: Callable[[], None],
    throttle: Callable[[int], Awaitable[None]],
    large_entries: trio.Lock,
) -> int:
    """Send a snapshot, and return its index.

    `check` raises ConnectionError once this replica no longer leads. `throttle` applies the rate
    limit. From its first large entry to its end, the transfer holds the lock `large_entries`.
    """
    check()
    snapshot, leader_term = replica.compactor.capture(), replica.log.term
    replica.compactor.sending[node] = snapshot.index
    async with AsyncExitStack() as stack:
        stack.callback(replica.compactor.sending.pop, node)
        with replica.log.pin(snapshot.live):
            offer = SnapshotOffer(replica.id, leader_term, snapshot.index, snapshot.term)
            await _send(stream, msgpack.encode(offer))
            answer = await _expect(stream, SnapshotAccepted, SnapshotFinished)
            if not isinstance(answer, SnapshotAccepted):
                return snapshot.index
            check()
            has_lock = False
            for chunk in _chunks(replica, snapshot.live.above(answer.held_through)):
                if not has_lock and len(chunk[-1].data) > LARGE_ENTRY_BYTES:
                    index, has_lock = chunk.pop().index, True  # It is not kept while waiting.
                    await stack.enter_async_context(large_entries)
                    check()
                    chunk.append(replica.log.entry(index))
                await throttle(await _send_entries(stream, chunk))
                if current_turn().is_over():
                    await current_turn().wait()
                check()
        await _send_state(stream, msgpack.encode(snapshot))
        await _expect(stream, SnapshotFinished)
    return snapshot.index


async def _send_state(stream: BulkStream, encoded: bytes) -> None:
    for start in range(0, len(encoded), CHUNK_BYTES):
        end = start + CHUNK_BYTES
        await _send(stream, msgpack.encode(SnapshotChunk(encoded[start:end], end >= len(encoded))))


async def receive_offer(stream: BulkStream) -> SnapshotOffer:
    return await _expect(stream, SnapshotOffer)


async def receive_snapshot(
    stream: BulkStream, replica: Replica, offer: SnapshotOffer, is_needed: Callable[[], bool]
) -> None:
    """Receive a snapshot. The log switches to it in one record, once all is on disk.

    `is_needed` raises ConnectionError if the sender is no longer the group's leader.
    """
    if is_needed():
        install = replica.log.begin_install(replica.state.index)
        installed = False
        try:
            await _send(stream, msgpack.encode(SnapshotAccepted(install.held_through)))
            snapshot = await _receive_content(stream, install.add)
            async with _restore_prepared(replica, snapshot):
                await install.prepare()
                if is_needed():
                    install.commit(snapshot)
                    installed = True
                    replica.install(snapshot)
        finally:
            if not installed:
                install.abort()
    await _send(stream, msgpack.encode(SnapshotFinished()))


async def _receive_content(
    stream: BulkStream, store: Callable[[list[Entry]], Awaitable[None]]
) -> Snapshot:
    encoded = bytearray()
    while True:
        step = await _expect(stream, SnapshotEntries, SnapshotChunk)
        if isinstance(step, SnapshotEntries):
            await store(step.entries)
        elif isinstance(step, SnapshotChunk):
            encoded += step.data
            if step.is_last:
                return msgpack.decode(encoded, type=Snapshot)
        del step  # It may be large, and so may the next.


@asynccontextmanager
async def _restore_prepared(replica: Replica, snapshot: Snapshot) -> AsyncIterator[None]:
    """Let a machine with a large state do most of its restoring now, in slices."""
    machine = replica.machine
    if not isinstance(machine, PreparesRestores):
        yield
        return
    try:
        with as_machine_error("restore a snapshot"):
            async for _ in paced(machine.prepare_restore(machine_state_in(snapshot))):
                pass
        yield
    finally:
        machine.discard_prepared()
