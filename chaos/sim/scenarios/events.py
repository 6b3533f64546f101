"""Events are followed, and a busy queue is traced, while nodes fail."""

from chaos.sim.scenario import Scenario
from chaos.sim.watched_changes import WatchedChanges
from chaos.workloads.traffic import Traffic

SCENARIO = Scenario(
    lambda cluster: [Traffic("q", "quorum"), WatchedChanges(cluster)], messages_per_s=3
)
