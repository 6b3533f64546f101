"""Data that may expire only after days, while a minority's clocks are wrong by more than that."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.outages import DAY_MS, skew_clocks
from chaos.sim.scenario import Scenario
from chaos.workloads.backlog import Backlog
from chaos.workloads.base import Workload
from chaos.workloads.offsets import RetentionPolicy
from chaos.workloads.streams import StreamTraffic

_DAYS = 3  # More than `jump_clock` can put between two nodes, and less than `skew_clocks` does.


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    lifetime_ms = _DAYS * DAY_MS
    choices: list[Workload] = [
        Backlog("queue-ttl", {"x-message-ttl": lifetime_ms}),
        Backlog("message-ttl", properties={"expiration": str(lifetime_ms)}),
        Backlog("unused", {"x-expires": lifetime_ms}),
        StreamTraffic("aged", RetentionPolicy(), segment_bytes=1000, max_age=f"{_DAYS}D"),
    ]
    return cluster.random.sample(choices, 2)


SCENARIO = Scenario(workloads, faults=[skew_clocks], messages_per_s=4)
