"""`python -m chaos compare`: hold Leveret's answers against RabbitMQ's."""

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from ipaddress import ip_address
from types import MappingProxyType

import click

from chaos.clusters.processes import process_cluster
from chaos.clusters.rabbitmq import rabbitmq_cluster
from chaos.compare import amqp, http, listed
from chaos.compare.cases import Suite, Target
from chaos.compare.comparison import Comparison

SUITES: Mapping[str, Suite] = MappingProxyType({"http": http.SUITE, "amqp": amqp.SUITE})
STATISTICS_MS = 500


def _loopback(_: click.Context, __: click.Parameter, host: str | None) -> str | None:
    """The requests create and delete users and vhosts, so they must not reach a shared broker."""
    try:
        if host is None or ip_address(host).is_loopback:
            return host
    except ValueError:
        pass
    raise click.BadParameter("it must be a loopback address, such as 127.0.0.1")


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1, help="What draws the requests that follow the fixed ones.")
@click.option("--requests", type=click.IntRange(0), default=2000, help="At least, in each suite.")
@click.option("--only", type=click.Choice(list(SUITES)), help="Run this suite alone.")
@click.option("--leveret", metavar="IP", callback=_loopback, help="Use this running node.")
@click.option("--rabbitmq", metavar="IP", callback=_loopback, help="Use this running node.")
@click.option("--show-listed", is_flag=True, help="Also print the differences that are listed.")
def compare(
    seed: int,
    requests: int,
    only: str | None,
    leveret: str | None,
    rabbitmq: str | None,
    show_listed: bool,
) -> None:
    """Send the same requests to Leveret and RabbitMQ, and print where the answers differ.

    It fails on a difference that docs/migrating.md does not list, and on a listed one that is
    gone. It starts one node of each broker, unless it is given a throwaway one that has the
    standard ports and the user guest.
    """
    logging.getLogger("pika").setLevel(logging.CRITICAL)
    suites = [SUITES[only]] if only else list(SUITES.values())
    try:
        tables = [listed.read_rows(listed.PAGE.read_text(), suite.heading) for suite in suites]
    except listed.ListError as error:
        raise click.ClickException(str(error)) from None
    has_passed = True
    with ExitStack() as stack:
        leveret = leveret or stack.enter_context(process_cluster(1)).nodes[0].host
        rabbitmq = rabbitmq or stack.enter_context(rabbitmq_cluster(1, STATISTICS_MS)).nodes[0].host
        for suite, rows in zip(suites, tables, strict=True):
            click.echo(f"{suite.heading}, seed {seed}:")
            comparison = Comparison(rows, Target(leveret), Target(rabbitmq))
            comparison.run(suite, seed, requests)
            click.echo("\n".join(comparison.report(show_listed)))
            has_passed &= comparison.has_passed
    click.echo("Passed." if has_passed else "FAILED.")
    sys.exit(not has_passed)
