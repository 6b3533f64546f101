"""Telling a torn write from damage, and never serving or hiding the latter."""

import pytest
import trio

from storage.checkpoint import ReplicaCheckpoint
from storage.entry import Entry
from storage.errors import DamageError, SyncError
from storage.inspection import inspect
from storage.ranges import IndexRanges
from tests.storage.support import DATA, STORE, Node, entries, entry, read_all, snapshot


async def write_one_batch_each(node, count):
    store = node.start()
    log = store.create(1, 1, b"")
    for each in entries(1, count):
        log.append([each])
        await store.flush()
    return node.paths(".wal")[0]


async def test_a_torn_tail_is_dropped_and_logged_and_the_file_goes_on(node, autojump_clock):
    wal = await write_one_batch_each(node, 3)
    node.flip(wal, b"<3/1>")
    store = node.cut_power_and_start()
    assert read_all(store.logs[1]) == entries(1, 2)
    assert node.events() == ["dropped the torn end of the WAL"]

    store.logs[1].append([entry(3, term=2, size=10)])
    await store.flush()
    assert node.cut_power_and_start().logs[1].entry(3) == entry(3, term=2, size=10)
    assert (node.paths(".wal"), len(node.events())) == ([wal], 1)


async def test_damage_before_an_intact_batch_is_reported_and_nothing_is_changed(
    node, autojump_clock
):
    wal = await write_one_batch_each(node, 3)
    offset = node.flip(wal, b"<2/1>")
    node.disk.create(STORE / "000000000099.segment").sync()  # Even an orphan stays.
    before = node.contents()
    node.disk.crash()
    with pytest.raises(DamageError, match="no torn write") as caught:
        node.start()
    assert caught.value.path == wal
    assert offset - 100 < caught.value.offset < offset
    assert node.contents() == before


@pytest.mark.parametrize("ending", ["idle", "clean stop", "restart, then idle"])
async def test_the_last_real_batch_cannot_pass_for_a_torn_write(node, autojump_clock, ending):
    wal = await write_one_batch_each(node, 3)
    if ending == "clean stop":
        await node.stop()
    else:
        if ending != "idle":
            node.cut_power_and_start()
        async with node.running():
            await trio.sleep(0.3)
    node.flip(wal, b"<3/1>")
    with pytest.raises(DamageError):
        node.cut_power_and_start()


async def test_a_wal_sent_as_a_message_does_not_make_a_torn_write_look_like_damage(
    node, autojump_clock
):
    other = Node()
    stolen = other.read(await write_one_batch_each(other, 5))
    wal = await write_one_batch_each(node, 1)
    node.store.logs[1].append([entry(2), Entry(3, 1, 0, stolen)])
    await node.store.flush()
    node.flip(wal, b"<2/1>")
    assert node.cut_power_and_start().logs[1].last_index == 1


async def leave_two_wal_files(node):
    await write_one_batch_each(node, 3)
    store = node.store
    async with trio.open_nursery() as nursery:
        store.on_synced = lambda _: nursery.cancel_scope.cancel()  # The checkpoint gets no further.
        store.logs[1].append([entry(4)])
        await store.checkpoint()
    store.logs[1].append([entry(5)])
    await store.flush()
    return node.paths(".wal")


@pytest.mark.parametrize("lost", ["older WAL", "newest WAL", "manifest"])
async def test_a_missing_file_is_damage(node, autojump_clock, lost):
    older, newest = await leave_two_wal_files(node)
    path = {"older WAL": older, "newest WAL": newest, "manifest": STORE / "manifest"}[lost]
    node.disk.crash()
    node.disk.remove(path)
    with pytest.raises(DamageError) as caught:
        node.start()
    assert caught.value.path == path


async def test_a_bad_end_of_an_older_file_is_damage(node, autojump_clock):
    older, _ = await leave_two_wal_files(node)
    node.flip(older, b"<4/1>")
    with pytest.raises(DamageError, match="no torn write"):
        node.cut_power_and_start()


async def test_a_failed_sync_stops_the_store_and_is_never_retried(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append([entry(1)])
    node.disk.fail_sync_after(0)
    syncs_before = node.disk.sync_count
    with pytest.raises(SyncError, match="could not be made durable"):
        await store.run()
    with pytest.raises(SyncError):
        await store.flush()
    await store.close()
    assert (log.synced_index, node.disk.sync_count - syncs_before) == (0, 1)


async def test_recovery_rewrites_what_a_failed_sync_left_only_in_the_page_cache(
    node, autojump_clock
):
    store = node.start()
    store.create(1, 1, b"").append([entry(1)])
    node.disk.fail_sync_after(0)
    with pytest.raises(SyncError):
        await store.flush()
    node.disk.crash()
    assert node.start().logs[1].synced_index == 1
    assert read_all(node.cut_power_and_start().logs[1]) == [entry(1)]


@pytest.mark.parametrize("seed", range(10))
async def test_files_that_replace_the_wal_do_not_vanish_in_a_power_cut(autojump_clock, seed):
    node = Node(seed)
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 40))
    log.save_snapshot(snapshot(5, live=[2], state=bytes(500)), 5)
    async with node.running():
        await store.checkpoint()
        await trio.sleep(0.01)
    log = node.cut_power_and_start().logs[1]
    assert read_all(log) == entries(6, 40)
    assert log.read_snapshot() == snapshot(5, live=[2], state=bytes(500))


