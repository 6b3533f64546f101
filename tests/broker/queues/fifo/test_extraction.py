"""Taking messages out of the middle of a queue, compared with doing so in a list."""

from random import Random

import pytest

from broker.queues.fifo.backlog import Backlog
from broker.queues.fifo.extraction import extract, restore
from broker.queues.fifo.runs import MessageRun, pack_sizes


def messages(runs):
    return [pair for run in runs for pair in enumerate(run.each_size(), run.first)]


def random_backlog(random):
    ready, first = Backlog(), 0
    for _ in range(random.randrange(1, 25)):
        first += random.randrange(3)
        sizes = [random.randrange(99) for _ in range(random.choice((1, 1, 4, 300)))]
        run = MessageRun(first, pack_sizes(sizes), 0, 0, None, random.random() < 0.5, first % 2)
        first += run.count
        if random.random() < 0.3:
            run.returns = 1
            ready.give_back(run, in_original_order=True)
        else:
            ready.push(run)
    return ready, first


@pytest.mark.parametrize("seed", range(60))
def test_extracted_messages_leave_and_return_without_disturbing_the_others(seed):
    random = Random(seed)
    ready, end = random_backlog(random)
    for _ in range(5):
        before, priority = messages(ready.in_order(True, 0)), random.choice((None, 0, 1))
        counts = ready.count, ready.body_bytes, ready.transient_count
        lanes = [run for lane in ready.lanes if lane.priority == priority for run in lane.runs()]
        present = messages(ready.returned if priority is None else lanes)
        bounds = sorted(random.sample(range(end + 9), 2 * random.randint(1, 4)))
        spans = [(low, high - low) for low, high in zip(bounds[::2], bounds[1::2], strict=True)]
        random.shuffle(spans)
        for lane in ready.lanes:
            between = [each for each in messages(lane.runs()) if bounds[0] <= each[0] < bounds[1]]
            assert messages(lane.runs_between(*bounds[:2])) == between

        found = extract(ready, priority, spans)
        for (first, count), runs in zip(spans, found, strict=True):
            assert sorted(messages(runs)) == sorted(m for m in present if 0 <= m[0] - first < count)
        taken = [run for runs in found for run in runs]
        gone = set(messages(taken))
        assert messages(ready.in_order(True, 0)) == [each for each in before if each not in gone]
        assert ready.count == len(before) - len(gone)

        restore(ready, taken, in_original_order=True)
        assert messages(ready.in_order(True, 0)) == before
        assert (ready.count, ready.body_bytes, ready.transient_count) == counts
