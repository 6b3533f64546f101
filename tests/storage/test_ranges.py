import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from storage.ranges import IndexRanges

indexes = st.integers(0, 24)


def ranges_of(members):
    return IndexRanges.from_sorted(sorted(members))


@settings(max_examples=300)
@given(st.lists(indexes), st.lists(indexes), indexes, indexes)
def test_ranges_behave_like_sets(mine, theirs, first, last):
    ranges, members = ranges_of(mine), set(mine)
    inside = members & set(range(first, last + 1))
    assert (list(ranges), len(ranges)) == (sorted(members), len(members))
    assert (first in ranges) == (first in members)
    assert ranges.above(first) == ranges_of(index for index in members if index > first)
    assert ranges.union(ranges_of(theirs)) == ranges_of(mine + theirs)
    assert ranges.union(IndexRanges.span(first, last)) == ranges_of(
        [*mine, *range(first, last + 1)]
    )
    assert ranges.between(first, last) == ranges_of(inside)
    assert ranges.count_between(first, last) == len(inside)
    assert ranges.overlaps(first, last) == bool(inside)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(ranges), type=IndexRanges) == ranges


def test_malformed_ranges_are_refused():
    with pytest.raises(ValueError, match="3 comes after 5"):
        IndexRanges.from_sorted([5, 3])
    with pytest.raises(msgspec.ValidationError, match="pairs"):
        msgspec.msgpack.decode(msgspec.msgpack.encode([b"short"]), type=IndexRanges)
