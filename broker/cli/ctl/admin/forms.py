"""Parses both of rabbitmqadmin's notations: `name=q` of version 1, and `--name q` of version 2."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import click

from broker.cli.api import RefusalError
from broker.cli.ctl.verbs import VerbSection, parse_json, parse_object
from broker.cli.remote import CommandContext, RemoteCommand, given_options

Action = Callable[..., None]

_PAIR = re.compile(r"([a-z][\w-]*)=(.*)", re.DOTALL)
_SHARED_KEYS = ("vhost", "node")


def _shared_options(ctx: click.Context) -> list[click.Parameter]:
    """Those of the program that runs the form, since `-p` differs between them."""
    return (ctx.obj or CommandContext).options(hidden=True)


def _positions_of_words(args: list[str], options: Sequence[click.Parameter]) -> Iterator[int]:
    """Where the arguments stand that are neither an option nor an option's value."""
    valued = [each for each in options if isinstance(each, click.Option) and not each.is_flag]
    takes_value = {name for option in valued for name in option.opts}
    words = enumerate(args)
    for position, word in words:
        if word in takes_value:
            next(words, None)
        elif not word.startswith("-"):
            yield position


class Form(RemoteCommand):
    """A command whose options may also be given as `key=value`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        positions = _positions_of_words(args, self.get_params(ctx))
        pairs = {at: found for at in positions if (found := _PAIR.fullmatch(args[at]))}
        ctx.default_map = {}
        for key, value in (pair.groups() for pair in pairs.values()):
            values = given_options(ctx) if key in _SHARED_KEYS else ctx.default_map
            if (name := self._name_of(ctx, key)) in ctx.default_map:
                raise click.UsageError(f"{key}= is given twice", ctx)
            values[name] = value
        return super().parse_args(ctx, [word for at, word in enumerate(args) if at not in pairs])

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        """Of two options with one name, the later is meant.

        So `--password` is the new user's in version 2, and the login's beside `key=value`.
        """
        own, shared = super().get_params(ctx), _shared_options(ctx)
        return own + shared if ctx.default_map else shared + own

    def _name_of(self, ctx: click.Context, key: str) -> str:
        names = {name: name for name in _SHARED_KEYS} | {
            flag[2:].replace("-", "_"): option.name or ""
            for option in self.params
            for flag in option.opts
            if flag.startswith("--")
        }
        if name := names.get(key.replace("-", "_")):
            return name
        close = get_close_matches(key, names, n=1)
        advice = f"did you mean {close[0]}=?" if close else f"it takes {', '.join(names)}"
        raise click.UsageError(f"there is no {key}= here; {advice}", ctx)


class _FormGroup(click.Group):
    """Holds the forms that begin with one word. The form named "" needs no second word."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = next(_positions_of_words(args, _shared_options(ctx)), None)
        if at is not None and (args[at] in self.commands or "" not in self.commands):
            args = [args[at], *args[:at], *args[at + 1 :]]
        elif "" in self.commands:
            args = ["", *args]
        elif not set(args) & set(ctx.help_option_names):
            raise click.UsageError(f"one of these must follow: {', '.join(self.commands)}", ctx)
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(filter(None, self.commands))


class Forms(dict[str, Form]):
    """Collects forms by their one or two words."""

    def add(self, *spellings: str, help: str | None = None) -> Callable[[Action], Form]:
        def declare(action: Action) -> Form:
            form = click.command(spellings[0], Form, help=help)(action)
            self.update(dict.fromkeys(spellings, form))
            return form

        return declare


def gather(forms: Mapping[str, Form]) -> VerbSection:
    groups: dict[str, _FormGroup] = {}
    for spelling, form in forms.items():
        first, _, second = spelling.partition(" ")
        groups.setdefault(first, _FormGroup(first)).commands[second] = form
    section = VerbSection("The forms of rabbitmqadmin")
    for word, group in sorted(groups.items()):
        group.help = ", ".join(sorted(filter(None, group.commands)))
        section.verbs[word] = group
    return section


def required(*names: str, **details: Any) -> Callable[[Action], Action]:
    return click.option(*names, required=True, **details)


def json_option(*names: str, is_object: bool = True, **details: Any) -> Callable[[Action], Action]:
    def parse(_ctx: click.Context, _option: click.Parameter, text: str) -> Any:
        return (parse_object if is_object else parse_json)(text, names[0].removeprefix("--"))

    return click.option(*names, metavar="JSON", callback=parse, **details)


name_option = required("--name")
idempotent_option = click.option("--idempotently", is_flag=True, help="Succeed if it is absent.")


def run_verb(verb: click.Command, remote: CommandContext, **arguments: Any) -> None:
    """Do what one of rabbitmqctl's verbs does."""
    click.get_current_context().invoke(verb, remote, **arguments)


def declare(remote: CommandContext, noun: str, route: str, body: dict[str, Any]) -> None:
    remote.api.call("PUT", route, {key: value for key, value in body.items() if value is not None})
    remote.out.done(f"{noun} declared")


def delete(
    remote: CommandContext, noun: str, route: str, idempotently: bool, outcome: str = "deleted"
) -> None:
    try:
        remote.api.call("DELETE", route)
    except RefusalError as error:
        if error.status != 404:
            raise
        if not idempotently:
            raise RefusalError(404, f"there is no such {noun} ({error})") from None
    remote.out.done(f"{noun} {outcome}")
