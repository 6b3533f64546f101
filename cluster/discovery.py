"""Finds a new node's peers in DNS, where one name has an address record for each node."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import trio
from structlog.typing import FilteringBoundLogger

from cluster.network import Address, Network

LOOK_UP_EVERY_S = 2.0
LOOK_UPS_PER_WARNING = 10


class DnsDiscovery(NamedTuple):
    """Names each peer after its reverse record, in the form of this node's own name."""

    hostname: str
    port: int
    least_nodes: int  # Fewer nodes than this may join a cluster, but found none.

    async def run(
        self,
        own_name: str,
        network: Network,
        dial: Callable[[dict[str, Address]], None],
        expect_founders: Callable[[list[str]], None],
        log: FilteringBoundLogger,
    ) -> None:
        """Look again and again, since records appear as nodes start and all must see the same."""
        for attempt in count():
            try:
                hosts, cause = await network.host_names_behind(self.hostname), ""
            except OSError as error:
                hosts, cause = [], error.strerror or str(error)
            peers = {_name_like(own_name, host): Address(host, self.port) for host in hosts}
            cause = cause or self._why_not_found(own_name, peers)
            dial(peers)
            expect_founders([] if cause else list(peers))
            if cause and attempt % LOOK_UPS_PER_WARNING == 0:
                log.warning("waiting for DNS", name=self.hostname, found=[*peers], cause=cause)
            await trio.sleep(LOOK_UP_EVERY_S)

    def _why_not_found(self, own_name: str, peers: dict[str, Address]) -> str:
        if own_name not in peers:
            return f"it does not list this node, {own_name}"
        return f"it lists fewer than {self.least_nodes}" if len(peers) < self.least_nodes else ""


def _name_like(own_name: str, host: str) -> str:
    """Beside rabbit@a, b.example is rabbit@b. Beside rabbit@a.example, it keeps its domain."""
    prefix, at, own_host = own_name.rpartition("@")
    return prefix + at + (host if "." in own_host else host.partition(".")[0])
