"""Nodes come back with an older copy of their disk, as from a backup or a machine's snapshot."""

import shutil
import socket
import subprocess
from pathlib import Path

import trio
from trio.to_thread import run_sync

from chaos.clusters.base import Cluster
from chaos.clusters.processes import CHECKOUT, LEVERET, ProcessNode
from chaos.drills.drill import PROBED_QUEUE, Drill, describe, planned_nodes
from chaos.drills.probe import ConfirmProbe, publish

SOLE_COPY = "sole-copy"
# Peers store how far a node has synced about once a second. The confirms show that time has
# passed for the nodes too, on a machine that is busy.
PROGRESS_S, PROGRESS_CONFIRMS = 3, 100
ELECTION_WAIT_S = 6


def _backup_of(node: ProcessNode) -> Path:
    return node.directory / "backup"


def _restore(node: ProcessNode) -> None:
    shutil.rmtree(node.data_directory)
    shutil.copytree(_backup_of(node), node.data_directory)


def _contents(directory: Path) -> dict[Path, bytes]:
    files = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory): path.read_bytes() for path in files}


def _has_kept_restored_wal(node: ProcessNode) -> bool:
    """Whether a file outside the store begins like the backup's WAL, whose end may be torn."""
    written = min(_backup_of(node).glob("store/*.wal")).read_bytes().rstrip(b"\0")
    return any(
        path.parts[0] != "store" and content.startswith(written[: len(written) // 2])
        for path, content in _contents(node.data_directory).items()
    )


async def _start_first(drill: Drill, node: ProcessNode) -> None:
    """Start a peer ahead of the restored nodes.

    A restored node that hears from no peer for some seconds would start alone.
    """

    def is_listening() -> bool:
        with socket.create_connection(node.amqp_address, timeout=2):
            return True

    node.start()
    await drill.until(f"{node.name} to listen", is_listening)


async def _make_progress(drill: Drill, probe: ConfirmProbe) -> None:
    wanted = len(probe.confirms) + PROGRESS_CONFIRMS
    await trio.sleep(PROGRESS_S)
    await drill.until("more confirms", lambda: len(probe.confirms) >= wanted)


def restored_disk(drill: Drill) -> None:
    """A restored node meets a lagging one while the only node with every message is down.

    If the restored node voted, the two would elect a leader that lacks confirmed messages.
    """
    nodes = planned_nodes(drill.stack, 3)
    drill.start(nodes)
    current, lagging, restored = nodes

    async def act() -> None:
        await drill.wait_for_replicas(current, voters=3, replicas=3)
        await drill.declare(restored, SOLE_COPY, "classic")
        probe = await drill.probe(current)
        await run_sync(restored.copy_data, _backup_of(restored))
        await publish(restored, SOLE_COPY, b"newer than the backup")
        await _make_progress(drill, probe)
        await run_sync(lagging.kill)
        await _make_progress(drill, probe)
        for node in (current, restored):
            await run_sync(node.kill)

        await run_sync(_restore, restored)
        await _start_first(drill, lagging)
        restored.start()
        await trio.sleep(ELECTION_WAIT_S)
        current.start()
        await run_sync(Cluster(nodes).wait_ready)

        await drill.wait_for_replicas(lagging, voters=3, replicas=3)
        drill.expect("the restored files were kept aside", _has_kept_restored_wal(restored))
        await drill.eventually(
            "the queue that only it held is reported as lost",
            lambda: describe(current, SOLE_COPY)["state"] == "lost",
        )
        confirmed = [await publish(node, SOLE_COPY, b"refused") for node in nodes]
        drill.expect("every node nacks a publish to that queue", not any(confirmed))

        await run_sync(lagging.kill)  # Confirms now depend on the vote of the rebuilt node.
        await drill.probe(restored)
        lagging.start()
        await run_sync(Cluster(nodes).wait_ready)

    drill.under_load(nodes, act)


def restored_majority(drill: Drill) -> None:
    """Two of three nodes are restored. They stop, and the operator recovers from the third."""
    nodes = planned_nodes(drill.stack, 3)
    drill.start(nodes)
    survivor, *restored = nodes

    async def confirm_beyond_backups() -> list[bytes]:
        await drill.wait_for_replicas(survivor, voters=3, replicas=3)
        async with trio.open_nursery() as nursery:
            nursery.start_soon((probe := ConfirmProbe(survivor, PROBED_QUEUE)).run)
            for node in restored:
                await run_sync(node.copy_data, _backup_of(node))
            await _make_progress(drill, probe)
            nursery.cancel_scope.cancel()
        await drill.until("every replica to have all messages", are_replicas_current)
        return [confirm.body for confirm in probe.confirms]

    def are_replicas_current() -> bool:
        return not any(describe(survivor, PROBED_QUEUE)["replica_lag"].values())

    async def act() -> None:
        confirmed = await confirm_beyond_backups()
        for node in nodes:
            await run_sync(node.kill)
        for node in restored:
            await run_sync(_restore, node)
        await _start_first(drill, survivor)
        for node in restored:
            node.start()
        for node in restored:
            await drill.expect_refusal(node, node.name, "leveret recover")
            is_unchanged = _contents(node.data_directory) == _contents(_backup_of(node))
            drill.expect(f"{node.name} changed no file", is_unchanged)

        await run_sync(survivor.kill)
        await run_sync(_recover, survivor)
        survivor.start()
        await run_sync(survivor.wait_ready)
        await drill.expect_kept(survivor, PROBED_QUEUE, confirmed)

    trio.run(act)


def _recover(node: ProcessNode) -> None:
    command = [*LEVERET, "recover", str(node.data_directory)]
    subprocess.run(command, cwd=CHECKOUT, input=b"y\n", stdout=subprocess.DEVNULL, check=True)
