"""Ends a connection whose token has expired, or whose backend no longer allows it."""

from collections.abc import Callable
from contextlib import suppress

import trio

from broker.auth.access import AccessControl, BackendUnavailableError
from broker.auth.options import HTTP_BACKEND, LDAP
from broker.auth.rights import Right
from broker.core.guard import Guard
from broker.model.errors import BrokerError, ForcedCloseError, LoginExpiredError
from broker.timers import Timers

RECHECK_S = 60  # How long a connection relies on an answer of an LDAP server or an HTTP backend.


class LoginTimer:
    """Watches one connection's login. A user of the catalog needs no timer, and gets none."""

    def __init__(
        self,
        access: AccessControl,
        streams_in_use: Callable[[], list[tuple[Right, str]]],
        guard: Guard,
        timers: Timers,
        now_ms: Callable[[], int],
        nursery: trio.Nursery,
    ) -> None:
        self._access, self._streams_in_use, self._guard = access, streams_in_use, guard
        self._timers, self._now_ms, self._nursery = timers, now_ms, nursery
        self._is_stopped = False

    def start(self) -> None:
        principal = self._access.principal
        if self._is_stopped or (principal.rights is None and principal.expires_at_ms is None):
            return
        if self._left_s() <= 0:
            self._access.withdraw_rights()  # It expired during the handshake.
        # The wall clock may jump, so the wait is never longer than RECHECK_S.
        self._timers.call_within(self, min(RECHECK_S, self._left_s()), self._on_due)

    def stop(self) -> None:
        self._is_stopped = True
        self._timers.cancel(self)

    def _left_s(self) -> float:
        expires_at_ms = self._access.principal.expires_at_ms
        return RECHECK_S if expires_at_ms is None else (expires_at_ms - self._now_ms()) / 1000

    def _on_due(self) -> None:
        if self._left_s() <= 0:
            self._close(LoginExpiredError(f"the token of user '{self._access.user}' has expired"))
            return
        self._access.forget_answers()
        if self._access.principal.rights_backend in (LDAP, HTTP_BACKEND):
            self._nursery.start_soon(self._ask_again)
        self.start()

    async def _ask_again(self) -> None:
        """These rights are in use without further requests, which would have them checked."""
        access = self._access
        with suppress(BackendUnavailableError):
            lost = None if await access.may_still_enter() else f"access to vhost '{access.vhost}'"
            for right, stream in dict.fromkeys(self._streams_in_use()):
                if not (lost or await access.allows(right, "queue", stream)):
                    lost = f"{right} access to stream '{stream}'"
            if lost and not self._is_stopped:
                self._close(ForcedCloseError(f"user '{access.user}' has lost {lost}"))

    def _close(self, error: BrokerError) -> None:
        self._access.withdraw_rights()
        self._guard(_raise)(error)


def _raise(error: BrokerError) -> None:
    """A connection's guard closes it with such an error."""
    raise error
