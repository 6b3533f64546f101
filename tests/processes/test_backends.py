"""The back ends that can cut the network. They take minutes, so they run only on request."""

import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(
    not os.environ.get("CHAOS_BACKENDS"),
    reason="needs root, nftables and Docker: set CHAOS_BACKENDS=1, as .ci/run does",
)
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("backend", "last_fault"), [("namespaces", "bridge"), ("containers", "disconnect")]
)
def test_all_guarantees_hold_through_each_kind_of_fault(backend, last_fault):
    # In a process of its own, because the run moves into a private network for good.
    options = ["--backend", backend, "--faults", "6", "--report", f"reports/{backend}.html"]
    run = subprocess.run(
        [sys.executable, "-m", "chaos", "run", *options], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert last_fault in run.stdout
