"""What routing one message costs in the worst cases, counted in lines."""

import math
from random import Random

from xxhash import xxh3_64_intdigest

from broker.formats.properties import NO_PROPERTIES, Properties, encode_properties
from broker.formats.tables import decode_table, encode_table
from broker.routing import matcher_for
from tests.work import counting_lines


def lines_to_match(matcher, keys, properties=NO_PROPERTIES):
    with counting_lines() as work:
        matcher.match(keys, properties)
    return work.lines


def test_a_long_key_does_not_multiply_the_cost_of_wildcards():
    random, matcher = Random(1), matcher_for("topic")
    for number in range(200):
        matcher.add(".".join(random.choices("a*#", k=10)) + ".z", {}, number)
    short, long = (lines_to_match(matcher, [".".join("a" * words)]) for words in (12, 120))
    assert long < 1.1 * short


def test_topic_bindings_that_do_not_match_cost_nothing():
    def lines(count):
        matcher = matcher_for("topic")
        for number in range(count):
            for pattern in ("#.k{}.#", "a.k{}.*", "k{}.#"):
                matcher.add(pattern.format(number), {}, number)
        return lines_to_match(matcher, ["a.k7.b"])

    assert lines(1000) == lines(100)


def test_a_chain_of_headers_exchanges_reads_the_headers_once():
    properties = encode_properties(Properties(headers={f"h{n}": n for n in range(1000)}))
    first, second = matcher_for("headers"), matcher_for("headers")
    second.add("", {"h1": 1}, "q")
    assert lines_to_match(first, [""], properties) > 1000
    assert lines_to_match(second, [""], properties) < 50


def test_a_large_ring_gives_each_key_to_the_best_score_in_a_line_for_each_queue():
    weights, matcher = (
        {f"q{n}": 10 ** (n % 3) for n in range(300)},
        matcher_for("x-consistent-hash"),
    )
    for name, weight in weights.items():
        matcher.add(str(weight), {}, name)

    def owner(key):
        slot = (xxh3_64_intdigest(key.encode()) % 65536).to_bytes(2)
        draws = {name: xxh3_64_intdigest(repr(name).encode() + slot) >> 12 for name in weights}
        return max(weights, key=lambda name: math.log((draws[name] + 0.5) / 2**52) / weights[name])

    for key in map(str, range(100)):
        assert matcher.match([key], NO_PROPERTIES) == [owner(key)]
    assert lines_to_match(matcher, ["new"]) < 1.5 * len(weights)


def test_each_value_of_a_table_is_read_in_a_few_lines():
    encoded = encode_table({"values": [None, True, "a", 1] * 250})
    with counting_lines() as work:
        decode_table(encoded)
    assert work.lines < 12 * 1000
