"""Lets other threads have functions called on the event loop, without a Trio task between."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CALLS_PER_READ = 64


class ThreadCalls:
    """Queues the calls that threads ask for, and writes a byte to a pipe for each."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._is_accepting = False
        self._lock = threading.Lock()  # So that no thread writes to the pipe once it is closed.

    def try_add(self, call: Callable[[], None]) -> bool:
        """Any thread may use this. It returns False outside `accepting`."""
        with self._lock:
            if self._is_accepting:
                self._calls.append(call)
                os.write(self._writing_end, b"\0")
            return self._is_accepting

    def on_readable(self) -> bool:
        for _ in os.read(self._reading_end, _CALLS_PER_READ):
            self._calls.popleft()()
        return True

    @contextmanager
    def accepting(self) -> Iterator[int]:
        """Yield the descriptor to watch. Calls that are left at the end are made then."""
        self._reading_end, self._writing_end = os.pipe()
        self._is_accepting = True
        try:
            yield self._reading_end
        finally:
            with self._lock:
                self._is_accepting = False
            os.close(self._reading_end)
            os.close(self._writing_end)
            while self._calls:
                self._calls.popleft()()
