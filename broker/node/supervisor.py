"""Runs a node's workers as processes, and restarts all of them when one dies.

They are restarted together because the node is the unit of failure. Its peers then see nothing
but a node that restarts, and every rule for that case applies unchanged.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import FrameType

from structlog.typing import FilteringBoundLogger

from broker.model.errors import FatalError
from cluster.workers.local_siblings import SiblingSockets
from cluster.workers.siblings import RestartNeeded

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
MOST_RESTARTS, WITHIN_S = 10, 60.0
EXIT_WAIT_S = 2.0  # For the other workers to end by themselves, and to say why.
STOPPED, FAILED, CRASHED, RESTART = 0, 1, os.EX_SOFTWARE, os.EX_TEMPFAIL  # A worker's exit status.

RunWorker = Callable[[int, SiblingSockets], None]  # It raises FatalError or RestartNeeded.


class Supervisor:
    """Forks the workers, passes on the signal to stop, and decides whether to start them again.

    It has no threads and no event loop, so that forking is safe and a restart needs no imports.
    """

    def __init__(
        self, count_workers: Callable[[], int], run_worker: RunWorker, log: FilteringBoundLogger
    ) -> None:
        self._count_workers, self._run_worker, self._log = count_workers, run_worker, log
        self._context = multiprocessing.get_context("fork")
        self._errors, self._error_sender = self._context.Pipe(duplex=False)
        # Only the supervisor keeps the writing end, so the workers read EOF once it has ended.
        # The pipes of `multiprocessing` would not do: later workers inherit their writing ends.
        self._end_reader, self._end_writer = self._context.Pipe(duplex=False)
        self._workers: list[BaseProcess] = []
        self._is_stopping = False

    def run(self) -> None:
        """Return once the node has stopped cleanly. Raises FatalError."""
        for each in STOP_SIGNALS:
            signal.signal(each, self._stop)
        restarts: deque[float] = deque(maxlen=MOST_RESTARTS)
        while self._start_workers():
            statuses = self._wait_for_workers()
            if self._errors.poll():
                raise FatalError(self._errors.recv())
            if FAILED in statuses:
                raise FatalError(f"worker {statuses.index(FAILED)} has failed")
            if statuses[0] == STOPPED or self._is_stopping:
                return
            if len(restarts) == MOST_RESTARTS and time.monotonic() - restarts[0] < WITHIN_S:
                raise FatalError(f"workers have died {MOST_RESTARTS} times within {WITHIN_S:g} s")
            restarts.append(time.monotonic())
            for number, status in enumerate(statuses):
                if status != RESTART:
                    self._log.warning("a worker has died", worker=number, exit_status=status)

    def _stop(self, _number: int, _frame: FrameType | None) -> None:
        self._is_stopping = True
        if self._workers:
            self._workers[0].terminate()  # The primary stops the others.

    def _start_workers(self) -> bool:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            if self._is_stopping:
                return False
            ends = SiblingSockets(self._count_workers())
            self._workers = [
                self._context.Process(target=self._be_worker, args=(number, ends))
                for number in range(ends.total)
            ]
            for worker in self._workers:
                worker.start()
            ends.close_all_but(None)
            return True
        except OSError as error:
            for worker in filter(BaseProcess.is_alive, self._workers):
                worker.kill()
            raise FatalError(f"cannot start the workers: {error.strerror}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _wait_for_workers(self) -> list[int | None]:
        wait([worker.sentinel for worker in self._workers])
        deadline = time.monotonic() + EXIT_WAIT_S
        for worker in self._workers:
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
        for worker in self._workers:
            worker.join()
        return [worker.exitcode for worker in self._workers]

    # In a worker's process

    def _be_worker(self, number: int, ends: SiblingSockets) -> None:
        for each in STOP_SIGNALS:  # Ctrl-C reaches all processes, but only the primary may act.
            signal.signal(each, signal.SIG_IGN if number else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        ends.close_all_but(number)
        self._end_writer.close()
        threading.Thread(target=self._end_with_supervisor, name="supervised", daemon=True).start()
        status = STOPPED
        try:
            self._run_worker(number, ends)
        except RestartNeeded:
            status = RESTART
        except FatalError as error:
            self._error_sender.send(str(error))
            status = FAILED
        except BaseException:
            traceback.print_exc()
            status = CRASHED
        sys.stderr.flush()
        os._exit(status)  # A thread that waits for the disk must not hold up the restart.

    def _end_with_supervisor(self) -> None:
        wait([self._end_reader])
        os._exit(FAILED)
