import random

import pika
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict

from broker.formats.properties import (
    DIRECT_REPLY_TO,
    PERSISTENT,
    TRANSIENT,
    Properties,
    decode_properties,
    edit_headers,
    encode_properties,
    inspect_properties,
    read_headers,
    read_property,
    replace_properties,
)
from broker.model.errors import (
    BrokerError,
    InvalidRequestError,
    MalformedDataError,
)
from tests.broker.protocols.amqp091.support import damaged, names, portable_tables, sized

FULL = Properties(
    "a", "", {"CC": ["k"]}, 2, 0, "c", DIRECT_REPLY_TO, "", "m", 7, "t", "u", "p", "x"
)
VALUES = dict.fromkeys(Properties.__struct_fields__, names) | {
    "headers": portable_tables,
    "delivery_mode": st.integers(1, 2),
    "priority": st.integers(0, 255),
    "timestamp": st.integers(0, 2**64 - 1),
}


def with_headers(entries):
    return b"\x30\x00" + sized(entries) + b"\x02"


def inspect(**fields):
    return inspect_properties(encode_properties(Properties(**fields)))


@given(st.fixed_dictionaries({}, optional=VALUES))
def test_properties_agree_with_pika(fields):
    ours, theirs = Properties(**fields), pika.BasicProperties(**fields)
    assert decode_properties(b"".join(theirs.encode())) == ours
    assert pika.BasicProperties().decode(encode_properties(ours)) == theirs


def test_inspection_finds_the_metadata_among_any_other_properties():
    for present in random.Random(1).sample(range(1 << 14), 2000):
        fields = {k: v for i, (k, v) in enumerate(asdict(FULL).items()) if present >> i & 1}
        assert inspect(**fields) == (
            "delivery_mode" in fields,
            fields.get("priority"),
            b"" if "expiration" in fields else None,
            b"u" if "user_id" in fields else None,
            "reply_to" in fields,
            "headers" in fields,
            b"",
            None,
            False,
        )


def test_ordinary_messages_share_their_metadata():
    assert inspect() is inspect(delivery_mode=1, reply_to=DIRECT_REPLY_TO + ".x") is TRANSIENT
    assert inspect(delivery_mode=2, message_id="CC", headers={"ACCEPT": 1}) is PERSISTENT
    assert inspect(priority=3, timestamp=1) is inspect(priority=3, timestamp=2)


@pytest.mark.parametrize("key", ["CC", "BCC"])
def test_a_cc_header_of_any_type_is_noticed(key):
    assert inspect(headers={"a": 1, key: None}).may_have_cc


def test_inspection_accepts_exactly_what_can_be_edited():
    def accepts(function, wire):
        try:
            function(wire)
        except BrokerError:
            return False
        return True

    rng, wire = random.Random(2), encode_properties(FULL)
    cases = [damaged(rng, wire) for _ in range(2000)] + [wire[:n] for n in range(len(wire))]
    outcomes = {(accepts(inspect_properties, c), accepts(replace_properties, c)) for c in cases}
    assert outcomes == {(True, True), (False, False)}


def test_editing_headers_leaves_the_others_as_they_were():
    narrow, single = b"\x01ab\x01", b"\x01ff\x3f\xc0\0\0"
    before = with_headers(narrow + b"\x03BCCV\x01nb\x01" + single + b"\x01nb\x02\x03BCCV")
    after = edit_headers(before, set={"n": True}, remove=("BCC", "absent"))
    assert after == with_headers(narrow + single + b"\x01nt\x01")


def test_headers_appear_only_when_one_is_set():
    assert read_headers(b"\x10\x00\x02") == {}
    assert edit_headers(b"\x10\x00\x02", remove=["BCC"]) == b"\x10\x00\x02"
    assert edit_headers(b"\x10\x00\x02", set={"k": None}) == with_headers(b"\x01kV")


def test_malformed_headers_trouble_only_those_who_read_them():
    wire = with_headers(b"\x01k?")
    for function in (read_headers, decode_properties, lambda p: edit_headers(p, set={"n": 1})):
        with pytest.raises(MalformedDataError, match="unknown field type"):
            function(wire)
    assert inspect_properties(wire) is PERSISTENT
    assert read_property(wire, "delivery_mode") == 2
    changed = replace_properties(wire, delivery_mode=None, reply_to="x", content_type="t")
    assert changed == b"\xa2\x00\x01t" + sized(b"\x01k?") + b"\x01x"


@pytest.mark.parametrize("change", [{"priority": 256}, {"timestamp": -1}, {"type": "é" * 128}])
def test_a_value_that_does_not_fit_is_refused(change):
    with pytest.raises(InvalidRequestError):
        replace_properties(b"\0\0", **change)
