"""Each node's own resources and counts."""

import trio
from msgspec import Struct

from broker.broker import Broker
from broker.monitoring.clients import channels_of
from broker.node import Node
from broker.settings import PORTS
from cluster.messenger import Procedure
from cluster.network import Address
from raft.machine import FIRST_VERSION

TIMEOUT_S = 0.5


class Vitals(Struct):
    uptime_s: float
    memory_used_bytes: int
    memory_limit_bytes: int
    disk_free_bytes: int
    disk_free_limit_bytes: int
    replicas: int
    leaders: int
    connections: dict[str, int]  # These two are by vhost.
    channels: dict[str, int]
    listeners: dict[str, Address]  # By protocol.
    certificate_expires_at_s: float | None
    # The first release does not send these.
    supported_machine_version: int = FIRST_VERSION
    clock_skew_ms: int | None = None


VITALS = Procedure("vitals", bool, Vitals)


async def gather_vitals(broker: Broker) -> dict[str, Vitals]:
    return await broker.services.cluster.messenger.call_all(VITALS, True, TIMEOUT_S)


async def own_vitals(broker: Broker) -> Vitals:
    cluster = broker.services.cluster
    return await cluster.messenger.call(cluster.name, VITALS, True)


class VitalsReporter:
    def __init__(self, node: Node) -> None:
        self._node, self._started_at = node, trio.current_time()
        node.broker.services.cluster.messenger.serve(VITALS, self._report)

    async def _report(self, _: bool) -> Vitals:
        node, settings, flow = self._node, self._node.settings, self._node.broker.flow
        cluster = node.broker.services.cluster
        connections: dict[str, int] = {}
        channels: dict[str, int] = {}
        for connection in node.clients.connections:
            if vhost := connection.link.vhost:
                connections[vhost] = connections.get(vhost, 0) + 1
                channels[vhost] = channels.get(vhost, 0) + len(channels_of(connection))
        return Vitals(
            trio.current_time() - self._started_at,
            flow.memory_used_bytes(),
            flow.memory_limit_bytes,
            cluster.holdings.store.free_bytes(),
            settings.disk_free_limit_bytes,
            len(cluster.host.groups),
            sum(group.office is not None for group in cluster.host.groups.values()),
            connections,
            channels,
            {PORTS[key]: address for key, address in settings.listeners.items()},
            node.certificates.current.expires_at.timestamp() if node.certificates else None,
            cluster.upgrade.supported_version,
            cluster.clock.skew_ms,
        )
