"""What a 5 GiB stream costs a node in memory, in time to start, and in time to seek."""

import time
from datetime import UTC, datetime
from random import Random

import trio

from chaos.bench.programs import amqpload
from chaos.client import connect
from chaos.clusters.processes import ProcessNode
from chaos.drills.drill import Drill, planned_nodes
from chaos.sim.clients import Consumer
from cluster.network import LocalNetwork
from storage.limits import KIB, MIB

STREAM = "long"
MESSAGES = 5 << 20  # Of 1 KiB.
STARTS = 3
SEEKS = 20


def long_stream(drill: Drill) -> None:
    """This drill uses one node, since three would compete for the cores and skew the figures."""
    (node,) = planned_nodes(drill.stack, 1)
    node.start()
    node.wait_ready()
    load = {"mode": "publish", "host": node.host, "queue": STREAM, "declare": "stream"}
    amqpload(**load, count=1, size=KIB)
    short_s, short_bytes = _time_to_start_s(node), node.rss_bytes()

    def check_memory(when: str) -> None:
        drill.within(f"more memory {when}", (node.rss_bytes() - short_bytes) / MIB, 50, "MiB")

    began_at = time.time()
    amqpload(**load, count=MESSAGES, size=KIB, coalesce=True, timeout=3600)
    ended_at = time.time()
    check_memory("after writing")
    drill.within("more time to start", _time_to_start_s(node) - short_s, 1)
    check_memory("after a restart")

    random = Random()
    offsets = [random.randrange(MESSAGES) for _ in range(SEEKS)]
    times = [datetime.fromtimestamp(random.uniform(began_at, ended_at - 1), UTC) for _ in offsets]
    for kind, starts in (("offset", offsets), ("time", times)):
        slowest_s = max(trio.run(_time_to_seek_s, node, start) for start in starts)
        drill.within(f"slowest of {SEEKS} seeks by {kind}", 1000 * slowest_s, 50, "ms")
    check_memory("after seeking")


def _time_to_start_s(node: ProcessNode) -> float:
    """The shortest time, over several restarts, from a SIGKILL to the first delivery."""
    times_s = []
    for _ in range(STARTS):
        node.kill()
        began_at_s = time.monotonic()
        node.start()
        node.wait_ready()
        trio.run(_time_to_seek_s, node, 0)
        times_s.append(time.monotonic() - began_at_s)
    return min(times_s)


async def _time_to_seek_s(node: ProcessNode, start: object) -> float:
    async with connect(LocalNetwork(""), node.amqp_address, node.login) as client:
        began_at_s = trio.current_time()
        consumer = await Consumer.on(client, STREAM, 1, arguments={"x-stream-offset": start})
        await consumer.received(1)
        took_s = trio.current_time() - began_at_s
    found = consumer.deliveries[0].properties.headers["x-stream-offset"]
    assert found == start or not isinstance(start, int), f"asked for {start}, and got {found}"
    return took_s
