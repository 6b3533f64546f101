"""The machine and its scan against a plain list, on a log that keeps only what is called live."""

from random import Random

import pytest
from msgspec import msgpack

from broker.formats.properties import Properties, encode_properties
from broker.queues.stream import index, machine, scan
from broker.queues.stream import operations as op
from broker.queues.stream.batches import batch_of, headers_of, messages_of
from broker.queues.stream.compaction import rewrite_of
from broker.queues.stream.machine import StreamMachine
from broker.queues.stream.rules import StreamRules
from broker.queues.stream.scan import Cursor, chunks_of, read_page
from raft.config import Configuration
from raft.machine import LEADER, MACHINE_VERSION, Request
from raft.sessions import ReplicatedState
from storage.entry import Entry


class Bench:
    def __init__(self, rules):
        self.replica = ReplicatedState(StreamMachine(), op.CODEC)
        self.entries, self.sent, self.times = {}, [], []
        self.sequence = self.now_ms = 0
        self.sequence_of_till = -1
        self.propose_as_leader(op.Configure(rules, 1))

    @property
    def state(self):
        return self.replica.machine.state

    def commit(self, data, marked=False):
        entry = Entry(self.replica.index + 1, 1, self.now_ms, data, marked)
        self.entries[entry.index] = entry
        self.replica.apply(entry)
        return data

    def propose_as_leader(self, operation):
        self.commit(msgpack.encode(Request(MACHINE_VERSION, LEADER, 0, 0, 0, [operation])))

    def request(self, *operations):
        self.sequence += 1
        request = Request(MACHINE_VERSION, "n1", 1, self.sequence, 0, list(operations))
        return self.commit(msgpack.encode(request))

    def appending(self, keys, size=10):
        """A message's body starts with the offset that it should get."""
        first = len(self.sent)
        for key in keys:
            properties = encode_properties(Properties(headers={"key": key}))
            self.sent.append((b"\0\0", properties, str(len(self.sent)).ljust(size).encode()))
            self.times.append(self.now_ms)
        return op.Append(batch_of(self.sent[first:], "key"))

    def appending_once(self, keys, size, repeats):
        """From a named producer, whose ids are the offsets. Some earlier messages come again."""
        start = max(0, self.sequence_of_till + 1 - repeats)
        ids = [*range(start, self.sequence_of_till + 1)]
        ids += range(len(self.sent), len(self.sent) + len(keys))
        self.appending(keys, size)
        if not ids:
            return op.Tick()
        self.sequence_of_till = max(self.sequence_of_till, ids[-1])
        batch = batch_of([self.sent[at] for at in ids], "key")
        return op.AppendDeduplicated(batch, "till", 1, b"".join(at.to_bytes(8) for at in ids))

    def restart(self):
        snapshot = self.replica.snapshot(1, Configuration())
        self.entries = {number: self.entries[number] for number in snapshot.live}
        self.replica = ReplicatedState(StreamMachine(), op.CODEC)
        self.replica.restore(snapshot)
        assert self.replica.snapshot(1, Configuration()) == snapshot

    def page(self, cursor):
        page = read_page(self.state, self.entries.__getitem__, cursor)
        for chunk in page.chunks:
            assert messages_of(chunk) == [self.sent[offset] for offset in chunk.offsets]
            assert {chunk.time_ms} == {self.times[offset] for offset in chunk.offsets}
        return [offset for chunk in page.chunks for offset in chunk.offsets], page.cursor

    def read(self, start):
        position = self.replica.machine.resolve(start, self.now_ms)
        cursor, found = Cursor(position.offset, position.not_before_ms), []
        while cursor.offset < len(self.sent):
            offsets, after = self.page(cursor)
            assert after != cursor
            cursor, found = after, found + offsets
        return found

    def compact(self):
        """Returns the offsets that should have gone."""
        end = self.state.index.active_offset
        closed = [offset for offset in self.read(op.StartPoint(op.StartKind.FIRST)) if offset < end]
        digests = {at: batch_of([self.sent[at]], "key").keys[0] for at in closed}
        newest = {digest: at for at, digest in digests.items() if digest}
        for block in [block for segment in self.state.index.closed for block in segment.blocks]:
            if self.state.index.block_from(block.first_offset) == block:
                chunks = chunks_of(self.state, block, self.entries.__getitem__)
                if rewrite := rewrite_of(block, chunks, newest):
                    self.propose_as_leader(rewrite)
                    self.propose_as_leader(rewrite)  # A stale one changes nothing.
        keys = {at: headers_of(self.sent[at][1])["key"] for at in closed}
        last = {key: at for at, key in keys.items()}
        return {at for at, key in keys.items() if key is not None and last[key] != at}


