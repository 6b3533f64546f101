"""Slows down repeated failures to log in."""

import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from broker.auth.credentials import LoginError
from broker.pacing import pace

FIRST_DELAY_S = 0.05
MAX_DELAY_S = 2.0
MAX_WAIT_S = 6.0  # An attempt that would have to wait longer is refused unchecked.
FORGET_AFTER_S = 60.0
TRACKED_CLIENTS = 10_000

Key = tuple[str, ...]  # A host, and the user that it tries.


class _FailedLogins:
    """Tracks the delay imposed on one host after wrong passwords for one user."""

    def __init__(self) -> None:
        self.delay_s = FIRST_DELAY_S
        self.next_attempt_s = 0.0


class _Check:
    """The check of one password, for which other attempts wait."""

    def __init__(self, password: bytes) -> None:
        self.password, self.has_passed, self.done = password, False, trio.Event()


class LoginThrottle:
    """After a failure, spaces out the attempts for that user from that host.

    They wait before the check, so neither guessing in parallel nor disconnecting early reveals the
    result sooner.
    """

    def __init__(self) -> None:
        self._failed_logins: dict[Key, _FailedLogins] = {}
        self._checks_under_way: dict[Key, _Check] = {}

    @asynccontextmanager
    async def attempt(self, key: Key, password: bytes) -> AsyncIterator[None]:
        """Wait until the password may be checked. A LoginError from the block is a failure."""
        await self._wait_for_other_checks(key, password)
        await self._wait_for_next_attempt(key)
        check = _Check(password)
        self._checks_under_way.setdefault(key, check)
        try:
            try:
                yield
                check.has_passed = True
            finally:
                if self._checks_under_way.get(key) is check:
                    del self._checks_under_way[key]
                check.done.set()
        except LoginError:
            self._note_failure(key)
            await trio.sleep(FIRST_DELAY_S)
            raise
        self._failed_logins.pop(key, None)

    async def _wait_for_other_checks(self, key: Key, password: bytes) -> None:
        """A check may take time. Guesses that arrive meanwhile must not escape its delay."""
        while check := self._checks_under_way.get(key):
            await check.done.wait()
            await pace()
            if check.has_passed and hmac.compare_digest(check.password, password):
                return  # It is no guess, so one program's many connections need not take turns.

    async def _wait_for_next_attempt(self, key: Key) -> None:
        failed, now = self._failed_logins.get(key), trio.current_time()
        if failed is None:
            return
        if now > failed.next_attempt_s + FORGET_AFTER_S:
            del self._failed_logins[key]
            return
        attempt_s = max(now, failed.next_attempt_s)
        if attempt_s > now + MAX_WAIT_S:
            raise LoginError("too many failed logins")
        failed.next_attempt_s = attempt_s + failed.delay_s
        await trio.sleep_until(attempt_s)
        await pace()

    def _note_failure(self, key: Key) -> None:
        failed = self._failed_logins.pop(key) if key in self._failed_logins else _FailedLogins()
        self._failed_logins[key] = failed  # Reinserting keeps the dict in order of age.
        failed.delay_s = min(2 * failed.delay_s, MAX_DELAY_S)
        failed.next_attempt_s = max(failed.next_attempt_s, trio.current_time() + failed.delay_s)
        if len(self._failed_logins) > TRACKED_CLIENTS:
            del self._failed_logins[next(iter(self._failed_logins))]
