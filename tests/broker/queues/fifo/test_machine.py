"""The queue machine does what the model does, and so does a twin that is often restored."""

from random import Random

import pytest
from msgspec.structs import replace

from broker.queues.fifo import operations as op
from broker.queues.fifo.bodies import BodyCache
from broker.queues.fifo.deduplication import NO_KEY
from broker.queues.fifo.delay_index import DelayIndex
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.rules import DeduplicationRule, QueueRules, RetryRule
from broker.queues.fifo.runs import POSITION_BITS, MessageRun, entry_of, pack_delays, pack_sizes
from tests.broker.queues.fifo.model import Letter, Model


class Replicas:
    """Two machines that apply the same entries. It is their context, too."""

    node, version = "ann", 2

    def __init__(self):
        self.machine, self.twin = QueueMachine(BodyCache()), QueueMachine(BodyCache())
        self.index = self.time_ms = 0

    def tell(self, node, news):
        self._notices.append(news)

    def apply(self, *operations):
        """One entry. Returns its results and news."""
        self.index += 1
        outputs = []
        for machine in (self.machine, self.twin):
            self._notices = []
            for operation in operations:
                if (result := machine.apply(self, operation)) is not None:
                    self._notices.append(result)
            machine.finish_entry(self)
            outputs.append(self._notices)
        assert outputs[0] == outputs[1]
        assert self.machine.snapshot() == self.twin.snapshot()
        return outputs[0]

    def restore_twin(self):
        self.twin = QueueMachine(BodyCache())
        self.twin.restore(self.machine.snapshot()[0])


def enqueue(sizes, priority=None, ttl_ms=None, persistent=True, **more):
    packed = pack_sizes(sizes)
    return op.Enqueue(1, memoryview(b""), packed, 0, persistent, priority, ttl_ms, **more)


def ids_of(notices):
    deliveries = [notice for notice in notices if isinstance(notice, op.Delivery)]
    return [
        (each.holder, each.first + offset, each.returns, each.failures)
        for each in deliveries
        for offset in range(each.count)
    ]


def with_random_policy(rules, random):
    def maybe(value):
        return value if random.random() < 0.4 else None

    return replace(
        rules,
        message_ttl_ms=maybe(random.randint(0, 60)),
        max_length=maybe(random.randint(0, 12)),
        max_length_bytes=maybe(random.randint(0, 60)),
        overflow=random.choice(("drop-head", "reject-publish", "reject-publish-dlx")),
        delivery_limit=maybe(random.randint(0, 2)),
        dead_letter_exchange=random.choice((None, "", "dlx")),
        dead_letter_at_least_once=random.random() < 0.3,
        retry=maybe(RetryRule(random.choice(("all", "failed", "returned")), 10, 25)),
    )


