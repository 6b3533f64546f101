"""Which of a stream's messages a filter expression selects, and which expressions are refused."""

import pytest

from broker.formats.address import address
from broker.formats.amqp10 import Described, Encoded, Symbol, described, ubyte, write
from broker.formats.amqp10_message import APPLICATION, DATA, HEADER, PROPERTIES, MessageParser
from broker.formats.properties import Properties, encode_properties
from broker.protocols.amqp10 import fields
from broker.protocols.amqp10.errors import ConditionError
from broker.protocols.amqp10.filters import (
    APPLICATION_FILTER,
    PROPERTIES_FILTER,
    SQL_FILTER,
    SourceFilters,
)

VALUES = {"colour": "red", "size": 7, "ratio": 0.5, "yes": True, "odd name": "5%", "raw": b"\x01"}
ENCODED = (
    described(HEADER, [True, ubyte(6)])
    + described(PROPERTIES, ["m1", None, None, "order.paid"])
    + described(APPLICATION, VALUES)
    + described(DATA, b"")
)
MESSAGE = address("", "log"), *MessageParser().parse(ENCODED, 0, len(ENCODED))


def selects(kind, value, message=MESSAGE, is_stream=True):
    wanted = {"filter": Encoded(write(Described(Symbol(kind), value)))}
    return SourceFilters(wanted, is_stream, lambda: 1000).selector(message)


@pytest.mark.parametrize(
    ("expression", "truth"),
    [
        ("colour = 'red' AND size <> 8", True),
        ("1 + size * 2 = 15 AND -size % 4 = -3 AND size / 2 = 3.5", True),
        ("FALSE AND FALSE OR yes", True),
        ("NOT size > 7 AND ratio < 1.0E0", True),
        ("h.priority = 6 AND p.message_id = 'm1' AND a.size = 7", True),
        ("colour IN ('blue', \"red\") AND size NOT IN (1, 2)", True),
        ("p.subject LIKE 'o%._a%d' AND [odd name] LIKE '_!%' ESCAPE '!'", True),
        ("missing IS NULL AND size IS NOT NULL AND raw = 0x01 AND UTC() = 1000", True),
        ("missing = 1 OR yes", True),
        ("colour LIKE 're%ed'", False),
        ("colour NOT LIKE '%'", False),
        ("yes = 1", False),
        ("missing = 1 AND FALSE", False),
        ("missing = 1", None),
        ("size / 0 = 1", None),
        ("colour + 1 = 1", None),
        ("missing IN (1)", None),
        ("size LIKE '7'", None),
    ],
)
def test_sql_has_three_truth_values(expression, truth):
    both = selects(SQL_FILTER, expression), selects(SQL_FILTER, f"NOT ({expression})")
    assert both == (truth is True, truth is False)


@pytest.mark.parametrize(
    ("kind", "wanted", "is_selected"),
    [
        (PROPERTIES_FILTER, {"subject": "&s:.paid", "message-id": "m1"}, True),
        (PROPERTIES_FILTER, {"subject": "&p:paid"}, False),
        (APPLICATION_FILTER, {"colour": None, "size": 7.0}, True),
        (APPLICATION_FILTER, {"missing": None}, False),
        (APPLICATION_FILTER, {"colour": "&&red"}, False),
    ],
)
def test_every_field_of_a_property_filter_must_match(kind, wanted, is_selected):
    assert selects(kind, wanted) == is_selected


def test_a_message_from_amqp_091_is_filtered_as_it_would_be_delivered():
    properties = encode_properties(Properties(headers={"colour": "red"}, app_id="shop"))
    message = address("", "log"), properties, b""
    assert selects(SQL_FILTER, "colour = 'red' AND p.group_id = 'shop'", message)


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        (SQL_FILTER, "a = ", "expected a literal"),
        (SQL_FILTER, "a = 1 and b = 2", "write keywords in capitals"),
        (SQL_FILTER, "a = 'open", "cannot be read"),
        (SQL_FILTER, "d.x = 1", "not supported"),
        (SQL_FILTER, "a = " + "9" * 30, "64 bits"),
        (SQL_FILTER, "a = '" + "x" * 4096 + "'", "4096 characters"),
        (SQL_FILTER, "(" * 150 + "1" + ")" * 150, "200 tokens"),
        (SQL_FILTER, "(" * 200, "expected a literal"),
        (SQL_FILTER, "a LIKE '%" + "_" * 129 + "%'", "128 characters"),
        (SQL_FILTER, " OR ".join(["a LIKE '%_b%'"] * 9), "more than 8 patterns"),
        (SQL_FILTER, 5, "not a string"),
        (PROPERTIES_FILTER, {"colour": "red"}, "no field 'colour'"),
        (APPLICATION_FILTER, dict.fromkeys("abcdefghijklmnopq", 1), "1 to 16 fields"),
        (APPLICATION_FILTER, {"a": "&x:"}, "must begin with"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_filter_is_refused_with_its_cause(kind, value, cause):
    with pytest.raises(ConditionError, match=cause):
        selects(kind, value)


def test_patterns_that_search_for_nothing_with_an_underscore_may_be_many():
    assert selects(SQL_FILTER, " AND ".join(["colour LIKE 'r_%' AND colour LIKE '%e%'"] * 20))


def test_a_binary_field_is_decoded_once_however_often_it_is_named(monkeypatch):
    decoded = []
    monkeypatch.setattr(fields, "to_text", lambda data: decoded.append(data) or data.decode())
    assert selects(SQL_FILTER, " AND ".join(["raw <> colour"] * 40))
    assert decoded == [VALUES["raw"]]


def test_a_queue_refuses_an_expression_instead_of_delivering_everything():
    with pytest.raises(ConditionError, match="only by streams"):
        selects(SQL_FILTER, "TRUE", is_stream=False)
