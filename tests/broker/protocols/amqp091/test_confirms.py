"""Confirm frames, against a plain set of tags."""

import struct
from random import Random
from types import SimpleNamespace

import pytest

from broker.core.guard import unguarded
from broker.protocols.amqp091.confirms import ConfirmTracker
from broker.protocols.amqp091.methods import BasicAck


class ConfirmingClient:
    """Reads confirm frames as a strict client does."""

    def __init__(self):
        self.scheduler = SimpleNamespace(soon=lambda job: None)
        self.open, self.fates, self.frames = set(), {}, 0

    def write(self, data):
        for method, tag, multiple in struct.iter_unpack(">9xHQ?x", data):
            assert tag in self.open
            tags = {each for each in self.open if each == tag or (multiple and each < tag)}
            self.open -= tags
            self.fates |= dict.fromkeys(tags, method == BasicAck.METHOD_ID)
            self.frames += 1


@pytest.mark.parametrize("seed", range(20))
def test_each_publish_gets_its_own_answer_once_in_whatever_order_queues_answer(seed):
    random, client = Random(seed), ConfirmingClient()
    confirms, waiting, expected, next_tag = ConfirmTracker(client, 1, unguarded), [], {}, 1
    for _ in range(300):
        if not waiting or random.random() < 0.45:
            tags = range(next_tag, next_tag := next_tag + random.randint(1, 4))
            waiting.append((tags, confirms.expect(len(tags))))
            client.open.update(tags)
        elif random.random() < 0.7:
            tags, answer = waiting.pop(random.randrange(len(waiting)))
            answer(accepted := random.choice((len(tags), random.randint(0, len(tags)))))
            expected |= {tag: n < accepted for n, tag in enumerate(tags)}
        else:
            confirms.flush()
            assert client.fates == expected


def test_publishes_that_succeed_in_order_share_one_frame():
    client = ConfirmingClient()
    confirms, client.open = ConfirmTracker(client, 1, unguarded), set(range(1, 301))
    for _ in range(3):
        confirms.expect(100)(100)
    confirms.flush()
    assert (client.frames, client.open) == (1, set())


def test_a_queue_that_refuses_everything_costs_one_frame():
    client = ConfirmingClient()
    confirms, client.open = ConfirmTracker(client, 1, unguarded), set(range(1, 3003))
    answers = [confirms.expect(count) for count in (1000, 1, 2000, 1)]
    answers[1](1)
    confirms.flush()
    answers[0](0), answers[2](0)
    confirms.flush()
    assert (client.frames, client.open) == (2, {3002})
    assert [tag for tag, is_ack in client.fates.items() if is_ack] == [1001]
