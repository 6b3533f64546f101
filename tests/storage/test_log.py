"""What a replica's log promises its caller."""

import pytest
import trio

from storage.errors import StorageError
from storage.ranges import IndexRanges
from tests.storage.support import entries, entry, read_all, snapshot


async def test_writes_are_visible_at_once_and_reported_synced_only_after_the_sync(
    node, autojump_clock
):
    store = node.start()
    log = store.create(1, 7, b"orders")
    log.save_vote(3, 42)
    log.append(entries(1, 50))  # More than the cache holds.

    assert read_all(log) == entries(1, 50)
    assert (log.synced_index, log.vote_is_synced) == (0, False)
    assert store.pending_bytes > 5000

    await store.flush()
    assert (log.synced_index, log.vote_is_synced, store.pending_bytes) == (50, True, 0)
    log = node.cut_power_and_start().logs[1]
    assert (log.incarnation, log.label, log.term, log.voted_for) == (7, b"orders", 3, 42)
    assert read_all(log) == entries(1, 50)


async def test_all_groups_share_one_sync(node, autojump_clock):
    store, notices = node.start(), []
    store.on_synced = lambda logs: notices.append([log.group for log in logs])
    syncs_before = node.disk.sync_count
    for group in (1, 2, 3):
        store.create(group, 1, b"").append(entries(1, 2))
    await store.flush()
    assert (notices, node.disk.sync_count - syncs_before) == ([[1, 2, 3]], 1)


@pytest.mark.parametrize("replacement_terms", [[2], [2, 1]], ids=["A-B", "A-B-A"])
async def test_a_late_sync_notice_does_not_cover_replacements(
    node, autojump_clock, replacement_terms
):
    store, vouched = node.start(), []
    log = store.create(1, 1, b"")
    log.append(entries(1, 3))
    store.on_synced = lambda _: vouched.append(log.synced_index)
    async with node.running():
        await trio.sleep(0.0001)  # That batch is on its way to the disk.
        for term in replacement_terms:
            log.truncate(2)
            log.append(entries(2, 3, term))
        await store.flush()
    assert vouched == [1, 3]


async def test_a_late_sync_notice_does_not_cover_a_newer_vote(node, autojump_clock):
    store, vouched = node.start(), []
    log = store.create(1, 1, b"")
    log.save_vote(1, 10)
    store.on_synced = lambda _: vouched.append(log.vote_is_synced)
    async with node.running():
        await trio.sleep(0.0001)
        log.save_vote(2, 20)
        await store.flush()
    assert vouched == [False, True]


async def test_truncation_and_deletion_override_segments_and_spare_other_groups(
    node, autojump_clock
):
    store = node.start()
    cut, deleted, bystander = (store.create(group, 1, b"") for group in (1, 2, 3))
    for log in (cut, deleted, bystander):
        log.append(entries(1, 10))
    await store.checkpoint()
    cut.truncate(5)
    cut.append([entry(5, term=2)])
    store.delete(2)
    await store.flush()

    logs = node.cut_power_and_start().logs
    assert list(logs) == [1, 3]
    assert read_all(logs[1]) == [*entries(1, 4), entry(5, term=2)]
    assert read_all(logs[3]) == entries(1, 10)


async def test_a_replaced_log_is_closed(node, autojump_clock):
    store = node.start()
    old = store.create(1, 1, b"old")
    old.append(entries(1, 3))
    new = store.create(1, 2, b"new")
    old.append([entry(4)])
    old.save_vote(9, 9)
    await store.flush()

    assert (old.synced_index, new.synced_index) == (0, 0)
    with pytest.raises(StorageError, match="replaced or deleted"):
        old.entry(1)
    log = node.cut_power_and_start().logs[1]
    assert (log.incarnation, log.last_index, log.term) == (2, 0, 0)


async def test_a_write_that_would_break_the_log_is_refused_and_leaves_no_trace(
    node, autojump_clock
):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 5))
    log.save_snapshot(snapshot(3), 2)
    with pytest.raises(ValueError, match="ends at 5"):
        log.append([entry(7)])
    with pytest.raises(ValueError, match="cannot truncate"):
        log.truncate(3)
    for index, base in ((6, 2), (2, 2), (3, 1), (4, 5)):
        with pytest.raises(ValueError, match="cannot snapshot"):
            log.save_snapshot(snapshot(index), base)
    await store.flush()
    assert read_all(node.cut_power_and_start().logs[1]) == entries(3, 5)


