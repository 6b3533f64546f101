"""Calls the readers of real sockets directly, without a pass through Trio's scheduler.

Waking a task costs more than handling a small message does, and a commit takes five messages. So
while no task can run, the node waits here and not in Trio. Trio's own descriptor is among those
waited for, so tasks, timers and threads are served as promptly as before.

This needs epoll, and it reads three private attributes of Trio. Where either is missing the poller
stays off, and each reader is called from its own task.
"""

import select
import sys
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import trio

from cluster.thread_calls import ThreadCalls
from raft.scheduler import BatchScheduler
from raft.turns import current_turn

_LONGEST_WAIT_S = 3600.0

# Reads from a socket, and returns whether it wants to be called again. It must not need a current
# Trio task, as entering a cancel scope or taking a lock does.
OnReadable = Callable[[], bool]


@dataclass(frozen=True)
class Urgent:
    """Marks a reader that the poller calls before the others."""

    on_readable: OnReadable

    def __call__(self) -> bool:
        return self.on_readable()


class _TrioLoop:
    """Tells when Trio has work. Raises AttributeError or ImportError if it cannot tell."""

    def __init__(self) -> None:
        from trio._core._run import GLOBAL_RUN_CONTEXT

        runner: Any = GLOBAL_RUN_CONTEXT.runner
        self.runnable_tasks = runner.runq
        self.next_deadline: Callable[[], float] = runner.deadlines.next_deadline
        self.descriptor: int = runner.io_manager._epoll.fileno()


class _Reader:
    """A task that waits while the poller calls its function."""

    def __init__(self, on_readable: OnReadable) -> None:
        self.on_readable, self.task = on_readable, trio.lowlevel.current_task()
        self.is_done = False
        self.error: BaseException | None = None


class SocketPoller(trio.abc.Instrument):
    """In each turn, calls the reader of every readable socket, and then runs the jobs they ask for.

    Urgent readers and their jobs go first, so that a commit does not wait while clients are read.

    The run's clock must call `serve_while_idle` from its `deadline_to_sleep_time`.
    """

    def __init__(self) -> None:
        self.is_running = False
        self.thread_calls = ThreadCalls()  # They are made like the reads of one more socket.
        self._readers: dict[int, _Reader] = {}  # By descriptor.
        self._urgent: set[int] = set()
        self._failure: BaseException | None = None

    async def run(self, scheduler: BatchScheduler) -> None:
        """Raises what a job raises. Any exit leaves the readers to their own tasks."""
        if sys.platform != "linux":
            return
        try:
            self._trio = _TrioLoop()
        except (AttributeError, ImportError):
            return
        self._scheduler, self._turn = scheduler, current_turn()
        self._context = copy_context()  # For the tasks that readers and jobs start.
        self._now = trio.lowlevel.current_clock().current_time
        with select.epoll() as self._epoll, self.thread_calls.accepting() as self._own_descriptor:
            self._epoll.register(self._trio.descriptor, select.EPOLLIN)
            trio.lowlevel.add_instrument(self)
            self.is_running = True
            try:
                await self.serve(self._own_descriptor, Urgent(self.thread_calls.on_readable))
            finally:
                self.is_running = False
                trio.lowlevel.remove_instrument(self)
                for descriptor in list(self._readers):
                    self.release(descriptor)
                if self._failure:
                    raise self._failure

    async def serve(self, descriptor: int, on_readable: OnReadable) -> bool:
        """Returns True once `on_readable` returns False, or False after a `release`.

        What `on_readable` raises is raised here, and so ends only the task that it belongs to.
        """

        def on_cancel(_: object) -> trio.lowlevel.Abort:
            self._remove(descriptor)
            return trio.lowlevel.Abort.SUCCEEDED

        self._epoll.register(descriptor, select.EPOLLIN)
        if isinstance(on_readable, Urgent):
            self._urgent.add(descriptor)
            on_readable = on_readable.on_readable
        reader = self._readers[descriptor] = _Reader(on_readable)
        try:
            await trio.lowlevel.wait_task_rescheduled(on_cancel)
        finally:
            if reader.error:
                raise reader.error
        return reader.is_done

    def release(self, descriptor: int) -> None:
        """Wake the task whose socket this is, if it waits here. Call this before closing it."""
        if descriptor in self._readers:
            trio.lowlevel.reschedule(self._remove(descriptor).task)

    def _remove(self, descriptor: int) -> _Reader:
        self._epoll.unregister(descriptor)
        self._urgent.discard(descriptor)
        return self._readers.pop(descriptor)

    def after_io_wait(self, timeout: float) -> None:
        """Serve the sockets in Trio's own turns too."""
        if ready := self._epoll.poll(0, len(self._readers) + 1):
            self._serve_round(ready)

    def serve_while_idle(self) -> None:
        """Run turns for the sockets alone, until Trio has something to do."""
        loop, turn = self._trio, self._turn
        while not loop.runnable_tasks and (timeout := loop.next_deadline() - self._now()) > 0:
            turn.before_io_wait(timeout)
            ready = self._epoll.poll(min(timeout, _LONGEST_WAIT_S), len(self._readers) + 1)
            turn.after_io_wait(timeout)
            if not ready or (loop.descriptor, select.EPOLLIN) in ready:
                return
            self._serve_round(ready)

    def _serve_round(self, ready: list[tuple[int, int]]) -> None:
        if len(ready) > 1 and (urgent := [each for each in ready if each[0] in self._urgent]):
            self._serve_together(urgent)
            ready = [each for each in ready if each not in urgent]
        if ready:
            self._serve_together(ready)

    def _serve_together(self, ready: list[tuple[int, int]]) -> None:
        if self._failure is None:
            try:
                self._context.run(self._scheduler.directly_after, self._call_readers, ready)
            except BaseException as error:  # Trio would only log it, and go on.
                self._failure = error
                self.release(self._own_descriptor)

    def _call_readers(self, ready: list[tuple[int, int]]) -> None:
        for descriptor, _ in ready:
            if reader := self._readers.get(descriptor):
                try:
                    if reader.on_readable():
                        continue
                except BaseException as error:
                    reader.error = error
                reader.is_done = True
                self.release(descriptor)
