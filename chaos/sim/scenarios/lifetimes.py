"""TTL, dead letters, retries, delays and de-duplication, while policies keep changing."""

from broker.catalog.changes import Change, DeletePolicy, PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.precedence import rules_now
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.queue_features import SHORTEST_TTL_MS, feature_workloads


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [*cluster.random.sample(feature_workloads(clocks_are_right=True), 2)]


async def change_a_policy(cluster: SimulatedCluster) -> None:
    """Set or delete a policy. None of these policies may drop a confirmed message."""
    random = cluster.random
    name, pattern = random.choice((("sources", r"\.source$"), ("ends", "^[^.]*$")))
    # Dead letters try a full queue once a second, so a tight limit at the end would never drain.
    limits = (3, 30, 3000) if name == "sources" else (100, 3000)
    definition = {"max-length": random.choice(limits), "overflow": "reject-publish"}
    if name == "sources":  # Three messages for each long TTL would be too slow to finish in time.
        longest = 1 if definition["max-length"] == 3 else 10
        definition["message-ttl"] = SHORTEST_TTL_MS * random.randint(1, longest)
    change: Change = PutPolicy(PolicyRecord("/", name, pattern, canonical(definition), "queues"))
    if random.random() < 0.25:
        change = DeletePolicy("/", name, is_operator=False)
    if nodes := [node for node in cluster.nodes if node.is_ready and not node.is_paused]:
        node = random.choice(nodes)
        cluster.timeline.note(node.name, f"ask for {type(change).__name__} {name} {definition}")
        node.parts.catalog.submit(change)


async def every_replica_follows_the_policies(cluster: SimulatedCluster) -> None:
    def all_follow() -> bool:
        node = cluster.best_informed()
        assert node is not None
        catalog = node.parts.catalog
        return all(
            isinstance(replica.machine, QueueMachine)
            and replica.machine.state.rules == rules_now(catalog, record)
            for group, record in catalog.now.queues.items()
            for replica in cluster.replicas(group).values()
        )

    await cluster.until(all_follow, within_s=10)


SCENARIO = Scenario(
    workloads,
    actions=[change_a_policy] * 4,
    without=["jump_clock", "skew_clocks"],
    check=every_replica_follows_the_policies,
    weight=2,
)
