"""The super stream workload's checkers fail on what they are meant to catch."""

import pytest

from chaos.history import Published
from chaos.workloads.super_streams import (
    Processed,
    StreamContents,
    every_message_is_stored_once_and_in_order,
    the_group_skips_nothing,
)


@pytest.mark.parametrize(("held", "violations"), [("abc", 0), ("ac", 1), ("abbc", 1), ("acb", 1)])
async def test_a_loss_a_duplicate_and_a_swap_are_found(held, violations):
    history = [
        *(Published(each, "log", "till", 0) for each in "abc"),
        StreamContents("log", list(held)),
    ]
    assert len(list(every_message_is_stored_once_and_in_order(history))) == violations


@pytest.mark.parametrize(("steps", "violations"), [("0a 1b 0a 2c", 0), ("0a 2c", 1), ("0a 1c", 1)])
async def test_a_skip_and_a_wrong_message_are_found_but_a_repeat_is_allowed(steps, violations):
    history = [Processed("log", int(offset), digest) for offset, digest in steps.split()]
    assert (
        len(list(the_group_skips_nothing([*history, StreamContents("log", list("abc"))])))
        == violations
    )
