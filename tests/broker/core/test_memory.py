"""The rules by which a share of the memory budget is granted and taken back."""

import pytest
import trio
import trio.testing

from broker.core.memory import STALL_BYTES, STALL_S, MemoryBudget, MemoryShare, Reservation
from broker.model.errors import MemoryLimitError
from storage.limits import MIB


def holding(share, size_bytes, on_stalled=None):
    reservation = Reservation(share, on_stalled)
    assert reservation.try_resize(size_bytes)
    return reservation


def test_requests_are_granted_in_order_even_if_a_later_one_would_fit():
    share, granted = MemoryShare("test", 100), []
    first, large, small = holding(share, 60), Reservation(share), Reservation(share)
    assert not large.try_resize(90, lambda: granted.append("large"))
    assert not small.try_resize(20, lambda: granted.append("small"))
    first.release()
    assert granted == ["large"] and share.used_bytes == 90
    large.force(80)
    assert granted == ["large", "small"] and share.used_bytes == 100


def test_holders_that_both_need_more_do_not_wait_for_each_other():
    share, granted = MemoryShare("test", 100), []
    older, newer = holding(share, 50), holding(share, 50)
    assert not newer.try_resize(120, lambda: granted.append("newer"))
    assert older.try_resize(120)
    older.release()
    assert granted == ["newer"] and share.used_bytes == 120


def test_a_withdrawn_request_lets_those_behind_it_pass():
    share, granted = MemoryShare("test", 100), []
    holding(share, 60)
    large, small = Reservation(share), Reservation(share)
    large.try_resize(90, lambda: granted.append("large"))
    small.try_resize(20, lambda: granted.append("small"))
    large.release()
    assert granted == ["small"]


def test_only_a_stalled_client_is_ended_and_only_while_others_wait():
    async def main():
        share, ended = MemoryShare("test", 90), []
        stalled, slow, waiting_for_us = (
            holding(share, 30, lambda name=name: ended.append(name))
            for name in ("stalled", "slow", "waiting for us")
        )
        stalled.awaits_client = slow.awaits_client = True

        async def pass_time():
            for _ in range(2):
                slow.moved_bytes += STALL_BYTES
                share.end_stalls()
                await trio.sleep(STALL_S)

        await pass_time()
        assert ended == []
        Reservation(share).try_resize(30, lambda: None)
        await pass_time()
        assert ended == ["stalled"] and waiting_for_us.size_bytes == 30

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


def test_what_waits_for_a_client_raises_no_alarm_until_the_machine_is_nearly_full():
    async def main():
        used_mib = 170
        memory = MemoryBudget(153 * MIB, 256 * MIB, lambda: used_mib * MIB)
        memory.check(workers=3)
        assert memory.is_low
        holding(memory.transactions, 25 * MIB)
        memory.check(workers=3)
        assert not memory.is_low
        memory.require_room("queues")
        used_mib = 210
        holding(memory.large_input, 40 * MIB)
        memory.check(workers=3)
        assert memory.is_low
        with pytest.raises(MemoryLimitError, match="takes no more queues"):
            memory.require_room("queues")

    trio.run(main)


@pytest.mark.parametrize(
    ("used_mib", "gaps_mib", "is_low"), [(170, 10, True), (170, 30, False), (210, 100, True)]
)
def test_gaps_in_the_heap_raise_no_alarm_until_memory_is_nearly_full(used_mib, gaps_mib, is_low):
    async def main():
        memory = MemoryBudget(153 * MIB, 256 * MIB, lambda: used_mib * MIB, lambda: gaps_mib * MIB)
        memory.check(workers=3)
        assert memory.is_low == is_low

    trio.run(main)


@pytest.mark.parametrize("machine_mib", [256, 512, 2048])
def test_seven_copies_of_the_largest_message_fit_beyond_the_default_limit(machine_mib):
    limit_bytes = machine_mib * MIB * 3 // 5
    largest_bytes = MemoryBudget(limit_bytes, machine_mib * MIB, lambda: 0).largest_message_bytes
    assert 12 * MIB < largest_bytes <= (machine_mib * MIB - limit_bytes) // 7
