"""What storage holds at once is bounded, and its work is linear and cut into short turns."""

import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import structlog
import trio
from msgspec.structs import replace

from storage.directory import DataDirectory
from storage.disk import LocalDisk
from storage.entry import Entry, Snapshot
from storage.errors import DamageError
from storage.limits import MIB, StorageLimits
from storage.ranges import IndexRanges
from storage.reading import PIECE_BYTES
from storage.records import Segment
from tests.storage.support import TINY, Node, entries, entry, read_all, snapshot
from tests.work import LINES_PER_SLICE, counting_lines, measuring_turns

LARGE = 12 * MIB
FEW_PIECES = 4 * PIECE_BYTES
UNHURRIED = StorageLimits(reserve_bytes=0, wal_padding_bytes=0, entry_cache_bytes=0)


@contextmanager
def measuring_memory():
    memory = SimpleNamespace(peak_bytes=0)
    tracemalloc.start()
    try:
        yield memory
        memory.peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def open_store(tmp_path):
    """On real files, since the simulated disk keeps its own in memory."""
    directory = DataDirectory.open(LocalDisk(), tmp_path / "data")
    yield lambda: directory.open_store(structlog.get_logger(), UNHURRIED)
    directory.close()


async def test_a_large_entry_is_copied_only_to_be_read(open_store):
    large, peaks = entry(101, size=LARGE), {}
    store = open_store()
    store.create(1, 1, b"").append([*entries(1, 100), large])
    with measuring_memory() as peaks["write"]:
        await store.flush()
    await store.close()
    with measuring_memory() as peaks["recover"]:
        store = open_store()
    log = store.logs[1]
    with measuring_memory() as peaks["checkpoint"]:
        assert await store.checkpoint()
    with measuring_memory() as read:
        assert log.entry(101) == large

    install = store.create(2, 1, b"").begin_install(0)
    with measuring_memory() as peaks["install"]:
        await install.add([large])
        await install.prepare()
    install.commit(snapshot(101, live=[101]))
    assert store.logs[2].entry(101) == large
    await store.close()

    assert [step for step, memory in peaks.items() if memory.peak_bytes > FEW_PIECES] == []
    assert read.peak_bytes < LARGE + MIB


async def test_a_segment_is_rewritten_piece_by_piece(open_store):
    store = open_store()
    log, kept = store.create(1, 1, b""), entry(1, size=6 * MIB)
    log.append([kept, entry(2, size=LARGE)])
    await store.checkpoint()
    log.save_snapshot(snapshot(2, live=[1]), 2)
    with measuring_memory() as memory:
        await store.checkpoint()
    assert (log.stored_bytes, log.entry(1)) == (6 * MIB + 33, kept)
    await store.close()
    assert memory.peak_bytes < FEW_PIECES


async def test_a_rewrite_finds_damage_in_the_last_piece_of_an_entry(node, autojump_clock):
    node.limits = UNHURRIED
    store = node.start()
    log = store.create(1, 1, b"")
    log.append([Entry(1, 1, 0, bytes(PIECE_BYTES) + b"the end"), entry(2, size=2 * MIB)])
    await store.checkpoint()
    [path] = node.paths(".segment")
    node.flip(path, b"the end")
    log.save_snapshot(snapshot(2, live=[1]), 2)
    await store.checkpoint()
    assert (node.damage, node.paths(".segment")) == ([(1, path)], [path])


async def test_recovery_finds_a_later_batch_beyond_the_first_piece(node, autojump_clock):
    node.limits = UNHURRIED
    store = node.start()
    log = store.create(1, 1, b"")
    for each in (entry(1, size=2 * PIECE_BYTES), entry(2)):
        log.append([each])
        await store.flush()
    node.flip(node.paths(".wal")[0], b"<1/1>")
    with pytest.raises(DamageError, match="no torn write"):
        node.cut_power_and_start()


async def test_a_batch_of_more_parts_than_one_write_takes(open_store):
    store = open_store()
    store.create(1, 1, b"").append(written := entries(1, 400, size=4000))
    await store.close()
    store = open_store()
    assert read_all(store.logs[1]) == written
    await store.close()


async def checkpoint_groups(count):
    store = Node(limits=UNHURRIED).start()
    for group in range(count):
        store.create(group, 1, b"").append([entry(1)])
    await store.flush()
    store.on_snapshots_wanted = lambda logs: [log.save_snapshot(snapshot(1), 1) for log in logs]
    with measuring_turns() as work:
        assert await store.checkpoint()
    return work


async def test_a_checkpoint_of_many_groups_takes_short_turns(autojump_clock):
    few, many = await checkpoint_groups(300), await checkpoint_groups(3000)
    assert many.lines < 11 * few.lines
    assert many.longest_turn < LINES_PER_SLICE


async def test_logs_that_change_during_a_capture_are_saved_as_they_were(autojump_clock):
    node = Node(limits=UNHURRIED)
    store = node.start()
    logs = [store.create(group, 1, b"old") for group in range(500)]
    for log in logs:
        log.append(entries(1, 2))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.checkpoint)
        while not logs[-1].before_change:
            await trio.lowlevel.checkpoint()
        logs[-1].append([entry(3)])
        logs[-2].truncate(2)
        store.delete(logs[-3].group)
        store.create(logs[-4].group, 2, b"new")
        store.relabel(logs[-5].group, b"new")
    assert store._maintenance._stored[495].label == b"old"

    found = node.cut_power_and_start().logs
    assert [read_all(found[group]) for group in (499, 498, 496, 495)] == [
        entries(1, last) for last in (3, 1, 0, 2)
    ]
    assert 497 not in found


async def compact_segments(count):
    """Each segment holds one entry. No file is read, so none is made."""
    node = Node(limits=replace(TINY, segment_entries=1))
    store = node.start()
    log = store.create(1, 1, b"")
    log.state.segments = [Segment(100 + n, n, n, 1, 2000) for n in range(1, count + 1)]
    log.state.last_index, log.state.wal_first = count, count + 1
    async with node.running():
        with measuring_turns() as work:
            log.save_snapshot(Snapshot(count, 0, b"", IndexRanges.span(2, count)), count)
            assert await store.checkpoint()
            store.delete(1)
            await trio.sleep(1)
    return work


async def test_work_on_many_segments_is_linear(autojump_clock):
    few, many = await compact_segments(300), await compact_segments(3000)
    assert many.lines < 11 * few.lines
    assert many.longest_turn < LINES_PER_SLICE


async def lines_to_capture(range_count):
    store = Node(limits=UNHURRIED).start()
    log, last = store.create(1, 1, b""), 2 * range_count
    log.state.last_index, log.state.wal_first = last, last + 1
    pinned, later = snapshot(last - 1, range(1, last, 2)), snapshot(last, range(3, last, 2))
    log.save_snapshot(pinned, last - 1)
    log.append([entry(last + 1)])
    with log.pin(pinned.live), counting_lines() as work:
        log.save_snapshot(later, last)
        assert 1 in log.needed()
        assert await store.checkpoint()
    return work.lines


async def test_live_ranges_outside_the_wal_cost_a_checkpoint_no_python(autojump_clock):
    assert await lines_to_capture(20_000) < 1.1 * await lines_to_capture(2000)
