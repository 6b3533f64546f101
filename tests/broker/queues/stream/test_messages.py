"""The offset header and the filters, on wire bytes."""

from itertools import product

import pytest
from msgspec.structs import replace

from broker.formats.properties import Properties, decode_properties, encode_properties
from broker.formats.tables import Timestamp
from broker.model.errors import (
    InvalidRequestError,
)
from broker.queues.base import ConsumerOptions
from broker.queues.stream.batches import batch_of, with_offsets
from broker.queues.stream.consumer_arguments import parse_consumer_arguments
from broker.queues.stream.operations import StartKind

MALFORMED = b"\x20\x00\x00\x00\x00\x11\x0fx-stream-offset?"


def arguments(arguments, tag="audit"):
    return parse_consumer_arguments(
        ConsumerOptions(tag, False, False, 1, arguments), "rabbitmq", "a stream"
    )


def accepts(wanted, headers):
    properties = encode_properties(Properties(headers=headers))
    return arguments({"x-stream-filter": wanted}).filter.accepts(properties)


def test_the_offset_joins_any_properties_and_replaces_an_older_one():
    tables = (None, {}, {"a": 1}, {"b": 2}, {"a": 1, "x-stream-offset": 7})
    sent = [
        Properties(content_type, encoding, headers, message_id=message_id)
        for content_type, encoding, message_id, headers in product(
            (None, "text"), (None, ""), (None, "\x0fx-stream-offset"), tables
        )
    ]
    messages = [(b"", encode_properties(each), b"") for each in sent]
    stamped = with_offsets(messages, list(range(len(sent))), base=1)
    for offset, (each, (_, properties, _)) in enumerate(zip(sent, stamped, strict=True), 1):
        headers = {**(each.headers or {}), "x-stream-offset": offset}
        assert decode_properties(properties) == replace(each, headers=headers)
        assert properties.count(b"x-stream-offsetl") == 1


def test_unreadable_headers_have_no_key_match_no_filter_and_are_still_delivered():
    assert batch_of([(b"", MALFORMED, b"")], "key").keys == [b""]
    assert not arguments({"x-stream-filter": "stream"}).filter.accepts(MALFORMED)
    [(_, properties, _)] = with_offsets([(b"", MALFORMED, b"")], [0], 0)
    assert properties.endswith(MALFORMED[6:])


def test_a_box_may_cross_the_date_line():
    box = {"geo-bbox": {"min_lat": -20, "max_lat": -10, "min_lon": 170, "max_lon": -170}}
    inside = [lon for lon in (-175, 0, 175) if accepts(box, {"x-geo-lat": -15, "x-geo-lon": lon})]
    assert inside == [-175, 175]
    assert not accepts(box, {"x-geo-lat": float("nan"), "x-geo-lon": 175})


def test_a_header_filter_minds_types():
    assert accepts({"n": 1}, {"n": 1.0})
    assert not accepts({"n": 1}, {"n": True})
    assert not accepts({"n": 1}, {"n": "1"})
    assert not accepts({"n": None}, {"nn": None})


def test_a_far_timestamp_fits_the_log():
    start = arguments({"x-stream-offset": Timestamp(2**64 - 1)}).start
    assert (start.origin, start.number) == (StartKind.TIME_MS, 2**63 - 1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("x-stream-offset", True),
        ("x-stream-offset", 1.5),
        ("x-stream-filter", []),
        ("x-stream-filter", " , "),
        ("x-stream-filter", [["a"]]),
        ("x-stream-filter", {"geo-polygon": {"points": [[0, 0], [1, 1]]}}),
        ("x-stream-filter", {"geo-within-radius": {"lat": 91, "lon": 0, "radius_km": 1}}),
        ("x-filter-match-type", ["all"]),
        ("x-stream-track-on", "commit"),
    ],
)
def test_a_refusal_names_the_argument(key, value):
    with pytest.raises(InvalidRequestError, match=f"invalid arg '{key}'"):
        arguments({key: value})


def test_tracking_needs_a_tag():
    with pytest.raises(InvalidRequestError, match="give the consumer a tag"):
        arguments({"x-stream-automatic-offset-tracking": True}, tag="amq.ctag-generated")
