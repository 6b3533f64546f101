from collections import Counter

import pytest

from broker.formats.properties import Properties, encode_properties
from broker.model.errors import (
    InvalidRequestError,
)
from broker.routing import matcher_for

KIND = "x-consistent-hash"


def bound(*bindings, arguments=None):
    matcher = matcher_for(KIND, arguments)
    for queue, weight in bindings:
        matcher_for(KIND).validate_binding(str(weight), {})
        matcher.add(str(weight), {}, queue)
    return matcher


def owners(matcher, count=3000):
    return "".join("".join(matcher.match([f"key-{i}"], b"\0\0")) for i in range(count))


def test_queues_share_the_keys_by_weight():
    shares = Counter(owners(bound(("a", 1), ("b", 2), ("c", 3))))
    assert shares == pytest.approx({"a": 500, "b": 1000, "c": 1500}, rel=0.12)
    assert owners(bound()) == ""
    assert set(owners(bound(("a", 1), ("b", "9" * 255)))) == {"b"}


def test_the_order_of_binding_does_not_matter():
    bindings = [("a", 1), ("b", 2), ("a", 3), ("c", 2)]
    assert owners(bound(*bindings)) == owners(bound(*reversed(bindings)))


def test_keys_keep_their_queues_across_processes_and_releases():
    assert owners(bound(("a", 1), ("b", 1), ("c", 2)), 24) == "abcbaccababcccbcbbbbacba"


def test_a_new_queue_only_takes_keys_and_gives_them_back_when_unbound():
    matcher = bound(("a", 1), ("b", 1))
    before = owners(matcher)
    matcher.add("1", {}, "c")
    assert {new for old, new in zip(before, owners(matcher), strict=True) if new != old} == {"c"}
    matcher.remove("1", {}, "c")
    assert owners(matcher) == before


@pytest.mark.parametrize(
    ("arguments", "properties"),
    [
        ({"hash-header": "h"}, lambda i: Properties(headers={"h": i})),
        ({"hash-property": "message_id"}, lambda i: Properties(message_id=str(i))),
        ({"hash-property": "correlation_id"}, lambda i: Properties(correlation_id=str(i))),
        ({"hash-property": "timestamp"}, lambda i: Properties(timestamp=i)),
    ],
)
def test_a_header_or_property_may_stand_in_for_the_key(arguments, properties):
    matcher = bound(("a", 1), ("b", 1), arguments=arguments)
    wires = [encode_properties(properties(i)) for i in range(40)]
    answers = [matcher.match(["one"], wire) for wire in wires]
    assert matcher.reads_properties and ["a"] in answers and ["b"] in answers
    assert answers == [matcher.match(["other"], wire) for wire in wires]
    assert owners(matcher, 40) in ("a" * 40, "b" * 40)
    assert matcher.match([""], b"malformed") == matcher.match([""], b"\0\0")


@pytest.mark.parametrize("key", ["", "0", "-1", "1.5", " 1", "1_0", "²"])
def test_a_weight_is_a_positive_integer(key):
    with pytest.raises(InvalidRequestError, match="The binding key must be"):
        matcher_for(KIND).validate_binding(key, {})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"hash-header": "h", "hash-property": "message_id"}, "mutually exclusive"),
        ({"hash-property": "app_id"}, "Unsupported property: app_id"),
        ({"hash-header": 1}, "must be a string"),
    ],
)
def test_bad_exchange_arguments_are_refused(arguments, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        matcher_for(KIND, arguments)
