"""A RabbitMQ cluster on loopback, against which behaviour and speed are compared."""

import contextlib
import os
import random
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from chaos.clusters.base import AMQP_PORT, HTTP_PORT, STREAM_PORT, Cluster, ClusterError
from chaos.clusters.processes import ProcessNode, loopback_hosts, scratch_directory
from chaos.clusters.tools import cache_directory, run

VERSION = "4.2.5"
_PLUGINS = (
    "rabbitmq_management",
    "rabbitmq_stream",
    "rabbitmq_stream_management",
    "rabbitmq_consistent_hash_exchange",
)
BRIDGE_PLUGINS = ("rabbitmq_shovel_management", "rabbitmq_federation_management")
# By the name in Leveret's `--protocols`. Without these, each would listen on every address.
_LISTENERS = {
    "mqtt": "mqtt.listeners.tcp.1 = {}:1883\n",
    "stomp": "stomp.listeners.tcp.1 = {}:61613\n",
    "web-mqtt": "web_mqtt.tcp.port = 15675\nweb_mqtt.tcp.ip = {}\n",
    "web-stomp": "web_stomp.tcp.port = 15674\nweb_stomp.tcp.ip = {}\n",
}


def install() -> Path:
    """The conda environment that holds RabbitMQ: RABBITMQ_PREFIX, or one made on first use."""
    prefix = Path(os.environ.get("RABBITMQ_PREFIX") or cache_directory() / f"rabbitmq-{VERSION}")
    if not (prefix / "bin" / "rabbitmq-server").exists():
        if shutil.which("micromamba") is None:
            raise ClusterError("RabbitMQ is missing: install micromamba or set RABBITMQ_PREFIX")
        package = f"rabbitmq-server={VERSION}"
        run("micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", package)
    return prefix


@contextlib.contextmanager
def rabbitmq_cluster(
    size: int = 3,
    statistics_ms: int = 5000,
    protocols: Sequence[str] = (),
    plugins: Sequence[str] = (),
) -> Iterator[Cluster[ProcessNode]]:
    """A ready cluster, killed and deleted on exit. Its API's counts lag by `statistics_ms`."""
    prefix, cookie, epmd_port = install(), secrets.token_hex(16), _free_port()
    names = [f"n{number}@localhost" for number in range(1, size + 1)]
    plugins = [*_PLUGINS, *plugins, *(f"rabbitmq_{name.replace('-', '_')}" for name in protocols)]
    with contextlib.ExitStack() as stack:
        root = scratch_directory(stack)
        epmd = [str(prefix / "bin/epmd"), "-address", "127.0.0.1", "-port", epmd_port]
        stack.callback(stack.enter_context(subprocess.Popen(epmd)).kill)
        nodes = []
        for name, host in zip(names, loopback_hosts(size), strict=True):
            home = root / name.partition("@")[0]
            command = [str(prefix / "lib/rabbitmq/sbin/rabbitmq-server")]
            environment = _environment(prefix, home, name, epmd_port)
            nodes.append(ProcessNode(name, host, home, command, environment))
            (home / ".erlang.cookie").write_text(cookie)
            (home / ".erlang.cookie").chmod(0o400)
            (home / "plugins").write_text(f"[{','.join(plugins)}].")
            (home / "rabbitmq.conf").write_text(
                _configuration(host, names, statistics_ms)
                + "".join(_LISTENERS[name].format(host) for name in protocols)
            )
        cluster = Cluster(nodes)
        cluster.start(stack)
        yield cluster


def _configuration(host: str, names: list[str], statistics_ms: int) -> str:
    settings = {
        "listeners.tcp.1": f"{host}:{AMQP_PORT}",
        "management.tcp.ip": host,
        "management.tcp.port": HTTP_PORT,
        "stream.listeners.tcp.1": f"{host}:{STREAM_PORT}",
        "stream.advertised_host": host,
        "distribution.listener.interface": "127.0.0.1",
        "collect_statistics_interval": statistics_ms,
        "log.console": "true",
        "log.file": "false",
        "cluster_formation.peer_discovery_backend": "classic_config",
        **{f"cluster_formation.classic_config.nodes.{i}": n for i, n in enumerate(names, 1)},
    }
    return "".join(f"{key} = {value}\n" for key, value in settings.items())


def _environment(prefix: Path, home: Path, name: str, epmd_port: str) -> dict[str, str]:
    return {
        "HOME": str(home),
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "ERL_EPMD_PORT": epmd_port,
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "RABBITMQ_NODENAME": name,
        "RABBITMQ_DIST_PORT": _free_port(),
        "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(home / "data"),
        "RABBITMQ_LOG_BASE": str(home),
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false",
    }


def _free_port() -> str:
    """A port below the ephemeral range, so that no client takes it during a restart."""
    for port in random.SystemRandom().sample(range(10000, 15000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return str(port)
    raise ClusterError("found no free port for RabbitMQ between 10000 and 15000")
