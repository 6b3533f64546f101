"""Checks a login by binding to a directory, and answers questions about rights by its queries."""

from functools import partial
from typing import NamedTuple, NoReturn

from structlog.typing import FilteringBoundLogger

from broker.auth.backend import Backend, directory_name, require_usable, with_rights
from broker.auth.credentials import (
    BackendError,
    CertificateCredentials,
    Credentials,
    LoginError,
    Origin,
    PasswordCredentials,
    Principal,
)
from broker.auth.ldap.connection import LdapConnection
from broker.auth.ldap.queries import Context, Query, parse_query, parse_tag_queries
from broker.auth.ldap.servers import LdapServers
from broker.auth.ldap.templates import Variables, fill, fill_dn, user_variables
from broker.auth.options import LDAP, LdapAccount, LdapOptions
from broker.auth.rights import (
    Question,
    ResourceQuestion,
    Rights,
    TopicQuestion,
    VHostQuestion,
    variables_of,
)


class _Found(NamedTuple):
    """A user's entry, and the account with which queries about it are made."""

    dn: str
    account: LdapAccount
    is_own: bool = False  # Whether that is the user's own account.


class LdapBackend(Backend):
    """Finds a user's entry, binds as it, and runs the queries for its tags."""

    def __init__(self, options: LdapOptions, log: FilteringBoundLogger) -> None:
        self._options, self._servers = options, LdapServers(options, log)
        self.monitors = self._servers.monitors
        self._tag_queries = parse_tag_queries(options.tag_queries)
        self._queries: dict[type, Query] = {
            VHostQuestion: parse_query(options.vhost_query),
            ResourceQuestion: parse_query(options.resource_query),
            TopicQuestion: parse_query(options.topic_query),
        }

    def claimed_user(self, credentials: PasswordCredentials) -> str:
        """All spellings of a name must share one delay."""
        return directory_name(credentials.name)

    async def log_in(self, credentials: Credentials, origin: Origin) -> Principal:
        name, password = require_usable(credentials)
        outcome = await self._servers.run(partial(self._log_in, name, password, origin))
        if isinstance(outcome, str):
            raise LoginError(outcome)
        found, tags = outcome
        rights = _LdapRights(self._queries, self._servers, name, found, origin)
        return Principal(name, tags, rights, LDAP, LDAP, origin)

    async def authorize(self, user: Principal, credentials: Credentials) -> Principal:
        """The password is sent only if the queries must be made as the user."""
        if self._options.query_account:
            credentials = CertificateCredentials(user.name)  # A name that is already proved.
        source = await self.log_in(credentials._replace(name=user.name), user.origin)
        return with_rights(user, source)

    # These run on a thread.

    def _log_in(
        self, name: str, password: bytes | None, origin: Origin, server: LdapConnection
    ) -> tuple[_Found, tuple[str, ...]] | str:
        """Returns the cause of a refusal, since an exception would cost the connection."""
        variables = user_variables(name)
        try:
            if password is None:
                found = self._find_without_password(variables, server)
            else:
                found = self._find_by_binding(variables, password, server)
        except BackendError:
            raise
        except LoginError as refusal:
            return str(refusal)
        context = Context({**origin.details, **variables, "user_dn": found.dn}, lambda: server)
        return found, tuple(tag for tag, query in self._tag_queries if query(context))

    def _find_by_binding(self, user: Variables, password: bytes, server: LdapConnection) -> _Found:
        options, dn = self._options, None
        if options.lookup_attribute and options.lookup_account:
            _bind_service(server, options.lookup_account)
            dn = self._look_up(user, server)
        own = LdapAccount(dn or _filled(options.user_bind or options.user_dn, user), password)
        if not server.bind(own):
            raise LoginError("invalid credentials")
        if options.lookup_attribute and dn is None:
            dn = self._look_up(user, server)
        if options.query_account:
            _bind_service(server, options.query_account)
        account = options.query_account or own
        return _Found(dn or _filled(options.user_dn, user), account, account is own)

    def _find_without_password(self, user: Variables, server: LdapConnection) -> _Found:
        options = self._options
        if (account := options.query_account) is None:
            raise LoginError("a login without a password needs an account for LDAP queries")
        if options.lookup_attribute:
            _bind_service(server, options.lookup_account or account)
            dn = self._look_up(user, server)
            _bind_service(server, account)
        else:
            _bind_service(server, account)
            if not server.exists(dn := _filled(options.user_dn, user)):
                raise LoginError("the directory has no such user")
        return _Found(dn, account)

    def _look_up(self, user: Variables, server: LdapConnection) -> str:
        options, value = self._options, fill(self._options.user_dn, user)
        found = server.find(options.lookup_base, options.lookup_attribute, value) if value else []
        if len(found) != 1:
            raise LoginError(f"{len(found)} entries have that {options.lookup_attribute}")
        return found[0]


def _filled(template: str, user: Variables) -> str:
    if not (name := fill_dn(template, user)):
        raise LoginError(r"the user name must read DOMAIN\USER")
    return name


def _bind_service(server: LdapConnection, account: LdapAccount) -> None:
    if not server.bind(account):
        raise BackendError(f"it refused the bind of {account.name or 'an anonymous user'}")


class _NeedsServerError(Exception):
    """A query cannot be answered from its variables alone."""


def _without_server() -> NoReturn:
    raise _NeedsServerError


class _LdapRights(Rights):
    """Runs the query for each question about one user."""

    def __init__(
        self,
        queries: dict[type, Query],
        servers: LdapServers,
        name: str,
        found: _Found,
        origin: Origin,
    ) -> None:
        self._queries, self._servers = queries, servers
        self._name, self._found, self._details = name, found, origin.details
        self._user = user_variables(name) | {"user_dn": found.dn}

    def decide(self, question: Question) -> bool | None:
        try:
            context = Context(self._variables(question), _without_server)
            return bool(self._queries[type(question)](context))
        except _NeedsServerError:
            return None

    async def ask(self, question: Question) -> bool:
        def run_query(server: LdapConnection) -> bool:
            if not self._found.is_own:
                _bind_service(server, self._found.account)
            elif not server.bind(self._found.account):
                return False  # The account was locked, or its password changed, since the login.
            context = Context(self._variables(question), lambda: server)
            return bool(self._queries[type(question)](context))

        return await self._servers.run(run_query)

    def describe(self) -> list[str]:
        return [f"The LDAP queries are run for {self._found.dn}."]

    def _variables(self, question: Question) -> Variables:
        return {**self._details, **variables_of(question, self._name, self._details), **self._user}
