"""`rabbitmqctl` and its siblings. Each of them takes every verb."""

import click

from broker.cli.ctl import ADVICE_FOR_MISSING_VERBS, SECTIONS
from broker.cli.ctl.verbs import VerbGroup
from broker.cli.rabbitmq import diagnostics, lifecycle, values
from broker.cli.rabbitmq.context import LocalContext
from broker.cli.remote import common_options
from broker.model.product import RABBITMQ_VERSION


@click.group(
    cls=VerbGroup,
    sections=[*SECTIONS, diagnostics.section, lifecycle.section, values.section],
    advice=ADVICE_FOR_MISSING_VERBS,
    params=common_options(),
    context_settings={"obj": LocalContext},
)
@click.version_option(RABBITMQ_VERSION, message="%(version)s")
def rabbitmqctl() -> None:
    """Operate the node on this machine, as RabbitMQ's command does.

    If LEVERET_CONTROL_SOCKET names the node's socket, this needs no password. With a URL, it logs
    in as `leveret ctl` does.
    """
