"""Compiles the SQL filter expressions that select a stream's messages, as RabbitMQ reads them.

An expression becomes nested functions of a message's fields. None stands for SQL's unknown.
"""

import operator
import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from broker.formats.amqp10_message import PROPERTY_NAMES
from broker.protocols.amqp10.fields import MessageFields, comparable, is_equal

MAX_CHARACTERS = 4096
MAX_TOKENS = 200
# Matching a pattern that has `_` takes up to its length times that of the text.
MAX_PATTERN_CHARACTERS = 128
# Even a short one takes 1 ms for the longest text, if it has the `_` between two `%`.
MAX_SEARCHING_PATTERNS = 8

Expression = Callable[[MessageFields], Any]

_TOKEN = re.compile(
    r"""\s*(?:
      (?P<binary>0x(?:[0-9A-F]{2})+)
    | (?P<float>[0-9]+\.[0-9]+(?:E[+-]?[0-9]+)?)
    | (?P<integer>[0-9]+)
    | (?P<string>'(?:[^']|'')*'|"(?:[^"]|"")*")
    | (?P<qualified>[A-Za-z][A-Za-z_-]*\.[A-Za-z][A-Za-z0-9_]*)
    | (?P<word>[A-Za-z][A-Za-z0-9_]*)
    | (?P<delimited>\[(?:[^\[\]\x00-\x1f\x7f]|\[\[|\]\])*\])
    | (?P<sign><>|!=|>=|<=|[-=<>+*/%(),])
    )""",
    re.VERBOSE,
)
_KEYWORDS = {"AND", "OR", "NOT", "LIKE", "IN", "IS", "NULL", "ESCAPE", "UTC"}
_FUNCTIONS = {"EXISTS", "LOWER", "UPPER", "LEFT", "RIGHT", "SUBSTRING", "DATE"}  # Not supported.
_RESERVED = _KEYWORDS | _FUNCTIONS | {"TRUE", "FALSE", "NAN", "INF"}
_LITERAL, _FIELD, _END = "a literal", "a field", "the end"

_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN = range(1, 8)
_PRECEDENCE = {
    "OR": _OR,
    "AND": _AND,
    **dict.fromkeys(
        ("=", "<>", "!=", "<", ">", "<=", ">=", "LIKE", "IN", "IS", "NOT"), _COMPARISON
    ),
    **dict.fromkeys("+-", _SUM),
    **dict.fromkeys("*/%", _PRODUCT),
}


class _Token(NamedTuple):
    """A keyword or sign, or else a literal with its value or a field with its function."""

    kind: str
    value: Any = None


