"""Two machines claim to be the same node. The one that the cluster is using must keep its place."""

from collections.abc import Sequence

import trio
from trio.to_thread import run_sync

from chaos.clusters.base import CLUSTER_PORT, Cluster
from chaos.clusters.processes import ProcessNode
from chaos.drills.drill import Drill, planned_nodes, set_flag
from chaos.drills.probe import publish

BODIES = [b"order %d" % number for number in range(20)]
FALL_BEHIND_S = 2  # Long enough for the peers to store how far the original has got.


def _node_with_same_name(drill: Drill, node: ProcessNode) -> ProcessNode:
    """Make a node with this one's name and settings, at another address and with no data."""
    network, _, number = node.host.rpartition(".")
    host = f"{network}.{int(number) + 100}"
    command = [word.replace(f"={node.host}:", f"={host}:") for word in node.command]
    directory = node.directory.with_name(f"{node.name}-duplicate")
    duplicate = ProcessNode(node.name, host, directory, command, node.environment)
    set_flag(duplicate, "--bind", host)
    drill.stack.callback(duplicate.kill)
    return duplicate


async def _fill_own_queue(drill: Drill, node: ProcessNode) -> str:
    """Returns the name of a classic queue, whose only copy is on the node."""
    await drill.declare(node, queue := f"only-on-{node.name}", "classic")
    confirmed = await publish(node, queue, *BODIES)
    drill.expect(f"{node.name} confirmed {confirmed} messages of its own", confirmed == len(BODIES))
    return queue


async def _expect_members(drill: Drill, members: Sequence[ProcessNode]) -> None:
    def see_each_other() -> bool:
        return all(seen["running"] for node in members for seen in node.api("GET", "nodes"))

    await drill.eventually("the rightful nodes run and see each other", see_each_other)


def returning_machine(drill: Drill) -> None:
    """A dead machine is replaced under its name, and then it boots again, three times.

    The node with the smaller name dials, so this happens to the first node and to the last.
    """
    first, observer, last = members = planned_nodes(drill.stack, 3)
    drill.start(members)
    successors = {node: _node_with_same_name(drill, node) for node in (first, last)}

    async def replace(old: ProcessNode, successor: ProcessNode) -> None:
        await run_sync(old.kill)
        set_flag(successor, "--peers", "")
        successor.command += ["--join", f"{observer.host}:{CLUSTER_PORT}"]
        successor.start()
        members[members.index(old)] = successor
        await run_sync(Cluster(members).wait_ready)
        await drill.wait_for_replicas(observer, voters=3, replicas=3)

    async def act() -> None:
        await drill.probe(observer)
        for old, successor in successors.items():
            await replace(old, successor)
            queue = await _fill_own_queue(drill, successor)
            for occasion in ("at its first boot", "at its second boot"):
                old.start()
                await drill.expect_refusal(old, f"the old {old.name}, {occasion},", old.name)
            await run_sync(successor.kill)
            old.start()
            await drill.expect_refusal(
                old, f"the old {old.name}, with its successor down,", old.name
            )
            successor.start()
            await _expect_members(drill, members)
            await drill.expect_kept(observer, queue, BODIES)

    drill.under_load([observer, first, last, *successors.values()], act)


def cloned_disk(drill: Drill) -> None:
    """A copy of a running node's data directory is started on another machine, twice.

    The copy is nearly current at its first start, and well behind its original at the second.
    """
    first, observer, last = members = planned_nodes(drill.stack, 3)
    drill.start(members)
    clones = {node: _node_with_same_name(drill, node) for node in (first, last)}

    async def act() -> None:
        await drill.wait_for_replicas(observer, voters=3, replicas=3)
        await drill.probe(observer)
        for original, clone in clones.items():
            queue, name = await _fill_own_queue(drill, original), original.name
            await run_sync(original.copy_data, clone.data_directory)
            clone.start()
            await drill.expect_refusal(clone, f"the copy of {name}, at its first start,", name)
            await publish(original, queue, b"newer than the copy")
            await trio.sleep(FALL_BEHIND_S)
            clone.start()
            await drill.expect_refusal(clone, f"the copy of {name}, at its second start,", name)
            await _expect_members(drill, members)
            await drill.expect_kept(observer, queue, [*BODIES, b"newer than the copy"])

    drill.under_load([observer, first, last, *clones.values()], act)
