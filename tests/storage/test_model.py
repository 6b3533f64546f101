"""Random work on a store and on a model of it, with crashes, power cuts and failing syncs.

After any of them, the store must equal the model as it was after some write, no earlier than the
last one that was reported synced.
"""

from random import Random

import pytest
import trio
from msgspec import Struct
from msgspec.structs import replace

from chaos.sim.disk import SimulatedCrash
from storage.entry import Entry, Snapshot
from storage.errors import SyncError
from storage.inspection import inspect
from storage.ranges import IndexRanges
from tests.storage.support import DATA, TINY, Node


class ModelReplica(Struct, frozen=True):
    """What the model expects one replica's log to hold."""

    incarnation: int
    label: bytes
    vote: tuple = (0, 0)
    snapshot: Snapshot | None = None
    base: tuple = (0, 0)  # Index and term.
    entries: dict = {}  # Exactly those that must be readable.

    @property
    def snapshot_index(self):
        return self.snapshot.index if self.snapshot else 0

    @property
    def last_index(self):
        return max([self.base[0], *self.entries])

    def term_at(self, index):
        return self.base[1] if index == self.base[0] else self.entries[index].term

    def live_through(self, index):
        """What a machine could still need: nothing that an earlier snapshot let go."""
        old = list(self.snapshot.live) if self.snapshot else []
        return [each for each in old if each <= index] + [
            *range(self.snapshot_index + 1, index + 1)
        ]


def observe(log):
    snapshot = log.read_snapshot()
    above_base = range(log.base_index + 1, log.last_index + 1)
    entries = {index: log.entry(index) for index in [*(snapshot.live if snapshot else ())]}
    if above_base:
        entries.update((entry.index, entry) for entry in log.entries(above_base[0], 1 << 30))
    assert all(log.term_at(index) == entries[index].term for index in above_base)
    assert log.last_term == log.term_at(log.last_index)
    assert log.marked_indexes == [
        index for index in above_base if entries[index].marked and index > log.snapshot_index
    ]
    base = log.base_index, log.term_at(log.base_index)
    return ModelReplica(
        log.incarnation, log.label, (log.term, log.voted_for), snapshot, base, entries
    )


