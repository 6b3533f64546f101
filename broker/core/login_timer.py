"""Ends a connection whose token has expired, and has a backend's answers asked for again."""

from collections.abc import Callable

from broker.auth.access import AccessControl
from broker.core.guard import Guard
from broker.model.errors import LoginExpiredError
from broker.timers import Timers

RECHECK_S = 60  # How long a connection relies on an answer of an LDAP server or an HTTP backend.


class LoginTimer:
    """Watches one connection's login. A user of the catalog needs no timer, and gets none."""

    def __init__(
        self, access: AccessControl, guard: Guard, timers: Timers, now_ms: Callable[[], int]
    ) -> None:
        self._access, self._guard, self._timers, self._now_ms = access, guard, timers, now_ms
        self._is_stopped = False

    def start(self) -> None:
        principal = self._access.principal
        if self._is_stopped or (principal.rights is None and principal.expires_at_ms is None):
            return
        if self._left_s() <= 0:
            self._access.withdraw_rights()  # It expired during the handshake.
        # The wall clock may jump, so the wait is never longer than RECHECK_S.
        self._timers.call_within(self, min(RECHECK_S, self._left_s()), self._guard(self._check))

    def stop(self) -> None:
        self._is_stopped = True
        self._timers.cancel(self)

    def _left_s(self) -> float:
        expires_at_ms = self._access.principal.expires_at_ms
        return RECHECK_S if expires_at_ms is None else (expires_at_ms - self._now_ms()) / 1000

    def _check(self) -> None:
        """The guard closes the connection with the error that this raises."""
        if self._left_s() <= 0:
            self._access.withdraw_rights()
            raise LoginExpiredError(f"the token of user '{self._access.user}' has expired")
        self._access.forget_answers()
        self.start()
