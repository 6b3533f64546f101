"""Bounds the requests to a server that logins depend on, and tells the operator if it fails."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf

import trio
from structlog.typing import FilteringBoundLogger

from broker.auth.credentials import BackendError
from broker.model.findings import Finding, Report, Severity

SLOW_S = 0.5
MOST_WHILE_SILENT = 4  # Requests that may wait for a server whose last one timed out.
HINDERS_FOR_S = 10  # How long one slow request makes internal users skip the server.
REPORTED_FOR_S = 300  # Unless a later request succeeds.
LOG_PERIOD_S = 30


class ServerMonitor:
    """Gives each request to one server a deadline, and remembers how the latest one went."""

    def __init__(self, server: str, timeout_s: float, log: FilteringBoundLogger) -> None:
        """`server` names it within a sentence, and must hold no secret."""
        self.server, self.timeout_s, self._log = server, timeout_s, log.bind(backend=server)
        self._under_way = 0
        self._is_silent = False
        self._failure: str | None = None
        self._took_s = 0.0
        self._ended_s = -inf
        self._logged_s: dict[str, float] = {}  # By the event.

    @property
    def is_hindering(self) -> bool:
        """Whether a request would probably have to wait."""
        return self._took_s >= SLOW_S and trio.current_time() < self._ended_s + HINDERS_FOR_S

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """Raises BackendError for any failure, so that no answer of a server can stop the node."""
        if self._is_silent and self._under_way >= MOST_WHILE_SILENT:
            raise BackendError(f"{self.server} failed: {self._failure}")
        started_s = trio.current_time()
        self._under_way += 1
        try:
            with trio.fail_after(self.timeout_s):
                yield
        except Exception as error:
            self._note(started_s, cause := self._cause_of(error))
            raise BackendError(f"{self.server} failed: {cause}") from None
        except trio.Cancelled:
            if trio.current_time() - started_s >= SLOW_S:
                self._note_duration(started_s)
            raise
        else:
            self._note(started_s, None)
        finally:
            self._under_way -= 1

    def _cause_of(self, error: Exception) -> str:
        if isinstance(error, trio.TooSlowError):
            return f"it did not answer within {self.timeout_s:g} s"
        if isinstance(error, BackendError):
            return str(error)
        return f"the request ended with {type(error).__name__}"  # Its text may quote a password.

    def _note(self, started_s: float, failure: str | None) -> None:
        if failure:
            self._log_rarely("a login backend has failed", cause=failure)
        elif self._failure:
            self._log_rarely("a login backend answers again")
        self._failure = failure
        self._note_duration(started_s)
        self._is_silent = bool(failure) and self._took_s >= 0.9 * self.timeout_s

    def _note_duration(self, started_s: float) -> None:
        self._ended_s = trio.current_time()
        self._took_s = self._ended_s - started_s
        if self._took_s >= SLOW_S and not self._failure:
            self._log_rarely("a login backend is slow", seconds=round(self._took_s, 1))

    def _log_rarely(self, event: str, **details: object) -> None:
        if trio.current_time() >= self._logged_s.get(event, -inf) + LOG_PERIOD_S:
            self._logged_s[event] = trio.current_time()
            self._log.warning(event, **details)

    def diagnose(self, report: Report, node: str) -> None:
        if (age_s := trio.current_time() - self._ended_s) > REPORTED_FOR_S:
            return
        if self._failure:
            finding = Finding(
                "login_backend_down",
                Severity.PROBLEM,
                what=f"Node {node} cannot use {self.server}.",
                why=f"The latest request, {age_s:.0f} s ago, failed: {self._failure}.",
                advice="Check that server, and its address and CA in this node's settings. "
                "Logins that need it are refused meanwhile, but internal users are not affected.",
                node=node,
            )
            report.add(finding)
        elif self._took_s >= SLOW_S:
            finding = Finding(
                "login_backend_slow",
                Severity.RISK,
                what=f"Node {node} waits long for {self.server}.",
                why=f"The latest request took at least {self._took_s:.1f} s, "
                f"and one that takes {self.timeout_s:g} s is refused.",
                advice="Check that server's load, and consider --auth-cache.",
                node=node,
            )
            report.add(finding)
