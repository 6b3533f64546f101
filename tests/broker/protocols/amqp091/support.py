"""Strategies, and frames built without the codec under test."""

import struct
from decimal import Decimal

from hypothesis import strategies as st
from pika import spec

from broker.formats.tables import Timestamp

names = st.text("ab.é€", max_size=6)
portable_scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | names
scalars = (
    portable_scalars
    | st.floats(allow_nan=False)
    | st.binary(max_size=6)
    | st.binary(max_size=6).map(lambda raw: raw.decode(errors="surrogateescape"))
    | st.integers(0, 2**64 - 1).map(Timestamp)
    | st.builds("{}E-{}".format, st.integers(0, 2**32 - 1), st.integers(0, 255)).map(Decimal)
)


def tables_of(leaves):
    def nest(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3)

    return st.dictionaries(names, st.recursive(leaves, nest, max_leaves=4), max_size=4)


tables = tables_of(scalars)
portable_tables = tables_of(portable_scalars)  # What pika reads back unchanged.


def sized(data):
    return struct.pack(">I", len(data)) + data


def frame(kind, channel, payload, end=b"\xce"):
    return struct.pack(">BH", kind, channel) + sized(payload) + end


def method(channel, value):
    return frame(1, channel, struct.pack(">I", value.INDEX) + b"".join(value.encode()))


def header(channel, size, properties=b"\0\0"):
    return frame(2, channel, struct.pack(">HHQ", 60, 0, size) + properties)


def content(channel, body, properties=b"\0\0", chunk=4000):
    pieces = [frame(3, channel, body[i : i + chunk]) for i in range(0, len(body), chunk)]
    return [header(channel, len(body), properties), *pieces]


def publish(channel, key, body, properties=b"\0\0", chunk=4000, **fields):
    request = spec.Basic.Publish(routing_key=key, **fields)
    return [method(channel, request), *content(channel, body, properties, chunk)]


def damaged(rng, data):
    """The data with a few bytes changed, dropped or added."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        noise = rng.choice([b"", b"\x00", b"\x01", b"\xff", rng.randbytes(1)])
        data[at : at + rng.choice([0, 1, 1, 1])] = noise
    return bytes(data)
