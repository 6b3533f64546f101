"""Each check of the stream workload fails when its promise is broken."""

from chaos.history import Confirmed, Published
from chaos.workloads import offsets
from chaos.workloads.offsets import Read, Replayed, RetentionPolicy

KEYED, SAME_KEY, UNKEYED = "10", "20", "1f"


def read(digest, offset, lowest=0, due=None):
    return Read(digest, offset, "reader", lowest, due, at_s=0)


def fails(checker, *history):
    return bool(list(checker(history)))


def test_an_offset_with_two_messages_or_a_message_with_two():
    assert not fails(offsets.an_offset_names_one_message, read(KEYED, 0), read(KEYED, 0))
    assert fails(offsets.an_offset_names_one_message, read(KEYED, 0), read(UNKEYED, 0))
    assert fails(offsets.an_offset_names_one_message, read(KEYED, 0), read(KEYED, 1))


def test_a_step_back():
    assert fails(offsets.no_reader_steps_back, read(KEYED, 3, lowest=4))


def test_a_skip_that_neither_retention_nor_compaction_explains():
    skip, sent = read(SAME_KEY, 1, due=0), [Published(KEYED, "log", "c", 1, at_s=0)] * 2
    assert fails(RetentionPolicy().only_what_may_go_is_skipped, *sent, skip)
    assert fails(RetentionPolicy(max_length=2).only_what_may_go_is_skipped, *sent, skip)
    assert not fails(RetentionPolicy(max_length=1).only_what_may_go_is_skipped, *sent, skip)
    compacted = RetentionPolicy(is_compacted=True).only_what_may_go_is_skipped
    assert not fails(compacted, read(KEYED, 0), skip)
    assert fails(compacted, read(UNKEYED, 0), skip)


def test_a_confirmed_message_that_a_replay_lacks():
    replay = Replayed({SAME_KEY: 1}, at_s=0)
    keyed, unkeyed = Confirmed(KEYED, at_s=0), Confirmed(UNKEYED, at_s=0)
    assert fails(RetentionPolicy().the_rest_can_be_replayed, keyed, replay)
    assert fails(RetentionPolicy(max_length=2).the_rest_can_be_replayed, keyed, replay)
    compacted = RetentionPolicy(is_compacted=True).the_rest_can_be_replayed
    assert not fails(compacted, keyed, replay)
    assert fails(compacted, keyed, read(KEYED, 2), replay)
    assert fails(compacted, unkeyed, replay)
