"""RabbitMQ's language of LDAP queries. A query is checked at start, and becomes a function.

A query gives True, False, or None if it cannot be decided, as when it names a group that does not
exist. None grants nothing, and `not` leaves it None, so a misspelt group lets nobody in.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import regex

from broker.auth.ldap.templates import QUERY_VARIABLES, Variables, checked_template, fill, fill_dn
from broker.auth.ldap.terms import Atom, Term, parse_term
from broker.catalog.patterns import Pattern
from broker.model.errors import BrokerError

CACHED_PATTERNS = 1024
FORMS = {
    "constant": "{constant, true}",
    "exists": '{exists, "DN"}',
    "in_group": '{in_group, "DN"} or {in_group, "DN", "member"}',
    "in_group_nested": '{in_group_nested, "DN"}, with "member" and subtree or onelevel if needed',
    "for": "{for, [{permission, read, QUERY}, ...]}",
    "not": "{'not', QUERY}",
    "and": "{'and', [QUERY, ...]}",
    "or": "{'or', [QUERY, ...]}",
    "equals": "{equals, STRING, STRING}",
    "match": "{match, STRING, PATTERN}",
}
_SCOPES = "subtree", "singlelevel", "single_level", "onelevel", "one_level"


class Directory(Protocol):
    """What queries need of an LDAP server."""

    def exists(self, dn: str) -> bool: ...
    def values(self, dn: str, attribute: str) -> list[str]: ...
    def lists(self, group: str, attribute: str, member: str) -> bool | None: ...
    def reaches(self, group: str, attribute: str, member: str, is_deep: bool) -> bool | None: ...


class Context(NamedTuple):
    """What a query is about. `directory` raises if it may not be used at this point."""

    variables: Variables
    directory: Callable[[], Directory]


Query = Callable[[Context], bool | None]
Strings = Callable[[Context], list[str] | None]


def parse_query(text: str) -> Query:
    """Raises ValueError, which names the part that is not supported."""
    return _query(parse_term(text))


def parse_tag_queries(text: str) -> list[tuple[str, Query]]:
    """From [{administrator, QUERY}, ...]. Raises ValueError."""
    pairs = []
    for each in listed if isinstance(listed := parse_term(text), list) else [listed, None]:
        match each:
            case tuple([Atom() as tag, tuple() as query]):
                pairs.append((str(tag), _query(query)))
            case _:
                raise ValueError("expected a list such as [{administrator, QUERY}, ...]")
    return pairs


def _query(term: Term) -> Query:
    if not (isinstance(term, tuple) and term and isinstance(term[0], Atom)):
        raise ValueError("expected a query such as {constant, true}")
    match term:
        case ("constant", "true" | "false" as value):
            return lambda _: value == "true"
        case ("exists", str(dn)):
            return _about(dn, lambda directory, dn, _: directory.exists(dn))
        case ("in_group", str(dn), *more) if len(more) <= 1:
            member = _attribute(more[0] if more else "member")
            return _about(dn, lambda directory, dn, user: directory.lists(dn, member, user))
        case ("in_group_nested", str(dn), *more) if len(more) <= 2:
            member, is_deep = _attribute(more[0] if more else "member"), _is_deep(more[1:])
            return _about(dn, lambda server, dn, user: server.reaches(dn, member, user, is_deep))
        case ("for", list(cases)):
            return partial(_choose, [_case(each) for each in cases])
        case ("not", negated):
            return partial(_negate, _query(negated))
        case ("and" | "or" as operator, list(parts)):
            return partial(_combine, operator == "or", [_query(each) for each in parts])
        case ("equals", left, right):
            return partial(_compare, str.__eq__, _strings(left), _strings(right))
        case ("match", subject, pattern):
            return partial(_compare, _matches, _strings(subject), _patterns(pattern))
    if term[0] in FORMS:
        raise ValueError(f"the query {term[0]} must read {FORMS[term[0]]}")
    raise ValueError(f"the query {term[0]} is not supported; there are {', '.join(FORMS)}")


def _about(template: str, look: Callable[[Directory, str, str], bool | None]) -> Query:
    """A query that passes the directory, the filled template and the user's DN to `look`."""
    checked_template(template, QUERY_VARIABLES)

    def query(context: Context) -> bool | None:
        dn = fill_dn(template, context.variables)
        return look(context.directory(), dn, context.variables["user_dn"]) if dn else None

    return query


