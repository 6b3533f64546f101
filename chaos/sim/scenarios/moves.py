"""Dead letters are replayed and messages moved, while their queues' leaders fail."""

import trio

from broker.queues.fifo.machine import QueueMachine
from chaos.sim.admin import SimulatedAdmin
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.moved_messages import MovedMessages
from chaos.sim.nemesis import Nemesis
from chaos.sim.node import SimulatedNode
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload

_LONGEST_WAIT_S = 3


def _leader_with_a_batch(cluster: SimulatedCluster) -> SimulatedNode | None:
    for node in cluster.nodes:
        for replica in node.groups.values() if node.is_ready and not node.is_paused else ():
            machine = replica.machine
            moves = machine.moves.runnable() if isinstance(machine, QueueMachine) else ()
            if replica.is_established and any(move.batch for move in moves):
                return node
    return None


async def strike_during_a_batch(nemesis: Nemesis) -> None:
    """A leader that is only paused comes back as a former one, with its batch half done."""
    cluster = nemesis.cluster
    with trio.move_on_after(_LONGEST_WAIT_S) as waiting:
        while (victim := _leader_with_a_batch(cluster)) is None:
            await trio.sleep(0.002)
    if waiting.cancelled_caught or victim is None:
        return
    await trio.sleep(nemesis.random.uniform(0, 8) * (nemesis.delay_s + nemesis.sync_latency_s))
    cluster.timeline.note(victim.name, "is struck during a move's batch")
    if nemesis.random.random() < 0.5:
        victim.crash()
    elif victim.is_running and not victim.is_paused:
        victim.pause()
        await trio.sleep(nemesis.random.uniform(1, 3))
        victim.resume()


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    moved_type = cluster.random.choice(("quorum", "quorum", "stream"))
    return [MovedMessages(cluster, SimulatedAdmin(cluster), moved_type)]


SCENARIO = Scenario(workloads, faults=[strike_during_a_batch])
