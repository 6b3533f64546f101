"""The verbs with which entry-point scripts and hooks wait for a node, set it up and stop it."""

from contextlib import suppress

import click

from broker.cli.api import ControlSocketClient, RefusalError, UnreachableError, path
from broker.cli.ctl import replicas
from broker.cli.ctl.admin.forms import run_verb
from broker.cli.ctl.health import READY, repeat_until_passed, run_check
from broker.cli.ctl.users import read_password
from broker.cli.ctl.verbs import VerbSection
from broker.cli.rabbitmq.context import LocalContext
from broker.cli.rabbitmq.diagnostics import unready_reason
from broker.model.errors import FatalError

section = VerbSection("Starting and stopping")


def _await_ready(remote: LocalContext) -> None:
    repeat_until_passed(remote, "the node to serve clients", lambda: run_check(remote, READY))


def _require_control_socket(remote: LocalContext) -> None:
    if not isinstance(remote.api, ControlSocketClient):
        raise FatalError("this needs the node's LEVERET_CONTROL_SOCKET, and no URL")
    if remote.named_node and remote.named_node != remote.api.get("overview")["node"]:
        raise FatalError(f"run this on the machine of '{remote.named_node}'")


@section.verb()
@click.argument("pid_file", required=False, expose_value=False)
@click.option("-P", "--pid", expose_value=False)
def wait(remote: LocalContext) -> None:
    """Wait until the node serves clients. It needs no process id to find the node."""
    _await_ready(remote)
    remote.out.done(f"Applications 'rabbit_and_plugins' running on node '{remote.node()}'")


@section.verb()
def stop_app(remote: LocalContext) -> None:
    """Drain the node, which then takes no clients until start_app."""
    remote.api.call("POST", path("nodes/{}/drain", remote.node()), query={"force": "true"})
    remote.out.done("Stopped serving clients.")


@section.verb()
def start_app(remote: LocalContext) -> None:
    """Revive the node, and wait until it serves clients."""
    remote.api.call("POST", path("nodes/{}/revive", remote.node()))
    _await_ready(remote)
    remote.out.done("The node serves clients.")


@section.verb()
def post_upgrade(remote: LocalContext) -> None:
    """Spread the leaders evenly over the nodes, as rebalance does."""
    run_verb(replicas.rebalance, remote)


@click.argument("pid_file", required=False, expose_value=False)
@click.option("--wait/--no-wait", "waits", default=True)
def _stop(remote: LocalContext, waits: bool) -> None:
    """Stop the node as SIGTERM does, and wait until it has stopped."""
    _require_control_socket(remote)
    remote.api.call("POST", "control/stop")
    with suppress(UnreachableError):
        for _ in remote.polls("the node to stop") if waits else ():
            unready_reason(remote)
    remote.out.done("The node has stopped." if waits else "The node is stopping.")


section.verbs["shutdown"] = section.verb("stop")(_stop)


@section.verb()
@click.argument("user")
@click.argument("password", required=False)
def authenticate_user(remote: LocalContext, user: str, password: str | None) -> None:
    """Check a user's password."""
    remote.api.call("POST", "auth/trial", {"user": user, "password": read_password(password)})
    remote.out.verdict("Success")


@section.verb()
@click.argument("user")
def delete_user(remote: LocalContext, user: str) -> None:
    """Delete a user, if it exists. Scripts do this to guest at every start."""
    try:
        remote.api.call("DELETE", path("users/{}", user))
    except RefusalError as error:
        if error.status != 404:
            raise
        remote.out.done(f"There is no user '{user}'.")
    else:
        remote.out.done(f"Deleted user '{user}'.")


def _declare_needless(name: str, reason: str) -> None:
    @section.verb(name, f"Change nothing: {reason}.")
    def run(remote: LocalContext) -> None:
        remote.out.done(f"Nothing to do: {reason}.")


_declare_needless("force_boot", "nodes start in any order")
_declare_needless("await_online_synchronized_mirror", "replicas use Raft, and not mirroring")
_declare_needless("check_if_node_is_mirror_sync_critical", "replicas use Raft, and not mirroring")
