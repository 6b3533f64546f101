"""Splits rabbitmq.conf files into keys and values, by the rules of RabbitMQ's parser."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from broker.model.errors import FatalError
from broker.textfiles import read_text

MOST_NESTED = 10  # Of includes within includes, and of keys that refer to keys.
MOST_VALUE_CHARACTERS = 65_536

_STATEMENT = re.compile(
    r"""[^\S\n]*
    (?: (?P<key>(?:\\\.|[\w.-])+) [^\S\n]* = [^\S\n]*
        (?: '''(?P<block>(?s:.*?))''' | '(?P<quoted>[^'\n]*)' | (?P<bare>[^\#\n]*) )
      | include [^\S\n]+ (?P<include>[^\s\#]+)
    )?
    [^\S\n]* (?P<comment>\#.*)? (?:\n|\Z)""",
    re.VERBOSE,
)
_REFERENCE = re.compile(r"\$\(([^()]*)\)")


class Line(NamedTuple):
    """One key with its value, and where it was written."""

    key: str
    value: str
    origin: str
    directory: Path = Path()  # Relative paths start here.
    is_doubtful: bool = False  # It is in double quotes, or a # has cut it off.

    def error(self, problem: str) -> FatalError:
        return FatalError(f"{self.origin}: {problem}")


def read_lines(paths: Iterable[Path], environment: Mapping[str, str]) -> dict[str, Line]:
    """The last line for each key, with each $(...) replaced. Raises FatalError."""
    lines = {line.key: line for path in paths for line in _lines_in(path, 0)}
    return {
        key: line._replace(value=_expand(line, lines, environment, 0))
        for key, line in lines.items()
    }


def _lines_in(path: Path, depth: int) -> Iterator[Line]:
    text, at, number = read_text(path), 0, 1
    while at < len(text):
        origin = f"{path}, line {number}"
        if not (found := _STATEMENT.match(text, at)):
            # The line is not quoted, since it may hold a password.
            raise FatalError(f"{origin}: expected `key = value`, or a comment that begins with #")
        if found["key"]:
            yield _line_of(found, Line(found["key"], "", origin, path.parent))
        elif found["include"]:
            if depth == MOST_NESTED:
                raise FatalError(f"{origin}: files include each other")
            pattern = path.parent / found["include"]
            for each in sorted(pattern.parent.glob(pattern.name)):
                yield from _lines_in(each, depth + 1)
        at, number = found.end(), number + found[0].count("\n")


def _line_of(found: re.Match[str], line: Line) -> Line:
    if (bare := found["bare"]) is None:
        block = found["block"]
        return line._replace(value=found["quoted"] if block is None else block.strip("\n"))
    if not (value := bare.strip()):
        raise line.error(f"{line.key} has no value; put one that holds a # in single quotes")
    is_cut = bool(found["comment"]) and not bare[-1].isspace()
    return line._replace(value=value, is_doubtful=is_cut or value[0] in '"“‘')  # noqa: RUF001


def _expand(
    line: Line, lines: Mapping[str, Line], environment: Mapping[str, str], depth: int
) -> str:
    """$(NAME) is another key's value or else a variable's, and $(<FILE) is a file's text."""

    def look_up(found: re.Match[str]) -> str:
        name = found[1].strip()
        if name.startswith("<"):
            try:
                return read_text(line.directory / name[1:].strip()).removesuffix("\n")
            except FatalError as error:
                raise line.error(str(error)) from error
        if name in lines and name != line.key:
            if depth == MOST_NESTED:
                raise line.error(f"{line.key} and {name} refer to each other")
            return _expand(lines[name], lines, environment, depth + 1)
        if name not in environment:
            raise line.error(f"{line.key} needs the variable {name}, which is not set")
        return environment[name]

    if len(value := _REFERENCE.sub(look_up, line.value)) > MOST_VALUE_CHARACTERS:
        raise line.error(f"the value of {line.key} is over {MOST_VALUE_CHARACTERS} characters")
    return value