async def test_a_segment_is_kept_until_the_snapshot_that_frees_it_is_synced(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 10))
    await store.checkpoint()
    segments, at_the_sync = node.paths(".segment"), []
    store.on_synced = lambda _: at_the_sync.extend(node.paths(".segment"))
    async with node.running():
        await trio.sleep(0.5)
        node.disk.sync_latency_s = 0.2
        log.save_snapshot(snapshot(10), 10)
        await trio.sleep(0.01)  # Only that sync is slow.
        node.disk.sync_latency_s = 0.001
        await trio.sleep(1)
    assert at_the_sync == segments
    assert node.paths(".segment") == []


async def two_replicas_in_files(node):
    store = node.start()
    for group in (1, 2):
        log = store.create(group, 1, b"")
        log.append(entries(1, 10, term=group))
        log.save_snapshot(snapshot(8, live=range(1, 9), term=group, state=bytes(200)), 8)
    await store.checkpoint()
    await node.stop()


@pytest.mark.parametrize("fault", ["bad snapshot", "lost snapshot", "lost segment"])
async def test_an_unreadable_file_damages_one_replica_and_deletes_nothing(
    node, autojump_clock, fault
):
    await two_replicas_in_files(node)
    path = node.paths(".snapshot" if "snapshot" in fault else ".segment")[0]
    node.disk.flip_bit(path) if "bad" in fault else node.disk.remove(path)
    kept = node.paths(".segment") + node.paths(".snapshot")

    store = node.start()
    async with node.running():
        await trio.sleep(10)
        assert await store.checkpoint()
    assert node.damage == [(1, path)]
    assert node.paths(".segment") + node.paths(".snapshot") == kept
    assert store.logs[2].entry(3) == entry(3, term=2)
    with pytest.raises(DamageError):
        store.logs[1].read_snapshot() if "snapshot" in fault else store.logs[1].entry(3)


async def test_a_damaged_entry_is_never_served_and_its_files_can_be_kept(node, autojump_clock):
    await two_replicas_in_files(node)
    segment = node.paths(".segment")[0]
    offset = node.flip(segment, b"<4/1>")
    evidence, store = node.read(segment), node.start()
    with pytest.raises(DamageError, match="entry 4 of group 1") as caught:
        store.logs[1].entry(4)
    assert (caught.value.path, caught.value.offset) == (segment, offset - 33)
    assert store.logs[1].entry(5) == entry(5)

    aside = store.set_aside(1)
    store.create(1, 2, b"")
    async with node.running():
        await trio.sleep(1)
    assert segment not in node.paths(".segment")
    node.disk.power_cut()
    assert node.read(aside / segment.name) == evidence


async def test_damage_met_by_compaction_does_not_stop_the_other_replicas(node, autojump_clock):
    await two_replicas_in_files(node)
    bad, good = node.paths(".segment")
    node.flip(bad, b"<4/1>")
    store = node.start()
    for log in store.logs.values():
        log.save_snapshot(snapshot(10, live=[4], term=log.group), 10)
    async with node.running():
        assert await store.checkpoint()
        await trio.sleep(10)
    assert node.damage == [(1, bad)]
    assert bad in node.paths(".segment")
    assert good not in node.paths(".segment")
    assert store.logs[2].entry(4) == entry(4, term=2)


async def test_an_entry_that_is_corrupted_in_the_wal_stays_damaged_in_its_segment(
    node, autojump_clock
):
    wal = await write_one_batch_each(node, 20)
    node.flip(wal, b"<1/1>")
    await node.store.checkpoint()
    with pytest.raises(DamageError, match="entry 1 of group 1"):
        node.cut_power_and_start().logs[1].entry(1)


async def test_entries_cut_off_the_wal_stay_damaged_in_a_whole_segment(node, autojump_clock):
    wal = await write_one_batch_each(node, 3)
    node.disk.open(wal, writable=True).truncate(node.read(wal).index(b"<3/1>"))
    part = ReplicaCheckpoint(node.store.logs[1], node.store._context, {})
    for job in part.writing_jobs({}):
        job()
    [segment], segment_files = part.stored.segments, node.store._context.files
    index = segment_files.read_index(1, segment)
    intact, cut_off = index.spans(IndexRanges.span(1, 2)), index.spans(IndexRanges.span(3, 3))
    assert len(list(segment_files.read_frames(1, segment, intact))) == 2
    with pytest.raises(DamageError, match="entry 3 of group 1"):
        list(segment_files.read_frames(1, segment, cut_off))


async def test_inspection_notices_a_flipped_bit_in_any_byte_of_any_file(node, autojump_clock):
    store = node.start()
    node.directory.write_record("identity", b"ann")
    log = store.create(1, 1, b"orders")
    log.append(entries(1, 2, size=8))
    log.save_snapshot(snapshot(1, live=[1], state=bytes(100)), 1)
    await store.checkpoint()
    await node.stop()
    node.start().logs[1].append([entry(3, size=8)])
    await node.store.flush()
    await node.stop()
    node.start()  # This trims the WAL's padding.
    node.disk.crash()

    for path, original in node.contents().items():
        file = node.disk.open(path, writable=True)
        for offset in range(len(original)):
            node.disk.flip_bit(path, offset)
            report = inspect(node.disk, DATA)
            if report.torn_bytes:  # Only the empty batch of the last stop may be dropped.
                assert (report.replicas[0].last_index, report.problems) == (3, [])
            else:
                assert [problem.path for problem in report.problems] == [str(path)], offset
            file.write(0, [original])
    assert inspect(node.disk, DATA).is_healthy
