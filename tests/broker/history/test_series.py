"""What a series keeps as it ages, and how much memory all of them take."""

from random import Random

import pytest

from broker.history.series import DAY_S, STEP_S, STEPS_BY_AGE_S, SeriesTable

START_S = 1_800_000_000


@pytest.mark.parametrize("share_of_steps", [1, 0.1])
def test_every_promised_sample_is_exact_after_more_than_a_day(share_of_steps):
    table, random, truth, value = SeriesTable(["depth"], 1 << 20), Random(1), {}, 0
    for now_s in range(START_S, START_S + DAY_S + 12_345, STEP_S):
        value += random.random() < share_of_steps
        table.record("q", now_s, [value])
        truth[now_s] = value
    assert table.size_bytes <= 360 * 16
    for age_s, step_s in STEPS_BY_AGE_S.items():
        last_s = now_s - now_s % step_s
        times = range(last_s - age_s, last_s + 1, step_s)
        assert table.read("q", "depth", times) == {at: truth[at] for at in times}


async def test_many_busy_series_lose_detail_but_neither_their_span_nor_the_budget():
    table = SeriesTable(["depth"], budget_bytes := 50 * 20 * 16)
    table.record("quiet", START_S + 5, [1])
    table.record("quiet", START_S + 10, [2])
    for now_s in range(START_S, START_S + DAY_S, 300):
        for key in range(50):
            table.record(key, now_s, [now_s])
        await table.keep_within_budget(now_s)
        assert table.size_bytes <= budget_bytes
    assert table.size_bytes == 8 * sum(len(table.rows(key)) for key in table)
    for at in (now_s, now_s - 3600, now_s - DAY_S // 2):
        assert 0 <= at - table.read(7, "depth", [at])[at] <= now_s - at
    assert len(table.rows("quiet")) == 4


def test_a_clock_that_is_set_back_does_not_stop_the_series():
    table = SeriesTable(["depth"], 1 << 20)
    for time_s, value in ((100, 1), (900_000, 2), (110, 3), (115, 3)):
        table.record("q", time_s, [value])
    assert table.rows("q") == [100, 1, 110, 3]
    assert table.read("q", "depth", [95, 105, 120]) == {105: 1, 120: 3}