@pytest.mark.parametrize("seed", range(60))
def test_readers_get_exactly_what_is_kept(seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(index, "BLOCK_ENTRIES", random.choice((2, 5, 512)))
    monkeypatch.setattr(index, "BLOCK_BYTES", random.choice((500, 1 << 20)))
    monkeypatch.setattr(scan, "PAGE_BYTES", random.choice((1, 5000)))
    rules = StreamRules(
        segment_bytes=random.choice((1, 700, 3000)),
        max_length=random.choice((None, 25)),
        max_age_ms=random.choice((None, None, 150)),
        is_compacted=seed % 2 == 1,
    )
    bench, superseded, cursor, last = Bench(rules), set(), Cursor(0), None
    for _ in range(120):
        bench.now_ms += random.choice((0, 1, 10))
        match random.choice("aaannnrmtsc"):
            case "a":
                keys = [random.choices((None, 1, 2, "1"), k=random.randint(1, 9)) for _ in "ab"]
                size = random.choice((5, 300))
                last = bench.request(*(bench.appending(k, size) for k in keys[: seed % 3 + 1]))
            case "n":
                counts = [random.choices((0, 0, 1, 7), k=2) for _ in range(random.randint(1, 3))]
                bench.request(*(bench.appending_once([1] * new, 5, old) for new, old in counts))
            case "r" if last:  # A request that was sent again is in the log twice.
                bench.commit(last)
            case "m":
                bench.commit(b"a configuration", marked=True)
            case "t":
                bench.request(op.StorePosition("audit", 0))
            case "s":
                bench.restart()
            case "c" if rules.is_compacted:
                superseded |= bench.compact()
        first = bench.state.index.first_offset
        kept = [at for at in range(first, len(bench.sent)) if at not in superseded]
        assert bench.state.index.count == len(kept)
        offsets, after = bench.page(cursor)
        assert offsets == [at for at in kept if cursor.offset <= at < after.offset]
        cursor = after
    check_retention(bench, rules, kept, superseded)
    for offset in random.sample(range(len(bench.sent)), 5):
        assert bench.read(op.StartPoint(op.StartKind.OFFSET, offset)) == [
            at for at in kept if at >= offset
        ]
        since = [at for at in kept if bench.times[at] >= bench.times[offset]]
        assert bench.read(op.StartPoint(op.StartKind.TIME_MS, bench.times[offset])) == since


def check_retention(bench, rules, kept, superseded):
    for dropped in set(range(bench.state.index.first_offset)) - superseded:
        is_old = rules.max_age_ms and bench.now_ms - bench.times[dropped] >= rules.max_age_ms
        is_surplus = rules.max_length and len(bench.sent) - dropped > rules.max_length
        assert is_old or is_surplus
    if rules.max_length and (closed := bench.state.index.closed):
        assert len(kept) - closed[0].count < rules.max_length
    assert kept[-1] == len(bench.sent) - 1


def test_the_snapshot_grows_by_blocks_and_not_by_messages():
    bench = Bench(StreamRules())
    for _ in range(5000):
        bench.request(bench.appending([None]))
    state, live = bench.replica.machine.snapshot()
    assert len(state) < 1000
    assert len(list(live.runs())) == 1


def test_an_idle_stream_does_not_keep_its_consumers_entries():
    bench = Bench(StreamRules())
    bench.request(bench.appending([None]))
    for offset in range(2 * index.BLOCK_ENTRIES):
        bench.request(op.StorePosition("audit", offset))
    bench.request(bench.appending([None]))
    bench.restart()
    assert len(bench.entries) == 2
    assert bench.read(op.StartPoint(op.StartKind.FIRST)) == [0, 1]


def test_repeats_leave_no_trace_unless_they_share_an_entry_that_is_kept():
    bench = Bench(StreamRules(segment_bytes=1, max_length=1))
    bench.request(bench.appending_once([None], 5, repeats=0))
    bench.request(bench.appending_once([], 5, repeats=1))
    assert not bench.state.index.repeats
    for _ in range(20):
        bench.request(bench.appending_once([None], 5, repeats=1))
    assert 1 <= len(bench.state.index.repeats) <= 2


def test_the_dialect_stays_and_old_rules_do_not_return():
    bench = Bench(StreamRules("lavinmq"))
    bench.propose_as_leader(op.Configure(StreamRules("rabbitmq", max_length=5), 9))
    bench.propose_as_leader(op.Configure(StreamRules("rabbitmq", max_length=1), 8))
    assert bench.state.rules == StreamRules("lavinmq", max_length=5)


def test_the_position_unused_for_longest_makes_room(monkeypatch):
    monkeypatch.setattr(machine, "MAX_NAMES", 2)
    bench = Bench(StreamRules())
    bench.request(*(op.StorePosition(name, 0) for name in "abac"))
    assert list(bench.state.positions) == ["a", "c"]