async def test_a_scan_stops_at_its_byte_limit_but_always_makes_progress(node, autojump_clock):
    log = node.start().create(1, 1, b"")
    log.append(entries(1, 10))
    assert log.entries(2, max_bytes=0) == [entry(2)]
    assert log.entries(2, max_bytes=450) == entries(2, 4)
    assert log.entries(9, max_bytes=10_000) == entries(9, 10)


async def test_pinned_entries_outlive_the_snapshot_that_drops_them(node, autojump_clock):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 30))
    async with node.running():
        with log.pin(IndexRanges.span(1, 30)):
            log.save_snapshot(snapshot(30), 30)
            await trio.sleep(10)
            assert [log.entry(index) for index in range(1, 31)] == entries(1, 30)
        await trio.sleep(0.1)
        assert node.paths(".segment") == []


async def test_an_install_replaces_the_discarded_term_and_counts_only_once_synced(
    node, autojump_clock
):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 10))
    await store.checkpoint()

    install = log.begin_install(applied_index=4)
    assert install.held_through == 4
    await install.add([entry(7, term=2), entry(15, term=2)])
    await install.prepare()
    assert read_all(log) == entries(1, 10)
    with pytest.raises(ValueError, match="lacks some of its live entries"):
        install.commit(snapshot(20, live=[2, 7, 8, 15], term=2))
    install.commit(snapshot(20, live=[2, 7, 15], term=2))
    assert (log.last_index, log.last_term, log.synced_index) == (20, 2, 4)

    await store.flush()
    assert log.synced_index == 20
    log = node.cut_power_and_start().logs[1]
    assert [log.entry(index) for index in (2, 7, 15)] == [entry(2), entry(7, 2), entry(15, 2)]


async def test_an_aborted_install_leaves_no_file(node, autojump_clock):
    log = node.start().create(1, 1, b"")
    async with node.running():
        install = log.begin_install(0)
        await install.add(entries(1, 40))
        assert node.paths(".segment")
        install.abort()
        await trio.sleep(0.1)
    assert node.paths(".segment") == []


@pytest.mark.parametrize("change", ["truncate", "install", "replace"])
async def test_a_running_checkpoint_does_not_revive_what_is_dropped(node, autojump_clock, change):
    store = node.start()
    log = store.create(1, 1, b"")
    log.append(entries(1, 60))
    await store.flush()
    install = log.begin_install(applied_index=0)
    await install.add(entries(1, 30, term=2))
    await install.prepare()

    async with node.running():
        await trio.sleep(0.0001)  # The checkpoint has its copy of the first sixty entries.
        assert log.stored_bytes == 0
        if change == "install":
            install.commit(snapshot(30, live=range(1, 31), term=2))
        else:
            install.abort()
            log = store.create(1, 2, b"") if change == "replace" else log
            log.truncate(1)
            log.append(entries(1, 30, term=2))
        await trio.sleep(1)
        await store.checkpoint()
        await trio.sleep(1)
        assert len(node.paths(".segment")) == 2

    for each in (log, node.cut_power_and_start().logs[1]):
        assert [each.entry(index) for index in range(1, 31)] == entries(1, 30, term=2)
        assert (each.last_index, each.stored_bytes) == (30, 30 * 133)


@pytest.mark.parametrize("then", ["a write", "a flush", "idleness", "a stop"])
async def test_a_new_label_costs_no_sync_until_something_else_does(node, autojump_clock, then):
    store = node.start()
    log = store.create(1, 1, b"old")
    async with node.running():
        await trio.sleep(10)
        syncs = node.disk.sync_count
        store.relabel(1, b"new")
        await trio.sleep(0.05)
        assert (log.label, node.disk.sync_count) == (b"new", syncs)
        if then == "a write":
            log.append([entry(1)])
            await trio.sleep(0.01)
        elif then == "a flush":
            await store.flush()
        elif then == "idleness":
            await trio.sleep(0.1)
    if then == "a stop":
        await node.stop()
    assert node.cut_power_and_start().logs[1].label == b"new"
