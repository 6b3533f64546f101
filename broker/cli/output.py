"""The output of `ctl` and `apply`. It is escaped here, so no name can control a terminal."""

import csv
import io
import json
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click

from broker.cli.api import Json
from broker.textfiles import printable

FORMATTERS = ("table", "pretty_table", "json", "csv")


class Output:
    """Prints results to standard output, and remarks and progress to standard error."""

    def __init__(self, formatter: str, is_quiet: bool, has_headers: bool) -> None:
        self._formatter, self._is_quiet, self._has_headers = formatter, is_quiet, has_headers
        self.is_json = formatter == "json"

    def remark(self, text: str) -> None:
        if not self._is_quiet:
            click.echo(printable(text), err=True)

    def line(self, text: str = "") -> None:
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
            self._rows([[name, _cell(value)] for name, value in fields.items()], [False, False])

    def table(self, rows: Sequence[Json], columns: Sequence[str]) -> None:
        if self.is_json:
            self.json([{column: row.get(column) for column in columns} for row in rows])
            return
        cells = [[_cell(row.get(column)) for column in columns] for row in rows]
        headers = [[printable(column) for column in columns]] if self._has_headers else []
        self._rows(headers + cells, [_holds_numbers(rows, column) for column in columns])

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

    def _rows(self, rows: list[list[str]], are_numbers: list[bool]) -> None:
        if self._formatter == "csv":
            csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(rows)
            click.echo(buffer.getvalue(), nl=False)
        elif rows and (self._formatter == "pretty_table" or self._aligns_tables()):
            click.echo("\n".join(_aligned(rows, are_numbers)))
        elif rows:
            click.echo("\n".join("\t".join(row) for row in rows))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = f"[{', '.join(value)}]"
    elif not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return value if value.isprintable() else printable(value)


def _holds_numbers(rows: Sequence[Json], column: str) -> bool:
    return any(type(row.get(column)) in (int, float) for row in rows)


def _aligned(rows: list[list[str]], are_numbers: list[bool]) -> Iterator[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for cell, width, is_number in zip(row, widths, are_numbers, strict=True):
            padding = " " * (width - _width(cell))
            cells.append(padding + cell if is_number else cell + padding)
        yield "  ".join(cells).rstrip()


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [char for char in text if unicodedata.category(char) not in ("Mn", "Me")]
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in spacing)
