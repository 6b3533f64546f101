"""Batching without a timer: work asked for during one round of Trio's tasks runs once, together."""

from collections.abc import Callable
from typing import TypeVarTuple

import trio

Job = Callable[[], None]
Arguments = TypeVarTuple("Arguments")


class BatchScheduler:
    """Runs each requested job once in a turn, however often it was requested."""

    def __init__(self) -> None:
        self._jobs: dict[Job, None] = {}
        self._sends: dict[Job, None] = {}
        self._next_jobs: dict[Job, None] = {}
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
        except BaseException:
            self._wake()  # For the jobs that are left.
            raise
        finally:
            self._is_running_inline = False

    def _run_jobs(self) -> None:
        while self._jobs or self._sends:
            if self._jobs:
                jobs, self._jobs = self._jobs, {}
            else:
                jobs, self._sends = self._sends, {}
            for job in jobs:
                job()

    def _wake(self) -> None:
        if self._idle_task is not None:
            trio.lowlevel.reschedule(self._idle_task)
            self._idle_task = None

    def _on_cancel(self, _: object) -> trio.lowlevel.Abort:
        self._idle_task = None
        return trio.lowlevel.Abort.SUCCEEDED

    async def run(self) -> None:
        while True:
            self._run_jobs()
            if self._next_jobs:
                self._jobs, self._next_jobs = self._next_jobs, {}
                await trio.lowlevel.checkpoint()
            else:
                self._idle_task = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(self._on_cancel)
