"""A backup under load, during which a node is killed, restored onto one node and onto five."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import trio
from trio.to_thread import run_sync

from chaos.bench.programs import amqpload, attempt
from chaos.clusters.base import Cluster
from chaos.clusters.processes import CHECKOUT, LEVERET, ProcessNode, scratch_directory
from chaos.drills.drill import PROBED_QUEUE, Drill, describe, planned_nodes
from storage.limits import MIB

QUEUE, STREAM = "backlog", "history"
MESSAGE_BYTES = 100
COMMAND_LIMIT_MIB = 100
NODE_LIMIT_MIB = 100  # What a backup may add to a node's peak.
LONG_S = 3600


def backup(drill: Drill, messages: int = 1_000_000) -> None:
    """Half of the messages are in a quorum queue, and half in a stream."""
    directory, each = scratch_directory(drill.stack) / "backup", messages // 2
    confirmed: list[bytes] = []
    with ExitStack() as stack:
        Cluster(nodes := planned_nodes(stack, 3)).start(stack)
        drill.prepare(nodes[0])
        for queue, kind in ((QUEUE, "quorum"), (STREAM, "stream")):
            load = {"queue": queue, "declare": kind, "count": each, "size": MESSAGE_BYTES}
            amqpload(mode="publish", host=nodes[0].host, **load, coalesce=True, timeout=LONG_S)

        async def back_up_through_a_kill() -> None:
            victim = await run_sync(Cluster(nodes).leader_of, QUEUE)
            asked = next(node for node in nodes if node is not victim)
            probe = await drill.probe(asked)
            await drill.until("confirms before the backup", lambda: len(probe.confirms) >= 100)
            confirmed.extend(confirm.body for confirm in probe.confirms)
            began_s = trio.current_time()
            await run_sync(_back_up, drill, nodes, asked, victim, directory, messages)
            drill.within("longest wait for a confirm", probe.longest_gap_s(began_s), 2)
            drill.expect("no client got a nack", not probe.nacked_at_s)
            victim.start()
            await run_sync(victim.wait_ready)

        drill.under_load(nodes, back_up_through_a_kill)
        _run(
            drill, "second backup", messages, "backup", "--url", nodes[0].http_url, _copy(directory)
        )
    for count in (1, 5):
        with ExitStack() as stack:
            Cluster(nodes := planned_nodes(stack, count)).start(stack)
            _restore(drill, nodes, directory, each, confirmed)


def _copy(directory: Path) -> Path:
    """The second run gets a copy, so that what is restored is the backup that had the kill."""
    return Path(shutil.copytree(directory, directory.with_name("again"), copy_function=os.link))


def _back_up(
    drill: Drill,
    nodes: Sequence[ProcessNode],
    asked: ProcessNode,
    victim: ProcessNode,
    directory: Path,
    messages: int,
) -> None:
    before = {node: node.rss_bytes() for node in nodes if node is not victim}
    for node in before:
        node.reset_peak()

    def kill_once_copying() -> None:
        if victim.is_running() and any(directory.glob("*/pieces.unfinished")):
            victim.kill()

    command = "backup", "--url", asked.http_url, directory
    _run(drill, "backup", messages, *command, meanwhile=kill_once_copying)
    drill.expect("the queue's leader was killed during the backup", not victim.is_running())
    added_bytes = max(node.peak_rss_bytes() - rss_bytes for node, rss_bytes in before.items())
    drill.within("backup: most memory added to a node", added_bytes / MIB, NODE_LIMIT_MIB, "MiB")


def _restore(
    drill: Drill,
    nodes: Sequence[ProcessNode],
    directory: Path,
    each: int,
    confirmed: Collection[bytes],
) -> None:
    what, node = f"restore onto {len(nodes)}", nodes[-1]
    _run(drill, what, 2 * each, "restore", "--url", node.http_url, directory)
    drill.echo(
        f"       {what}: largest node {max(n.peak_rss_bytes() for n in nodes) / MIB:.0f} MiB"
    )
    for queue in (QUEUE, STREAM):
        drill.expect(f"'{queue}' has {each:,} messages", describe(node, queue)["messages"] == each)
        load = {"queue": queue, "count": each, "from_first": queue == STREAM, "timeout": LONG_S}
        result = attempt(
            "amqpload", {"mode": "consume", "host": node.host, "coalesce": True, **load}
        )
        drill.expect(f"all come in order and intact {result['error'] or ''}", not result["error"])
    trio.run(drill.expect_kept, node, PROBED_QUEUE, confirmed)


def _run(
    drill: Drill,
    what: str,
    messages: int,
    *arguments: object,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Run a command, and report its rate and its peak memory."""
    command, began_s, peak_bytes = [*LEVERET, *map(str, arguments), "--quiet"], time.monotonic(), 0
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
            meanwhile()
            time.sleep(0.01)
    took_s = time.monotonic() - began_s
    rate = f"{took_s:.1f} s, {messages / took_s:,.0f} messages/s"
    drill.expect(f"{what}: {rate}", process.returncode == 0)
    drill.within(f"{what}: the command's memory", peak_bytes / MIB, COMMAND_LIMIT_MIB, "MiB")