class Comparison:
    def __init__(self, random):
        self.random, self.replicas = random, Replicas()
        deduplication = DeduplicationRule("h", random.randint(1, 8), random.choice((None, 30)))
        rules = QueueRules(
            is_classic=random.random() < 0.5,
            max_priority=random.choice((0, 3)),
            deduplication=random.choice((None, deduplication)),
        )
        self.model = Model(rules)
        self.apply(op.Configure(rules, 0), op.Subscribe(0, 0, False))

    def apply(self, *operations):
        model, machine = self.model, self.replicas.machine
        notices = self.replicas.apply(*operations)
        model.finish_entry()
        assert ids_of(notices) == model.delivered
        model.delivered.clear()
        figures = machine.figures()
        assert figures["messages_ready"] == len(model.ready)
        assert figures["message_bytes_ready"] == sum(letter.size for letter in model.ready)
        assert figures["messages_unacknowledged"] == len(model.held)
        assert figures["messages_delayed"] == len(model.retrying)
        assert figures["messages_dlx"] == len(model.dead)
        waiting = model.ready + model.retrying + [letter for _, letter in model.held.values()]
        sizes = [each.size for each in waiting if each.persistent or not model.rules.is_classic]
        assert figures["messages_persistent"] == len(sizes)
        assert figures["message_bytes_persistent"] == sum(sizes)
        assert self.replicas.twin.figures() == figures
        others = [letter for _, letter in model.held.values()] + [d for d, _ in model.dead]
        live = {entry_of(letter.id) for letter in model.ready + model.retrying + others}
        assert set(machine.snapshot()[1]) == live
        return notices

    def publish(self):
        random, model = self.random, self.model
        first = (self.replicas.index + 1) << POSITION_BITS
        priority, ttl_ms = random.choice((None, 1, 9)), random.choice((None, None, 0, 20))
        lane = model.rules.lane_of(priority)
        keys = [None, *(bytes([number]) * 16 for number in range(1, 12))]
        alike = lane, model.now_ms, ttl_ms
        persistent = random.random() < 0.6
        letters = [
            Letter(first + n, random.randint(0, 9), *alike, random.choice(keys), persistent)
            for n in range(random.randint(1, 6))
        ]
        accepted = model.enqueue(letters)
        packed = b"".join(letter.key or NO_KEY for letter in letters)
        notices = self.apply(
            enqueue([each.size for each in letters], priority, ttl_ms, persistent, keys=packed)
        )
        refusals = [notice for notice in notices if isinstance(notice, op.Overflowed)]
        assert refusals == [op.Overflowed(accepted)] * (accepted < len(letters))

    def get(self):
        self.model.get(holder := self.replicas.index)
        self.apply(op.Get(holder))

    def grant(self):
        self.model.credit += (count := self.random.randint(1, 5))
        self.apply(op.Credit(0, count, 1000))

    def settle(self):
        held, operations = self.model.held, []
        for message_id in self.random.sample(sorted(held), min(len(held), 3)):
            outcome = self.random.choice(list(op.Outcome))
            operations.append(op.Settle(held[message_id][0], outcome, [(message_id, 1)]))
            self.model.settle(message_id, outcome)
        self.apply(*operations)

    def reconnect(self):
        has_failed = self.random.random() < 0.5
        for message_id in sorted(i for i, (holder, _) in self.model.held.items() if not holder):
            self.model.settle(message_id, op.Outcome.REQUEUE if has_failed else op.Outcome.RETURN)
        self.model.credit = 0
        self.apply(op.Release(0, has_failed), op.Subscribe(0, 0, False))

    def forward(self):
        expected, self.model.dead = self.model.dead, []
        holder = self.replicas.index
        [taken, *_] = notices = self.replicas.apply(op.TakeDeadLetters(holder))
        self.model.finish_entry()
        assert ids_of(notices) == self.model.delivered
        self.model.delivered.clear()
        found = [(d.first + n, d.death) for d in taken.deliveries for n in range(d.count)]
        assert sorted(found) == sorted((letter.id, death) for letter, death in expected)
        ranges = [(delivery.first, delivery.count) for delivery in taken.deliveries]
        self.apply(op.Settle(holder, op.Outcome.DONE, ranges))

    def configure(self):
        self.model.rules = with_random_policy(self.model.rules, self.random)
        self.apply(op.Configure(self.model.rules, self.replicas.index))

    def wait(self):
        self.model.now_ms = self.replicas.time_ms = self.model.now_ms + self.random.randint(1, 20)


@pytest.mark.parametrize("seed", range(60))
def test_the_machine_agrees_with_the_model_across_restores(seed):
    random = Random(seed)
    both = Comparison(random)
    steps = [both.publish, both.settle] * 3 + [both.get, both.grant, both.wait] * 2
    steps += [both.reconnect, both.forward, both.configure, both.replicas.restore_twin]
    for _ in range(200):
        random.choice(steps)()


