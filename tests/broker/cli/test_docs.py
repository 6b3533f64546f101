"""The reference pages name everything that exists."""

import re

from broker.cli import COMMANDS, RABBITMQ_COMMANDS
from broker.cli.ctl import ctl
from broker.cli.rabbitmq import diagnostics, lifecycle, plugins
from broker.node import settings
from chaos.clusters.processes import CHECKOUT


def test_every_command_and_verb_is_documented():
    page = (CHECKOUT / "docs/cli.md").read_text()
    assert set(COMMANDS) <= set(re.findall(r"`leveret (\w+)", page))
    assert set(ctl.commands) - set(re.findall(r"`(?:leveret ctl )?(\w+)", page)) == set()


def test_every_command_and_verb_of_rabbitmq_is_documented():
    page = (CHECKOUT / "docs/rabbitmq-commands.md").read_text()
    verbs = [name for each in (diagnostics, lifecycle, plugins) for name in each.section.verbs]
    assert {*RABBITMQ_COMMANDS, *verbs} - set(re.findall(r"`([\w-]+)", page)) == set()


def test_every_setting_is_documented_with_its_default():
    page = (CHECKOUT / "docs/settings.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", page, re.MULTILINE))
    assert set(documented) == set(settings.OPTIONS)
    for key, cell in documented.items():
        if default := re.fullmatch(r" `(.*)` ", cell):
            assert settings.OPTIONS[key].parse(default[1]) == getattr(settings.Settings(), key), key
