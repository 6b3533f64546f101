"""The output of `ctl` and `apply`. It is escaped here, so no name can control a terminal."""

import csv
import io
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click

from broker.cli.api import Json
from broker.textfiles import printable

FORMATTERS = ("table", "pretty_table", "json", "csv")

# Where a spreadsheet would see a formula begin. In many countries, it splits cells at semicolons.
_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])')


class Output:
    """Prints results to standard output, and remarks and progress to standard error."""

    def __init__(self, formatter: str, is_quiet: bool, has_headers: bool) -> None:
        self._formatter, self._is_quiet, self._has_headers = formatter, is_quiet, has_headers
        self.is_json = formatter == "json"

    def remark(self, text: str) -> None:
        if not self._is_quiet:
            self.warning(text)

    def warning(self, text: str) -> None:
        """A remark that even a quiet command makes."""
        click.echo(printable(text), err=True)

    def line(self, text: str = "") -> None:
        if text and self._formatter == "csv":
            self._rows([[text]], [False])
        else:
            click.echo(printable(text))

    def json(self, value: object) -> None:
        click.echo(json.dumps(value, indent=2))  # All but printable ASCII is escaped.

    def done(self, text: str) -> None:
        """The outcome of a command that has no other result."""
        if self.is_json:
            self.json({"result": "ok", "message": text})
        elif not self._is_quiet:
            self.line(text)

    def record(self, fields: Json) -> None:
        if self.is_json:
            self.json(fields)
        else:
            self._rows(list(fields.items()), [False, False])

    def table(self, rows: Sequence[Json], columns: Sequence[str]) -> None:
        if self.is_json:
            self.json([{column: row.get(column) for column in columns} for row in rows])
            return
        values = [[row.get(column) for column in columns] for row in rows]
        headers = [columns] if self._has_headers else []
        self._rows([*headers, *values], [_holds_numbers(rows, column) for column in columns])

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with how many are done. A log gets only the label."""
        if self._is_quiet or not total:
            yield lambda _: None
            return
        label = printable(label)
        with click.progressbar(length=total, label=label, show_pos=True, file=sys.stderr) as bar:
            yield lambda done: bar.update(done - bar.pos)

    def _aligns_tables(self) -> bool:
        """In a pipe a table has tabs, as scripts written for rabbitmqctl expect."""
        return sys.stdout.isatty()

    def _rows(self, values: Sequence[Sequence[object]], are_numbers: list[bool]) -> None:
        if self._formatter == "csv":
            writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
            writer.writerows(map(_spreadsheet_cell, row) for row in values)
            click.echo(buffer.getvalue(), nl=False)
        elif rows := [list(map(_cell, row)) for row in values]:
            click.echo("\n".join(self._lines(rows, are_numbers)))

    def _lines(self, rows: list[list[str]], are_numbers: list[bool]) -> Iterator[str]:
        if self._formatter == "pretty_table" or self._aligns_tables():
            return ("  ".join(row).rstrip() for row in padded(rows, are_numbers))
        return map("\t".join, rows)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shown_value(value: object) -> str:
    """A setting's value, as it is shown before and after a change."""
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = f"[{', '.join(value)}]"
    elif not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return value if value.isprintable() else printable(value)


def _spreadsheet_cell(value: object) -> str:
    """An apostrophe keeps text from being run as a formula. A negative number needs none."""
    text = _cell(value)
    return text if isinstance(value, int | float) else _FORMULA_START.sub("'", text)


def _holds_numbers(rows: Sequence[Json], column: str) -> bool:
    return any(type(row.get(column)) in (int, float) for row in rows)


def padded(rows: list[list[str]], are_numbers: list[bool]) -> Iterator[list[str]]:
    """The rows with every cell as wide as its column."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for text, width, is_number in zip(row, widths, are_numbers, strict=True):
            padding = " " * (width - _width(text))
            cells.append(padding + text if is_number else text + padding)
        yield cells


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [char for char in text if unicodedata.category(char) not in ("Mn", "Me")]
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in spacing)
