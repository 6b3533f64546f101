"""One connection to an LDAP server. Its methods block, so they run on a thread."""

import math
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import ldap3
from ldap3.core import results
from ldap3.core.exceptions import LDAPException
from ldap3.utils.conv import escape_bytes

from broker.auth.credentials import BackendError
from broker.auth.options import LdapAccount, LdapAddress, LdapOptions

MOST_ENTRIES = 1000  # From one search, and the most groups that a user's nested ones may be.
ANY_ENTRY = "(objectClass=*)"

_NO_SUCH_ENTRY = results.RESULT_NO_SUCH_OBJECT, results.RESULT_INVALID_DN_SYNTAX
# Servers differ in how they refuse an account that is unknown, locked or without a password.
_BIND_REFUSALS = (
    *_NO_SUCH_ENTRY,
    results.RESULT_INVALID_CREDENTIALS,
    results.RESULT_INAPPROPRIATE_AUTHENTICATION,
    results.RESULT_CONSTRAINT_VIOLATION,
    results.RESULT_UNWILLING_TO_PERFORM,
)

Scope = Literal["BASE", "LEVEL", "SUBTREE"]


class _ContextTls(ldap3.Tls):
    """Uses our TLS context. ldap3's own checks no certificate by default, and sends no SNI."""

    def __init__(self, context: ssl.SSLContext, server_name: str) -> None:
        super().__init__()
        self._context, self._server_name = context, server_name

    def wrap_socket(self, connection: Any, do_handshake: bool = False) -> None:
        socket = self._context.wrap_socket(connection.socket, server_hostname=self._server_name)
        connection.socket = socket


class LdapConnection:
    """Binds, and answers what queries ask of a directory.

    It raises LDAPException or OSError if the connection fails, and BackendError for a bad answer.
    """

    def __init__(self, address: LdapAddress, options: LdapOptions, context: ssl.SSLContext) -> None:
        self._address, self._options = address, options
        self.before_request: Callable[[], None] = lambda: None  # It may raise to give up.
        server = ldap3.Server(
            f"[{address.host}]" if ":" in address.host else address.host,
            address.port,
            use_ssl=address.uses_tls,
            tls=_ContextTls(context, options.tls.server_name or address.host),
            get_info=ldap3.NONE,
            connect_timeout=math.ceil(options.timeout_s),
        )
        self._ldap = ldap3.Connection(
            server,
            auto_referrals=False,  # ldap3 would send the password to any host that one names.
            auto_escape=False,
            check_names=False,
            read_only=True,
            receive_timeout=math.ceil(options.timeout_s),  # It must be a whole number.
        )
        self._parents: dict[tuple[str, str, bool], list[str]] = {}

    def open(self) -> None:
        self._ldap.open(read_server_info=False)
        wants_starttls = self._options.uses_starttls and not self._address.uses_tls
        if wants_starttls and not self._ldap.start_tls(read_server_info=False):
            raise BackendError("it refused StartTLS")

    def close(self) -> None:
        with suppress(LDAPException, OSError):
            self._ldap.unbind()
        if self._ldap.socket:  # ldap3 leaves it open if connecting has failed.
            self._ldap.socket.close()

    def bind(self, account: LdapAccount) -> bool:
        """Returns whether the server accepts the account. Later searches have its rights."""
        self.before_request()
        self._parents.clear()
        ldap = self._ldap
        ldap.authentication = ldap3.SIMPLE if account.name else ldap3.ANONYMOUS
        ldap.user, ldap.password = account.name, account.password  # As bytes it is sent unchanged.
        try:
            is_bound = ldap.bind(read_server_info=False)
        finally:
            ldap.password = ldap.request = None
        if not is_bound and ldap.result["result"] not in _BIND_REFUSALS:
            raise BackendError(f"it answered a bind with {ldap.result['description']}")
        return bool(is_bound)

    def find(self, base: str, attribute: str, value: str, is_deep: bool = True) -> list[str]:
        """The DNs of the entries below `base` that have this value."""
        entries = self._search(base, _equal(attribute, value), "SUBTREE" if is_deep else "LEVEL")
        if entries is None:
            raise BackendError(
                f"it has no entry {base}, or hides it from the account that searches"
            )
        return [entry["dn"] for entry in entries]

    def exists(self, dn: str) -> bool:
        return bool(self._search(dn, ANY_ENTRY, "BASE"))

    def values(self, dn: str, attribute: str) -> list[str]:
        return [
            value.decode(errors="replace")
            for entry in self._search(dn, ANY_ENTRY, "BASE", attribute) or ()
            for values in entry["raw_attributes"].values()
            for value in values or ()
        ]

    def lists(self, group: str, attribute: str, member: str) -> bool | None:
        """Whether the group itself has that member, or None if there is no such group."""
        entries = self._search(group, _equal(attribute, member), "BASE")
        return None if entries is None else bool(entries)

    def reaches(self, group: str, attribute: str, member: str, is_deep: bool) -> bool | None:
        """The same through groups within groups, which may form a cycle."""
        if not (entries := self._search(group, ANY_ENTRY, "BASE")):
            return None
        wanted = entries[0]["dn"].casefold()  # Spelt as the server spells it in other answers.
        seen, waiting = {member.casefold()}, [member]
        while waiting and len(seen) <= MOST_ENTRIES:
            for parent in self._groups_of(waiting.pop(0), attribute, is_deep):
                if parent.casefold() == wanted:
                    return True
                if parent.casefold() not in seen:
                    seen.add(parent.casefold())
                    waiting.append(parent)
        return None if waiting else False

    def _groups_of(self, member: str, attribute: str, is_deep: bool) -> list[str]:
        """Remembered until the next bind, since each tag's query follows the same groups."""
        if (key := (member, attribute, is_deep)) not in self._parents:
            base = self._options.group_base or self._options.lookup_base
            self._parents[key] = self.find(base, attribute, member, is_deep)
        return self._parents[key]

    def _search(
        self, base: str, condition: str, scope: Scope, attribute: str = ldap3.NO_ATTRIBUTES
    ) -> list[dict[str, Any]] | None:
        """None if there is no such base."""
        self.before_request()
        ldap = self._ldap
        ldap.search(base, condition, scope, ldap3.DEREF_NEVER, [attribute], MOST_ENTRIES)
        if ldap.result["result"] in _NO_SUCH_ENTRY:
            return None
        if ldap.result["result"] != results.RESULT_SUCCESS:
            raise BackendError(f"it answered a search with {ldap.result['description']}")
        return [entry for entry in ldap.response or () if entry["type"] == "searchResEntry"]


def _equal(attribute: str, value: str) -> str:
    """Every byte is escaped, so that none can have a meaning in the filter."""
    return f"({attribute}={escape_bytes(value.encode(errors='replace'))})"
