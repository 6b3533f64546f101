"""Nodes as local processes, each on a 127.x.y.z address of its own."""

import contextlib
import os
import random
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from chaos.client import GUEST, Login
from chaos.clusters import base
from chaos.clusters.base import Cluster, ClusterError, Node, wait_for

CHECKOUT = Path(__file__).parents[2]
LEVERET = (sys.executable, "-m", "broker")


class ProcessNode(Node):
    """Controls a broker that runs as a local process group.

    `command` and `environment` may be changed between starts.
    """

    def __init__(
        self,
        name: str,
        host: str,
        directory: Path,
        command: Sequence[str],
        environment: Mapping[str, str],
        login: Login = GUEST,
    ) -> None:
        super().__init__(name, host, login)
        self.directory = directory
        self.data_directory = directory / "data"
        self.command = list(command)
        self.environment = dict(environment)
        self._process: subprocess.Popen[bytes] | None = None
        directory.mkdir(parents=True, exist_ok=True)

    def start(self) -> None:
        if self.is_running():
            raise ClusterError(f"{self.name} is already running")
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self.command,
                env={**os.environ, **self.environment},
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self) -> None:
        if self._process is not None:
            self.send_signal(signal.SIGKILL)
            self._process.wait()

    def terminate(self, timeout_s: float = 30) -> int:
        """SIGTERM. Returns the exit status."""
        self.send_signal(signal.SIGTERM)
        return self.wait_exit(timeout_s)

    def wait_exit(self, timeout_s: float = 30) -> int:
        assert self._process is not None, f"{self.name} was never started"
        return self._process.wait(timeout_s)

    def freeze(self) -> None:
        self.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.send_signal(signal.SIGCONT)

    def copy_data(self, target: Path) -> None:
        """Copy the running node's files as they are at one instant, like a snapshot of its disk."""
        self.freeze()
        try:
            tree, stopped = self._process_tree(), psutil.STATUS_STOPPED
            wait_for(lambda: all(p.status() == stopped for p in tree), f"{self.name} to freeze")
            shutil.copytree(self.data_directory, target)
        finally:
            self.thaw()

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._process_tree())

    def rss_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._process_tree())

    def peak_rss_bytes(self) -> int:
        """The sum of its workers' peaks since the start or `reset_peak`. 0 once it has exited."""
        total_bytes = 0
        for worker in self.workers():
            with contextlib.suppress(OSError, IndexError):  # It is exiting.
                status = Path(f"/proc/{worker.pid}/status").read_text()
                total_bytes += int(status.partition("VmHWM:")[2].split()[0]) << 10
        return total_bytes

    def reset_peak(self) -> None:
        for worker in self.workers():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                Path(f"/proc/{worker.pid}/clear_refs").write_text("5")

    def workers(self) -> list[psutil.Process]:
        """The supervisor's children in the order of their start, or else the only process."""
        with contextlib.suppress(psutil.NoSuchProcess):
            tree = self._process_tree()
            return sorted(tree[1:], key=lambda each: each.pid) or tree
        return []

    def _process_tree(self) -> list[psutil.Process]:
        if self._process is None or not self.is_running():
            return []
        head = psutil.Process(self._process.pid)
        return [head, *head.children(recursive=True)]

    def send_signal(self, number: int) -> None:
        # Once a process has been reaped, its id may belong to another process.
        if self._process is not None and self.is_running():
            os.killpg(self._process.pid, number)


def loopback_hosts(size: int) -> list[str]:
    """Addresses in a random part of 127.0.0.0/8, so that clusters can run side by side."""
    generator = random.SystemRandom()
    prefix = f"127.{generator.randrange(20, 250)}.{generator.randrange(250)}"
    return [f"{prefix}.{number}" for number in range(1, size + 1)]


def leveret_nodes(root: Path, hosts: Sequence[str], login: Login = GUEST) -> list[ProcessNode]:
    """The nodes of a new cluster, not yet started. Each has its data in `data_directory`."""
    environment = base.serve_environment(secrets.token_hex(32), login)
    environment["PYTHONPATH"] = str(CHECKOUT)
    return [
        ProcessNode(
            base.node_name(index),
            host,
            root / base.node_name(index),
            [*LEVERET, *base.serve_arguments(hosts, index), "--data-dir", "data"],
            environment,
            login,
        )
        for index, host in enumerate(hosts)
    ]


def scratch_directory(stack: contextlib.ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="leveret-chaos-")))


@contextlib.contextmanager
def process_cluster(size: int = 3, protocols: Sequence[str] = ()) -> Iterator[Cluster[ProcessNode]]:
    """A ready Leveret cluster on loopback, killed and deleted on exit."""
    with contextlib.ExitStack() as stack:
        cluster = Cluster(leveret_nodes(scratch_directory(stack), loopback_hosts(size)))
        for node in cluster.nodes if protocols else ():
            node.environment["LEVERET_PROTOCOLS"] = ",".join(protocols)
        cluster.start(stack)
        yield cluster
