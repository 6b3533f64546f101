"""Nodes as containers of the real image, on a Docker engine that lives for one run.

The engine has its own socket, data and network namespace, so an engine already here is left alone.
"""

import contextlib
import secrets
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

import docker
import docker.errors
from docker.models.containers import Container
from docker.models.networks import Network
from docker.types import IPAMConfig, IPAMPool

from chaos.client import Login
from chaos.clusters import base, image
from chaos.clusters.base import Cluster, ClusterError, Cut, Node, wait_for
from chaos.clusters.isolation import GATEWAY, SUBNET, enter_private_network, private_hosts
from chaos.clusters.processes import scratch_directory
from chaos.clusters.tools import require_root, run

_NETWORK = "chaos"


def check_requirements() -> None:
    require_root("containers", "dockerd", "debootstrap", "ip", "unshare")


class ContainerNode(Node):
    """Controls a broker that runs in a Docker container."""

    def __init__(self, name: str, host: str, login: Login, container: Container) -> None:
        super().__init__(name, host, login)
        self._container = container

    def start(self) -> None:
        self._container.start()

    def kill(self) -> None:
        if self.is_running():
            self._container.kill()
            self._container.wait()

    def freeze(self) -> None:
        self._container.pause()

    def thaw(self) -> None:
        self._container.unpause()

    def is_running(self) -> bool:
        self._container.reload()
        return self._container.status in ("running", "paused")

    def log(self) -> str:
        return self._container.logs().decode(errors="replace")


class DockerNetworkFaults:
    """Disconnects a container from its network, and so from clients as well as peers."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._unplugged: list[Node] = []
        self.cuts: Mapping[str, Cut] = {"disconnect": self._disconnect}

    def heal(self) -> None:
        while self._unplugged:
            node = self._unplugged.pop()
            self._network.connect(node.name, ipv4_address=node.host)

    def _disconnect(self, node: Node) -> None:
        self._network.disconnect(node.name)
        self._unplugged.append(node)


@contextlib.contextmanager
def engine_with_image() -> Iterator[tuple[docker.DockerClient, Path]]:
    """The engine and its scratch directory. The caller moves into its network for good."""
    check_requirements()
    with contextlib.ExitStack() as stack:
        root, base_archive = scratch_directory(stack), image.prepare_base()
        image.prepare_context(root / "context", base_archive)
        enter_private_network()
        engine = stack.enter_context(_private_engine(root))
        image.build(engine, root / "context", base_archive)
        yield engine, root


def compose(root: Path, *arguments: str, stdin: str = "") -> str:
    """Run docker-compose on the engine whose scratch directory is `root`."""
    host = f"DOCKER_HOST=unix://{root}/docker.sock"
    return run("env", host, "docker-compose", *arguments, stdin=stdin)


@contextlib.contextmanager
def container_cluster(size: int = 3) -> Iterator[Cluster[ContainerNode]]:
    """A ready cluster. The caller moves into its network, and stays there afterwards."""
    with engine_with_image() as (engine, _), contextlib.ExitStack() as stack:
        addresses = IPAMConfig(pool_configs=[IPAMPool(subnet=SUBNET, gateway=GATEWAY)])
        network = engine.networks.create(_NETWORK, internal=True, ipam=addresses)
        cluster = Cluster(_create_nodes(engine, private_hosts(size)), DockerNetworkFaults(network))
        cluster.start(stack)
        yield cluster


def _create_nodes(engine: docker.DockerClient, hosts: list[str]) -> list[ContainerNode]:
    login = Login("chaos", secrets.token_hex(16))
    environment = base.serve_environment(secrets.token_hex(32), login)
    nodes = []
    for index, host in enumerate(hosts):
        container = engine.containers.create(
            image.IMAGE,
            base.serve_arguments(hosts, index),
            name=base.node_name(index),
            environment=environment,
            network=_NETWORK,
            networking_config={_NETWORK: engine.api.create_endpoint_config(ipv4_address=host)},
            read_only=True,
            cap_drop=["ALL"],
        )
        nodes.append(ContainerNode(base.node_name(index), host, login, container))
    return nodes


@contextlib.contextmanager
def _private_engine(root: Path) -> Iterator[docker.DockerClient]:
    url, log_path = f"unix://{root}/docker.sock", root / "dockerd.log"
    (root / "daemon.json").write_text("{}")
    command = [
        # A /run of its own keeps it from finding, and sharing, the machine's containerd.
        *("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /run && exec "$@"', "sh"),
        *("dockerd", f"--host={url}", f"--data-root={root}/docker"),
        *(f"--config-file={root}/daemon.json", "--iptables=false", "--ip-masq=false"),
    ]
    with log_path.open("wb") as log:
        daemon = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def connected() -> docker.DockerClient | None:
        if daemon.poll() is not None:
            raise ClusterError(f"dockerd exited:\n{log_path.read_text()[-2000:]}")
        with contextlib.suppress(docker.errors.DockerException):
            return docker.DockerClient(url, timeout=300)
        return None

    try:
        with contextlib.closing(wait_for(connected, "dockerd to answer", 60)) as engine:
            yield engine
    finally:
        daemon.terminate()
        daemon.wait()
