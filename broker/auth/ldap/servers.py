"""Runs work on an LDAP connection in a thread, on the first of several servers that answers."""

import ssl
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio
from ldap3.core.exceptions import LDAPException
from structlog.typing import FilteringBoundLogger

from broker.auth.client_tls import client_context
from broker.auth.credentials import BackendError
from broker.auth.ldap.connection import LdapConnection
from broker.auth.monitor import ServerMonitor
from broker.auth.options import LdapAddress, LdapOptions

THREADS = 8  # For each server, and so also its connections.
REUSE_WITHIN_S = 60  # A firewall may have dropped a connection that was idle for longer.

T = TypeVar("T")
Job = Callable[[LdapConnection], T]


class LdapServers:
    """Keeps to one server for as long as it answers, and then moves on to the next."""

    def __init__(self, options: LdapOptions, log: FilteringBoundLogger) -> None:
        """Raises FatalError."""
        context = client_context(options.tls)
        self._servers = [_Server(address, options, context, log) for address in options.servers]
        self.monitors = [server.monitor for server in self._servers]

    async def run(self, job: Job[T]) -> T:
        """Raises BackendError if no server could do it. The job must begin with a bind."""
        causes = []
        for server in list(self._servers):
            try:
                return await server.run(job)
            except BackendError as error:
                causes.append(str(error))
                self._servers.remove(server)
                self._servers.append(server)
        raise BackendError(", and ".join(causes))


class _Server:
    """Holds the threads and the idle connections for one LDAP server."""

    def __init__(
        self,
        address: LdapAddress,
        options: LdapOptions,
        context: ssl.SSLContext,
        log: FilteringBoundLogger,
    ) -> None:
        self._address, self._options, self._context = address, options, context
        self.monitor = ServerMonitor(f"the LDAP server {address}", options.timeout_s, log)
        self._threads = trio.CapacityLimiter(THREADS)
        self._idle: deque[tuple[LdapConnection, float]] = deque()  # With the time of its last use.

    async def run(self, job: Job[T]) -> T:
        """After a timeout the thread ends at its next request, or when its socket times out."""
        async with self.monitor.request():
            return await trio.to_thread.run_sync(
                self._run_in_thread, job, limiter=self._threads, abandon_on_cancel=True
            )

    def _run_in_thread(self, job: Job[T]) -> T:
        try:
            if kept := self._take_idle():
                with suppress(LDAPException, OSError):  # The server may have closed it.
                    return self._use(kept, job, is_open=True)
            connection = LdapConnection(self._address, self._options, self._context)
            return self._use(connection, job, is_open=False)
        except (LDAPException, OSError) as error:
            raise BackendError(f"the connection failed ({error})") from None
        except (
            LookupError,
            TypeError,
            ValueError,
        ):  # ldap3 raises these for bytes that it cannot decode.
            raise BackendError(
                "its answer is not LDAP; is that the right port, and is TLS on?"
            ) from None

    def _take_idle(self) -> LdapConnection | None:
        with suppress(IndexError):
            while True:
                connection, used_s = self._idle.popleft()
                if time.monotonic() < used_s + REUSE_WITHIN_S:
                    return connection
                connection.close()
        return None

    def _use(self, connection: LdapConnection, job: Job[T], is_open: bool) -> T:
        connection.before_request = trio.from_thread.check_cancelled
        try:
            if not is_open:
                connection.open()
            result = job(connection)
        except BaseException:
            connection.close()
            raise
        self._idle.append((connection, time.monotonic()))
        return result
