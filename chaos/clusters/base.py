"""The interface that all back ends share: a node, and a cluster of nodes."""

import contextlib
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import requests

from chaos.client import Login
from cluster.network import Address

AMQP_PORT, STREAM_PORT, HTTP_PORT, CLUSTER_PORT = 5672, 5552, 15672, 25672
T = TypeVar("T")


class ClusterError(Exception):
    """A cluster could not be made or did not do what it was told."""


class Node(ABC):
    """Controls one real broker, which has an address of its own and uses the standard ports."""

    def __init__(self, name: str, host: str, login: Login) -> None:
        self.name = name
        self.host = host
        self.login = login
        self.amqp_address = Address(host, AMQP_PORT)
        self.stream_address = Address(host, STREAM_PORT)
        self.amqp_url = f"amqp://{login.user}:{login.password}@{self.amqp_address}/%2F"
        self.http_url = f"http://{host}:{HTTP_PORT}"

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def kill(self) -> None:
        """Send SIGKILL, so the node cannot flush or close. Does nothing to a stopped node."""

    @abstractmethod
    def freeze(self) -> None:
        """Sockets stay open and nothing answers, as on a hung machine."""

    @abstractmethod
    def thaw(self) -> None: ...

    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def log(self) -> str:
        """All that the node has printed, over all its starts."""

    def api(self, method: str, path: str, body: object = None, timeout_s: float = 10) -> Any:
        """Call the management API. Any failure, a 4xx or 5xx too, raises an OSError."""
        with requests.Session() as session:
            session.auth, session.trust_env = self.login, False
            url = f"{self.http_url}/api/{path}"
            response = session.request(method, url, json=body, timeout=timeout_s)
        response.raise_for_status()
        return response.json() if response.content else None

    def wait_ready(self, members: int = 1, timeout_s: float = 90) -> None:
        """Wait until the node serves AMQP and sees `members` running nodes."""

        def is_ready() -> bool:
            if not self.is_running():
                raise ClusterError(f"{self.name} exited:\n{self.log()[-3000:]}")
            with socket.create_connection(self.amqp_address, timeout=2) as connection:
                connection.sendall(b"AMQP\x00\x00\x09\x01")
                if not connection.recv(1):
                    return False
            self.api("GET", "health/checks/ready-to-serve-clients")
            return sum(bool(node.get("running")) for node in self.api("GET", "nodes")) >= members

        wait_for(is_ready, f"{self.name} to be ready", timeout_s)


Cut = Callable[[Node], None]


class NetworkFaults(Protocol):
    """Cuts and heals the network between the nodes, on back ends that can do so."""

    @property
    def cuts(self) -> Mapping[str, Cut]:
        """The ways in which it can cut a node off, by name."""

    def heal(self) -> None: ...


N = TypeVar("N", bound=Node, covariant=True)


@dataclass(frozen=True)
class Cluster(Generic[N]):
    """Starts a set of real nodes, waits for them and finds the leaders of their queues."""

    nodes: Sequence[N]
    network_faults: NetworkFaults | None = None

    def start(self, stack: contextlib.ExitStack) -> None:
        """Start all nodes and wait for them. They are killed when `stack` closes."""
        for node in self.nodes:
            stack.callback(node.kill)
            node.start()
        self.wait_ready()

    def wait_ready(self) -> None:
        for node in self.nodes:
            node.wait_ready(len(self.nodes))

    def leader_of(self, queue: str, timeout_s: float = 60) -> N:
        """Wait until all running nodes name the same running node as leader, and return it."""

        def agreed() -> N | None:
            running = [node for node in self.nodes if node.is_running()]
            named = {node.api("GET", f"queues/%2F/{queue}").get("leader") for node in running}
            return next((node for node in running if named == {node.name}), None)

        return wait_for(agreed, f"the nodes to agree on the leader of {queue}", timeout_s)


def wait_for(check: Callable[[], T | None], what: str, timeout_s: float = 30) -> T:
    """Poll until `check` returns something true. A connection error counts as "not yet"."""
    deadline, last_error = time.monotonic() + timeout_s, ""
    while time.monotonic() < deadline:
        try:
            if result := check():
                return result
        except OSError as error:
            last_error = f": {error}"
        time.sleep(0.05)
    raise ClusterError(f"waited {timeout_s} s for {what}{last_error}")


def serve_arguments(hosts: Sequence[str], index: int) -> list[str]:
    """What follows `leveret` to run node `index` of a cluster on `hosts`, over three zones."""
    peers = ",".join(f"{node_name(i)}={host}:{CLUSTER_PORT}" for i, host in enumerate(hosts))
    return [
        *("serve", "--name", node_name(index), "--bind", hosts[index]),
        *("--peers", peers, "--zone", "abc"[index % 3]),
    ]


def serve_environment(secret: str, login: Login) -> dict[str, str]:
    return {
        "LEVERET_CLUSTER_SECRET": secret,
        "LEVERET_DEFAULT_USER": login.user,
        "LEVERET_DEFAULT_PASS": login.password,
    }


def node_name(index: int) -> str:
    return f"n{index + 1}"
