"""The options and the API client that all commands which talk to a node share."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import click

from broker.cli.api import DEFAULT_URL, ManagementClient, WaitTimeoutError
from broker.cli.output import FORMATTERS, Output
from broker.model.errors import FatalError

SECONDS = click.FloatRange(0, 1e6, min_open=True)
_FIRST_POLL_S = 0.05
_SLOWEST_POLL_S = 1.0


def shared_option(*names: str, **details: Any) -> click.Option:
    """An option that may come before or after a verb. Its value is collected in the context."""
    return click.Option(names, expose_value=False, callback=_keep, **details)


def given_options(ctx: click.Context) -> dict[str, Any]:
    """The values of the shared options that have been parsed so far."""
    given: dict[str, Any] = ctx.meta.setdefault(__name__, {})
    return given


def common_options(hidden: bool = False) -> list[click.Parameter]:
    option = partial(shared_option, hidden=hidden)
    return [
        option("--url", metavar="URL", help=f"Any node. Default: LEVERET_URL, or {DEFAULT_URL}."),
        option("--cacert", metavar="FILE", help="The CA to trust for an https URL."),
        option("-p", "-V", "--vhost", metavar="VHOST", help="The virtual host. Default: /."),
        option("-n", "--node", metavar="NAME", help="The node meant. Default: the one asked."),
        option("-t", "--timeout", type=SECONDS, metavar="SECONDS", help="How long to wait."),
        option("--formatter", type=click.Choice(FORMATTERS), help="Default: table."),
        option("--json", is_flag=True, help="Short for --formatter json."),
        option("-q", "--quiet", is_flag=True, help="Print only results."),
        option("--no-table-headers", is_flag=True, help="Leave out the names of columns."),
        option("-s", "--silent", is_flag=True, help="Both of the last two."),
        # Scripts give these to rabbitmqctl, to say how Erlang finds the node.
        shared_option("-l", "--longnames", is_flag=True, hidden=True),
        shared_option("--erlang-cookie", hidden=True),
    ]


def _keep(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if ctx.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE:
        given_options(ctx)[option.name or ""] = value


class CommandContext:
    """Gives a command its API client, its output and the values of the shared options."""

    options = staticmethod(common_options)
    _output_type = Output

    def __init__(self, given: dict[str, Any]) -> None:
        self.timeout_s: float | None = given.get("timeout")
        self._started = time.monotonic()
        self.api = self._client(given)
        self.out = self._output_type(
            "json" if "json" in given else given.get("formatter", "table"),
            is_quiet="quiet" in given or "silent" in given,
            has_headers="no_table_headers" not in given and "silent" not in given,
        )
        self.named_vhost: str | None = given.get("vhost")
        self.vhost: str = given.get("vhost", "/")
        self.named_node: str | None = given.get("node")
        if self.named_node is not None:
            # An unknown node suggests that the URL is another cluster's.
            self.find_node(self.named_node)

    def _client(self, given: dict[str, Any]) -> ManagementClient:
        url = given.get("url", os.environ.get("LEVERET_URL") or DEFAULT_URL)
        return ManagementClient(url, os.environ, given.get("cacert"), self.timeout_s)

    def node(self) -> str:
        """The name of the node that the command is about."""
        return self.named_node or str(self.api.get("overview")["node"])

    def find_node(self, name: str) -> dict[str, Any]:
        nodes: dict[str, dict[str, Any]] = {node["name"]: node for node in self.api.get("nodes")}
        if name not in nodes:
            raise FatalError(
                f"'{name}' is not a node of the cluster at {self.api.address} ({', '.join(nodes)})"
            )
        return nodes[name]

    def confirm(self, question: str, is_confirmed: bool) -> None:
        """Ask, unless --yes has answered. Raises FatalError on any answer but yes."""
        with suppress(click.Abort):  # There is no input.
            if is_confirmed or click.confirm(question, err=True):
                return
        raise FatalError("nothing was changed; --yes goes on without asking")

    def polls(self, what: str) -> Iterator[None]:
        """Yields at once and then ever more slowly. Raises WaitTimeoutError after --timeout."""
        for number in count(1):
            yield
            if self.timeout_s and time.monotonic() - self._started > self.timeout_s:
                raise WaitTimeoutError(f"waited {self.timeout_s:g} s for {what}")
            time.sleep(min(_SLOWEST_POLL_S, _FIRST_POLL_S * number))

    def wait(self, label: str, total: int, remaining: Callable[[], int]) -> None:
        """Show progress until nothing remains. The cluster carries on if the waiting ends."""
        with self.out.progress(label, total) as show:
            for _ in self.polls(f"this, which carries on: {label}"):
                left = remaining()
                show(max(0, total - left))
                if not left:
                    return


class RemoteCommand(click.Command):
    """A click command that passes a `CommandContext` to its function as the first argument.

    A group may put a subclass of that in `ctx.obj`.
    """

    def invoke(self, ctx: click.Context) -> Any:
        assert self.callback is not None
        remote = (ctx.obj or CommandContext)(given_options(ctx))
        return ctx.invoke(self.callback, remote, **ctx.params)
