"""Logs input that is accepted and has no effect, so that nothing is dropped in silence."""

from structlog.typing import FilteringBoundLogger

REMEMBERED_LINES = 1000
MAX_CHARACTERS = 400


class IgnoredInputLog:
    """Logs each distinct case once, since a client may repeat its request for every message."""

    def __init__(self, log: FilteringBoundLogger) -> None:
        self._log = log
        self._logged: set[tuple[str, str]] = set()

    def note(self, subject: object, cause: str) -> None:
        line = str(subject)[:MAX_CHARACTERS], cause[:MAX_CHARACTERS]
        if line not in self._logged:
            if len(self._logged) >= REMEMBERED_LINES:
                self._logged.clear()
            self._logged.add(line)
            self._log.warning("input ignored", subject=line[0], cause=line[1])
