"""Faults in which a machine claims an identity that is no longer, or not only, its own."""

from collections.abc import Callable

import trio

from chaos.sim.nemesis import Nemesis
from chaos.sim.node import SimulatedNode

# Peers store within about a second how far a node has synced. A younger image goes unnoticed.
MARKED_AFTER_S = 3
RESTORED = "rebuilding this node"  # The error that such a node logs.
_TIMEOUT_S = 30
_POLL_S = 0.1


def node_id_of(node: SimulatedNode) -> int:
    return node.parts.cluster.storage.identity.node_id


async def outdate_image(node: SimulatedNode) -> None:
    """Make the node sync something new, and give its peers time to store that sync mark.

    The cluster must be healthy.
    """
    await node.declare(f"after-the-image-of.{node}")
    await trio.sleep(MARKED_AFTER_S)


async def restore_disk(nemesis: Nemesis) -> None:
    """Restore a node from an older image, often while the only up-to-date node is down."""
    cluster, random = nemesis.cluster, nemesis.random
    async with nemesis.alone() as is_healthy:
        node = nemesis.pick_first_data_loss_victim() if is_healthy else None
        if node is None:
            return
        nemesis.reserve(node)
        cluster.timeline.note(node.name, "an image is taken")
        image, old_id = node.disk.image(), node_id_of(node)
        await outdate_image(node)
    behind, ahead = random.sample(cluster.others(node), 2)
    if random.random() < 0.6:  # Then only `ahead` is left with what is committed meanwhile.
        behind.pause()
        await trio.sleep(random.uniform(1.5, 3))
        behind.crash()
        ahead.crash()
    else:
        await nemesis.sleep_fault_duration()
    nemesis.allow_errors(node, RESTORED)
    # If no majority answers, it starts anyway, and exits when it meets a peer that knows better.
    nemesis.allow_errors(node, "remembers writes by this node that are missing")
    node.restore(image)
    async with nemesis.alone():
        if node.is_ready and node_id_of(node) == old_id:
            nemesis.violations.append(f"{node} serves under its old id from an image of its disk")
    nemesis.end_reservation()


async def replace_machine(nemesis: Nemesis) -> None:
    """A dead machine's name goes to a new one, and then the dead one boots again, twice."""
    cluster, random = nemesis.cluster, nemesis.random
    old = nemesis.pick_first_data_loss_victim()
    if old is None:
        return
    nemesis.reserve(old)
    old.stays_off = True
    old.cut_power()
    await trio.sleep(random.uniform(1, 3))
    new = cluster.replace(old, join=random.choice(cluster.others(old)))
    new.disk.sync_latency_s = nemesis.sync_latency_s
    nemesis.reserve(new)
    # The old machine has a new label, but its disk still has the faults that it had.
    nemesis.allow_errors(old, "fatal", *nemesis.allowed_errors(new.label))
    # A peer that was paused may still count the old machine as running. The new one tries again.
    nemesis.allow_errors(new, f"a running node is already named {new}")
    await _until(lambda: new.is_ready)
    if new.is_ready:
        await nemesis.sleep_fault_duration()
        old.start()
        await nemesis.sleep_fault_duration()
        old.crash()
    async with nemesis.alone():
        if new.is_ready:
            await _require_refusal(nemesis, old, new, is_holder_down=random.random() < 0.5)
        else:
            nemesis.violations.append(f"the machine that replaces {new} does not serve")
    nemesis.end_reservation()


async def clone_machine(nemesis: Nemesis) -> None:
    """A copy of a running node's disk boots at another address, at once or a little later."""
    async with nemesis.alone() as is_healthy:
        original = nemesis.victim()
        if is_healthy and original.is_ready:
            clone = nemesis.cluster.clone(original)
            nemesis.allow_errors(clone, "")
            await trio.sleep(nemesis.random.choice((0, 0.5, MARKED_AFTER_S)))
            await _require_refusal(nemesis, clone, original)


async def _require_refusal(
    nemesis: Nemesis, intruder: SimulatedNode, holder: SimulatedNode, is_holder_down: bool = False
) -> None:
    """While the holder of the name is down, only the metadata can tell the two apart."""
    if is_holder_down:
        holder.crash()
        await trio.sleep(2)
    process, exits = holder.process, len(intruder.exits)
    intruder.start()
    await _until(lambda: not intruder.is_running)
    if len(intruder.exits) == exits:
        nemesis.violations.append(f"{intruder} was not refused within {_TIMEOUT_S} s")
    intruder.crash()
    if is_holder_down:
        holder.start()
        process = holder.process
        await _until(lambda: holder.is_ready)
    await trio.sleep(1)
    observer = nemesis.cluster.best_informed()
    assert observer, "no node is running"
    record = observer.parts.cluster.metadata.registry.nodes[holder.name]
    is_kept = holder.is_running and holder.process is process
    if not (is_kept and (record.node_id, record.host) == (node_id_of(holder), holder.ip)):
        nemesis.violations.append(f"{holder} lost its identity to {intruder}")


async def _until(condition: Callable[[], bool]) -> None:
    with trio.move_on_after(_TIMEOUT_S):
        while not condition():
            await trio.sleep(_POLL_S)
