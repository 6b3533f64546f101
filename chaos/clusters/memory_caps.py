"""Caps the memory of local nodes: with cgroups where that is allowed, and otherwise by watching."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from broker.node.machine_memory import CGROUPS, DEFAULT_MEMORY_FRACTION, own_cgroups
from chaos.clusters.base import wait_for
from chaos.clusters.processes import ProcessNode

WATCH_EVERY_S = 0.05


class MemoryCap(ABC):
    """Ends each node that needs more memory than the cap, and remembers which it has ended."""

    description: str

    @abstractmethod
    def has_killed(self, node: ProcessNode) -> bool: ...


def cap_memory(stack: ExitStack, nodes: Sequence[ProcessNode], cap_bytes: int) -> MemoryCap:
    """Call this before the nodes start. They are killed when `stack` closes."""
    try:
        with ExitStack() as attempt:
            cap = CgroupCap(attempt, nodes, cap_bytes)
            stack.enter_context(attempt.pop_all())
            return cap
    except OSError as error:
        watched = WatchedCap(stack, nodes, cap_bytes)
        watched.description += f", since no cgroup could be made ({error})"
        return watched


class CgroupCap(MemoryCap):
    """Gives each node a cgroup without swap, below this process's own. Nodes find it themselves."""

    def __init__(self, stack: ExitStack, nodes: Sequence[ProcessNode], cap_bytes: int) -> None:
        own = own_cgroups()
        if "memory" in own:
            version, parent = 1, "/" / CGROUPS / "memory" / own["memory"]
            limit, self._events = "memory.limit_in_bytes", "memory.oom_control"
            no_swap = {"memory.memsw.limit_in_bytes": cap_bytes, "memory.swappiness": 0}
        else:
            version, parent = 2, "/" / CGROUPS / own.get("", Path())
            limit, self._events = "memory.max", "memory.events"
            no_swap = {"memory.swap.max": 0}
            _let_children_limit_memory(stack, parent)
        self.description = f"a cgroup of version {version}"
        self._cgroups = {node: _make_cgroup(stack, parent, node.name) for node in nodes}
        for cgroup in self._cgroups.values():
            (cgroup / limit).write_text(str(cap_bytes))
            for name, value in no_swap.items():
                if (cgroup / name).exists():  # A kernel may be built without swap.
                    (cgroup / name).write_text(str(value))
        for node, cgroup in self._cgroups.items():
            node.command[:0] = "sh", "-c", 'echo $$ > "$0" && exec "$@"', f"{cgroup}/cgroup.procs"
            stack.callback(node.kill)  # Only an empty cgroup can be removed.

    def has_killed(self, node: ProcessNode) -> bool:
        lines = (self._cgroups[node] / self._events).read_text().splitlines()
        return any(name == "oom_kill" and count != "0" for name, count in map(str.split, lines))


def _make_cgroup(stack: ExitStack, parent: Path, name: str) -> Path:
    (cgroup := parent / f"leveret-chaos-{os.getpid()}-{name}").mkdir()
    stack.callback(_remove_cgroup, cgroup)
    return cgroup


def _remove_cgroup(cgroup: Path) -> None:
    """A node's workers may end a moment after their supervisor."""
    wait_for(lambda: not (cgroup / "cgroup.procs").read_text(), f"{cgroup} to be empty")
    cgroup.rmdir()


def _let_children_limit_memory(stack: ExitStack, parent: Path) -> None:
    """Version 2 allows that only in a cgroup without processes, so this one moves to a child."""
    controllers, processes = parent / "cgroup.subtree_control", parent / "cgroup.procs"
    if "memory" in controllers.read_text().split():
        return
    if processes.read_text().split() != [pid := str(os.getpid())]:
        raise OSError(f"other processes share {parent}")
    (_make_cgroup(stack, parent, "self") / "cgroup.procs").write_text(pid)
    stack.callback(processes.write_text, pid)
    controllers.write_text("+memory")
    stack.callback(controllers.write_text, "-memory")


class WatchedCap(MemoryCap):
    """Kills a node whose resident memory passes the cap. Nodes get their limit by a flag."""

    description = "a watch on resident memory"

    def __init__(self, stack: ExitStack, nodes: Sequence[ProcessNode], cap_bytes: int) -> None:
        self._killed: set[ProcessNode] = set()
        for node in nodes:
            node.command += "--memory-limit-bytes", str(int(cap_bytes * DEFAULT_MEMORY_FRACTION))
            stack.callback(node.kill)
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(WATCH_EVERY_S):
                for node in nodes:
                    if node.peak_rss_bytes() > cap_bytes:
                        self._killed.add(node)
                        node.kill()

        (thread := threading.Thread(target=watch, daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(ended.set)

    def has_killed(self, node: ProcessNode) -> bool:
        return node in self._killed
