"""Reads tags and rights from a token's scopes, by RabbitMQ's grammar."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from broker.auth.credentials import LoginError
from broker.auth.options import ResourceServer
from broker.auth.rights import Question, ResourceQuestion, Rights, TopicQuestion

MOST_SCOPES = 2048
TAG_PREFIX = "tag:"
# The second is where Keycloak's requesting party tokens have them.
SCOPE_CLAIMS = "scope", "authorization.permissions.scopes"

Claims = Mapping[str, Any]
Wildcard = list[str]  # The text before, between and after the stars.

_RIGHT = re.compile(r"(configure|write|read):([^/]*)/([^/]*)(?:/([^/]*))?")
_VARIABLE = re.compile(r"\{([^{}]*)\}")


def scopes_in(claims: Claims, server: ResourceServer) -> list[str]:
    """The scopes that are meant for this server, without their prefix. Raises LoginError."""
    paths = *SCOPE_CLAIMS, *server.scope_claims
    listed = [scope for path in paths for scope in _scopes_at(claims, path, server.audience)]
    listed += [scope for each in listed for scope in server.scope_aliases.get(each, "").split()]
    prefix = f"{server.audience}." if server.scope_prefix is None else server.scope_prefix
    scopes = [
        each.removeprefix(prefix) for each in dict.fromkeys(listed) if each.startswith(prefix)
    ]
    if len(scopes) > MOST_SCOPES:
        raise LoginError(f"the token has over {MOST_SCOPES} scopes")
    return scopes


def tags_in(scopes: Sequence[str]) -> tuple[str, ...]:
    return tuple(each.removeprefix(TAG_PREFIX) for each in scopes if each.startswith(TAG_PREFIX))


def _scopes_at(value: object, path: str, audience: str) -> Iterator[str]:
    """Follow a path such as realm_access.roles, through lists too."""
    if not path:
        if isinstance(value, dict):  # Scopes without their prefix, by audience.
            yield from (f"{audience}.{each}" for each in words_in(value.get(audience)))
        else:
            yield from words_in(value)
    elif isinstance(value, list):
        for each in value:
            if isinstance(each, dict):
                yield from _scopes_at(each, path, audience)
    elif isinstance(value, dict):
        # A claim's own name may have dots, as Auth0's https://example.com/roles does.
        first, _, rest = (path, "", "") if path in value else path.partition(".")
        yield from _scopes_at(value.get(first), rest, audience)


def words_in(value: object) -> list[str]:
    """From a list or a text. Other white space than " " is part of a word, as for the provider."""
    if isinstance(value, list):
        return [each for each in value if isinstance(each, str)]
    return list(filter(None, value.split(" "))) if isinstance(value, str) else []


class _Grant(NamedTuple):
    """One scope, with its variables filled in."""

    right: str
    vhost: Wildcard
    name: Wildcard
    routing_key: Wildcard | None


class ScopeRights(Rights):
    """Grants what the scopes of one token allow."""

    def __init__(self, scopes: Sequence[str], claims: Claims) -> None:
        self._scopes = [each for each in scopes if _RIGHT.fullmatch(each)]
        used = [name for each in self._scopes for name in _VARIABLE.findall(each)]
        self._variables = {name: claims[name] for name in used if isinstance(claims.get(name), str)}
        self._grants: tuple[str | None, list[_Grant]] = None, []  # In the latest vhost.

    def decide(self, question: Question) -> bool:
        grants = self._grants_in(question.vhost)
        if not isinstance(question, ResourceQuestion | TopicQuestion):
            return bool(grants)
        for right, _, name, key in grants:
            if right != question.right or not _matches(name, question.name):
                continue
            # As in RabbitMQ, a scope without a third part allows no routing key.
            if isinstance(question, ResourceQuestion) or (
                key and _matches(key, question.routing_key)
            ):
                return True
        return False

    def describe(self) -> list[str]:
        return self._scopes

    def _grants_in(self, vhost: str) -> list[_Grant]:
        if self._grants[0] != vhost:
            variables = self._variables | {"vhost": vhost}
            grants = (_grant(scope, variables) for scope in self._scopes)
            self._grants = vhost, [each for each in grants if each and _matches(each.vhost, vhost)]
        return self._grants[1]


def _grant(scope: str, variables: Mapping[str, str]) -> _Grant | None:
    """None if the scope names a claim that the token lacks."""
    found = _RIGHT.fullmatch(scope)
    assert found is not None
    try:
        vhost, name = _wildcard(found[2], variables), _wildcard(found[3], variables)
        key = None if found[4] is None else _wildcard(found[4], variables)
    except KeyError:
        return None
    return _Grant(found[1], vhost, name, key)


def _wildcard(pattern: str, variables: Mapping[str, str]) -> Wildcard:
    """A variable's value stays plain text, even if it has a star or a percent sign."""
    return [
        "".join(
            variables[piece] if position % 2 else unquote_plus(piece)
            for position, piece in enumerate(_VARIABLE.split(part))
        )
        for part in pattern.split("*")
    ]


def _matches(wildcard: Wildcard, text: str) -> bool:
    first, last = wildcard[0], wildcard[-1]
    if len(wildcard) == 1:
        return text == first
    start, end = len(first), len(text) - len(last)
    if start > end or not (text.startswith(first) and text.endswith(last)):
        return False
    for part in wildcard[1:-1]:
        if (found := text.find(part, start, end)) < 0:
            return False
        start = found + len(part)
    return True
