"""Installs an earlier release from the repository's history, and switches nodes between the two."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from chaos.clusters.base import ClusterError, wait_for
from chaos.clusters.processes import CHECKOUT, LEVERET
from chaos.clusters.tools import run
from raft.machine import MACHINE_VERSION

OLD_COMMIT = "0c4e0f259886fbf122c5e3e090fc732bb45c5fbd"
OLD_MACHINE_VERSION = 1
PACKAGES = ("broker", "cluster", "raft", "storage")
PATIENCE_S = 60


def install_old_release(directory):
    if not (CHECKOUT / ".git").exists() and not os.environ.get("CI"):
        pytest.skip("the earlier release comes from git's history, which this source tree lacks")
    archive = directory / "release.tar"
    try:
        run("git", "-C", CHECKOUT, "archive", "--output", archive, OLD_COMMIT, *PACKAGES)
    except ClusterError as error:
        pytest.fail(f"{error}\nIn a shallow clone, run `git fetch --unshallow` first.")
    run("tar", "-xf", archive, "-C", directory)
    run(sys.executable, "-m", "compileall", "-q", directory)  # Or every start would compile it.
    return directory


def start_from(source, *nodes):
    """Start stopped nodes with the code in `source`: the old release's directory, or CHECKOUT."""
    for node in nodes:
        node.environment["PYTHONPATH"] = str(source)
        # An editable install of today's code offers the same packages, and must not win.
        assert _package_roots(node) == {source}
        node.start()


def _package_roots(node):
    """Where the node's interpreter, in the node's directory and environment, finds the packages."""
    program = f"import importlib.util as u\nfor p in {PACKAGES}: print(u.find_spec(p).origin)"
    environment = {**os.environ, **node.environment}
    found = subprocess.check_output(
        [node.command[0], "-c", program], cwd=node.directory, env=environment, text=True
    )
    return {Path(line).parents[1] for line in found.splitlines()}


def runs_old_release(node):
    """Asks the running process. Only later releases report machine versions."""
    return "supported_machine_version" not in node.api("GET", f"nodes/{node.name}")


def machine_version(node):
    """The cluster's, as a node with today's code sees it."""
    return node.api("GET", f"nodes/{node.name}")["machine_version"]


def await_completed_upgrade(nodes):
    def is_complete():
        return all(machine_version(node) == MACHINE_VERSION for node in nodes)

    wait_for(is_complete, f"machine version {MACHINE_VERSION} on every node", PATIENCE_S)


def ctl(node, *arguments):
    """Today's `leveret ctl`. Returns the finished process."""
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
    command = [*LEVERET, "ctl", "--url", node.http_url, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)
