"""Nodes as processes in network namespaces on one bridge, with nftables to partition them."""

import contextlib
import secrets
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from chaos.client import Login
from chaos.clusters.base import Cluster, ClusterError, Cut, Node
from chaos.clusters.isolation import GATEWAY, enter_private_network, private_hosts
from chaos.clusters.processes import ProcessNode, leveret_nodes, scratch_directory
from chaos.clusters.tools import require_root, run

_BRIDGE = "chaos0"


def check_requirements() -> None:
    require_root("namespaces", "ip", "nft", "nsenter", "unshare")


class Namespace:
    """Holds one node's network namespace, which is attached to the bridge.

    The namespace has no name, so the kernel removes it when its processes end.
    """

    def __init__(self, stack: contextlib.ExitStack, link: str, host: str) -> None:
        keep_open = ["unshare", "--net", "sh", "-c", "echo ready && read _"]
        holder = subprocess.Popen(
            keep_open, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        stack.enter_context(holder)
        if holder.stdout is None or not holder.stdout.readline():
            raise ClusterError("`unshare --net` failed")
        self.enter = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
        _ip(
            f"link add {link} type veth peer name eth0 netns {holder.pid}",
            f"link set {link} master {_BRIDGE} up",
        )
        _ip(f"addr add {host}/24 dev eth0", "link set eth0 up", "link set lo up", enter=self.enter)

    def drop_from(self, hosts: Sequence[str]) -> None:
        """Silently drop all that these hosts send here, and nothing else."""
        rules = "".join(f"ip saddr {host} drop\n" for host in hosts)
        chain = f"chain input {{\ntype filter hook input priority 0\n{rules}}}"
        run(*self.enter, "nft", "-f", "-", stdin=f"flush ruleset\ntable ip chaos {{\n{chain}\n}}\n")


class Firewall:
    """Partitions the nodes with nftables. Clients still reach every node, on both sides."""

    def __init__(self, namespaces: Mapping[str, Namespace]) -> None:
        self._namespaces = namespaces
        self.cuts: Mapping[str, Cut] = {
            "partition": self._partition,
            "one-way": self._one_way,
            "bridge": self._bridge,
        }

    def heal(self) -> None:
        for namespace in self._namespaces.values():
            namespace.drop_from([])

    def _partition(self, node: Node) -> None:
        self._separate(node, self._others(node))

    def _one_way(self, node: Node) -> None:
        """The node can still send to its peers, but receives nothing from them."""
        self._namespaces[node.host].drop_from(self._others(node))

    def _bridge(self, node: Node) -> None:
        """The node loses all peers but one, which still sees everybody."""
        self._separate(node, self._others(node)[1:])

    def _separate(self, node: Node, hosts: Sequence[str]) -> None:
        self._namespaces[node.host].drop_from(hosts)
        for host in hosts:
            self._namespaces[host].drop_from([node.host])

    def _others(self, node: Node) -> list[str]:
        return [host for host in self._namespaces if host != node.host]


@contextlib.contextmanager
def namespace_cluster(size: int = 3) -> Iterator[Cluster[ProcessNode]]:
    """A ready cluster. The caller moves into its network, and stays there afterwards."""
    check_requirements()
    enter_private_network()
    _ip(f"link add {_BRIDGE} up type bridge", f"addr add {GATEWAY}/24 dev {_BRIDGE}")
    with contextlib.ExitStack() as stack:
        login = Login("chaos", secrets.token_hex(16))
        nodes = leveret_nodes(scratch_directory(stack), private_hosts(size), login)
        namespaces = {node.host: Namespace(stack, f"to-{node.name}", node.host) for node in nodes}
        for node in nodes:
            node.command[:0] = namespaces[node.host].enter
        cluster = Cluster(nodes, Firewall(namespaces))
        cluster.start(stack)
        yield cluster


def _ip(*commands: str, enter: Sequence[str] = ()) -> None:
    run(*enter, "ip", "-batch", "-", stdin="\n".join(commands) + "\n")
