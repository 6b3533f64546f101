"""How verbs are declared."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import click

from broker.cli.api import Json, path
from broker.cli.remote import CommandContext, RemoteCommand, common_options
from broker.model.errors import FatalError
from broker.model.option_values import AGE, interval_ms

_EPILOG = "The options that all verbs share are in `leveret ctl --help`."


class VerbSection:
    """Collects the verbs that appear under one heading of the help."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.verbs: dict[str, click.Command] = {}

    def verb(
        self, name: str | None = None, help: str | None = None, epilog: str = _EPILOG
    ) -> Callable[[Callable[..., None]], click.Command]:
        """Makes a verb of a function whose first argument is a Remote."""

        def declare(function: Callable[..., None]) -> click.Command:
            verb, options = name or function.__name__, common_options(hidden=True)
            make = click.command(verb, RemoteCommand, params=options, help=help, epilog=epilog)
            self.verbs[verb] = make(function)
            return self.verbs[verb]

        return declare

    def listing(
        self, name: str, help: str, route: str, columns: "Columns", protocol: str = ""
    ) -> None:
        """A verb that shows a list, with the vhost in place of any {} in its route.

        With a `protocol`, it keeps only the rows whose own has that word in it.
        """

        @self.verb(name, help, epilog=columns.describe())
        @click.argument("chosen", nargs=-1, metavar="[COLUMN]...")
        def show(remote: CommandContext, chosen: tuple[str, ...]) -> None:
            rows = remote.api.get(path(route, remote.vhost))
            kept = [row for row in rows if not protocol or protocol in row["protocol"].split()]
            columns.show(remote, kept, chosen)


class VerbGroup(click.Group):
    """Looks up verbs, gives advice for an unknown one, and lists them by section in the help."""

    def __init__(
        self, sections: Sequence[VerbSection], advice: Mapping[str, str], **details: Any
    ) -> None:
        """A verb of a later section replaces one of the same name."""
        verbs = {name: verb for section in sections for name, verb in section.verbs.items()}
        super().__init__(
            commands=verbs | {"help": _help},
            invoke_without_command=True,
            subcommand_metavar="VERB [ARGUMENTS]...",
            **details,
        )
        self._sections, self._advice = sections, advice

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        if name in self.commands or ctx.resilient_parsing:
            return self.commands.get(name)
        close = get_close_matches(name, self.commands, n=1)
        advice = self._advice.get(name) or (f"did you mean {close[0]}?" if close else "")
        problem = f"there is no verb '{cmd_name}'"
        raise click.UsageError(f"{problem}; {advice}" if advice else problem, ctx)

    def invoke(self, ctx: click.Context) -> None:
        super().invoke(ctx)
        if ctx.invoked_subcommand is None:
            click.echo(ctx.get_help())

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in self._sections:
            verbs = [each for each in section.verbs.items() if self.commands[each[0]] is each[1]]
            with formatter.section(section.title):
                formatter.write_dl([(name, v.get_short_help_str(90)) for name, v in verbs], 36)


@click.command("help")
@click.argument("verb", required=False)
@click.pass_context
def _help(ctx: click.Context, verb: str | None) -> None:
    """Explain a verb."""
    assert ctx.parent is not None and isinstance(ctx.parent.command, click.Group)
    command = ctx.parent.command.get_command(ctx.parent, verb) if verb else None
    click.echo((click.Context(command, ctx.parent, verb) if command else ctx.parent).get_help())


class Columns:
    """Selects and prints a listing's columns.

    Any other field of the API works too, with dots for nested ones.
    """

    def __init__(
        self, default: str, more: str = "", fields: Mapping[str, str] | None = None
    ) -> None:
        """`fields` has the API's name for each column that rabbitmqctl calls otherwise."""
        self._default, self._more, self._fields = default.split(), more.split(), fields or {}

    def describe(self) -> str:
        more = f" Others: {', '.join(self._more)}." if self._more else ""
        return f"Columns by default: {', '.join(self._default)}.{more}\n\n{_EPILOG}"

    def fields(self, chosen: tuple[str, ...]) -> dict[str, str]:
        names = [name for word in chosen for name in word.replace(",", " ").split()]
        return {name: self._fields.get(name, name) for name in names or self._default}

    def show(self, remote: CommandContext, items: list[Json], chosen: tuple[str, ...] = ()) -> None:
        fields, known = self.fields(chosen), self._default + self._more
        for name, field in fields.items():
            if name not in known and items and all(_lookup(item, field) is ... for item in items):
                close = get_close_matches(name, known, n=1)
                advice = f"did you mean {close[0]}?" if close else f"try {', '.join(known)}"
                raise FatalError(f"there is no column '{name}'; {advice}")
        rows = [
            {
                name: value
                for name, field in fields.items()
                if (value := _lookup(item, field)) is not ...
            }
            for item in items
        ]
        remote.out.table(rows, list(fields))


def _lookup(item: Any, field: str) -> Any:
    """Ellipsis if it has no such field."""
    for key in field.split("."):
        item = item.get(key, ...) if isinstance(item, dict) else ...
    return item


class RegexParameter(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Parses a command-line value as a regular expression."""

    name = "pattern"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> re.Pattern[str]:
        try:
            return re.compile(value)
        except (re.error, OverflowError) as error:
            self.fail(f"not a regular expression: {error}", param, ctx)


class IntervalParameter(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Parses a command-line value such as 12h into milliseconds."""

    name = "age"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        return interval_ms(value) or self.fail(f"expected {AGE.expected}", param, ctx)


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "" if '"' in text else "; did the shell take its double quotes?"
        raise FatalError(f"{what} is not valid JSON: {error}{hint}") from None


def parse_object(text: str, what: str) -> Json:
    if not isinstance(value := parse_json(text, what), dict):
        raise FatalError(f'{what} must be a JSON object, as in {{"key": 1}}')
    return value
