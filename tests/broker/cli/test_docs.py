"""The reference pages have all that exists and nothing else, with the right defaults."""

import re
from pathlib import PurePath

import click
import pytest

from broker.auth import options as backends
from broker.cli import COMMANDS, RABBITMQ_COMMANDS, main
from broker.cli.ctl import ctl
from broker.cli.rabbitmq import diagnostics, lifecycle, plugins, values
from broker.cli.remote import common_options
from broker.node import settings
from tests.paths import DOCS

CLI = (DOCS / "cli.md").read_text()
SETTINGS = {
    key: (default.strip(), meaning)
    for key, default, meaning in re.findall(
        r"^\| `(\w+)` \|([^|]*)\|(.*)", (DOCS / "settings.md").read_text(), re.MULTILINE
    )
}
SHARED_FLAGS = {flag for option in common_options() for flag in option.opts}
# These settings are None until they are given, and a login backend's own default then applies.
BACKEND_DEFAULTS = {
    "auth_timeout_s": backends.DEFAULT_TIMEOUT_S,
    "auth_http_method": backends.HttpOptions({}).method,
    "ldap_starttls": backends.LdapOptions(()).uses_starttls,
    "oauth2_client_scopes": backends.ConsoleClient("console").scopes,
    "oauth2_require_expiry": backends.ResourceServer("", None).requires_expiry,
    "oauth2_verify_issuer": backends.ResourceServer("", None).verifies_issuer,
}


def section(page, heading):
    """The text under a heading, up to the next heading of its level."""
    level = heading.split()[0]
    return page.split(f"\n{heading}\n")[1].split(f"\n{level} ")[0]


def verb_rows(page):
    """Each row of the tables of verbs, with the verbs that its first cell names."""
    for table in re.findall(r"^\| (?:Verb|First word) \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE):
        for row in table.splitlines():
            yield re.findall(r"`(\w+)[^`]*`", row.split(" | ")[0]), row


def assert_describes_options(text, commands):
    """The text names each option of the commands and no other, with each fixed default."""
    options = [
        option
        for command in commands
        for option in command.params
        if isinstance(option, click.Option) and not option.hidden
    ]
    flags = {flag for option in options for flag in option.opts + option.secondary_opts}
    named = set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", text))
    own = [option for option in options if not SHARED_FLAGS.issuperset(option.opts)]
    assert [option.opts for option in own if named.isdisjoint(option.opts)] == [], text
    assert {flag for flag in named if flag.startswith("--")} - flags - SHARED_FLAGS == set(), text

    stated = dict(re.findall(r"`(--[\w-]+)[^`]*` \(default `([^`]*)`\)", text))
    fixed = {
        option.opts[-1]: str(option.default)
        for option in options
        if not option.is_flag and isinstance(option.default, str | int | float | PurePath)
    }
    assert stated == fixed, text


def test_the_table_of_commands_has_exactly_those_that_exist():
    listed = set(re.findall(r"`leveret (\w+)`", CLI.split("\n## ")[0]))
    assert listed == {*COMMANDS, "rabbitmqctl"}


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"ctl", "serve"}))
def test_each_command_is_documented_with_its_options(name):
    command = main.get_command(click.Context(main), name)
    assert_describes_options(section(CLI, f"## {name}"), [command])


def test_the_table_of_shared_options_has_exactly_those_that_exist():
    table = section(CLI, "## ctl").split("\n### ")[0]
    first_cells = " ".join(re.findall(r"^\| (`-.*?) \| ", table, re.MULTILINE))
    visible = {flag for option in common_options() if not option.hidden for flag in option.opts}
    assert set(re.findall(r"`(-[\w-]+)", first_cells)) == visible


def test_the_tables_of_verbs_have_exactly_those_that_exist():
    assert {verb for verbs, _ in verb_rows(CLI) for verb in verbs} | {"help"} == set(ctl.commands)


def test_each_verb_is_documented_with_its_options():
    for verbs, row in verb_rows(CLI.split("### The forms of rabbitmqadmin")[0]):
        assert_describes_options(row, [ctl.commands[verb] for verb in verbs])


@pytest.mark.parametrize(
    "text", ["", "`--size`", "`--size` (default `4`)", "`--size` (default `3`) and `--colour`"]
)
def test_a_missing_stale_or_wrong_option_is_found(text):
    command = click.Command("cut", params=[click.Option(["--size"], default=3)])
    assert_describes_options("`--size N` (default `3`)", [command])
    with pytest.raises(AssertionError):
        assert_describes_options(text, [command])


def test_the_page_of_rabbitmqs_commands_has_exactly_their_own_verbs():
    page = (DOCS / "rabbitmq-commands.md").read_text()
    modules = (diagnostics, lifecycle, plugins, values)
    own = {name for module in modules for name in module.section.verbs}
    assert {verb for verbs, _ in verb_rows(page) for verb in verbs} == own
    assert set(RABBITMQ_COMMANDS) <= set(re.findall(r"`([\w-]+)`", page))


def test_the_tables_of_settings_have_exactly_those_that_exist():
    assert set(SETTINGS) == set(settings.OPTIONS)


def test_each_setting_is_documented_with_its_default():
    """A default is written as a value in backticks. Words, or nothing, stand for an unset one."""
    usual = settings.Settings()
    for key, (cell, _) in SETTINGS.items():
        default = getattr(usual, key)
        if value := re.fullmatch(r"`([^`]*)`", cell):
            expected = BACKEND_DEFAULTS.get(key) if default is None else default
            assert settings.OPTIONS[key].parse(value[1]) == expected, key
        elif key not in ("name", "peers"):  # Those two depend on the host.
            assert not default and default is not False and key not in BACKEND_DEFAULTS, key


def test_each_setting_is_documented_with_its_choices_and_whether_it_has_a_flag():
    for key, (cell, meaning) in SETTINGS.items():
        option = settings.OPTIONS[key]
        choices = [choice for choice in option.metavar.split("|") if choice.islower()]
        assert [choice for choice in choices if f"`{choice}`" not in cell + meaning] == [], key
        assert ("It has no flag." in meaning) == option.secret, key
