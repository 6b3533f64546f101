"""Checks the credentials of clients that log in."""

import re
from collections.abc import Collection

from structlog.typing import FilteringBoundLogger

from broker.auth.addresses import is_loopback
from broker.auth.backend import MAX_NAME_CHARACTERS, directory_name
from broker.auth.backends import LoginBackends
from broker.auth.chain import BackendChain
from broker.auth.credentials import (
    Credentials,
    LoginError,
    Origin,
    PasswordCredentials,
    Principal,
)
from broker.auth.options import LDAP
from broker.auth.throttle import LoginThrottle
from broker.pacing import pace

__all__ = ["Authenticator", "LoginError"]

# A JWT begins with {" in base64. A name that is meant for LDAP is in lower case by now.
_TOKEN = re.compile(r"eyJ[\w-]{8,}\.[\w.-]*", re.IGNORECASE)


class Authenticator:
    """Passes logins to the backends, and applies the rules that hold for all of them."""

    def __init__(
        self, backends: LoginBackends, loopback_users: Collection[str], log: FilteringBoundLogger
    ) -> None:
        self.failures, self.loopback_users = 0, loopback_users
        self._backends, self._log, self._throttle = backends, log, LoginThrottle()

    async def authenticate(
        self, credentials: Credentials, origin: Origin, is_for_api: bool
    ) -> Principal:
        """Raises LoginError, and logs its cause."""
        await pace()  # Each check is cheap, but thousands may be due in one turn.
        chain = self._backends.api_chain if is_for_api else self._backends.chain
        source, name = self._backends.claimed_user(credentials)
        name = name[:MAX_NAME_CHARACTERS]
        try:
            if isinstance(credentials, PasswordCredentials):
                key = origin.host, source, name
                async with self._throttle.attempt(key, credentials.password):
                    return await self._check(chain, credentials, origin)
            # TLS has verified the certificate, so there is nothing to guess and no need to delay.
            if credentials.name is None:
                raise LoginError("the client showed no certificate that names a user")
            return await self._check(chain, credentials, origin)
        except LoginError as error:
            self.failures += 1
            error.user = _TOKEN.sub("(a token)", name)  # A client may give one as its user name.
            self._log.warning(
                "login refused", client=origin.host, user=error.user, cause=str(error)
            )
            raise

    async def _check(
        self, chain: BackendChain, credentials: Credentials, origin: Origin
    ) -> Principal:
        user = await chain.log_in(credentials, origin)
        if self._is_loopback_user(user) and not is_loopback(origin.host):
            raise LoginError(f"{user.name} may connect only from this machine; see loopback_users")
        return user

    def _is_loopback_user(self, user: Principal) -> bool:
        if user.login_backend == LDAP:
            return directory_name(user.name) in map(directory_name, self.loopback_users)
        return user.name in self.loopback_users
