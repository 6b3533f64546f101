import json
import random
from decimal import Decimal

import pika.data
import pytest
from hypothesis import given

from broker.formats.tables import (
    Timestamp,
    canonical,
    decode_table,
    encode_table,
    from_json,
    to_json,
)
from broker.model.errors import (
    InvalidRequestError,
    MalformedDataError,
)
from tests.broker.protocols.amqp091.support import damaged, portable_tables, sized, tables

TYPES = {
    b"t\x02": True,
    b"b\x80": -128,
    b"B\xff": 255,
    b"s\x80\x00": -32768,
    b"u\xff\xff": 65535,
    b"I\x80\0\0\0": -(2**31),
    b"i\xff\xff\xff\xff": 2**32 - 1,
    b"l" + b"\xff" * 8: -1,
    b"L" + b"\xff" * 8: -1,
    b"f\x3f\xc0\0\0": 1.5,
    b"d\x3f\xf8" + bytes(6): 1.5,
    b"D\x02\0\0\x7a\xb7": Decimal("314.15"),
    b"S" + sized(b"a\xff"): "a\udcff",
    b"x" + sized(b"\xce"): b"\xce",
    b"T" + bytes(7) + b"\x07": Timestamp(7),
    b"V": None,
    b"A" + sized(b"t\0V"): [False, None],
    b"F" + sized(b"\x01ku\0\x07"): {"k": 7},
}


@pytest.mark.parametrize(("wire", "value"), TYPES.items())
def test_each_type_letter_is_read_as_rabbitmq_reads_it(wire, value):
    found = decode_table(b"\x01k" + wire)["k"]
    assert (found, type(found)) == (value, type(value))
    with pytest.raises(MalformedDataError, match="cut short"):
        decode_table(b"\x01k" + wire[:-1])


@given(tables)
def test_tables_round_trip_and_can_be_shown_as_json(table):
    wire = encode_table(table)
    assert decode_table(wire) == decode_table(canonical(table)) == table
    assert encode_table(decode_table(wire)) == wire
    shown = to_json(table)
    assert json.loads(json.dumps(shown, allow_nan=False, ensure_ascii=False).encode()) == shown


@given(portable_tables)
def test_pika_and_json_agree_with_the_codec(table):
    pieces = []
    pika.data.encode_table(pieces, table)
    assert decode_table(b"".join(pieces)[4:]) == table
    assert pika.data.decode_table(sized(encode_table(table)), 0)[0] == table
    assert from_json(to_json(table)) == table


def test_canonical_ignores_width_and_order_but_not_type():
    one = decode_table(b"\x01ab\x01\x01nF" + sized(b"\x01xV\x01yV"))
    other = decode_table(b"\x01nF" + sized(b"\x01yV\x01xV") + b"\x01aI\0\0\0\x01")
    assert canonical(one) == canonical(other)
    assert len({canonical({"a": value}) for value in (1, True, "1", 1.0, Timestamp(1))}) == 5


def test_the_first_of_two_equal_keys_counts():
    assert decode_table(b"\x01kb\x01\x01kb\x02") == {"k": 1}


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"k": inner}])
def test_nesting_stops_at_64_in_both_directions(wrap):
    value = None
    for _ in range(63):
        value = wrap(value)
    wire = encode_table({"k": value})
    assert decode_table(wire) == {"k": value}
    with pytest.raises(MalformedDataError, match="more than 64 deep"):
        decode_table(b"\x01kF" + sized(wire))
    with pytest.raises(InvalidRequestError, match="more than 64 deep"):
        encode_table({"k": wrap(value)})


@pytest.mark.parametrize(
    "obj", ["text", [1], {"k": 2**63}, {"k" * 256: 1}, {"k": "\ud800"}, {"k": Decimal(-1)}]
)
def test_what_no_table_can_hold_is_refused(obj):
    with pytest.raises(InvalidRequestError):
        from_json(obj)


def test_json_shows_what_it_cannot_hold_as_text():
    shown = to_json({"raw": b"\xff", "big": float("inf")})
    assert shown == {"raw": "Not UTF-8, base64 is: /w==", "big": "inf"}


def test_a_damaged_table_is_refused_or_can_be_encoded_again():
    rng, refused = random.Random(1), 0
    wire = b"".join(bytes([1, 65 + i]) + value for i, value in enumerate(TYPES))
    for _ in range(2000):
        try:
            table = decode_table(damaged(rng, wire))
        except MalformedDataError:
            refused += 1
        else:
            assert canonical(decode_table(encode_table(table))) == canonical(table)
    assert 0 < refused < 2000
