"""Forms that declare and delete shovels and upstreams. Each option is named after its key."""

from collections.abc import Callable
from typing import Any

import click

from broker.cli.api import path
from broker.cli.ctl.admin.forms import (
    Action,
    Forms,
    declare,
    delete,
    idempotent_option,
    json_option,
    name_option,
    required,
)
from broker.cli.ctl.bridges import SHOVEL, UPSTREAM
from broker.cli.remote import CommandContext

forms = Forms()

Decorator = Callable[[Action], Action]

_COMMON = click.option("--ack-mode"), click.option("--reconnect-delay", type=int)
_SHOVEL = (
    required("--source-uri", "src_uri"),
    required("--destination-uri", "dest_uri"),
    click.option("--source-queue", "src_queue"),
    click.option("--source-exchange", "src_exchange"),
    click.option("--source-exchange-routing-key", "src_exchange_key"),
    click.option("--destination-queue", "dest_queue"),
    click.option("--destination-exchange", "dest_exchange"),
    click.option("--destination-exchange-routing-key", "dest_exchange_key"),
    click.option("--predeclared-source", "src_predeclared", is_flag=True),
    click.option("--predeclared-destination", "dest_predeclared", is_flag=True),
    json_option("--publish-properties", "dest_publish_properties", default="{}"),
)
_AMQP10_SHOVEL = (
    *_SHOVEL[:2],
    required("--source-address", "src_address"),
    required("--destination-address", "dest_address"),
    *(click.option(f"--{end}-protocol", default="amqp10", hidden=True) for end in ("src", "dest")),
)
_UPSTREAM = (
    required("--uri"),
    click.option("--trust-user-id", type=bool, default=True),  # The tool's default.
    click.option("--prefetch-count", type=int),
    click.option("--bind-using-nowait", "bind_nowait", type=bool),
    click.option("--channel-use-mode"),
)
_FOR_QUEUES = click.option("--queue-name", "queue"), click.option("--consumer-tag")
_FOR_EXCHANGES = (
    click.option("--exchange-name", "exchange"),
    click.option("--queue-type"),
    click.option("--max-hops", type=int),
    click.option("--resource-cleanup-mode"),
    click.option("--ttl", "expires", type=int),
    click.option("--message-ttl", type=int),
)


def _add_declaration(spelling: str, component: str, *options: Decorator) -> None:
    def put(remote: CommandContext, name: str, **keys: Any) -> None:
        value = {key.replace("_", "-"): item for key, item in keys.items() if item is not None}
        route = path("parameters/{}/{}/{}", component, remote.vhost, name)
        declare(remote, component, route, {"value": value})

    action: Action = put
    for decorate in (*_COMMON, *options, name_option):
        action = decorate(action)
    forms.add(spelling, help=f"Create or replace a {component}.")(action)


def _add_deletion(component: str, *spellings: str) -> None:
    @forms.add(*spellings, help=f"Delete a {component}.")
    @name_option
    @idempotent_option
    def remove(remote: CommandContext, name: str, idempotently: bool) -> None:
        route = path("parameters/{}/{}/{}", component, remote.vhost, name)
        delete(remote, component, route, idempotently)


_add_declaration("shovels declare_amqp091", SHOVEL, *_SHOVEL)
_add_declaration("shovels declare_amqp10", SHOVEL, *_AMQP10_SHOVEL)
_add_declaration("federation declare_upstream", UPSTREAM, *_UPSTREAM, *_FOR_QUEUES, *_FOR_EXCHANGES)
_add_declaration("federation declare_upstream_for_queues", UPSTREAM, *_UPSTREAM, *_FOR_QUEUES)
_add_declaration("federation declare_upstream_for_exchanges", UPSTREAM, *_UPSTREAM, *_FOR_EXCHANGES)
_add_deletion(SHOVEL, "shovels delete", "delete shovel")
_add_deletion(UPSTREAM, "federation delete_upstream")