def parse_sql(text: str, now_ms: Callable[[], int]) -> Callable[[MessageFields], bool]:
    """Raises ValueError."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it has more than {MAX_CHARACTERS} characters")
    parser = _Parser(_tokens_of(text.rstrip()), now_ms)
    condition = parser.expression(_OR)
    parser.expect(_END)
    return lambda fields: condition(fields) is True


def _tokens_of(text: str) -> list[_Token]:
    tokens: list[_Token] = []
    at = 0
    while at < len(text):
        if not (match := _TOKEN.match(text, at)):
            raise ValueError(f"it cannot be read from {text[at:].lstrip()[:20]!r} on")
        if len(tokens) == MAX_TOKENS:
            raise ValueError(f"it has more than {MAX_TOKENS} tokens")
        kind, at = match.lastgroup or "", match.end()
        tokens.append(_token(kind, match[kind]))
    return [*tokens, _Token(_END)]


def _token(kind: str, text: str) -> _Token:
    match kind:
        case "binary":
            return _Token(_LITERAL, comparable(bytes.fromhex(text[2:])))
        case "float":
            return _Token(_LITERAL, float(text))
        case "integer" if int(text) >= 2**64:
            raise ValueError("an integer has more than 64 bits")
        case "integer":
            return _Token(_LITERAL, int(text))
        case "string":
            return _Token(_LITERAL, text[1:-1].replace(2 * text[0], text[0]))
        case "qualified":
            return _Token(_FIELD, _qualified_field(*text.split(".")))
        case "delimited":
            return _Token(
                _FIELD, _application_field(text[1:-1].replace("[[", "[").replace("]]", "]"))
            )
        case "word" if text in ("TRUE", "FALSE"):
            return _Token(_LITERAL, text == "TRUE")
        case "word" if text.upper() not in _RESERVED:
            return _Token(_FIELD, _application_field(text))
        case "word" if text not in _KEYWORDS:
            raise ValueError(
                f"{text} is reserved: write keywords in capitals, and names as [{text}]"
            )
    return _Token(text)


def _application_field(name: str) -> Expression:
    return lambda fields: fields.comparable(fields.application.get(name))


def _qualified_field(section: str, name: str) -> Expression:
    if section in ("a", "application_properties"):
        return _application_field(name)
    if section in ("h", "header") and name == "priority":
        return lambda fields: fields.priority
    if section in ("p", "properties") and (key := name.replace("_", "-")) in PROPERTY_NAMES:
        return lambda fields: fields.comparable(fields.properties.get(key))
    raise ValueError(f"the field {section}.{name} is not supported")


class _Parser:
    """Parses one expression's tokens by the precedence of its operators."""

    def __init__(self, tokens: list[_Token], now_ms: Callable[[], int]) -> None:
        self._tokens, self._now_ms = deque(tokens), now_ms
        self._pattern_characters = self._searching_patterns = 0

    def expect(self, kind: str) -> Any:
        if self._tokens[0].kind != kind:
            raise ValueError(f"expected {kind}, and found {self._tokens[0].kind}")
        return self._tokens.popleft().value

    def _skip(self, kind: str) -> bool:
        if is_next := self._tokens[0].kind == kind:
            self._tokens.popleft()
        return is_next

    def expression(self, lowest: int) -> Expression:
        """Parse an operand, and the operators after it that have at least that precedence."""
        left = self._operand()
        while (precedence := _PRECEDENCE.get(self._tokens[0].kind, 0)) >= lowest:
            sign = self._tokens.popleft().kind
            if sign in ("LIKE", "IN", "IS", "NOT"):
                left = self._predicate(sign, left)
            else:
                left = _applying(_OPERATIONS[sign], left, self.expression(precedence + 1))
        return left

    def _operand(self) -> Expression:
        if self._skip("NOT"):
            return _negation(self.expression(_NOT))
        if (sign := self._tokens[0].kind) in ("+", "-") and self._skip(sign):
            return _applying(_OPERATIONS[sign], lambda _: 0, self.expression(_SIGN))
        if self._skip("("):
            inner = self.expression(_OR)
            self.expect(")")
            return inner
        if self._skip("UTC"):
            self.expect("(")
            self.expect(")")
            now_ms = self._now_ms
            return lambda _: now_ms()
        if self._tokens[0].kind == _FIELD:
            field: Expression = self.expect(_FIELD)
            return field
        value = self.expect(_LITERAL)
        return lambda _: value

    def _predicate(self, keyword: str, subject: Expression) -> Expression:
        if keyword == "IS":
            wants_null = not self._skip("NOT")
            self.expect("NULL")
            return lambda fields: (subject(fields) is None) == wants_null
        if keyword == "NOT":
            keyword = "IN" if self._skip("IN") else self.expect("LIKE") or "LIKE"
            return _negation(self._predicate(keyword, subject))
        return self._membership(subject) if keyword == "IN" else self._like(subject)

    def _membership(self, subject: Expression) -> Expression:
        self.expect("(")
        items = [self.expression(_SUM)]
        while self._skip(","):
            items.append(self.expression(_SUM))
        self.expect(")")

        def is_member(fields: MessageFields) -> bool | None:
            value = subject(fields)
            return None if value is None else any(is_equal(value, item(fields)) for item in items)

        return is_member

    def _like(self, subject: Expression) -> Expression:
        pattern, escape = (
            self.expect(_LITERAL),
            self.expect(_LITERAL) if self._skip("ESCAPE") else None,
        )
        if not isinstance(pattern, str) or not (escape is None or len(str(escape)) == 1):
            raise ValueError("LIKE needs a string, and ESCAPE a string of one character")
        pieces = _pieces_of(pattern, escape)
        self._pattern_characters += sum(len(piece) for piece in pieces if None in piece)
        if self._pattern_characters > MAX_PATTERN_CHARACTERS:
            raise ValueError(f"its patterns with _ have over {MAX_PATTERN_CHARACTERS} characters")
        self._searching_patterns += any(None in piece for piece in pieces[1:-1])
        if self._searching_patterns > MAX_SEARCHING_PATTERNS:
            raise ValueError(f"more than {MAX_SEARCHING_PATTERNS} patterns have _ between two %")
        matches = _matcher(pieces)
        return lambda fields: matches(text) if isinstance(text := subject(fields), str) else None


