"""Direct, fanout, topic and headers exchanges against naive models, as bindings come and go."""

import gc
import random

import pytest

from broker.formats.properties import Properties, encode_properties
from broker.formats.tables import canonical
from broker.model.errors import (
    InvalidRequestError,
)
from broker.routing import matcher_for
from tests.work import counting_lines


def words(key):
    return key.split(".") if key else []


def topic_fits(pattern, key):
    if not pattern:
        return not key
    if pattern[0] == "#":
        return any(topic_fits(pattern[1:], key[i:]) for i in range(len(key) + 1))
    return bool(key) and pattern[0] in ("*", key[0]) and topic_fits(pattern[1:], key[1:])


def headers_fit(arguments, headers):
    mode = arguments.get("x-match", "all")
    results = [
        name in headers and (value is None or repr(value) == repr(headers[name]))
        for name, value in arguments.items()
        if name != "x-match" and ("with-x" in mode or not name.startswith("x-"))
    ]
    return all(results) if mode.startswith("all") else any(results)


MODELS = {
    "direct": lambda key, arguments, keys, headers: key in keys,
    "fanout": lambda key, arguments, keys, headers: True,
    "topic": lambda key, arguments, keys, headers: any(
        topic_fits(words(key), words(k)) for k in keys
    ),
    "headers": lambda key, arguments, keys, headers: headers_fit(arguments, headers),
}


def random_key(rng):
    return ".".join(rng.choices(["a", "a", "b", "", "*", "#"], k=rng.randrange(5)))


def random_headers(rng):
    names = rng.sample(["a", "b", "x-c"], rng.randrange(4))
    return {name: rng.choice([1, True, "1", None, [1], {"k": 1}]) for name in names}


def random_binding(rng):
    mode = rng.choice([None, "all", "any", "all-with-x", "any-with-x"])
    arguments = random_headers(rng) | ({"x-match": mode} if mode else {})
    return random_key(rng), arguments, rng.randrange(12)


def with_headers(headers):
    return encode_properties(Properties(headers=headers))


@pytest.mark.parametrize("kind", MODELS)
def test_a_matcher_agrees_with_its_model(kind):
    rng, matcher, bindings = random.Random(kind), matcher_for(kind), {}
    assert matcher.reads_properties == (kind == "headers")
    for _ in range(3000):
        if rng.randrange(30) < len(bindings):
            key, arguments, destination = bindings.pop(rng.choice(list(bindings)))
            matcher.remove(key, dict(reversed(arguments.items())), destination)
        else:
            key, arguments, destination = binding = random_binding(rng)
            if bindings.setdefault((key, canonical(arguments), destination), binding) is binding:
                matcher_for(kind).validate_binding(key, arguments)
                matcher.add(*binding)
        keys, headers = [random_key(rng) for _ in range(rng.randint(1, 2))], random_headers(rng)
        expected = {d for k, a, d in bindings.values() if MODELS[kind](k, a, keys, headers)}
        found = matcher.match(keys, with_headers(headers))
        assert found == sorted(expected)
        found.append("the caller's to change")


def reachable_objects(root):
    seen, waiting = set(), [root]
    while waiting:
        if id(item := waiting.pop()) not in seen and not isinstance(item, type | str | int):
            seen.add(id(item))
            waiting += gc.get_referents(item)
    return len(seen)


@pytest.mark.parametrize("kind", MODELS)
def test_removed_bindings_leave_nothing_behind(kind):
    matcher = matcher_for(kind)
    bindings = [(f"a.{i}.#", {f"h{i}": float("nan")}, i) for i in range(50)]
    for change in (matcher.add, matcher.remove):
        for binding in bindings:
            change(*binding)
    assert reachable_objects(matcher) == reachable_objects(matcher_for(kind))


def test_patterns_that_make_backtracking_explode_are_answered():
    matcher = matcher_for("topic")
    matcher.add("#." * 100 + "z", {}, "hashes")
    matcher.add("#.a." * 14 + "#.z", {}, "alternating")
    assert matcher.match(["a." * 100 + "y"], b"\0\0") == []
    assert matcher.match(["a." * 28 + "z"], b"\0\0") == ["alternating", "hashes"]


@pytest.mark.parametrize(("bound", "sent"), [(1, 1.0), ("é", "é".encode())])
def test_header_values_are_compared_across_field_types(bound, sent):
    matcher = matcher_for("headers")
    matcher.add("", {"k": bound}, "q")
    assert matcher.match([""], with_headers({"k": sent})) == ["q"]


@pytest.mark.parametrize("shared", ["a-type", "z-type"])
def test_a_condition_that_all_bindings_share_does_not_make_a_message_cost_them_all(shared):
    def lines_to_route(bindings):
        matcher = matcher_for("headers")
        for tenant in range(bindings):
            matcher.add("", dict(sorted({shared: "order", "tenant": tenant}.items())), tenant)
        properties = with_headers({shared: "order", "tenant": 7})
        matcher.match([""], with_headers({}))  # The last message's headers are remembered.
        with counting_lines() as work:
            found = matcher.match([""], properties)
        assert found == [7]
        return work.lines

    assert lines_to_route(4000) == lines_to_route(400)


def test_malformed_headers_count_as_none():
    matcher = matcher_for("headers")
    matcher.add("", {}, "everything")
    matcher.add("", {"k": None}, "some")
    assert matcher.match([""], b"\x20\0\0\0\0\x03\x01k?") == ["everything"]


@pytest.mark.parametrize(("mode", "fault"), [("most", "value"), (1, "type"), (None, "type")])
def test_an_unknown_x_match_is_refused(mode, fault):
    with pytest.raises(InvalidRequestError, match=f"Invalid x-match field {fault}"):
        matcher_for("headers").validate_binding("", {"x-match": mode})


def test_an_unknown_exchange_type_is_refused():
    with pytest.raises(InvalidRequestError, match="unknown exchange type 'tropic'"):
        matcher_for("tropic")


def test_a_type_that_only_rabbitmq_has_is_not_taken_for_a_typing_mistake():
    with pytest.raises(InvalidRequestError, match=r"'x-local-random': Leveret lacks .* topic"):
        matcher_for("x-local-random")
