"""Unacknowledged ranges, against a plain set of tags."""

from random import Random

import pytest

from broker.core.unacked import DeliveryRange, UnackedDeliveries
from broker.model.errors import (
    InvalidRequestError,
)


def ids_by_tag(spans):
    return {s.first_tag + n: s.first_id + n for s in spans for n in range(s.count)}


@pytest.mark.parametrize("seed", range(20))
def test_spans_give_up_exactly_the_tags_that_are_settled(seed, monkeypatch):
    monkeypatch.setattr("broker.core.unacked.BLOCK_RANGES", 4)
    random, unacked, expected, next_tag = Random(seed), UnackedDeliveries(), {}, 1
    for _ in range(200):
        span = DeliveryRange(
            next_tag, random.randint(1, 6), random.getrandbits(40), None, True, None, 0
        )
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
        with pytest.raises(InvalidRequestError, match=f"unknown delivery tag {tag}"):
            unacked.take_through(tag)
        if random.random() < 0.2:  # A transaction is rolled back.
            expected |= ids_by_tag(taken)
            for span in taken:
                unacked.add(span)
        assert ids_by_tag(unacked) == expected
