"""The processes behind `leveret dev`: start them, watch them, restart them on request."""

import ctypes
import errno
import fcntl
import http.client
import os
import secrets
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import click

from broker.model.errors import FatalError
from broker.node import settings, sources
from broker.node.ports import OPTIONAL_PORTS
from broker.textfiles import printable
from cluster.network import Address, listening_socket

_POLL_S = 0.05
_STOP_TIMEOUT_S = 15
_PR_SET_PDEATHSIG = 1
# The usual ports of WebSockets, and STOMP's for TLS, would be those of the later nodes.
_OPTIONAL_FIRST_PORTS = {
    "mqtt_port": 1883,
    "mqtts_port": 8883,
    "stomp_port": 61613,
    "stomp_tls_port": 61633,
    "web_mqtt_port": 15710,
    "web_mqtt_tls_port": 15720,
    "web_stomp_port": 15730,
    "web_stomp_tls_port": 15740,
}


class LocalNode:
    """One `leveret serve` process, with its output in a file beside its data."""

    def __init__(self, flags: dict[str, str]) -> None:
        self.settings = sources.load(flags, os.environ)
        self.name = self.settings.name
        self.log_path = self.settings.data_dir.with_suffix(".log")
        self.process: subprocess.Popen[bytes] | None = None
        self._flags = [f"{settings.flag_of(key)}={value}" for key, value in flags.items()]
        self._log_start = 0

    def start(self) -> None:
        # -P keeps a user's own broker.py or storage/ in this directory from shadowing ours.
        command = [sys.executable, "-P", "-m", "broker", "serve", *self._flags]
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # So that Ctrl-C reaches it once, through us.
                preexec_fn=_end_with_parent,
            )

    def is_ready(self) -> bool:
        probe = http.client.HTTPConnection(self.settings.bind, self.settings.http_port, timeout=1)
        try:
            probe.request("GET", "/api/health/checks/ready-to-serve-clients")
            return probe.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            probe.close()

    def describe(self) -> str:
        assert self.process is not None
        node = self.settings
        password = "guest" if node.default_pass == "guest" else "PASSWORD"
        login = f"{quote(node.default_user, safe='')}:{password}"
        return (
            f"  {self.name}  amqp://{login}@{Address(node.bind, node.amqp_port)}/%2F"
            f"  http://{Address(node.bind, node.http_port)}  pid {self.process.pid}"
            f"  stream port {node.stream_port}"
        )

    def describe_optional(self) -> str:
        node, urls = self.settings, []
        for name in node.protocols:
            address = Address(node.bind, getattr(node, OPTIONAL_PORTS[name].plain))
            is_web = name.startswith("web-")
            urls.append(f"{name} ws://{address}/ws" if is_web else f"{name}://{address}")
        return "  ".join(["", self.name, *urls])

    def reap(self) -> str | None:
        """Describe how the process ended, if it has ended since the last call."""
        if self.process is None or (status := self.process.poll()) is None:
            return None
        self.process = None
        if status < 0:
            return f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)})"
        if status == 0:
            return f"{self.name} stopped"
        return f"{self.name} failed: {self._last_log_line()} (see {self.log_path})"

    def _last_log_line(self) -> str:
        with self.log_path.open("rb") as log:
            log.seek(max(self._log_start, self.log_path.stat().st_size - 4096))
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return printable(last_line.removeprefix("Error: "))


