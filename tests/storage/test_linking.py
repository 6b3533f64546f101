"""A WAL file that one group fills becomes its segment, so that bulk entries are written once."""

import errno
from contextlib import suppress

import pytest
import trio
from msgspec.structs import replace

from chaos.sim.disk import _SimulatedFile
from storage.errors import DamageError
from storage.inspection import inspect
from storage.segments import SegmentFiles
from tests.storage.support import DATA, STORE, TINY, Node, entries, entry, read_all, snapshot

SIZE = 5000
LIMITS = replace(
    TINY,
    wal_file_bytes=16 * SIZE,
    wal_padding_bytes=0,
    segment_bytes=5 * SIZE,
    reclaim_bytes=8 * SIZE,
    compaction_bytes=16 * SIZE,
)


def bulk_node(seed=0, may_link=True):
    node = Node(seed, LIMITS, may_link)
    node.start()
    node.store.create(1, 1, b"")
    node.store.create(2, 1, b"")
    return node


async def write(node, count, groups=(1,)):
    for _ in range(count):
        for log in map(node.store.logs.get, groups):
            log.append([entry(log.last_index + 1, size=SIZE)])
        await node.store.flush()
        await trio.sleep(0.02)


def linked(node):
    return [segment for segment in node.store.logs[1].state.segments if segment.wal_bytes]


def path_of(node, segment):
    return SegmentFiles(node.disk, STORE).path(segment)


@pytest.mark.parametrize(
    ("may_link", "groups", "copies", "version"),
    [(True, (1,), 1, 2), (False, (1,), 2, 1), (True, (1, 2), 2, 1)],
    ids=["one group", "while the upgrade is held", "two groups"],
)
async def test_how_often_an_entry_is_written(
    autojump_clock, monkeypatch, may_link, groups, copies, version
):
    node, write_file, written = bulk_node(may_link=may_link), _SimulatedFile.write, []

    def count(file, offset, buffers):
        written.append(write_file(file, offset, buffers))
        return written[-1]

    async with node.running():
        await write(node, 20, groups)
        await node.store.checkpoint()
        await write(node, 20, groups)  # The first full WAL after a lull is always copied.
        monkeypatch.setattr(_SimulatedFile, "write", count)
        await write(node, 200, groups)
    assert sum(written) / (200 * len(groups) * SIZE) == pytest.approx(copies, abs=0.1)
    await node.stop()
    report = inspect(node.disk, DATA)
    assert (report.problems, report.format_version) == ([], version)
    assert node.read(STORE / "manifest")[8] == version
    log = node.start().logs[1]
    assert read_all(log) == entries(1, 240, size=SIZE)
    assert max(segment.frame_bytes for segment in log.state.segments) < LIMITS.segment_bytes + SIZE


@pytest.mark.parametrize("fault", ["crash", "power_cut"])
async def test_dying_at_every_file_operation_loses_no_synced_entry(autojump_clock, fault):
    operations, survived = 0, False
    while not survived:
        node = bulk_node(operations)
        log = node.store.logs[1]
        with suppress(BaseExceptionGroup):
            async with node.running():
                await write(node, 28)
                assert not linked(node)
                node.disk.crash_after(operations)
                await write(node, 10)
                survived = True
        assert survived or node.disk.is_down
        getattr(node.disk, fault)()
        for start in (node.start, node.cut_power_and_start):
            found = start().logs[1]
            assert found.last_index >= log.synced_index
            assert read_all(found) == entries(1, found.last_index, size=SIZE)
        node.disk.crash()
        assert inspect(node.disk, DATA).problems == []
        operations += 1
    assert len(linked(node)) >= 3


async def test_a_file_system_without_hard_links_gets_copies(autojump_clock):
    def refuse(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    node = bulk_node()
    node.disk.link = refuse
    async with node.running():
        await write(node, 60)
    assert node.store.logs[1].stored_bytes > 40 * SIZE
    assert not linked(node)
    assert read_all(node.cut_power_and_start().logs[1]) == entries(1, 60, size=SIZE)


async def test_a_checkpoint_that_runs_out_of_space_links_the_same_files_later(
    autojump_clock, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    node = bulk_node()
    async with node.running():
        await write(node, 28)
        with monkeypatch.context() as patch:
            patch.setattr("storage.maintenance.StoreMaintenance._replace_manifest", refuse)
            assert not await node.store.checkpoint()
        assert await node.store.checkpoint()
        await trio.sleep(0.1)
    assert len(linked(node)) >= 2
    assert len(node.paths(".segment")) == len(node.store.logs[1].state.segments)
    assert read_all(node.cut_power_and_start().logs[1]) == entries(1, 28, size=SIZE)


@pytest.mark.parametrize("part", ["entry", "index"])
async def test_damage_to_a_linked_segment_is_found(autojump_clock, part):
    node = bulk_node()
    async with node.running():
        await write(node, 60)
    segment = linked(node)[0]
    await node.stop()
    path = path_of(node, segment)
    if part == "entry":
        node.flip(path, b"<%d/1>" % segment.first)
    else:
        node.disk.flip_bit(path, node.disk.files(STORE)[path] - 8)
    assert [problem.path for problem in inspect(node.disk, DATA).problems] == [str(path)]
    with pytest.raises(DamageError, match=path.name):
        node.start().logs[1].entry(segment.first)


async def test_linked_segments_give_their_space_back(autojump_clock):
    node = bulk_node()
    async with node.running():
        await write(node, 60)
        log, straggler = node.store.logs[1], linked(node)[1].first + 1
        log.save_snapshot(snapshot(60, live=[straggler]), 60)
        await trio.sleep(15)
    assert sum(node.disk.files(STORE).values()) < 2 * SIZE
    assert node.cut_power_and_start().logs[1].entry(straggler) == entry(straggler, size=SIZE)
