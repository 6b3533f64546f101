"""Faults that last long, and lose no data."""

import trio

from chaos.sim.nemesis import Nemesis

DAY_MS = 86_400_000
_FAR_MS = 2 * DAY_MS  # Beyond any offset of `jump_clock`.


async def freeze(nemesis: Nemesis) -> None:
    """For longer than any lease or grace period, as when a virtual machine is suspended."""
    node = nemesis.victim()
    node.pause()
    await trio.sleep(nemesis.random.choice((6, 9, 25)))
    node.resume()


async def skew_clocks(nemesis: Nemesis) -> None:
    """Days to weeks either way, on so few nodes that a majority's clocks stay nearly right."""
    cluster, random = nemesis.cluster, nemesis.random
    skewed = [node for node in cluster.nodes if abs(node.clock_offset_ms) > _FAR_MS]
    node = nemesis.victim()
    if node in skewed or 2 * (len(skewed) + 1) >= len(cluster.nodes):
        return
    node.clock_offset_ms = random.choice((-1, 1, 1)) * random.randint(5 * DAY_MS, 60 * DAY_MS)
    cluster.timeline.note(node.name, f"clock is off by {node.clock_offset_ms // DAY_MS} days")
    await trio.sleep(nemesis.duration_s() * random.choice((1, 3)))
    cluster.timeline.note(node.name, "clock is right")
    node.clock_offset_ms = 0
