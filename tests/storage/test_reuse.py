"""A busy WAL overwrites its old files, and none of their old content comes back."""

import errno
from contextlib import suppress
from random import Random

import pytest
import trio
from msgspec.structs import replace

from chaos.sim.disk import SimulatedCrash, _SimulatedFile
from storage import files
from storage.errors import DamageError
from storage.inspection import inspect
from storage.wal_format import END_MARK
from tests.storage.support import DATA, STORE, TINY, Node, entries, entry, read_all

SIZE = 700


def busy_node(seed=0):
    """No checkpoint starts early, so only a full file rolls."""
    node = Node(seed, replace(TINY, wal_padding_bytes=0, segment_bytes=1 << 20, reclaim_bytes=5000))
    node.start().create(1, 1, b"")
    return node


async def write(node, count):
    log = node.store.logs[1]
    for _ in range(count):
        log.append([entry(log.last_index + 1, size=SIZE)])
        await node.store.flush()
        await trio.sleep(0.02)


async def write_into_a_reused_file(node):
    """Returns that file. It ends with three entries, the mark, and leftovers."""
    while node.read(node.paths(".wal")[-1]).find(END_MARK) not in range(2 * SIZE):
        await write(node, 1)
        assert node.store.logs[1].last_index < 100
    await write(node, 3)
    return node.paths(".wal")[-1]


async def test_leftovers_are_neither_replayed_nor_taken_for_a_torn_write(autojump_clock):
    node = busy_node()
    async with node.running():
        wal = await write_into_a_reused_file(node)
    assert b"/1>" in node.read(wal).partition(END_MARK)[2]
    last = node.store.logs[1].last_index
    assert read_all(node.cut_power_and_start().logs[1]) == entries(1, last, size=SIZE)
    assert node.events() == []


async def test_a_torn_write_in_a_reused_file_is_dropped_and_damage_is_not(autojump_clock):
    node = busy_node()
    async with node.running():
        wal = await write_into_a_reused_file(node)
    last = node.store.logs[1].last_index
    offset = node.flip(wal, b"<%d/1>" % (last - 1))
    with pytest.raises(DamageError, match="no torn write"):
        node.cut_power_and_start()
    node.disk.open(wal, writable=True).write(offset, [b"<"])
    node.flip(wal, b"<%d/1>" % last)
    node.disk.crash()
    assert node.start().logs[1].last_index == last - 1
    assert node.events() == ["dropped the torn end of the WAL"]


@pytest.mark.parametrize("ending", ["quiet", "clean stop"])
async def test_the_space_comes_back(autojump_clock, ending):
    node = busy_node()
    async with node.running():
        wal = await write_into_a_reused_file(node)
        assert len(node.paths(".wal")) == 2
        if ending == "quiet":
            await trio.sleep(7)
    if ending == "clean stop":
        await node.stop()
        assert inspect(node.disk, DATA).stopped_cleanly
    assert node.paths(".wal") == [wal]
    assert node.disk.files(STORE)[wal] < 6 * SIZE


async def test_the_space_comes_back_while_a_trickle_keeps_a_slow_disk_busy(autojump_clock):
    node = busy_node()
    async with node.running():
        wal = await write_into_a_reused_file(node)
        node.disk.sync_latency_s, log = 0.5, node.store.logs[1]
        for _ in range(35):
            log.append([entry(log.last_index + 1, size=10)])
            await trio.sleep(0.2)
        assert node.store.pending_bytes
        assert END_MARK not in node.read(wal)


async def test_writes_go_on_if_there_is_no_room_to_truncate(autojump_clock, monkeypatch):
    def refuse(file, size):
        raise OSError(errno.ENOSPC, "No space left on device")

    node = busy_node()
    async with node.running():
        wal = await write_into_a_reused_file(node)
        monkeypatch.setattr(_SimulatedFile, "truncate", refuse)
        await trio.sleep(7)
        await write(node, 1)
    assert END_MARK in node.read(wal)
    assert node.store.logs[1].synced_index == node.store.logs[1].last_index


async def test_a_full_disk_takes_the_spare_file_before_the_reserve(autojump_clock):
    node = busy_node()
    async with node.running():
        await write_into_a_reused_file(node)
        node.disk.capacity_bytes, log = node.disk.used_bytes, node.store.logs[1]
        log.append([entry(log.last_index + 1, size=10_000)])
        await trio.sleep(0.01)
        assert log.synced_index == log.last_index
        assert "the disk is full: using its reserve" not in node.events()


async def test_no_file_is_kept_for_reuse_on_a_tight_disk(autojump_clock):
    node = busy_node()
    async with node.running():
        for _ in range(40):
            node.disk.capacity_bytes = node.disk.used_bytes + 3 * TINY.wal_file_bytes
            await write(node, 1)
            await trio.sleep(0.1)
            [wal] = node.paths(".wal")
            assert END_MARK not in node.read(wal)
    assert int(wal.stem) > 3


async def test_a_file_that_was_set_aside_is_not_overwritten(autojump_clock):
    node = busy_node()
    async with node.running():
        wal = await write_into_a_reused_file(node)
        kept = node.store.set_aside(1) / wal.name
        evidence = node.read(kept).partition(END_MARK)[0]
        await write(node, 50)
    assert wal not in node.paths(".wal")
    assert node.read(kept).startswith(evidence)


@pytest.mark.parametrize("fault", ["crash", "power_cut"])
async def test_dying_at_every_step_of_reuse_loses_nothing(autojump_clock, fault):
    for operations in range(70):
        node = busy_node(seed=operations)
        with suppress(BaseExceptionGroup, SimulatedCrash):
            async with node.running():
                wal = await write_into_a_reused_file(node)
                node.disk.crash_after(operations)
                await write(node, 50)
        assert node.disk.is_down
        synced = node.store.logs[1].synced_index
        getattr(node.disk, fault)()
        found = read_all(node.start().logs[1])
        assert found in (entries(1, synced, size=SIZE), entries(1, synced + 1, size=SIZE))
    assert int(node.paths(".wal")[-1].stem) >= int(wal.stem) + 2


@pytest.mark.parametrize("kib", [[150] * 9, [1, 1350], [512, 512, 512]])
def test_a_large_file_is_synced_in_pieces(node, kib):
    parts = [Random(number).randbytes(size << 10) for number, size in enumerate(kib)]
    node.disk.make_directory(DATA.parent)
    files.write_file(node.disk, DATA, parts)
    assert node.disk.synced_bytes(DATA) == b"".join(parts)
    assert node.disk.sync_count == 3
