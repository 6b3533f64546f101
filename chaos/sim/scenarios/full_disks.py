"""Disks fill beyond their alarm, and only consumers free them, while nodes crash."""

import trio

from chaos.sim import shortage
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import FAULTS
from chaos.sim.scenario import Scenario
from chaos.workloads.backlog import Backlog
from storage.limits import KIB


async def fill_and_free(cluster: SimulatedCluster) -> None:
    random, nodes = cluster.random, cluster.nodes
    for node in nodes:
        node.limits = shortage.LIMITS
        node.restart()
    await cluster.ready()
    disks = shortage.DiskShortage(cluster, [f"full{n}" for n in range(random.choice((1, 1, 3)))])
    await disks.declare(random.choice(nodes))
    await disks.publish(random.choice(nodes), 40, 4 * KIB, burst=10)
    await trio.sleep(10)

    tight = random.sample(nodes, random.randint(1, len(nodes)))
    disks.leave_free(tight, random.choice((0, 20, 100)) * KIB)
    size_bytes, burst = random.choice(((KIB, 30), (8 * KIB, 10), (60 * KIB, 3)))
    async with trio.open_nursery() as publishers:
        for node in nodes:
            publishers.start_soon(disks.publish, node, 3 * burst, size_bytes, burst)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(disks.drain, random.choice(nodes), random.choice((1, 10)))
        for _ in range(random.randrange(3)):
            await trio.sleep(random.uniform(0, random.choice((0.1, 2))))
            victim = random.choice(tight)
            random.choice((victim.crash, victim.cut_power))()
            victim.start()
    # What was in doubt may have been stored since.
    for queue in disks.queues:
        await disks.consume(random.choice(nodes), queue, prefetch=10)
    await disks.expect_recovery()


SCENARIO = Scenario(
    lambda cluster: [Backlog("waiting")],
    nodes=lambda random: [{}] * random.choice((1, 3, 3)),
    without=[name for name in FAULTS if name not in ("crash", "fill_disk", "snapshot")],
    check=fill_and_free,
    messages_per_s=4,
)
