"""A publish frame reads the same, whether or not its entries all have one size."""

import pytest

from broker.formats.stream_entries import entry_of
from broker.protocols.stream import publish_frames
from broker.protocols.stream.publish_frames import read_publish
from broker.protocols.stream.wire import FrameError
from tests.work import counting_lines


def frame_of(sizes):
    entries = [
        number.to_bytes(8) + entry_of(bytes([number % 256]) * size)
        for number, size in enumerate(sizes)
    ]
    return b"\0\2\0\1\7" + len(sizes).to_bytes(4) + b"".join(entries)


def outcome(frame):
    try:
        return read_publish(frame, False)
    except FrameError as error:
        return error.detail


@pytest.mark.parametrize("sizes", [[5] * 20, [0] * 20, [5] * 18 + [4, 6], [4, 6] + [5] * 18])
def test_each_entry_is_found(sizes):
    publish = read_publish(frame_of(sizes), False)
    assert publish.ids == [number.to_bytes(8) for number in range(20)]
    assert publish.entries == [entry_of(bytes([n]) * size) for n, size in enumerate(sizes)]


def test_any_wrong_byte_is_judged_as_if_the_sizes_differed(monkeypatch):
    frame = frame_of([3] * 16)
    wrong = [
        frame[:at] + bytes([frame[at] ^ bit]) + frame[at + 1 :]
        for at in range(len(frame))
        for bit in (1, 0x80)
    ]
    found = list(map(outcome, wrong))
    monkeypatch.setattr(publish_frames, "_read_same_size", lambda frame, count: None)
    assert found == list(map(outcome, wrong))


def test_entries_of_one_size_are_read_without_a_loop():
    frame = frame_of([100] * 500)
    with counting_lines() as work:
        read_publish(frame, False)
    assert work.lines < 50
