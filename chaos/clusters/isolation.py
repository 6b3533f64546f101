"""Move this process into a network of its own, where no fault can touch anything else."""

import ctypes
import os

from chaos.clusters.base import ClusterError
from chaos.clusters.tools import run

_CLONE_NEWNET = 0x40000000
SUBNET = "10.77.0.0/24"
GATEWAY = "10.77.0.1"


def enter_private_network() -> None:
    """Move this thread, and all that it starts later, into a new network namespace.

    This cannot be undone, and nothing outside the namespace is reachable afterwards.
    """
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
        raise ClusterError(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    run("ip", "link", "set", "lo", "up")


def private_hosts(size: int) -> list[str]:
    return [f"10.77.0.{11 + index}" for index in range(size)]