class LocalCluster:
    """Starts the nodes of `leveret dev`, watches them, and restarts or stops them."""

    def __init__(self, size: int, directory: Path, bind: str) -> None:
        self._names = [f"n{number}" for number in range(1, size + 1)]
        self._directory = directory
        self._bind = bind
        self._nodes: list[LocalNode] = []
        self._stop_requested = False
        self._restart_requested = False
        self._reads_keyboard = sys.stdin is not None and sys.stdin.isatty()

    def run(self) -> None:
        """Returns after Ctrl-C, SIGTERM or a hang-up, with every node stopped."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._request_stop)
        signal.signal(signal.SIGUSR1, self._request_restart)
        with self._claimed_directory() as secret_file:
            chosen = {} if os.environ.get("LEVERET_PROTOCOLS") else self._free_protocols()
            self._nodes = [
                LocalNode(self._flags(name, secret_file) | chosen) for name in self._names
            ]
            try:
                self._start()
                self._watch()
            finally:
                self._stop()

    def _request_stop(self, *_: object) -> None:
        self._stop_requested = True

    def _request_restart(self, *_: object) -> None:
        self._restart_requested = True

    @contextmanager
    def _claimed_directory(self) -> Iterator[Path]:
        """Lock the directory and yield the path of the cluster's secret, made on first use."""
        path = self._directory / "secret"
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._check_directory(path)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise FatalError(f"cannot use {self._directory}: {error.strerror}") from error
        with open(descriptor, "r+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FatalError(f"another `leveret dev` is using {self._directory}") from None
            if not file.read():
                file.write(secrets.token_hex(32).encode())
            yield path

    def _check_directory(self, secret_file: Path) -> None:
        if not secret_file.exists() and any(self._directory.iterdir()):
            raise FatalError(
                f"{self._directory} holds files that `leveret dev` did not make; "
                "choose another --data-dir"
            )
        size = len(list(self._directory.glob("n[1-9].log")))
        if size not in (0, len(self._names)):
            raise FatalError(
                f"{self._directory} holds a cluster of {size}; "
                f"pass --nodes {size} or another --data-dir"
            )

    def _free_protocols(self) -> dict[str, str]:
        """The flag for all protocols, less those whose ports another program has taken."""
        free = []
        for name, ports in OPTIONAL_PORTS.items():
            first = _OPTIONAL_FIRST_PORTS[ports.plain]
            try:
                for port in range(first, first + len(self._names)):
                    listening_socket(Address(self._bind, port), backlog=1).close()
                free.append(name)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:  # The nodes report any other cause.
                    click.echo(f"{name} is off, since port {port} is in use.")
        return {"protocols": ",".join(free) or "none"}

    def _flags(self, name: str, secret_file: Path) -> dict[str, str]:
        defaults, offset = settings.Settings(), self._names.index(name)
        peers = (
            f"{peer}={Address(self._bind, defaults.cluster_port + index)}"
            for index, peer in enumerate(self._names)
        )
        return {
            "name": name,
            "data_dir": str(self._directory / name),
            "bind": self._bind,
            "amqp_port": str(defaults.amqp_port + offset),
            "stream_port": str(defaults.stream_port + offset),
            "http_port": str(defaults.http_port + offset),
            # Counting up would collide with the plain ports.
            "amqps_port": str(defaults.amqps_port - offset),
            "stream_tls_port": str(defaults.stream_tls_port - offset),
            "https_port": str(defaults.https_port - offset),
            **{key: str(first + offset) for key, first in _OPTIONAL_FIRST_PORTS.items()},
            "cluster_port": str(defaults.cluster_port + offset),
            "peers": ",".join(peers),
            "secret_file": str(secret_file),
        }

    def _start(self) -> None:
        for node in self._nodes:
            node.start()
        starting = self._nodes
        while starting:
            time.sleep(_POLL_S)
            starting = [node for node in starting if not node.is_ready()]
            if self._stop_requested:
                return
            for node in self._nodes:
                if ending := node.reap():
                    raise FatalError(ending)
        click.echo("Leveret is ready.\n")
        click.echo("\n".join(node.describe() for node in self._nodes))
        if self._nodes[0].settings.protocols:
            click.echo("\n" + "\n".join(node.describe_optional() for node in self._nodes))
        click.echo(f"\nData and logs are in {self._directory}. Ctrl-C stops all nodes.")
        click.echo(f"Try `kill -9 PID` on a node. To start it again, {self._how_to_restart()}.")

    def _how_to_restart(self) -> str:
        by_signal = f"run `kill -USR1 {os.getpid()}`"
        return f"press Enter here or {by_signal}" if self._reads_keyboard else by_signal

    def _watch(self) -> None:
        restarting: list[LocalNode] = []
        while not self._stop_requested:
            self._wait_a_moment()
            for node in self._nodes:
                if ending := node.reap():
                    click.echo(f"{ending}. To start it again, {self._how_to_restart()}.")
            if self._restart_requested:
                self._restart_requested = False
                for node in self._nodes:
                    if node.process is None:
                        node.start()
                        restarting.append(node)
            restarting = [node for node in restarting if node.process and not _announce(node)]

    def _wait_a_moment(self) -> None:
        # A background job that reads from its terminal is suspended.
        if not (self._reads_keyboard and _in_foreground()):
            time.sleep(_POLL_S)
        elif select.select([sys.stdin], [], [], _POLL_S)[0]:
            self._reads_keyboard = bool(sys.stdin.readline())
            self._restart_requested |= self._reads_keyboard

    def _stop(self) -> None:
        processes = [node.process for node in self._nodes if node.process is not None]
        for process in processes:
            process.terminate()
            process.send_signal(signal.SIGCONT)  # The user may have frozen it.
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()


def _announce(node: LocalNode) -> bool:
    if is_ready := node.is_ready():
        click.echo(f"{node.name} is back.\n{node.describe()}")
    return is_ready


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False


def _end_with_parent() -> None:
    """Leave no node holding its ports when `leveret dev` itself is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
