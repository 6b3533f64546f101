"""Confirms and unacknowledged spans, against sets of tags."""

import struct
from random import Random
from types import SimpleNamespace

import pytest

from broker.amqp.errors import AmqpError
from broker.amqp.methods import BasicAck
from broker.session.confirms import Confirms
from broker.session.unacked import Span, Unacked


class ConfirmingClient:
    """Reads confirm frames as a strict client does."""

    def __init__(self):
        self.turn = SimpleNamespace(soon=lambda job: None)
        self.open, self.fates, self.frames = set(), {}, 0

    def write(self, data):
        for method, tag, multiple in struct.iter_unpack(">9xHQ?x", data):
            assert tag in self.open
            tags = {each for each in self.open if each == tag or (multiple and each < tag)}
            self.open -= tags
            self.fates |= dict.fromkeys(tags, method == BasicAck.METHOD_ID)
            self.frames += 1


@pytest.mark.parametrize("seed", range(20))
def test_each_publish_gets_its_own_verdict_once_in_whatever_order_queues_answer(seed):
    random, client = Random(seed), ConfirmingClient()
    confirms, tickets, expected = Confirms(client, 1), [], {}
    for _ in range(300):
        if not tickets or random.random() < 0.45:
            tickets.append(ticket := confirms.issue(random.randint(1, 4)))
            client.open.update(range(ticket.first, ticket.first + ticket.count))
        elif random.random() < 0.7:
            ticket = tickets.pop(random.randrange(len(tickets)))
            accepted = random.choice((ticket.count, random.randint(0, ticket.count)))
            confirms.resolve(ticket, accepted)
            expected |= {ticket.first + n: n < accepted for n in range(ticket.count)}
        else:
            confirms.flush()
            assert client.fates == expected


def test_publishes_that_succeed_in_order_share_one_frame():
    client = ConfirmingClient()
    confirms, client.open = Confirms(client, 1), set(range(1, 301))
    for _ in range(3):
        confirms.resolve(confirms.issue(100), 100)
    confirms.flush()
    assert (client.frames, client.open) == (1, set())


def ids_by_tag(spans):
    return {s.first_tag + n: s.first_id + n for s in spans for n in range(s.count)}


@pytest.mark.parametrize("seed", range(20))
def test_spans_give_up_exactly_the_tags_that_are_settled(seed):
    random, unacked, expected, next_tag = Random(seed), Unacked(), {}, 1
    for _ in range(200):
        span = Span(next_tag, random.randint(1, 6), random.getrandbits(40), None, True, None, 0)
        next_tag += span.count
        expected |= ids_by_tag([span])
        unacked.add(span)
        tag, taken = random.choice(sorted(expected)), []
        if random.random() < 0.1:
            taken, tags = unacked.take_through(tag), [each for each in expected if each <= tag]
        else:
            tags = [tag, tag + 1] if tag + 1 in expected else [tag]
            unacked.take_range(tag, len(tags), taken)
        assert ids_by_tag(taken) == {each: expected.pop(each) for each in tags}
        with pytest.raises(AmqpError, match=f"unknown delivery tag {tag}"):
            unacked.take_through(tag)
        if random.random() < 0.2:  # A transaction is rolled back.
            expected |= ids_by_tag(taken)
            for span in taken:
                unacked.add(span)
        assert ids_by_tag(unacked.spans) == expected
