"""The data directory, mostly on the real disk."""

import shutil
import threading
from pathlib import Path

import pytest
import structlog
import trio
from msgspec.structs import replace

from chaos.sim.disk import SimulatedCrash
from storage import formats
from storage.directory import DataDirectory
from storage.disk import LocalDisk
from storage.errors import DamageError, StorageError
from storage.inspection import inspect
from tests.storage.support import DATA, STORE, TINY, entries, entry, read_all, snapshot

LOG = structlog.get_logger()
VERSION_1 = Path(__file__).parent / "version_1"


def refusal(path):
    with pytest.raises(StorageError) as caught:
        DataDirectory.open(LocalDisk(), path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_locked_directory_is_refused_until_it_is_closed(tmp_path):
    directory = DataDirectory.open(LocalDisk(), tmp_path / "new" / "data")
    assert "is locked by another process" in refusal(directory.path)
    with pytest.raises(StorageError, match="is locked"):
        inspect(LocalDisk(), directory.path)
    directory.close()
    DataDirectory.open(LocalDisk(), directory.path).close()


def test_a_foreign_directory_is_refused_and_left_alone(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "thesis.tex").touch()
    assert "not a Leveret data directory: it holds 'thesis.tex'" in refusal(tmp_path)
    assert "Not a directory" in refusal(tmp_path / "thesis.tex")
    assert len(list(tmp_path.iterdir())) == 2
    (tmp_path / "thesis.tex").unlink()
    DataDirectory.open(LocalDisk(), tmp_path).close()


def test_a_newer_directory_is_refused(tmp_path):
    (tmp_path / "leveret.format").write_bytes(formats.wrap(formats.DIRECTORY_MAGIC, b"", version=3))
    assert "has format version 3, but this Leveret reads only versions up to 2" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["manifest", "000000000001.wal"])
async def test_a_newer_file_is_refused_and_not_taken_for_damage(node, autojump_clock, name):
    node.start()
    await node.stop()
    magic = node.read(STORE / name)[:8]
    node.disk.create(STORE / name).write(0, [formats.wrap(magic, b"the future", version=3)])
    with pytest.raises(StorageError, match="format version 3") as caught:
        node.start()
    assert not isinstance(caught.value, DamageError)


async def test_a_record_is_old_or_new_wherever_the_power_is_cut(node, autojump_clock):
    node.start()
    assert node.directory.read_record("identity") is None
    for operations in range(5):
        node.directory.write_record("identity", b"old")
        node.disk.crash_after(operations)
        with pytest.raises(SimulatedCrash):
            node.directory.write_record("identity", b"new")
        node.cut_power_and_start()
        assert node.directory.read_record("identity") in (b"old", b"new")
    node.directory.write_record("identity", b"final")
    node.cut_power_and_start()
    assert node.directory.read_record("identity") == b"final"


async def test_a_damaged_store_can_be_set_aside_for_an_empty_one(node, autojump_clock):
    node.start().create(1, 1, b"")
    await node.stop()
    node.disk.flip_bit(STORE / "manifest")
    evidence = node.read(STORE / "manifest")
    with pytest.raises(DamageError):
        node.start()
    aside = node.directory.set_aside_store()
    assert node.directory.open_store(node.log).logs == {}
    assert node.cut_power_and_start().logs == {}
    assert (aside, node.read(aside / "manifest")) == (DATA / "damaged" / "1", evidence)


async def test_the_spool_never_syncs_and_starts_empty_even_on_a_full_disk(node, autojump_clock):
    node.start()
    syncs_before = node.disk.sync_count
    node.disk.capacity_bytes = node.disk.used_bytes
    spool = node.directory.open_spool(node.log, TINY)
    node.disk.capacity_bytes *= 100
    log = spool.create(1, 1, b"")
    log.append(entries(1, 100))
    await spool.checkpoint()
    assert (read_all(log), log.synced_index) == (entries(1, 100), 100)
    assert node.disk.sync_count == syncs_before
    await spool.close()
    assert node.directory.open_spool(node.log, TINY).logs == {}


async def test_a_primary_that_has_used_its_reserve_starts_on_that_of_another_worker(node):
    limits = replace(TINY, reserve_bytes=4096)
    primary = DataDirectory.open(node.disk, DATA)
    worker = primary.open_worker(1)
    await worker.open_store(node.log, limits).close()
    await primary.open_store(node.log, limits).close()
    node.disk.remove(DATA / "ballast")
    node.disk.capacity_bytes = node.disk.used_bytes
    primary.open_store(node.log, limits)
    assert primary.open_spool(node.log, limits).logs == {}
    assert not node.disk.exists(worker.path / "ballast")


async def write_sample(path):
    """Uses every kind of file and record. `version_1` is what this wrote in format 1."""
    directory = DataDirectory.open(LocalDisk(), path)
    directory.write_record("identity", b"ann")
    store = directory.open_store(LOG, replace(TINY, reserve_bytes=0, wal_padding_bytes=0))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.run)
        orders, small = store.create(1, 11, b"old name"), store.create(2, 22, b"small")
        orders.append([*entries(1, 5, size=8), entry(6, size=8, marked=True), entry(7, size=8)])
        orders.save_snapshot(snapshot(4, live=[2], state=bytes(200)), 3)
        small.save_snapshot(snapshot(0, term=0), 0)
        await store.checkpoint()

        orders.save_vote(2, 99)
        orders.truncate(7)
        orders.append([entry(7, term=2, size=8)])
        orders.save_snapshot(snapshot(4, live=[2], state=bytes(200)), 4)
        store.relabel(1, b"orders")
        store.create(3, 33, b"gone").save_snapshot(snapshot(0, term=0), 0)
        store.delete(3)
        install = small.begin_install(0)
        await install.add([entry(5, size=8)])
        await install.prepare()
        install.commit(snapshot(9, live=[5]))
        await store.close()
    directory.close()


@pytest.mark.parametrize("writer", ["this code", "version 1"])
async def test_a_real_directory_is_inspected_and_read_back(tmp_path, writer):
    path = tmp_path / "data"
    await write_sample(path) if writer == "this code" else shutil.copytree(VERSION_1, path)

    report = inspect(LocalDisk(), path)
    assert (report.problems, report.stopped_cleanly) == ([], True)
    assert report.records == {"identity": b"ann"}
    assert [(each.label, each.needed_entries) for each in report.replicas] == [
        (b"orders", 4),
        (b"small", 1),
    ]

    directory = DataDirectory.open(LocalDisk(), path)
    store = directory.open_store(LOG)
    orders, small = store.logs.values()
    assert (orders.incarnation, orders.term, orders.voted_for) == (11, 2, 99)
    assert orders.read_snapshot() == snapshot(4, live=[2], state=bytes(200))
    assert read_all(orders) == [entry(5, 1, 8), entry(6, 1, 8, marked=True), entry(7, 2, 8)]
    assert (orders.entry(2), orders.marked_indexes) == (entry(2, size=8), [6])
    assert (small.last_index, small.entry(5)) == (9, entry(5, size=8))
    await store.close()
    directory.close()


async def test_cancellation_waits_for_a_job_on_the_worker_thread():
    worker, started, release = LocalDisk().worker(), threading.Event(), threading.Event()
    results = []

    def job():
        started.set()
        release.wait()
        return "written"

    async def run_job():
        results.append(await worker.run(job))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_job)
        await trio.to_thread.run_sync(started.wait)
        nursery.cancel_scope.cancel()
        release.set()
    worker.close()
    assert results == ["written"]
