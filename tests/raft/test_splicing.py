import pytest
from msgspec import msgpack

from raft.splicing import encode_around


@pytest.mark.parametrize("size_bytes", [0, 1, 300, 70_000])
@pytest.mark.parametrize("neighbour", [b"", b"?", b"\xc4\x00", b"\xc4\x01?" * 100])
def test_the_parts_decode_as_if_the_bytes_had_been_in_place(size_bytes, neighbour):
    data = b"\xc4" * size_bytes
    head, tail = encode_around([neighbour, {"data": object()}, neighbour], size_bytes)
    assert msgpack.decode(head + data + tail) == [neighbour, {"data": data}, neighbour]