class ModelCheck:
    """Runs random work on a store and on the model, and compares them after each fault."""

    def __init__(self, seed, fault_seed=0, is_bulk=False):
        """With `is_bulk` one group does nearly all writing, so WAL files become its segments."""
        self.random = Random(seed)
        limits = replace(TINY, segment_bytes=6000, link_waste_fraction=0.45) if is_bulk else TINY
        self.node = Node(f"{seed}/{fault_seed}", limits, may_link=is_bulk)
        self.is_bulk, self.had_links = is_bulk, False
        self.history = [{}]  # The states that recovery may find, oldest first.
        self.had_segments = False
        # By group and incarnation: entries reported synced, and never dropped.
        self.reported_synced = {}

    @property
    def model(self):
        return self.history[-1]

    def update(self, group, replica):
        model = {**self.model, group: replica}
        self.history.append({group: each for group, each in model.items() if each})

    async def live(self, steps):
        """Recover, check, and work until done or dead. Returns whether it is still alive."""
        try:
            self.recover()
            async with self.node.running():
                for _ in range(steps):
                    await self.step()
                self.check_memory()
        except* (SimulatedCrash, SyncError):
            steps = None
        assert not self.node.damage
        return steps is not None

    def recover(self):
        store = self.store = self.node.start()
        found = {group: observe(log) for group, log in store.logs.items()}
        assert found in self.history
        for group, replica in found.items():
            for entry in self.reported_synced.get((group, replica.incarnation), ()):
                assert entry.index <= replica.base[0] or replica.entries[entry.index] == entry
        self.history, self.reported_synced = [found], {}
        store.on_synced = self.note_synced
        store.on_snapshots_wanted = lambda logs: [self.save_snapshot(log.group) for log in logs]

    def note_synced(self, logs):
        for log in logs:
            self.had_segments |= log.stored_bytes > 0
            self.had_links |= any(segment.wal_bytes for segment in log.state.segments)
            entries = self.model[log.group].entries.values()
            synced = [entry for entry in entries if entry.index <= log.synced_index]
            self.reported_synced[log.group, log.incarnation] = synced

    def unvouch_above(self, group, index):
        key = group, self.model[group].incarnation
        self.reported_synced[key] = [
            entry for entry in self.reported_synced.get(key, ()) if entry.index <= index
        ]

    def check_memory(self):
        assert {group: observe(log) for group, log in self.store.logs.items()} == self.model

    async def step(self):
        group = self.random.randrange(1, 4)
        if self.is_bulk and self.random.random() < 0.9:
            group = 1
        if group not in self.model:
            return self.create(group)
        weights = {
            self.append: 30,
            self.truncate: 4,
            self.vote: 3,
            self.relabel: 1,
            self.save_snapshot: 6,
            self.create: 0.5,
            self.delete: 0.5,
            self.install: 2,
            self.read_pinned: 1,
            self.fill_disk: 1.5,
            self.flush: 6,
            self.wait: 16,
        }
        (action,) = self.random.choices([*weights], [*weights.values()])
        if waiting := action(group):
            await waiting
        return None

    def create(self, group):
        incarnation = self.random.getrandbits(64)
        self.store.create(group, incarnation, b"new")
        self.update(group, ModelReplica(incarnation, b"new"))

    def delete(self, group):
        self.store.delete(group)
        self.update(group, None)

    def relabel(self, group):
        label = self.random.randbytes(4)
        self.store.relabel(group, label)
        self.update(group, replace(self.model[group], label=label))

    def vote(self, group):
        vote = self.model[group].vote[0] + 1, self.random.getrandbits(64)
        self.store.logs[group].save_vote(*vote)
        self.update(group, replace(self.model[group], vote=vote))

    def make_entry(self, index, term):
        data = self.random.randbytes(self.random.choice((0, 10, 60, 60, 200, 200, 600, 2500)))
        return Entry(index, term, index * 7, data, marked=self.random.random() < 0.1)

    def append(self, group):
        replica = self.model[group]
        term = replica.term_at(replica.last_index) + (self.random.random() < 0.2)
        first = replica.last_index + 1
        new = [self.make_entry(first + step, term) for step in range(self.random.randint(1, 4))]
        self.store.logs[group].append(new)
        entries = replica.entries | {entry.index: entry for entry in new}
        self.update(group, replace(replica, entries=entries))

    def truncate(self, group):
        replica = self.model[group]
        kept = self.random.randint(replica.snapshot_index, replica.last_index)
        self.store.logs[group].truncate(kept + 1)
        self.unvouch_above(group, kept)
        entries = {index: entry for index, entry in replica.entries.items() if index <= kept}
        self.update(group, replace(replica, entries=entries))

    def make_snapshot(self, index, term, candidates):
        share = self.random.choice((0, 0.3, 0.9, 1))
        live = IndexRanges.from_sorted(each for each in candidates if self.random.random() < share)
        return Snapshot(index, term, self.random.randbytes(self.random.choice((5, 300))), live)

    def save_snapshot(self, group):
        replica = self.model[group]
        snapshot = replica.snapshot
        if not snapshot or self.random.random() < 0.8:
            index = self.random.randint(replica.snapshot_index, replica.last_index)
            snapshot = self.make_snapshot(
                index, replica.term_at(index), replica.live_through(index)
            )
        base = self.random.choice(
            (snapshot.index, self.random.randint(replica.base[0], snapshot.index))
        )
        self.store.logs[group].save_snapshot(snapshot, base)
        entries = {i: e for i, e in replica.entries.items() if i > base or i in snapshot.live}
        base = base, replica.term_at(base)
        self.update(group, replace(replica, snapshot=snapshot, base=base, entries=entries))

    async def install(self, group):
        replica, log = self.model[group], self.store.logs[group]
        applied = self.random.randint(replica.snapshot_index, replica.last_index)
        install = log.begin_install(applied)
        index, term = applied + self.random.randint(1, 25), log.last_term + 1
        theirs = {each: self.make_entry(each, term) for each in range(applied + 1, index + 1)}
        snapshot = self.make_snapshot(index, term, [*replica.live_through(applied), *theirs])
        entries = {each: theirs.get(each) or replica.entries[each] for each in snapshot.live}
        await install.add(entries[each] for each in snapshot.live.above(install.held_through))
        await self.wait(group)
        await install.prepare()
        if self.model[group].snapshot != replica.snapshot or self.random.random() < 0.1:
            install.abort()
            return
        install.commit(snapshot)
        assert log.synced_index < index
        self.unvouch_above(group, applied)
        self.update(group, replace(replica, snapshot=snapshot, base=(index, term), entries=entries))

    async def read_pinned(self, group):
        log, pinned = self.store.logs[group], self.model[group].entries
        with log.pin(IndexRanges.from_sorted(sorted(pinned))):
            self.save_snapshot(group)
            await self.wait(group)
            assert {index: log.entry(index) for index in pinned} == pinned

    async def fill_disk(self, group):
        disk = self.node.disk
        disk.capacity_bytes = disk.used_bytes + self.random.randrange(3000)
        try:
            for _ in range(6):
                self.random.choice((self.append, self.append, self.save_snapshot))(group)
                await self.wait(group)
        finally:
            disk.capacity_bytes = 1 << 40

    async def flush(self, group):
        durable, log = len(self.history) - 1, self.store.logs[group]
        await self.store.flush()
        del self.history[:durable]
        assert log.synced_index == log.last_index
        assert log.vote_is_synced
        self.check_memory()

    async def wait(self, _):
        await trio.sleep(self.random.choice((0, 0.0005, 0.002, 0.002, 0.005, 0.005, 0.3, 3)))


@pytest.mark.parametrize("is_bulk", [False, True])
@pytest.mark.parametrize("seed", [*range(15), 39])
async def test_the_store_follows_its_model_through_many_faults(seed, is_bulk, autojump_clock):
    model_check = ModelCheck(seed, is_bulk=is_bulk)
    disk, random = model_check.node.disk, model_check.random
    for _ in range(8):
        disk.crash_after(random.choice((None, random.randrange(12), random.randrange(200))))
        disk.fail_sync_after(random.choice((None, None, random.randrange(60))))
        await model_check.live(steps=80)
        random.choice((disk.crash, disk.power_cut))()
    disk.fail_sync_after(None)
    assert await model_check.live(steps=20)
    await model_check.node.stop()
    report = inspect(disk, DATA)
    assert (report.problems, report.stopped_cleanly, disk.open_file_count) == ([], True, 0)
    assert model_check.had_links == is_bulk


@pytest.mark.parametrize(("seed", "fault"), [(3, "crash"), (4, "power_cut")])
async def test_the_store_survives_dying_at_every_file_operation(seed, fault, autojump_clock):
    operations, survived = 0, False
    while not survived:
        model_check = ModelCheck(seed, fault_seed=operations)
        model_check.node.disk.crash_after(operations)
        survived = await model_check.live(steps=70)
        getattr(model_check.node.disk, fault)()
        model_check.recover()
        model_check.node.disk.power_cut()  # What recovery showed, it has promised.
        model_check.recover()
        operations += 1
    assert operations > 100
    assert model_check.had_segments
