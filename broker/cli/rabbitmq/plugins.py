"""`rabbitmq-plugins`: shows the built-in plugins, and edits the list that opens their ports."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

from broker.cli.api import RefusalError, UnreachableError
from broker.cli.ctl.verbs import RegexParameter, VerbGroup, VerbSection
from broker.cli.rabbitmq.context import LocalContext
from broker.cli.rabbitmq.diagnostics import listeners_of
from broker.cli.remote import common_options
from broker.model.errors import FatalError
from broker.model.product import RABBITMQ_VERSION
from broker.node import installation
from broker.node.ports import PORTS
from broker.node.rabbitmq.plugins import (
    BUILT_IN,
    MANAGEMENT,
    PORTS_OF,
    STREAM,
    with_dependencies,
)

section = VerbSection("Plugins")

_PROTOCOLS_OF = {plugin: {PORTS[key] for key in keys} for plugin, keys in PORTS_OF.items()}


def _listed() -> list[str]:
    """The plugins in the node's list, or else those whose ports are open without one."""
    listed = installation.enabled_plugins(os.environ)
    return [MANAGEMENT, STREAM] if listed is None else listed


def _enabled() -> list[str]:
    listed = with_dependencies(_listed())
    return sorted(name for name in BUILT_IN if name in listed or name not in PORTS_OF)


def _running(remote: LocalContext) -> list[str]:
    """None runs if no node answers, as while an image is built."""
    with suppress(UnreachableError, RefusalError):
        served = {listener["protocol"] for listener in listeners_of(remote)}
        return [name for name in BUILT_IN if served & _PROTOCOLS_OF.get(name, served)]
    return []


def _save(remote: LocalContext, names: list[str]) -> None:
    """Write the list. Failing to is an error only if it would open or close a port."""
    listed = _listed()
    if PORTS_OF.keys() & with_dependencies(names) != PORTS_OF.keys() & with_dependencies(listed):
        file = _write(names)
        remote.out.done(f"Changed {file}. The node opens and closes the ports at its next start.")
        return
    if set(names) != set(listed) and installation.enabled_plugins(os.environ) is not None:
        with suppress(FatalError):  # Provisioning tools look for the name in `list -E`.
            _write(names)
    remote.out.done("Plugin configuration unchanged.")


def _write(names: list[str]) -> Path:
    file = installation.plugins_file(os.environ)
    if os.environ.get("RABBITMQ_ENABLED_PLUGINS"):
        raise FatalError("RABBITMQ_ENABLED_PLUGINS lists the plugins; change that variable")
    if file is None:
        raise FatalError("LEVERET_CONFIG names no directory with a list of plugins")
    try:  # In place, since it may be mounted.
        file.write_text(f"[{','.join(sorted(set(names)))}].\n")
    except OSError as error:
        raise FatalError(f"cannot write {file}: {error.strerror}") from None
    return file


def _require_built_in(names: tuple[str, ...]) -> None:
    if missing := [name for name in names if name not in BUILT_IN]:
        raise FatalError(f"Leveret has no {', '.join(missing)}; nothing was changed")


def _with_plugins(function: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option("--online/--offline", expose_value=False, help="Both only write the list."),
        click.argument("names", metavar="PLUGIN...", nargs=-1),
    ):
        function = decorate(function)
    return function


def _chosen(names: tuple[str, ...], are_all: bool, everything: list[str]) -> list[str]:
    if bool(names) == are_all:
        raise click.UsageError("name some plugins, or give --all")
    return list(names) or everything


@section.verb("list")
@click.argument("pattern", type=RegexParameter(), default=".*")
@click.option("-e", "--implicitly-enabled", "only_enabled", is_flag=True, help="Enabled ones.")
@click.option("-E", "--enabled", "only_listed", is_flag=True, help="Those that the list names.")
@click.option("-m", "--minimal", is_flag=True, help="Only the names.")
@click.option("-v", "--verbose", is_flag=True, expose_value=False, hidden=True)
def list_plugins(
    remote: LocalContext,
    pattern: re.Pattern[str],
    only_enabled: bool,
    only_listed: bool,
    minimal: bool,
) -> None:
    """List the plugins that are built in. E marks an enabled one, and * one that runs."""
    enabled, running = _enabled(), _running(remote)
    shown = enabled if only_enabled else set(_listed() if only_listed else BUILT_IN)
    names = sorted(name for name in shown if name in BUILT_IN and pattern.search(name))
    if remote.out.is_json:
        rows = [
            {
                "name": name,
                "version": RABBITMQ_VERSION,
                "enabled": "enabled" if name in enabled else "not_enabled",
                "running": name in running,
            }
            for name in names
        ]
        remote.out.json({"status": "running" if running else "node_down", "plugins": rows})
        return
    remote.out.banner(f'Listing plugins with pattern "{pattern.pattern}" ...')
    width = max(map(len, BUILT_IN))
    for name in names:
        marks = ("E" if name in enabled else " ") + ("*" if name in running else " ")
        remote.out.line(name if minimal else f"[{marks}] {name:{width}} {RABBITMQ_VERSION}")


@section.verb()
@_with_plugins
@click.option("--all", "are_all", is_flag=True)
def enable(remote: LocalContext, names: tuple[str, ...], are_all: bool) -> None:
    """Add plugins to the list. One that Leveret lacks is an error."""
    _require_built_in(names)
    _save(remote, _listed() + _chosen(names, are_all, list(BUILT_IN)))


@section.verb()
@_with_plugins
@click.option("--all", "are_all", is_flag=True)
def disable(remote: LocalContext, names: tuple[str, ...], are_all: bool) -> None:
    """Take plugins off the list, with those that need them."""
    unwanted = set(_chosen(names, are_all, _listed()))
    if portless := [name for name in names if name in BUILT_IN and name not in PORTS_OF]:
        remote.out.remark(f"Built in, and always on: {', '.join(portless)}.")
    _save(remote, [name for name in _listed() if unwanted.isdisjoint(with_dependencies([name]))])


@section.verb("set")
@_with_plugins
def set_plugins(remote: LocalContext, names: tuple[str, ...]) -> None:
    """Replace the list."""
    _require_built_in(names)
    _save(remote, list(names))


@section.verb()
@_with_plugins
def is_enabled(remote: LocalContext, names: tuple[str, ...]) -> None:
    """Check that plugins are enabled."""
    if missing := [name for name in _chosen(names, False, []) if name not in _enabled()]:
        raise RefusalError(503, f"not enabled: {', '.join(missing)}")
    remote.out.verdict(f"Enabled: {', '.join(names)}")


@click.group(
    cls=VerbGroup,
    sections=[section],
    advice={},
    params=common_options(),
    context_settings={"obj": LocalContext},
)
def plugins() -> None:
    """List, enable and disable the plugins that are built in."""
