"""Sending a snapshot, with the live entries that it names, to a follower that is too far behind."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio
from msgspec import DecodeError, Struct, msgpack

from raft.leadership import ENTRY_OVERHEAD_BYTES
from raft.outbox import BulkStream
from raft.replica import Replica
from storage.entry import Entry, Snapshot
from storage.ranges import IndexRanges

CHUNK_BYTES = 1 << 20
STALL_S = 300


class SnapshotOffer(Struct, tag="Offer"):
    group: int
    leader_term: int
    index: int
    term: int


class SnapshotAccepted(Struct, tag="Accepted"):
    held_through: int  # The follower already has the live entries up to here.


class SnapshotEntries(Struct, tag="Entries"):
    entries: list[Entry]


class SnapshotChunk(Struct, tag="Piece"):
    """Part of the encoded snapshot."""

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
    """A transfer holds a slot and pins entries, so it must not hang on a link that is healthy."""
    with trio.move_on_after(STALL_S):
        yield
        return
    raise ConnectionError("the snapshot transfer has stalled")


async def _say(stream: BulkStream, step: bytes) -> None:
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


def _chunks(group: Replica, indexes: IndexRanges) -> Iterator[list[Entry]]:
    chunk, size_bytes = [], 0
    for index in indexes:
        chunk.append(entry := group.log.entry(index))
        size_bytes += len(entry.data) + ENTRY_OVERHEAD_BYTES
        if size_bytes >= CHUNK_BYTES:
            yield chunk
            chunk, size_bytes = [], 0
    if chunk:
        yield chunk


async def send_snapshot(
    stream: BulkStream,
    group: Replica,
    node: str,
    check: Callable[[], None],
    rest: Callable[[int], Awaitable[None]],
) -> int:
    """Returns the snapshot's index. `check` raises ConnectionError once the transfer is moot."""
    check()
    snapshot, leader_term = group.compactor.capture(), group.log.term
    group.compactor.sending[node] = snapshot.index
    try:
        with group.log.pin(snapshot.live):
            offer = SnapshotOffer(group.id, leader_term, snapshot.index, snapshot.term)
            await _say(stream, msgpack.encode(offer))
            answer = await _expect(stream, SnapshotAccepted, SnapshotFinished)
            if not isinstance(answer, SnapshotAccepted):
                return snapshot.index
            check()
            for chunk in _chunks(group, snapshot.live.above(answer.held_through)):
                await _say(stream, payload := msgpack.encode(SnapshotEntries(chunk)))
                await rest(len(payload))
                check()
        encoded = msgpack.encode(snapshot)
        for start in range(0, len(encoded), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            await _say(
                stream, msgpack.encode(SnapshotChunk(encoded[start:end], end >= len(encoded)))
            )
        await _expect(stream, SnapshotFinished)
    finally:
        del group.compactor.sending[node]
    return snapshot.index


async def receive_offer(stream: BulkStream) -> SnapshotOffer:
    return await _expect(stream, SnapshotOffer)


async def receive_snapshot(
    stream: BulkStream, group: Replica, offer: SnapshotOffer, is_needed: Callable[[], bool]
) -> None:
    """Nothing changes until every live entry is on disk. Then the switch is one log record.

    `is_needed` raises ConnectionError if the sender is no longer the group's leader.
    """
    if is_needed():
        install = group.log.begin_install(group.state.index)
        installed = False
        try:
            await _say(stream, msgpack.encode(SnapshotAccepted(install.held_through)))
            pieces: list[SnapshotChunk] = []
            while not (pieces and pieces[-1].is_last):
                step = await _expect(stream, SnapshotEntries, SnapshotChunk)
                if isinstance(step, SnapshotEntries):
                    await install.add(step.entries)
                elif isinstance(step, SnapshotChunk):
                    pieces.append(step)
            snapshot = msgpack.decode(b"".join(piece.data for piece in pieces), type=Snapshot)
            await install.prepare()
            if is_needed():
                install.commit(snapshot)
                installed = True
                group.install(snapshot)
        finally:
            if not installed:
                install.abort()
    await _say(stream, msgpack.encode(SnapshotFinished()))
