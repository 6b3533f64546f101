"""Where logs go besides the console, and the rotation of that file."""

import fcntl
import os
import time
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from broker.model.errors import FatalError


class LogFile(NamedTuple):
    """Appends lines to a file that all of a node's workers share.

    It opens the file for each line. Lines are rare, and any process can then rotate it.
    """

    path: Path
    level: str | None = None  # None is the console's.
    is_json: bool = False
    rotate_above_bytes: int = 0
    rotate_at_hour: int | None = None
    kept_files: int = 0

    def check(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open("a").close()
        except OSError as error:
            raise FatalError(f"cannot write the log {self.path}: {error.strerror}") from error

    def write(self, text: str) -> None:
        """Raises OSError."""
        if self.rotate_above_bytes or self.rotate_at_hour is not None:
            self._rotate_if_due()
        with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)

    def _rotate_if_due(self) -> None:
        """The newest old file ends in .0. Only the worker that gets the lock rotates."""
        with suppress(OSError), self.path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(file.fileno())
            if not (os.path.samestat(status, self.path.stat()) and self._is_due(status)):
                return
            names = [self.path, *(Path(f"{self.path}.{n}") for n in range(self.kept_files))]
            names[-1].unlink(missing_ok=True)
            for newer, older in reversed(list(pairwise(names))):
                with suppress(FileNotFoundError):
                    newer.rename(older)

    def _is_due(self, status: os.stat_result) -> bool:
        is_old = status.st_size > 0 and self._day(status.st_mtime) != self._day(time.time())
        return is_old or 0 < self.rotate_above_bytes <= status.st_size

    def _day(self, moment: float) -> date | None:
        if self.rotate_at_hour is None:
            return None
        return (datetime.fromtimestamp(moment) - timedelta(hours=self.rotate_at_hour)).date()


class LogOutputs(NamedTuple):
    """Says where logs go, and in which form. Only a rabbitmq.conf changes these."""

    has_console: bool = True
    uses_stdout: bool = False
    is_json: bool | None = None  # None is JSON anywhere but on a terminal.
    file: LogFile | None = None
