"""The AMQP comparison sends what it means to, and notices a changed value or type."""

from random import Random

import pika.data
import pytest

from chaos.clusters.processes import process_cluster
from chaos.compare import amqp, listed
from chaos.compare.amqp.fields import INTEGERS, OTHER_VALUES, Typed, encode_table, flatten_table
from chaos.compare.cases import Answer, Target, differences


@pytest.mark.parametrize("typed", INTEGERS + OTHER_VALUES, ids=repr)
def test_each_value_is_sent_with_its_own_wire_type(typed):
    encoded = encode_table({"a": typed, "after": "it"})
    assert pika.data.decode_table(encoded, 0)[0]["after"] == "it"
    assert dict(flatten_table(encoded[4:]))["a"].letter == typed.letter


def test_a_nested_value_of_another_type_is_a_difference():
    def answer(count):
        table = encode_table({"x-death": [{"count": count, "queue": "q"}]})
        return Answer("get", "", dict(flatten_table(table[4:])))

    [found] = differences(answer(Typed("I", 1)), answer(Typed("l", 1)))
    assert found.aspect == "x-death.0.count"


def test_a_case_gives_the_same_answers_when_it_is_run_again():
    """Otherwise it leaves something behind, or depends on timing."""
    assert listed.read_rows(listed.PAGE.read_text(), amqp.SUITE.heading)
    random = Random(1)
    with process_cluster(1) as cluster:
        target = Target(cluster.nodes[0].host)
        for case in [amqp.SUITE.drawn(random) for _ in range(12)]:
            assert list(case(target)) == list(case(target)) != []
