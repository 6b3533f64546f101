"""A classic queue's only copy is damaged, wiped or restored, often just as it gets replicas."""

import re

import trio

from broker.catalog.changes import PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from chaos.sim import identities
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.nemesis import Nemesis
from chaos.sim.node import SimulatedNode
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.sole_copy import SoleCopy

_NAME = "sole"


def _harm_note(queue: str) -> str:
    return f"the only copy of '{queue}' is harmed"


def _was_harmed(cluster: SimulatedCluster, queue: str) -> bool:
    return bool(cluster.timeline.find(_harm_note(queue)))


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [SoleCopy(_NAME, lambda queue: _was_harmed(cluster, queue))]


async def harm_the_only_copy(nemesis: Nemesis) -> None:
    """The new replicas are asked for while the node is down, so they are still empty."""
    async with nemesis.alone() as is_healthy:
        found = _unharmed_queue(nemesis.cluster) if is_healthy else None
        if found is None:
            return
        queue, home = found
        nemesis.reserve(home)
        nemesis.cluster.timeline.note(home.name, _harm_note(queue))
        await nemesis.random.choice((_damage, _damage, _wipe, _restore))(nemesis, queue, home)
        home.stays_off = True
        if nemesis.random.random() < 0.7:
            await _ask_for_replicas(nemesis.cluster, queue, home)
        home.stays_off = False
        nemesis.end_reservation()


def _unharmed_queue(cluster: SimulatedCluster) -> tuple[str, SimulatedNode] | None:
    observer = cluster.best_informed()
    assert observer, "no node is running"
    for queue in observer.parts.catalog.now.vhosts["/"].queues:
        if queue.startswith(_NAME) and not _was_harmed(cluster, queue):
            home = cluster.leader_of(queue)
            return (queue, home) if home else None
    return None


async def _damage(nemesis: Nemesis, queue: str, home: SimulatedNode) -> None:
    """Flip a bit in a queued message. The node finds it when it next reads or copies the queue."""
    checkpointed, group = trio.Event(), nemesis.cluster.group_id(queue)
    worker = next(each for each in home.workers if each.cluster.own.holds(group))

    async def checkpoint() -> None:
        await worker.cluster.storage.store.checkpoint()
        checkpointed.set()

    worker.nursery.start_soon(checkpoint)
    await checkpointed.wait()
    home.crash()
    places = [
        (path, match.start())
        for path in home.stored_files()
        if path.suffix == ".segment"
        for match in re.finditer(f"{queue}-publisher".encode(), home.disk.synced_bytes(path))
    ]
    if places:
        path, offset = nemesis.random.choice(places)
        home.disk.flip_bit(path, offset)
        nemesis.damaged_files.append(path)
        nemesis.allow_errors(home, f"/{path.name} is damaged", "fails its checksum")


async def _wipe(nemesis: Nemesis, queue: str, home: SimulatedNode) -> None:
    home.wipe()


async def _restore(nemesis: Nemesis, queue: str, home: SimulatedNode) -> None:
    image = home.disk.image()
    await identities.outdate_image(home)
    nemesis.allow_errors(home, identities.RESTORED)
    home.restore(image)


async def _ask_for_replicas(cluster: SimulatedCluster, queue: str, home: SimulatedNode) -> None:
    policy = PolicyRecord("/", queue, f"^{queue}$", canonical({"ha-mode": "all"}))
    node = cluster.random.choice(cluster.others(home))
    cluster.timeline.note(node.name, f"ask for replicas of {queue}")
    node.parts.catalog.submit(PutPolicy(policy))
    await trio.sleep(cluster.random.choice((0, 2)))


SCENARIO = Scenario(workloads, faults=[harm_the_only_copy], without=(*DISK_LOSSES, "move"))
