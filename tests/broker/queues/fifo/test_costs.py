"""What the queue machine's operations cost as messages, consumers and holders grow tenfold."""

from random import Random

import pytest
from msgspec.structs import replace

from broker.formats.convert import pack_amqp091
from broker.model.message import Outcome
from broker.queues.fifo import bodies
from broker.queues.fifo import operations as op
from broker.queues.fifo.bodies import BodyCache, QueueMessageReader
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.rules import DeduplicationRule, QueueRules, RetryRule
from broker.queues.fifo.runs import POSITION_BITS, pack_delays
from broker.queues.fifo.state import RUNS_PER_ENTRY
from tests.broker.queues.fifo.test_machine import Replicas, enqueue, ids_of
from tests.work import counting_lines

PLENTY = 1 << 40


class Queue:
    """One machine, and its context."""

    node, version = "ann", 2

    def __init__(self, **rules):
        self.machine = QueueMachine(BodyCache())
        self.index = self.time_ms = 0
        self.notices = []
        self.apply(op.Configure(QueueRules(**rules), 0))

    def tell(self, node, notice):
        self.notices.append(notice)

    def apply(self, *operations):
        self.index += 1
        for operation in operations:
            self.machine.apply(self, operation)
        self.machine.finish_entry(self)

    def tick_until_idle(self):
        while (due_ms := self.machine.next_deadline_ms()) is not None and due_ms <= self.time_ms:
            self.apply(op.Tick())

    def fill(self, runs, **more):
        """Each message is a run of its own, and up to 10,000 share an entry."""
        for at in range(0, runs, 10_000):
            self.apply(*[enqueue([10], **more)] * min(10_000, runs - at))
        return self

    def consume(self, *holders, credit=PLENTY, priority=lambda holder: 0):
        for holder in holders:
            self.apply(op.Subscribe(holder, priority(holder), False))
            self.apply(op.Credit(holder, credit, PLENTY))
        self.tick_until_idle()
        return self

    def settle_singly(self, outcome):
        """Returns the job that settles every delivery, in random order."""
        held = ids_of(self.notices)
        Random(1).shuffle(held)
        settles = [op.Settle(holder, outcome, [(each, 1)]) for holder, each, *_ in held]
        return lambda: [self.apply(each) for each in settles]


# Each of these prepares a queue of size n, and returns a job of n steps.


def acknowledging_many_runs(n):
    return Queue().fill(n).consume(1).settle_singly(Outcome.DONE)


