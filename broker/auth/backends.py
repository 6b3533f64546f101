"""Builds the login backends that the settings name. Their libraries are imported only then."""

from collections.abc import Callable
from importlib import import_module
from random import Random
from typing import TYPE_CHECKING

import trio
from structlog.typing import FilteringBoundLogger

from broker.auth.backend import Backend, InternalBackend
from broker.auth.cache import AnswerCache, CachedBackend
from broker.auth.chain import BackendChain
from broker.auth.credentials import Credentials, PasswordCredentials
from broker.auth.options import HTTP_BACKEND, INTERNAL, LDAP, OAUTH2, LoginOptions
from broker.model.findings import Report

if TYPE_CHECKING:
    from broker.auth.oauth2.console import ConsoleLogin

# httpx imports httpcore only when the first client is made.
_MODULES = {
    OAUTH2: ("broker.auth.oauth2.backend", "httpcore"),
    LDAP: ("broker.auth.ldap.backend",),
    HTTP_BACKEND: ("broker.auth.http_backend", "httpcore"),
}


def import_backends(options: LoginOptions) -> None:
    """Call this before the event loop runs, which the imports would hold up."""
    for backend in options.backends:
        for module in _MODULES.get(backend, ()):
            import_module(module)


class LoginBackends:
    """Holds a worker's backends, and the chains of them for clients and for the HTTP API."""

    def __init__(
        self,
        options: LoginOptions,
        internal: InternalBackend,
        node: str,
        now_ms: Callable[[], int],
        random: Random,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        """Raises FatalError if a key or a certificate cannot be used."""
        self._internal, self._node = internal, node
        self._all: dict[str, Backend] = {INTERNAL: internal}
        self.console_logins: list[ConsoleLogin] = []
        if OAUTH2 in options.backends:
            from broker.auth.oauth2.backend import TokenBackend

            tokens = TokenBackend(options.resource_servers, options.timeout_s, now_ms, nursery, log)
            self._all[OAUTH2], self.console_logins = tokens, tokens.console_logins(random)
        if LDAP in options.backends:
            from broker.auth.ldap.backend import LdapBackend

            self._all[LDAP] = LdapBackend(options.ldap, log)
        if HTTP_BACKEND in options.backends:
            from broker.auth.http_backend import HttpBackend

            self._all[HTTP_BACKEND] = HttpBackend(options.http, log)
        # The other two answer from memory, so a cache would only delay changes.
        if cached := [n for n in (LDAP, HTTP_BACKEND) if n in options.cache.backends]:
            cache = AnswerCache(options.cache, random.randbytes(32))
            self._all |= {
                n: CachedBackend(n, self._all[n], cache) for n in cached if n in self._all
            }
        self.chain = BackendChain(options.chain, self._all)
        self.api_chain = BackendChain(options.api_chain, self._all)

    def claimed_user(self, credentials: Credentials) -> tuple[str, str]:
        """The backend that reads a user from the credentials, if one does, and that user."""
        if isinstance(credentials, PasswordCredentials):
            for name, backend in self._all.items():
                is_exact = name == LDAP and self._internal.knows(credentials.name)
                if not is_exact and (user := backend.claimed_user(credentials)) is not None:
                    return name, user
        return "", credentials.name or ""

    async def diagnose(self, report: Report) -> None:
        for backend in self._all.values():
            for monitor in backend.monitors:
                monitor.diagnose(report, self._node)