def test_competing_consumers_are_served_alike_after_a_restore():
    random, replicas = Random(1), Replicas()
    replicas.apply(*[op.Subscribe(holder, holder // 3, False) for holder in range(5)])
    delivered = []
    for _ in range(300):
        credit = op.Credit(random.randrange(5), random.randint(1, 3), 100, random.random() < 0.2)
        delivered += ids_of(replicas.apply(random.choice((credit, enqueue([1] * 2)))))
        if random.random() < 0.2:
            replicas.restore_twin()
    assert {holder for holder, *_ in delivered} == set(range(5))
    assert [message_id for _, message_id, *_ in delivered] == sorted({d[1] for d in delivered})


def test_rules_from_an_older_view_of_the_policies_are_ignored():
    replicas = Replicas()
    replicas.apply(
        op.Configure(QueueRules(max_length=9), 7), op.Configure(QueueRules(max_length=1), 6)
    )
    assert replicas.machine.state.rules.max_length == 9


def test_a_transient_message_that_a_restart_dropped_may_be_sent_again():
    replicas, rules = (
        Replicas(),
        QueueRules(is_classic=True, deduplication=DeduplicationRule("h", 9, None)),
    )
    both = enqueue([1], keys=b"p" * 16), enqueue([10], persistent=False, keys=b"t" * 16)
    replicas.apply(op.Configure(rules, 0), *both)
    replicas.apply(op.DropTransient())
    replicas.apply(*both)
    assert replicas.machine.figures()["message_bytes"] == 11


def test_the_delay_index_releases_everything_in_order_of_time_and_costs_24_bytes_a_message():
    random, delay_index, expected = Random(2), DelayIndex(), []
    for entry in range(1, 101):
        delays_ms = [random.randint(1, 500) for _ in range(100)]
        first = entry << POSITION_BITS
        delay_index.add(
            MessageRun(first, pack_sizes([7] * 100), 0, entry, None, True, 0), delays_ms
        )
        expected += [(entry + delay_ms, first + n) for n, delay_ms in enumerate(delays_ms)]
    assert sum(map(len, delay_index.blocks)) == 24 * 10_000
    assert delay_index.entries() == set(range(1, 101))

    released = []
    while (now_ms := delay_index.next_due_ms) is not None:
        runs = delay_index.take_due(now_ms)
        released += [(now_ms, run.first + n) for run in runs for n in range(run.count)]
    assert (released, delay_index.count) == (sorted(expected), 0)


def test_parked_letters_pin_their_entries_fill_their_queue_and_survive_a_restore():
    replicas, first = Replicas(), 2 << POSITION_BITS
    rules = QueueRules(max_length=4, overflow="reject-publish", dead_letter_exchange="")
    replicas.apply(op.Configure(replace(rules, dead_letter_at_least_once=True), 0))
    replicas.apply(enqueue([5] * 3, ttl_ms=0))
    replicas.time_ms = 1
    replicas.apply(op.Tick())
    assert b"parking" not in replicas.machine.snapshot()[0], "version 1 has no such field"
    parked = [(first, [7, 8], (9,)), (first + 1, [7], ()), (first + 2, [7], ())]
    replicas.apply(
        op.TakeDeadLetters(1),
        op.AddToForwardingBacklogs(1, parked),
        op.AddToForwardingBacklogs(1, parked),
    )
    replicas.restore_twin()
    assert (replicas.machine.figures()["messages_dlx"], [*replicas.twin.dependents()]) == (4, [])
    assert replicas.apply(enqueue([1])) == [op.Overflowed(0)]

    replicas.apply(
        op.MoveFromForwardingBacklog(7, 1, [(first, []), (first + 2, [8])])
    )  # The first is before `start`.
    lines = {name: [*line.read(0, 9)] for name, line in replicas.twin.forwarding.by_target.items()}
    assert {
        name: [(each.id - first, each.confirmed_by) for each in lines[name]] for name in lines
    } == {
        7: [(0, (9,)), (1, ())],
        8: [(0, (9,)), (2, ())],
    }
    assert set(replicas.machine.snapshot()[1]) == {2}
    replicas.apply(op.Purge())
    assert (replicas.machine.figures()["messages_dlx"], [*replicas.twin.snapshot()[1]]) == (0, [])


def test_a_burst_of_due_messages_stays_packed_until_the_leader_can_take_it():
    replicas = Replicas()
    replicas.apply(enqueue([1] * 10_000, delays=pack_delays([50] * 10_000)))
    replicas.restore_twin()
    assert replicas.machine.next_deadline_ms() == 50

    replicas.time_ms = 50
    replicas.apply(op.Tick())
    figures = replicas.machine.figures()
    assert (figures["messages_dlx"], figures["messages_delayed"]) == (2048, 7952)
    assert replicas.machine.next_deadline_ms() is None
