"""How RabbitMQ's commands find their node, print their results and exit."""

import os
import socket
from collections.abc import Sequence
from typing import Any

import click

from broker.cli.api import (
    ControlSocketClient,
    Json,
    ManagementClient,
    RefusalError,
    UnreachableError,
    WaitTimeoutError,
)
from broker.cli.output import Output
from broker.cli.remote import CommandContext

# Scripts skip these lines by their number, as in `rabbitmqctl list_users | tail -n +3`.
_BANNERS = {
    "list_queues": "Timeout: 60.0 seconds ...\nListing queues for vhost {vhost} ...",
    "list_exchanges": "Listing exchanges for vhost {vhost} ...",
    "list_bindings": "Listing bindings for vhost {vhost}...",
    "list_consumers": "Listing consumers in vhost {vhost} ...",
    "list_permissions": 'Listing permissions for vhost "{vhost}" ...',
    "list_policies": 'Listing policies for vhost "{vhost}" ...',
    "list_user_permissions": 'Listing permissions for user "{user}" ...',
}
_EXIT_STATUSES = {401: os.EX_DATAERR, 503: os.EX_UNAVAILABLE}


class RabbitMqOutput(Output):
    """Prints a table as rabbitmqctl does: always with tabs, and without headers if it is empty."""

    @property
    def has_banners(self) -> bool:
        return not self._is_quiet and self._formatter not in ("json", "csv")

    def table(self, rows: Sequence[Json], columns: Sequence[str]) -> None:
        if rows or self.is_json:
            super().table(rows, columns)

    def banner(self, text: str) -> None:
        if self.has_banners:
            self.line(text)

    def verdict(self, text: str) -> None:
        """The outcome of a check, which scripts look for even with -q."""
        if self.is_json:
            self.done(text)
        elif self._has_headers or not self._is_quiet:
            self.line(text)

    def _aligns_tables(self) -> bool:
        return False


class LocalContext(CommandContext):
    """Addresses the node on this machine, through its control socket unless a URL is given."""

    _output_type = RabbitMqOutput
    out: RabbitMqOutput

    def __init__(self, given: dict[str, Any]) -> None:
        if _is_this_machine(given.get("node", "")):
            given = given | {"node": None}
        super().__init__(given)
        ctx = click.get_current_context()
        if (verb := ctx.command.name or "").startswith("list_"):
            banner = _BANNERS.get(verb, f"Listing {verb.split('_', 1)[1].replace('_', ' ')} ...")
            for line in banner.splitlines():
                self.out.banner(line.format(vhost=self.vhost, user=ctx.params.get("user")))

    def _client(self, given: dict[str, Any]) -> ManagementClient:
        socket_path = os.environ.get("LEVERET_CONTROL_SOCKET")
        if "url" in given or os.environ.get("LEVERET_URL") or not socket_path:
            return super()._client(given)
        return ControlSocketClient(os.path.expanduser(socket_path), self.timeout_s)


def _is_this_machine(node: str) -> bool:
    """Whether it is an Erlang name for the local node, as in `-n rabbit@localhost`."""
    _, _, host = node.partition("@")
    own_hosts = ("localhost", socket.gethostname().partition(".")[0])
    is_default = node in ("rabbit", os.environ.get("RABBITMQ_NODENAME"))
    return is_default or host.partition(".")[0] in own_hosts


def exit_status(error: Exception) -> int:
    match error:
        case click.UsageError():
            return os.EX_USAGE
        case UnreachableError():
            return os.EX_UNAVAILABLE
        case WaitTimeoutError():
            return os.EX_TEMPFAIL
        case RefusalError():
            return _EXIT_STATUSES.get(error.status, os.EX_SOFTWARE)
    return os.EX_SOFTWARE
