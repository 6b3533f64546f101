"""Faults of a node that runs several workers."""

from collections.abc import Mapping
from types import MappingProxyType

import trio
from msgspec.structs import replace

from chaos.sim.nemesis import Fault, Nemesis

MOST_WORKERS = 4


async def kill_worker(nemesis: Nemesis) -> None:
    node = nemesis.victim()
    node.kill_worker(nemesis.random.randrange(max(1, node.worker_count)))


async def pause_worker(nemesis: Nemesis) -> None:
    """The longest pause makes the other workers give up on it."""
    node = nemesis.victim()
    node.pause_worker(nemesis.random.randrange(max(1, node.worker_count)))
    await trio.sleep(nemesis.random.choice((nemesis.duration_s(), nemesis.duration_s(), 14)))
    node.resume()


async def change_workers(nemesis: Nemesis) -> None:
    """Restart with another number of workers, and perhaps again while the replicas are moved."""
    node, random = nemesis.victim(), nemesis.random
    for _ in range(random.choice((1, 1, 3))):
        node.settings = replace(node.settings, workers=random.randint(1, MOST_WORKERS))
        nemesis.cluster.timeline.note(node.label, f"will start {node.settings.workers} workers")
        random.choice((node.crash, node.cut_power))()
        if random.random() < 0.6:
            node.disk.crash_after(random.randrange(random.choice((100, 400))))
        await nemesis.sleep_fault_duration()


WORKER_FAULTS: Mapping[str, Fault] = MappingProxyType(
    {fault.__name__: fault for fault in (kill_worker, pause_worker, change_workers)}
)
