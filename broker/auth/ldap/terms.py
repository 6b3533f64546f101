"""Reads and writes Erlang terms, in which RabbitMQ's LDAP queries are written."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

MOST_NESTED = 50

Term: TypeAlias = "str | int | Atom | tuple[Term, ...] | list[Term]"

_TOKEN = re.compile(
    r"""(?P<space>\s+|%.*)
    | (?P<mark>[{}\[\],.])
    | (?P<number>[0-9]{1,18})
    | (?P<atom>[a-z][\w@]*) | '(?P<quoted>(?:[^'\\]|\\.)*)'
    | "(?P<text>(?:[^"\\]|\\.)*)" | <<\s*"(?P<binary>(?:[^"\\]|\\.)*)"(?:/utf8)?\s*>>
    | (?P<other>.)""",
    re.VERBOSE,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "s": " "}
_CHARACTER_CODES = "bdefvx^01234567"  # To Erlang, \d is the character DEL, and not a digit.
_CLOSING = {"{": "}", "[": "]"}


class Atom(str):
    """An Erlang atom, as opposed to a string."""


class _Token(NamedTuple):
    """A mark, or else a term that has no parts."""

    mark: str
    line: int
    value: Term = ""


def parse_term(text: str) -> Term:
    """Raises ValueError. Its text does not quote the input, which may hold a password."""
    tokens = _tokens(text)
    term = _term(next(tokens), tokens, 0)
    if (token := next(tokens)).mark == ".":
        token = next(tokens)
    if token.mark != "end":
        raise _unexpected(token, "the end")
    return term


def write_term(term: Term) -> str:
    match term:
        case Atom():
            return term if re.fullmatch(r"[a-z]\w*", term) else _quoted(term, "'")
        case str():
            return _quoted(term, '"')
        case tuple():
            return "{" + ", ".join(map(write_term, term)) + "}"
        case list():
            return "[" + ", ".join(map(write_term, term)) + "]"
    return str(term)


def _quoted(text: str, quote: str) -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote


def _tokens(text: str) -> Iterator[_Token]:
    line = 1
    for found in _TOKEN.finditer(text):
        kind = found.lastgroup or ""
        if kind in ("mark", "other"):
            yield _Token(found[0], line)
        elif kind == "number":
            yield _Token("", line, int(found[0]))
        elif kind != "space":
            value = re.sub(r"\\(.)", partial(_unescaped, line), found[kind])
            yield _Token("", line, Atom(value) if kind in ("atom", "quoted") else value)
        line += found[0].count("\n")
    while True:
        yield _Token("end", line)


def _unescaped(line: int, escape: re.Match[str]) -> str:
    if escape[1] in _CHARACTER_CODES:
        raise ValueError(
            f"its line {line} has {escape[0]}, which Erlang reads as a character's code; "
            "in a pattern or a DN, write its backslash twice"
        )
    return _ESCAPES.get(escape[1], escape[1])


def _term(first: _Token, tokens: Iterator[_Token], depth: int) -> Term:
    if not first.mark:
        return first.value
    if first.mark not in _CLOSING:
        raise _unexpected(first, 'an atom, a "string", a {tuple} or a [list]')
    if depth == MOST_NESTED:
        raise ValueError(f"its terms are nested more than {MOST_NESTED} deep")
    closing, parts, token = _CLOSING[first.mark], list[Term](), next(tokens)
    while token.mark != closing:
        if parts:
            if token.mark != ",":
                raise _unexpected(token, f"a comma or {closing}")
            token = next(tokens)
        parts.append(_term(token, tokens, depth + 1))
        token = next(tokens)
    return tuple(parts) if closing == "}" else parts


def _unexpected(token: _Token, expected: str) -> ValueError:
    found = {"": "a value", "end": "the end"}.get(token.mark, repr(token.mark))
    return ValueError(f"expected {expected} in its line {token.line}, but found {found}")
