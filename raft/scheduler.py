"""Batching without a timer: work asked for during one round of Trio's tasks runs once, together."""

from collections.abc import Callable
from typing import TypeVarTuple

import trio

from raft.turns import current_turn

Job = Callable[[], None]
Arguments = TypeVarTuple("Arguments")


class BatchScheduler:
    """Runs each requested job once in a turn, however often it was requested.

    Jobs for which the turn has no time left keep their order, and run in the next.
    """

    def __init__(self) -> None:
        self._jobs: dict[Job, None] = {}
        self._sends: dict[Job, None] = {}
        self._next_jobs: dict[Job, None] = {}
        self._writes: list[Job] = []
        self._is_running = False
        self.turn = current_turn()
        self._idle_task: trio.lowlevel.Task | None = None
        self._is_running_inline = False  # Another task is about to run the jobs.

    def soon(self, job: Job) -> None:
        self._jobs[job] = None
        if self._idle_task is not None and not self._is_running_inline:
            self._wake()

    def last(self, send: Job) -> None:
        """Run `send` after all other jobs, so that one socket write carries all of their output."""
        self._sends[send] = None
        if self._idle_task is not None and not self._is_running_inline:
            self._wake()

    def defer_write(self, write: Job, is_light: bool) -> bool:
        """Under a light load, run `write` after the current jobs and their sends, and return True.

        Otherwise it is better to wait a turn, in which other tasks add to the same write.
        """
        if is_taken := is_light and (self._is_running or self._is_running_inline):
            self._writes.append(write)
        return is_taken

    def next(self, job: Job) -> None:
        """Run `job` after other Trio tasks have run.

        This is for long work that is done in pieces.
        """
        self._next_jobs[job] = None
        self._wake()

    def directly_after(self, cause: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Call `cause`, and unless a turn is due anyway, run the jobs that it asks for at once.

        This saves a single message one round of Trio's scheduler at each hop.
        """
        if self._idle_task is None or self._is_running_inline:
            cause(*arguments)
            return
        self._is_running_inline = True
        try:
            cause(*arguments)
            self._run_jobs()
        finally:
            self._is_running_inline = False
            if self._jobs or self._sends or self._writes:
                self._wake()

    def _run_jobs(self) -> None:
        is_over, has_time = self.turn.is_over, True
        while (self._jobs and has_time) or self._sends or self._writes:
            if self._jobs and has_time:
                jobs, self._jobs = iter(self._jobs), {}
                for job in jobs:
                    job()
                    if is_over():
                        self._jobs, has_time = dict.fromkeys(jobs) | self._jobs, False
            elif self._sends:
                sends, self._sends = self._sends, {}
                # In reverse, a commit's confirm leaves before the followers are told of it.
                for send in reversed(sends):
                    send()
            else:
                self._writes.pop(0)()

    def _wake(self) -> None:
        if self._idle_task is not None:
            trio.lowlevel.reschedule(self._idle_task)
            self._idle_task = None

    def _on_cancel(self, _: object) -> trio.lowlevel.Abort:
        self._idle_task = None
        return trio.lowlevel.Abort.SUCCEEDED

    async def run(self) -> None:
        while True:
            self.turn.begin_slice()
            self._is_running = True
            try:
                self._run_jobs()
            finally:
                self._is_running = False
            if self._jobs or self._next_jobs:
                self._jobs |= self._next_jobs
                self._next_jobs = {}
                await trio.lowlevel.checkpoint()
            else:
                self._idle_task = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(self._on_cancel)
