"""Verbs that check a node's health, or wait for it. A failed check sets the exit status."""

from collections.abc import Callable

import click

from broker.cli.api import RefusalError, UnreachableError, path
from broker.cli.ctl.verbs import VerbSection
from broker.cli.output import count
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

section = VerbSection("Health")

_NAMED_AT_MOST = 20
READY = "ready-to-serve-clients"
_METADATA = "metadata-store/initialized"
_QUORUM_CRITICAL = "node-is-quorum-critical"


def run_check(remote: CommandContext, check: str) -> None:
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
        run_check(remote, check)
        remote.out.done(f"OK: {verdict}.")


_declare_check("check_running", READY, "the node serves clients")
_declare_check("check_alarms", "alarms", "no node has an alarm")
_declare_check("check_local_alarms", "local-alarms", "this node has no alarm")
_declare_check("check_if_node_is_quorum_critical", _QUORUM_CRITICAL, "no quorum needs this node")
_declare_check("check_virtual_hosts", "virtual-hosts", "all vhosts are running")
_declare_check("check_if_metadata_store_is_initialized", _METADATA, "the metadata is current")


@section.verb()
@click.argument("port", type=click.IntRange(1, 65535))
def check_port_listener(remote: CommandContext, port: int) -> None:
    """Check that the node listens on PORT."""
    run_check(remote, f"port-listener/{port}")
    remote.out.done(f"OK: the node listens on port {port}.")


@section.verb()
@click.argument("protocol")
def check_protocol_listener(remote: CommandContext, protocol: str) -> None:
    """Check that the node listens for PROTOCOL, such as amqp or stream."""
    run_check(remote, path("protocol-listener/{}", protocol))
    remote.out.done(f"OK: the node listens for {protocol}.")


@section.verb()
@click.option("--within", type=click.IntRange(0), default=4, show_default=True)
@click.option("--unit", type=click.Choice(["days", "weeks", "months", "years"]), default="weeks")
def check_certificate_expiration(remote: CommandContext, within: int, unit: str) -> None:
    """Check that the node's TLS certificate does not expire soon."""
    run_check(remote, f"certificate-expiration/{within}/{unit}")
    remote.out.done(f"OK: no certificate expires within {within} {unit}.")


@section.verb()
def ping(remote: CommandContext) -> None:
    """Check that the node answers and accepts the login."""
    remote.out.done(f"OK: {remote.api.address} knows '{remote.api.get('whoami')['name']}'.")


def repeat_until_passed(remote: CommandContext, what: str, check: Callable[[], None]) -> None:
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
    repeat_until_passed(remote, "the node to serve clients", lambda: run_check(remote, READY))
    remote.out.done("The node serves clients.")


@section.verb()
@click.argument("wanted", metavar="COUNT", type=click.IntRange(1))
def await_online_nodes(remote: CommandContext, wanted: int) -> None:
    """Wait until COUNT nodes are running."""

    def check() -> None:
        if (running := sum(node["running"] for node in remote.api.get("nodes"))) < wanted:
            raise RefusalError(503, f"{running} of {count(wanted, 'node')} running")

    repeat_until_passed(remote, count(wanted, "running node"), check)
    remote.out.done(f"At least {count(wanted, 'node')} running.")


@section.verb()
def await_online_quorum_plus_one(remote: CommandContext) -> None:
    """Wait until the node can stop without costing a quorum."""
    repeat_until_passed(
        remote, "every quorum to have a spare voter", lambda: run_check(remote, _QUORUM_CRITICAL)
    )
    remote.out.done("No quorum needs this node.")
