"""Long work is cut into slices, which are handed out in order."""

from itertools import groupby

import trio

from raft.group_backlog import GroupBacklog
from raft.scheduler import BatchScheduler
from raft.turns import SLICE_S, TurnTimer, paced


class ManualTimer(TurnTimer):
    """A turn timer whose time passes only by work, four steps to a slice. It counts the turns."""

    def __init__(self):
        self.now_s, self.turns = 0.0, 0
        super().__init__(lambda: self.now_s)
        self.install()

    def work(self):
        self.now_s += 0.3 * SLICE_S

    def before_io_wait(self, timeout):
        self.turns += 1


def test_each_turn_begins_with_a_whole_slice():
    async def main():
        timer = ManualTimer()
        for _ in range(4):
            assert not timer.is_over()
            timer.work()
        assert timer.is_over()
        await trio.lowlevel.checkpoint()
        assert not timer.is_over()

    trio.run(main)


def test_waiting_tasks_get_one_slice_each_in_order_and_one_in_a_turn():
    async def main():
        timer, steps = ManualTimer(), []

        async def work(name, task_status):
            task_status.started()
            await timer.wait()
            async for _ in paced(range(40)):
                timer.work()
                steps.append((timer.turns, name))

        async with trio.open_nursery() as nursery:
            for name in "abc":
                await nursery.start(work, name)
        return [(turn, name, len(list(run))) for (turn, name), run in groupby(steps)]

    turns, names, sizes = zip(*trio.run(main), strict=True)
    assert len(set(turns)) == len(turns) and set(sizes) == {4}
    while_all_run = "".join(names[names.index("c") :][:12])
    assert sorted(while_all_run[:3]) == [*"abc"] and while_all_run == while_all_run[:3] * 4


def test_a_cancelled_waiter_does_not_stop_the_others():
    async def main():
        timer = ManualTimer()
        with trio.move_on_after(0):
            await timer.wait()
        with trio.fail_after(5):
            await timer.wait()
        return timer.is_over()

    assert trio.run(main) is False


def test_a_backlog_handles_each_group_once_in_order_and_in_slices():
    async def main():
        timer, scheduler, handled = ManualTimer(), BatchScheduler(), []

        def handle(group):
            timer.work()
            handled.append((timer.turns, group))

        backlog = GroupBacklog(scheduler, handle)
        backlog.add(range(10))
        assert len(handled) == 4
        backlog.add([9, 10, 0])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(scheduler.run)
            while backlog:
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        return [[group for _, group in run] for _, run in groupby(handled, lambda each: each[0])]

    assert trio.run(main) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 0]]
