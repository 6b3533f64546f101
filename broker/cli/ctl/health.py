"""Verbs that check a node's health, or wait for it. A failed check sets the exit status."""

from collections.abc import Callable

import click

from broker.cli.api import RefusalError, UnreachableError
from broker.cli.ctl.verbs import VerbSection
from broker.cli.output import count
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

section = VerbSection("Health")

_NAMED_AT_MOST = 20
_READY = "ready-to-serve-clients"
_QUORUM_CRITICAL = "node-is-quorum-critical"


def _check(remote: CommandContext, check: str) -> None:
    """Raises RefusalError, naming what is wrong."""
    if remote.named_node and remote.named_node != remote.api.get("overview")["node"]:
        raise FatalError(f"only '{remote.named_node}' can say that of itself; point --url at it")
    try:
        remote.api.get(f"health/checks/{check}")
    except RefusalError as error:
        names = [queue["readable_name"] for queue in error.details.get("queues", ())]
        names += [f"{a['resource']} on {a['node']}" for a in error.details.get("alarms", ())]
        if not names:
            raise
        more = f" and {len(names) - _NAMED_AT_MOST} more" if len(names) > _NAMED_AT_MOST else ""
        raise RefusalError(
            error.status, f"{error}: {', '.join(names[:_NAMED_AT_MOST])}{more}"
        ) from None


def _declare_check(name: str, check: str, verdict: str) -> None:
    @section.verb(name, f"Check that {verdict}.")
    def run(remote: CommandContext) -> None:
        _check(remote, check)
        remote.out.done(f"OK: {verdict}.")


_declare_check("check_running", _READY, "the node serves clients")
_declare_check("check_alarms", "alarms", "no node has an alarm")
_declare_check("check_local_alarms", "local-alarms", "this node has no alarm")
_declare_check("check_if_node_is_quorum_critical", _QUORUM_CRITICAL, "no quorum needs this node")


@section.verb()
def ping(remote: CommandContext) -> None:
    """Check that the node answers and accepts the login."""
    remote.out.done(f"OK: {remote.api.address} knows '{remote.api.get('whoami')['name']}'.")


def _await(remote: CommandContext, what: str, check: Callable[[], None]) -> None:
    """Repeat the check while the node is unreachable or answers 503. Other errors are raised."""
    told = ""
    for _ in remote.polls(what):
        try:
            check()
            return
        except (RefusalError, UnreachableError) as error:
            if isinstance(error, RefusalError) and error.status != 503:
                raise
            if told != str(error):
                remote.out.remark(f"Waiting: {(told := str(error))}")


@section.verb()
def await_startup(remote: CommandContext) -> None:
    """Wait until the node serves clients."""
    _await(remote, "the node to serve clients", lambda: _check(remote, _READY))
    remote.out.done("The node serves clients.")


@section.verb()
@click.argument("wanted", metavar="COUNT", type=click.IntRange(1))
def await_online_nodes(remote: CommandContext, wanted: int) -> None:
    """Wait until COUNT nodes are running."""

    def check() -> None:
        if (running := sum(node["running"] for node in remote.api.get("nodes"))) < wanted:
            raise RefusalError(503, f"{running} of {count(wanted, 'node')} running")

    _await(remote, count(wanted, "running node"), check)
    remote.out.done(f"At least {count(wanted, 'node')} running.")


@section.verb()
def await_online_quorum_plus_one(remote: CommandContext) -> None:
    """Wait until the node can stop without costing a quorum."""
    _await(remote, "every quorum to have a spare voter", lambda: _check(remote, _QUORUM_CRITICAL))
    remote.out.done("No quorum needs this node.")