def acknowledging_parts_of_a_run(n):
    (queue := Queue()).apply(*[enqueue([10] * min(n, 10_000))] * max(1, n // 10_000))
    return queue.consume(1).settle_singly(Outcome.DONE)


def requeueing_and_redelivering(n):
    (queue := Queue(is_classic=True).fill(n).consume(1)).apply(op.Cancel(1))
    requeue = queue.settle_singly(Outcome.REQUEUE)
    return lambda: (requeue(), queue.consume(2))


def retrying(n):
    return Queue(retry=RetryRule("all", 9, 9)).fill(n).consume(1).settle_singly(Outcome.REQUEUE)


def releasing_a_holder(n):
    queue = Queue(is_classic=True).fill(n).consume(1)
    return lambda: queue.apply(op.Release(1))


def abandoning_a_node(n):
    (queue := Queue().fill(n)).apply(*map(op.Get, range(n)))
    return lambda: queue.machine.abandon(queue, "ann")


def subscribing_to_a_single_active_queue(n):
    queue = Queue(single_active_consumer=True)
    return lambda: queue.consume(*range(n))


def publishing_to_ranked_consumers(n):
    queue = Queue().consume(*range(n), credit=1, priority=lambda holder: holder)
    return lambda: [queue.fill(1) for _ in range(n)]


def expiring(n):
    queue = Queue(dead_letter_exchange="").fill(n, ttl_ms=1)
    queue.time_ms = 2
    return queue.tick_until_idle


def overflowing_a_long_run(n):
    (queue := Queue(max_length_bytes=10 * n)).apply(enqueue([10] * n))
    return lambda: [queue.fill(1) for _ in range(n)]


def dropping_transient_messages(n):
    queue = Queue().fill(n // 2).fill(n // 2, persistent=False)
    return lambda: queue.apply(op.DropTransient())


def deduplicating(n):
    queue = Queue(deduplication=DeduplicationRule("h", n, 10_000))
    batches = [enqueue([1], keys=(1 + number // 2).to_bytes(16)) for number in range(n)]
    return lambda: [queue.apply(each) for each in batches]


def delaying(n):
    queue, random = Queue(), Random(1)
    batches = [enqueue([1], delays=pack_delays([random.randint(1, n)])) for _ in range(n)]
    return lambda: [queue.apply(each) for each in batches]


def taking_and_restoring_a_snapshot(n):
    machine = Queue().fill(n).consume(1, credit=n // 10).machine
    return lambda: machine.restore(machine.snapshot()[0])


# And each of these returns a job of one step.


def publishing_to_many_consumers(n):
    queue = Queue().consume(*range(n))
    return lambda: queue.fill(1)


def publishing_to_a_single_active_consumer(n):
    queue = Queue(single_active_consumer=True).consume(*range(n))
    return lambda: queue.fill(1)


def publishing_to_watchers(n):
    queue = Queue().consume(*range(n), credit=0)
    queue.apply(*[op.Credit(holder, 1, 0, at_once=True) for holder in range(n)])
    return lambda: queue.fill(1)


def reporting_figures_and_dependents(n):
    (queue := Queue().fill(n)).apply(*map(op.Get, range(n)))
    return lambda: (queue.machine.figures(), queue.machine.dependents())


def saving_deduplication_keys(n):
    queue = Queue(deduplication=DeduplicationRule("h", n, None))
    queue.apply(enqueue([1] * n, keys=b"".join([(1 + key).to_bytes(16) for key in range(n)])))
    return queue.machine.snapshot


def purging(n):
    queue = Queue().fill(n)
    return lambda: queue.apply(op.Purge())


LINEAR = [
    *(acknowledging_many_runs, acknowledging_parts_of_a_run, requeueing_and_redelivering, retrying),
    *(releasing_a_holder, abandoning_a_node, subscribing_to_a_single_active_queue),
    *(publishing_to_ranked_consumers, expiring, overflowing_a_long_run),
    *(dropping_transient_messages, deduplicating, delaying, taking_and_restoring_a_snapshot),
]
CONSTANT = [
    *(publishing_to_many_consumers, publishing_to_a_single_active_consumer, publishing_to_watchers),
    *(reporting_figures_and_dependents, saving_deduplication_keys, purging),
]


def lines_of(job):
    with counting_lines() as work:
        job()
    return work.lines


@pytest.mark.parametrize("prepare", LINEAR)
def test_ten_times_the_work_costs_about_ten_times_as_much(prepare):
    assert lines_of(prepare(3000)) < 14 * lines_of(prepare(300))


@pytest.mark.parametrize("prepare", CONSTANT)
def test_one_step_costs_the_same_in_a_larger_queue(prepare):
    assert lines_of(prepare(2000)) == lines_of(prepare(200))


def test_requeued_messages_stay_in_small_blocks_and_in_order():
    """Lines do not show the cost of moving the items of one long list."""
    queue = Queue(is_classic=True).fill(3000).consume(1)
    delivered = [each for _, each, *_ in ids_of(queue.notices)]
    queue.apply(op.Cancel(1))
    queue.settle_singly(Outcome.REQUEUE)()
    assert max(map(len, queue.machine.state.ready.returned.blocks)) <= 512
    assert [each for _, each, *_ in ids_of(queue.consume(2).notices)] == delivered * 2


@pytest.mark.parametrize(("version", "first_count"), [(1, 4500), (2, RUNS_PER_ENTRY)])
def test_an_entry_leaves_many_deliveries_to_the_next_and_drops_none(version, first_count):
    replicas = Replicas()
    replicas.version = version
    replicas.apply(op.Subscribe(1, 0, False), *[enqueue([1])] * 4500)
    limit = op.Configure(QueueRules(max_length=1), 0)
    counts = [len(replicas.apply(op.Credit(1, PLENTY, PLENTY), limit))]
    while replicas.machine.next_deadline_ms() == 0:
        replicas.restore_twin()
        counts.append(len(replicas.apply(op.Tick())))
    assert (counts[0], sum(counts)) == (first_count, 4500)


def test_waiting_consumers_make_room_for_a_batch_of_any_length():
    queue = Queue(max_length=1, overflow="reject-publish").consume(1).fill(2 * RUNS_PER_ENTRY)
    assert len(queue.notices) == 2 * RUNS_PER_ENTRY


@pytest.mark.parametrize("is_classic", [True, False])
def test_skipping_messages_gives_the_rest_of_the_same_order(is_classic):
    queue, random = Queue(is_classic=is_classic, max_priority=2), Random(1)
    for number in range(20):
        queue.apply(enqueue([1] * random.randint(1, 4), priority=number % 3))
    queue.consume(1, credit=20).apply(op.Release(1), enqueue([1, 1], priority=2))

    def order(skip):
        runs = queue.machine.state.ready.in_order(not is_classic, skip)
        return [run.first + offset for run in runs for offset in range(run.count)]

    whole = order(0)
    assert [order(skip) for skip in range(60)] == [whole[skip:] for skip in range(60)]
    queue.notices.clear()
    assert [each for _, each, *_ in ids_of(queue.consume(2).notices)] == whole


def test_an_entry_larger_than_the_cache_is_not_decoded_for_each_message():
    messages = [(b"", b"", b"%d" % number) for number in range(100)]
    messages.insert(50, (b"", b"", bytes(bodies.CACHE_BYTES)))
    entries = {1: messages[:2], 2: messages}
    reads, reader = [], QueueMessageReader(cache := BodyCache(), {})

    def read(index):
        reads.append(index)
        return [replace(enqueue([]), messages=pack_amqp091(entries[index]))]

    reader.messages(read, 1 << POSITION_BITS, 1)
    for position, message in enumerate(messages):
        assert reader.messages(read, 2 << POSITION_BITS | position, 1) == [message]
        assert cache.size_bytes < 100_000
    reader.messages(read, 1 << POSITION_BITS | 1, 1)
    assert reads == [1, 2, 2]
