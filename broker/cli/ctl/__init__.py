"""`leveret ctl`: the verbs of RabbitMQ's command-line tools, over the management API."""

import click

from broker.cli.ctl import (
    admin,
    alterations,
    audit,
    bridges,
    clients,
    definitions,
    diagnosis,
    forcing,
    health,
    messages,
    nodes,
    policies,
    replicas,
    runtime_settings,
    topology,
    users,
    vhosts,
)
from broker.cli.ctl.verbs import VerbGroup
from broker.cli.remote import common_options

SECTIONS = [
    module.section
    for module in (
        topology,
        alterations,
        messages,
        replicas,
        forcing,
        nodes,
        runtime_settings,
        diagnosis,
        health,
        clients,
        users,
        vhosts,
        policies,
        bridges,
        definitions,
        audit,
        admin,
    )
]

ADVICE_FOR_MISSING_VERBS = {
    "join_cluster": "start an empty node with `leveret serve --join HOST:PORT`",
    "reset": "stop the node, run forget_cluster_node, and move its data directory aside",
    "force_boot": "nodes start in any order; if a majority is gone, see `leveret recover --help`",
    "stop": "send the node SIGTERM",
    "shutdown": "send the node SIGTERM",
    "stop_app": "use drain",
    "start_app": "use revive",
    "eval": "a node runs no Erlang; check_running says whether it serves clients",
    "plugins": "use `leveret rabbitmq-plugins list`",
}


def _refuse_admin_option(ctx: click.Context, _option: click.Parameter, value: str | None) -> None:
    if value is not None:
        raise click.UsageError("use `leveret rabbitmqadmin` for that tool's -u, -p, -H, -P and -f")


@click.group(
    cls=VerbGroup, sections=SECTIONS, advice=ADVICE_FOR_MISSING_VERBS, params=common_options()
)
@click.option(
    *("-u", "--username", "-H", "--host", "-P", "--port", "-f"),
    callback=_refuse_admin_option,
    expose_value=False,
    hidden=True,
)
def ctl() -> None:
    """Operate a cluster, with the verbs of rabbitmqctl.

    Those of rabbitmq-queues, rabbitmq-streams, rabbitmq-upgrade and rabbitmqadmin are here too.
    Options may stand before or after the verb. The login comes from the URL, or else from
    LEVERET_TOKEN, or else from LEVERET_USER and LEVERET_PASSWORD.
    """
