"""Whole nodes with small stores, so that a few messages are enough to compact a log."""

from msgspec.structs import replace

from storage.limits import KIB

QUEUE = "orders"


def orders(first, count):
    return [b"%06d" % number + b"." * 4 * KIB for number in range(first, first + count)]


async def start_with_queue(cluster, **settings):
    """Returns the queue's leader, and then its followers."""
    cluster.limits = replace(
        cluster.limits,
        wal_file_bytes=128 * KIB,
        segment_bytes=32 * KIB,
        reclaim_bytes=8 * KIB,
        entry_cache_bytes=16 * KIB,
    )
    n1, _, _ = await cluster.start(3, **settings)
    await n1.declare(QUEUE)
    leader = await cluster.leader(QUEUE)
    await cluster.until(lambda: len(cluster.replicas(QUEUE)) == 3)
    return leader, *cluster.others(leader)


async def publish_and_compact(cluster, leader, bodies):
    """Afterwards the bodies are in segments, and only a snapshot can bring them to a follower."""
    for start in range(0, len(bodies), 8):
        await leader.publish(QUEUE, *bodies[start : start + 8])
    log = cluster.replicas(QUEUE)[leader].log
    assert await leader.parts.cluster.storage.store.checkpoint()
    await cluster.until(lambda: log.base_index == log.last_index)


async def caught_up(cluster, node):
    """Wait until `node` has the leader's log on its disk, and the leader's state."""

    def is_level():
        replicas, leader = cluster.replicas(QUEUE), cluster.leader_of(QUEUE)
        if leader is None or node not in replicas:
            return False
        own, last_index = replicas[node], replicas[leader].log.last_index
        return own.log.synced_index == own.state.index == replicas[leader].state.index == last_index

    await cluster.until(is_level)
    replicas = cluster.replicas(QUEUE)
    leaders = replicas[cluster.leader_of(QUEUE)]
    assert replicas[node].compactor.capture() == leaders.compactor.capture()


def segment_files(node):
    return [path for path in node.disk.files() if path.suffix == ".segment"]