def _pieces_of(pattern: str, escape: object) -> list[list[str | None]]:
    """Split a pattern at each `%`. None stands for `_`."""
    pieces: list[list[str | None]] = [[]]
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            if (escaped := next(characters, None)) is None:
                raise ValueError("a pattern ends with its escape character")
            pieces[-1].append(escaped)
        elif character == "%":
            pieces.append([])
        else:
            pieces[-1].append(None if character == "_" else character)
    return pieces


def _matcher(pieces: list[list[str | None]]) -> Callable[[str], bool]:
    """Each piece is taken where it first fits, which is never wrong, so nothing is tried twice."""
    sources = ["".join("." if c is None else re.escape(c) for c in piece) for piece in pieces]
    first, *others = (re.compile(source, re.DOTALL) for source in sources)

    def matches(text: str) -> bool:
        if not others:
            return bool(first.fullmatch(text))
        found, last_at = first.match(text), len(text) - len(pieces[-1])
        for piece in others[:-1]:
            found = found and piece.search(text, found.end())
        return bool(found and found.end() <= last_at and others[-1].match(text, last_at))

    return matches


def _applying(
    operation: Callable[[Any, Any], Any], left: Expression, right: Expression
) -> Expression:
    return lambda fields: operation(left(fields), right(fields))


def _negation(operand: Expression) -> Expression:
    return lambda fields: not value if isinstance(value := operand(fields), bool) else None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _logic(decisive: bool) -> Callable[[Any, Any], bool | None]:
    """OR is decided by one true operand, and AND by one false one."""

    def combine(left: object, right: object) -> bool | None:
        if left is decisive or right is decisive:
            return decisive
        return not decisive if isinstance(left, bool) and isinstance(right, bool) else None

    return combine


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool | None]:
    return lambda left, right: None if left is None or right is None else compare(left, right)


def _ordering(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool | None]:
    def is_ordered(left: object, right: object) -> bool:
        are_texts = isinstance(left, str) and isinstance(right, str)
        return (are_texts or (_is_number(left) and _is_number(right))) and compare(left, right)

    return _comparison(is_ordered)


def _arithmetic(calculate: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def result(left: object, right: object) -> object:
        try:
            return calculate(left, right) if _is_number(left) and _is_number(right) else None
        except ArithmeticError:
            return None

    return result


def _remainder(left: float, right: float) -> int | None:
    """It has the sign of the dividend, and is defined only for integers."""
    if not (isinstance(left, int) and isinstance(right, int)):
        return None
    return abs(left) % abs(right) * (-1 if left < 0 else 1)


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "OR": _logic(decisive=True),
    "AND": _logic(decisive=False),
    "=": _comparison(is_equal),
    **dict.fromkeys(("<>", "!="), _comparison(lambda left, right: not is_equal(left, right))),
    "<": _ordering(operator.lt),
    ">": _ordering(operator.gt),
    "<=": _ordering(operator.le),
    ">=": _ordering(operator.ge),
    "+": _arithmetic(operator.add),
    "-": _arithmetic(operator.sub),
    "*": _arithmetic(operator.mul),
    "/": _arithmetic(operator.truediv),
    "%": _arithmetic(_remainder),
}
