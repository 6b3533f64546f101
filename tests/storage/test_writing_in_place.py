"""Under a light load the caller's own task writes the WAL, with the same guarantees."""

import errno
import threading
from contextlib import asynccontextmanager

import pytest
import structlog
import trio
import trio.testing

from storage.cache import EntryCache
from storage.disk import LocalDisk, LocalFile
from storage.entry import Entry
from storage.errors import SyncError
from storage.limits import KIB, MIB, StorageLimits
from storage.reserve import ReservedSpace
from storage.store import Store


def open_store(path):
    disk = LocalDisk()
    reserve = ReservedSpace(disk, path / "ballast", 0)
    log = structlog.get_logger().bind()
    return Store(disk, path / "log", log, StorageLimits(), EntryCache(MIB), reserve)


def append(log, size_bytes=100):
    log.append([Entry(log.last_index + 1, 1, 0, bytes(size_bytes))])


@asynccontextmanager
async def lightly_loaded(path, monkeypatch):
    """Yields the store, two logs and the writes that were deferred."""
    monkeypatch.setattr("storage.disk._IN_PLACE_S", 60)
    store, deferred = open_store(path), []
    store._wal._worker._brief_job_s = 0
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.run)
        first, second = store.create(1, 1, b""), store.create(2, 1, b"")
        for _ in range(12):
            append(first)
            await store.flush()
        await trio.testing.wait_all_tasks_blocked()
        store.defer_writes_with(lambda write, is_light: is_light and not deferred.append(write))
        yield store, first, second, deferred
        await store.close()


def test_a_lone_small_write_is_synced_when_the_deferred_job_returns(tmp_path, monkeypatch):
    async def main():
        async with lightly_loaded(tmp_path, monkeypatch) as (_, log, _, deferred):
            append(log)
            assert log.synced_index == 12
            deferred.pop()()
            assert log.synced_index == 13
        assert open_store(tmp_path).logs[1].last_index == 13

    trio.run(main)


@pytest.mark.parametrize("load", ["large", "another group"])
def test_a_heavier_load_goes_back_to_batches(tmp_path, monkeypatch, load):
    async def main():
        async with lightly_loaded(tmp_path, monkeypatch) as (_, log, other, deferred):
            append(log, 100 * KIB) if load == "large" else append(other)
            deferred.pop()()
            await trio.testing.wait_all_tasks_blocked()
            append(log)
            await trio.testing.wait_all_tasks_blocked()
            assert not deferred and log.synced_index == log.last_index

    trio.run(main)


def failing_once(monkeypatch, method, code):
    def fail(*_):
        monkeypatch.setattr(LocalFile, method, original)
        raise OSError(code, "planted")

    original = getattr(LocalFile, method)
    monkeypatch.setattr(LocalFile, method, fail)


def test_a_write_without_space_is_left_to_the_wal_task(tmp_path, monkeypatch):
    async def main():
        async with lightly_loaded(tmp_path, monkeypatch) as (_, log, _, deferred):
            append(log)
            failing_once(monkeypatch, "write", errno.ENOSPC)
            deferred.pop()()
            assert log.synced_index == 12
            await trio.testing.wait_all_tasks_blocked()
            assert log.synced_index == 13

    trio.run(main)


@pytest.mark.parametrize("in_place_s", [60, 0], ids=["in place", "on the thread"])
def test_a_failed_sync_is_never_tried_again_and_stops_the_store(tmp_path, monkeypatch, in_place_s):
    logs = []

    async def main():
        async with lightly_loaded(tmp_path, monkeypatch) as (_, log, _, deferred):
            monkeypatch.setattr("storage.disk._IN_PLACE_S", in_place_s)
            logs.append(log)
            append(log)
            failing_once(monkeypatch, "sync", errno.EIO)
            deferred.pop()()
            await trio.sleep_forever()

    with pytest.RaisesGroup(SyncError):
        trio.run(main)
    assert logs[0].synced_index == 12


@asynccontextmanager
async def with_a_sync_under_way(path, monkeypatch):
    """As on a slow disk. Yields the store, the log, and a function that lets the sync go on."""
    async with lightly_loaded(path, monkeypatch) as (store, log, _, deferred):
        monkeypatch.setattr("storage.disk._IN_PLACE_S", 0)
        may_sync, sync = threading.Event(), LocalFile.sync
        monkeypatch.setattr(LocalFile, "sync", lambda file: may_sync.wait(30) and sync(file))
        append(log)
        deferred.pop()()
        await trio.testing.wait_all_tasks_blocked()
        assert log.synced_index == 12
        yield store, log, deferred, may_sync.set


def test_on_a_slow_disk_the_write_that_follows_waits_for_the_first(tmp_path, monkeypatch):
    async def main():
        async with with_a_sync_under_way(tmp_path, monkeypatch) as (store, log, deferred, go_on):
            synced = []
            store.on_synced = lambda _: synced.append(log.synced_index)
            append(log)
            deferred.pop()()
            go_on()
            await store.flush()
            assert synced == [13, 14]
        assert open_store(tmp_path).logs[1].last_index == 14

    trio.run(main)


def test_closing_waits_for_a_sync_that_is_under_way(tmp_path, monkeypatch):
    async def main():
        async with with_a_sync_under_way(tmp_path, monkeypatch) as (_, log, _, go_on):
            threading.Timer(0.05, go_on).start()
        assert log.synced_index == open_store(tmp_path).logs[1].last_index == 13

    trio.run(main)
