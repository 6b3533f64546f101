"""Faults that last long, and lose no data: freezes, hung disks, partial cuts and wrong clocks.

Each but the freeze either overlaps other faults, or runs alone and checks for progress.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from chaos.client import Client, ConnectionLost
from chaos.sim.health import group_records
from chaos.sim.nemesis import Nemesis
from chaos.sim.node import SimulatedNode
from chaos.sim.probes import ProgressProbe

DAY_MS = 86_400_000
_FAR_MS = 2 * DAY_MS  # Beyond any offset of `jump_clock`.
_ALONE_CHANCE = 0.6
_CLOCK_ALONE_CHANCE = 0.15  # Lower, since a seed may have many wrong clocks.
_DISK_FAILS_AFTER_S = 10
_FAILOVER_S = 5
_ANSWER_S = 20


def _members(nemesis: Nemesis) -> list[SimulatedNode]:
    return [node for node in nemesis.cluster.nodes if not node.stays_off]


async def freeze(nemesis: Nemesis) -> None:
    """Pause a node for longer than any lease or grace period, like a suspended virtual machine."""
    node = nemesis.victim()
    node.pause()
    await trio.sleep(nemesis.random.choice((6, 9, 25)))
    node.resume()


async def skew_clocks(nemesis: Nemesis) -> None:
    """Move a clock by days or weeks. A majority's clocks always stay nearly right."""
    if nemesis.random.random() >= _CLOCK_ALONE_CHANCE:
        with _skewing(nemesis):
            await trio.sleep(nemesis.duration_s() * nemesis.random.choice((1, 3)))
        return
    async with nemesis.alone() as is_healthy:
        if is_healthy:
            probe = ProgressProbe(nemesis, "a wrong clock")
            await probe.prepare()
            with _skewing(nemesis):
                await trio.sleep(2)
                await probe.require_confirms(_members(nemesis), _FAILOVER_S)


@contextmanager
def _skewing(nemesis: Nemesis) -> Iterator[None]:
    cluster, random = nemesis.cluster, nemesis.random
    skewed = [node for node in cluster.nodes if abs(node.clock_offset_ms) > _FAR_MS]
    node = nemesis.victim()
    if node in skewed or 2 * (len(skewed) + 1) >= len(cluster.nodes):
        yield
        return
    node.clock_offset_ms = random.choice((-1, 1, 1)) * random.randint(5 * DAY_MS, 60 * DAY_MS)
    cluster.timeline.note(node.name, f"clock is off by {node.clock_offset_ms // DAY_MS} days")
    yield
    cluster.timeline.note(node.name, "clock is right")
    node.clock_offset_ms = 0


# Hung disks


async def hang_disk(nemesis: Nemesis) -> None:
    """Either the disk's threads hang, or the event loop does too, at its next file call."""
    random = nemesis.random
    every_call = random.random() < 0.4
    if random.random() >= _ALONE_CHANCE:
        with _hanging(nemesis.victim(), every_call):
            await trio.sleep(random.choice((5, 12, 20)))
        return
    async with nemesis.alone() as is_healthy:
        if is_healthy:
            probe = ProgressProbe(nemesis, "a hung disk")
            await probe.prepare()
            node = nemesis.victim()
            async with node.client(stall_s=2 * _ANSWER_S) as client:
                with _hanging(node, every_call):
                    await _require_failover(nemesis, probe, node, client)


@contextmanager
def _hanging(node: SimulatedNode, every_call: bool) -> Iterator[None]:
    node.hang_disk(every_call)
    yield
    node.release_disk()


async def _require_failover(
    nemesis: Nemesis, probe: ProgressProbe, hung: SimulatedNode, its_client: Client
) -> None:
    """Check that the healthy nodes go on confirming, and that the hung node gives way.

    It must lead no replicated group, fail its health check, and answer or close its client.
    """
    cluster, jobs = nemesis.cluster, hung.disk.hung_jobs
    healthy = [node for node in _members(nemesis) if node is not hung]
    with suppress(ConnectionLost):  # A declaration makes every node write, even an idle one.
        await healthy[0].declare(f"{probe.queue}.declared")
    await probe.require_confirms(healthy, _ANSWER_S)
    await trio.sleep(_DISK_FAILS_AFTER_S + _FAILOVER_S)
    view = healthy[0].parts.cluster.groups
    replicated = [record.id for record in group_records(cluster) if record.voters >= 3]
    if led := [group for group in replicated if view.leader_of(group) == hung.name]:
        probe.report(f"{hung} still led the groups {led}")
    # A frozen process can do nothing itself, and the simulator has no watchdog thread to end it.
    if hung.disk.hung_jobs > jobs and not hung.is_paused:
        if hung.is_ready:
            probe.report(f"{hung} still passed its health check")
        if hung.name not in hung.parts.flow.alarms:  # Its own alarm still blocks its publishers.
            await probe.require_answer(its_client, hung, _ANSWER_S)
    await probe.require_confirms(healthy, _FAILOVER_S)


# Partial cuts


async def partial_cut(nemesis: Nemesis) -> None:
    """Each node loses a peer, so none reaches all. Of three nodes, only two lose each other."""
    if nemesis.random.random() >= _ALONE_CHANCE:
        with _cutting_pairs(nemesis):
            await trio.sleep(nemesis.random.uniform(4, 12))
        return
    async with nemesis.alone() as is_healthy:
        if is_healthy:
            probe = ProgressProbe(nemesis, "a partial cut")
            await probe.prepare()
            with _cutting_pairs(nemesis):
                for _ in range(2):  # While the links go down, and after leaders have moved.
                    await probe.require_answers(_members(nemesis), _ANSWER_S)
                    await trio.sleep(4)


@contextmanager
def _cutting_pairs(nemesis: Nemesis) -> Iterator[None]:
    cluster, nodes = nemesis.cluster, _members(nemesis)
    nemesis.random.shuffle(nodes)
    if len(nodes) > 3 and len(nodes) % 2:
        nodes.append(nodes[0])
    pairs = list(zip(nodes[::2], nodes[1::2], strict=False))
    for one, other in pairs:
        cluster.partition([one], [other])
    yield
    cluster.timeline.note("", "the partial cut ends")
    for one, other in pairs:
        cluster.network.uncut(one.ip, other.ip)
        cluster.network.uncut(other.ip, one.ip)
