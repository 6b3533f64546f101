"""Disk and memory stay bounded, come back after acks, and may run out."""

import errno

import pytest
import trio
from msgspec.structs import replace

from storage.cache import EntryCache
from tests.storage.support import STORE, TINY, Node, entries, entry, read_all, snapshot


def stored_bytes(node):
    return sum(node.disk.files(STORE).values())


async def fill(store, log, count):
    for each in entries(log.last_index + 1, log.last_index + count):
        log.append([each])
        await store.flush()


async def test_one_old_message_and_an_idle_group_do_not_pin_the_disk(node, autojump_clock):
    store = node.start()
    idle, busy = store.create(1, 1, b""), store.create(2, 1, b"")
    idle.append([entry(1)])
    async with node.running():
        await fill(store, busy, 500)
        assert stored_bytes(node) > 50_000
        store.on_snapshots_wanted = lambda _: busy.save_snapshot(snapshot(500, live=[3]), 500)
        await trio.sleep(5)
    assert stored_bytes(node) < 4000
    logs = node.cut_power_and_start().logs
    assert (logs[1].entry(1), logs[2].entry(3)) == (entry(1), entry(3))


async def test_a_segment_is_sparse_by_bytes_and_not_by_count(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append([*entries(1, 9, size=10), entry(10, size=50_000)])
    async with node.running():
        await trio.sleep(20)
        log.save_snapshot(snapshot(10, live=range(1, 10)), 10)
        await trio.sleep(5)
    assert log.stored_bytes == 9 * (33 + 10)


async def test_entries_acknowledged_before_a_checkpoint_are_not_written_twice(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 50))
    store.on_snapshots_wanted = lambda _: log.save_snapshot(snapshot(50), 50)
    assert await store.checkpoint()
    assert node.paths(".segment") == []


async def test_a_trickle_does_not_leave_a_file_per_checkpoint(autojump_clock):
    node = Node(limits=replace(TINY, segment_bytes=1 << 20, segment_entries=1000))
    store = node.start()
    log = store.create(1, 1, b"")
    async with node.running():
        for each in entries(1, 30):
            log.append([each])
            await store.checkpoint()
        await trio.sleep(1)
    assert len(node.paths(".segment")) <= 5
    assert read_all(node.cut_power_and_start().logs[1]) == entries(1, 30)


async def test_an_idle_store_does_nothing(node, autojump_clock):
    store = node.start()
    async with node.running():
        await fill(store, store.create(1, 1, b""), 100)
        await trio.sleep(30)
        operations = node.disk.operation_count
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")
        await trio.sleep(3600)
    assert node.disk.operation_count == operations


async def test_writes_wait_for_a_slow_checkpoint_rather_than_grow_the_wal(node, autojump_clock):
    store = node.start()
    logs = [store.create(group, 1, b"") for group in range(100)]
    for log in logs:  # The first checkpoint has a hundred files to sync.
        log.append([entry(1)])
    async with node.running():
        await store.flush()
        await trio.sleep(0.02)
        _, newest = node.paths(".wal")
        for each in entries(2, 31, size=1000):
            logs[0].append([each])
            await trio.sleep(0.002)
        assert node.disk.files(STORE)[newest] < 2 * TINY.wal_file_bytes + 3000
        assert store.pending_bytes > 10_000
        await store.flush()
    assert logs[0].synced_index == 31


async def test_on_a_full_disk_acks_use_the_reserve_and_free_whole_segments(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    async with node.running():
        await fill(store, log, 200)
        await store.checkpoint()
        await trio.sleep(1)
        node.disk.capacity_bytes = node.disk.used_bytes
        assert store.free_bytes() == 0

        log.append([entry(201, size=2500)])
        log.save_vote(2, 5)
        await store.flush()
        assert (store.is_full, store.free_bytes()) == (False, 0)
        log.save_snapshot(snapshot(200), 200)
        await trio.sleep(0.1)
        assert node.paths(".segment") == []
        await trio.sleep(5)
        assert node.disk.exists(STORE.parent / "ballast")
        assert store.free_bytes() > 20_000


async def test_a_write_that_does_not_fit_waits_for_room(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    node.disk.capacity_bytes = node.disk.used_bytes + 100
    log.append(entries(1, 50))
    async with node.running():
        await trio.sleep(10)
        assert (store.is_full, log.synced_index) == (True, 0)
        assert read_all(log) == entries(1, 50)
        node.disk.capacity_bytes *= 100
        await trio.sleep(1)
        assert (store.is_full, log.synced_index) == (False, 50)
    assert read_all(node.cut_power_and_start().logs[1]) == entries(1, 50)


@pytest.mark.parametrize("room_bytes", [0, 3000, 6000, 6700, 7200])
async def test_a_checkpoint_without_room_leaves_nothing_and_is_retried(autojump_clock, room_bytes):
    node = Node(limits=replace(TINY, reserve_bytes=0))
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 50))
    await store.flush()
    node.disk.capacity_bytes = node.disk.used_bytes + room_bytes
    async with node.running():
        assert not await store.checkpoint()
        await trio.sleep(1)
        assert node.paths(".segment") + node.paths(".tmp") == []
        node.disk.capacity_bytes *= 100
        await trio.sleep(5)
        assert (log.stored_bytes, len(node.paths(".wal"))) == (50 * 133, 1)
    assert read_all(node.cut_power_and_start().logs[1]) == entries(1, 50)


async def test_a_node_stops_and_starts_on_a_full_disk(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    await fill(store, log, 5)
    node.disk.capacity_bytes = 0
    log.append(entries(6, 50))
    await node.stop()
    assert read_all(node.start().logs[1]) == entries(1, 5)


async def test_a_checkpoint_outlasts_a_lack_of_file_descriptors(node, autojump_clock, monkeypatch):
    def refuse(path, *, writable=False):
        if not writable:
            raise OSError(errno.EMFILE, "Too many open files")
        return open_file(path, writable=True)

    store, open_file = node.start(), node.disk.open
    log = store.create(1, 1, b"")
    log.append(entries(1, 5))
    async with node.running():
        with monkeypatch.context() as patch:
            patch.setattr(node.disk, "open", refuse)
            await trio.sleep(0.1)
            assert not await store.checkpoint()
        await trio.sleep(5)
    assert (log.stored_bytes, node.damage) == (5 * 133, [])


async def test_open_files_are_bounded(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 300))
    await store.checkpoint()
    assert read_all(log) == entries(1, 300)
    assert node.disk.open_file_count == TINY.open_files + 1  # And the WAL.


def test_the_cache_charges_for_empty_entries_and_turns_huge_ones_away():
    cache, first, second = EntryCache(4000), {}, {}
    for each in entries(1, 1000, size=0):
        cache.add(first if each.index % 2 else second, each)
    cache.add(first, entry(1001, size=5000))
    assert sorted(first | second) == list(range(992, 1001))