def _attribute(term: Term) -> str:
    if not (isinstance(term, str) and is_attribute_name(term)):
        raise ValueError('expected the name of an attribute, such as "member"')
    return term


def is_attribute_name(text: str) -> bool:
    """It may name a matching rule, as Active Directory's member:1.2.840.113556.1.4.1941: does."""
    return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.;:-]*", text))


def _is_deep(scope: list[Term]) -> bool:
    if scope and scope[0] not in _SCOPES:
        raise ValueError("the scope of in_group_nested must be subtree or onelevel")
    return scope in ([], ["subtree"])


def _case(term: Term) -> tuple[str, str, Query]:
    match term:
        case tuple([Atom() as variable, str(value), query]) if variable in QUERY_VARIABLES:
            return variable, value, _query(query)
    raise ValueError(f"the query for must read {FORMS['for']}, with the name of a variable first")


def _strings(term: Term, escape: Callable[[str], str] = str) -> Strings:
    match term:
        case str(template) | tuple(["string", str(template)]):
            checked_template(template, QUERY_VARIABLES)
            return lambda context: _one(fill(template, context.variables, escape))
        case tuple(["attribute", str(template), name]):
            checked_template(template, QUERY_VARIABLES)
            return partial(_values, template, _attribute(name))
    raise ValueError('expected {string, "TEXT"} or {attribute, "DN", "NAME"} to compare')


def _patterns(term: Term) -> Strings:
    """A pattern that is written in the query is tried now, so that a bad one stops the start."""
    patterns = _strings(term, regex.escape)
    match term:
        case str(template) | tuple(["string", str(template)]):
            try:
                Pattern(fill(template, dict.fromkeys(QUERY_VARIABLES, "x")) or "")
            except BrokerError as error:
                raise ValueError(error.detail) from None
    return patterns


# What the queries do


def _one(text: str | None) -> list[str] | None:
    return None if text is None else [text]


def _values(template: str, attribute: str, context: Context) -> list[str] | None:
    dn = fill_dn(template, context.variables)
    return context.directory().values(dn, attribute) if dn else None


def _choose(cases: list[tuple[str, str, Query]], context: Context) -> bool | None:
    for variable, value, query in cases:
        if context.variables.get(variable) == value:
            return query(context)
    return None


def _negate(query: Query, context: Context) -> bool | None:
    return None if (result := query(context)) is None else not result


def _combine(decisive: bool, queries: list[Query], context: Context) -> bool | None:
    return _first(decisive, (query(context) for query in queries))


def _compare(
    test: Callable[[str, str], bool | None], left: Strings, right: Strings, context: Context
) -> bool | None:
    """An attribute may have several values, and one that passes is enough."""
    lefts, rights = left(context), right(context)
    if lefts is None or rights is None:
        return None
    return _first(True, (test(each, other) for each in lefts for other in rights))


def _first(decisive: bool, results: Iterable[bool | None]) -> bool | None:
    """One True decides an `or`, and one False an `and`."""
    otherwise: bool | None = not decisive
    for result in results:
        if result is decisive:
            return decisive
        if result is None:
            otherwise = None
    return otherwise


_compiled = lru_cache(CACHED_PATTERNS)(Pattern)


def _matches(subject: str, pattern: str) -> bool | None:
    try:
        return _compiled(pattern).search(subject)
    except BrokerError:
        return None
