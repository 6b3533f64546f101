import trio

from chaos.sim.clients import Consumer
from chaos.sim.cluster import DATA_DIR
from chaos.sim.health import convergence_problems
from storage.limits import KIB, StorageLimits

STORE = DATA_DIR / "store"

# Checkpoints come early, and whatever is read comes from disk.
SMALL = StorageLimits(
    wal_file_bytes=64 * KIB,
    wal_padding_bytes=0,
    segment_bytes=64 * KIB,
    inline_snapshot_bytes=0,
    reclaim_bytes=16 * KIB,
    reserve_bytes=16 * KIB,
    block_bytes=16,
    entry_cache_bytes=KIB,
)


def numbered(count, size_bytes=0):
    return [f"message {number};".encode().ljust(size_bytes, b".") for number in range(count)]


async def cast(cluster, queue="orders", count=3, **settings):
    """Start a cluster with one quorum queue. Returns the queue's leader, and then the others."""
    first, *_ = await cluster.start(count, **settings)
    await first.declare(queue)
    leader = await cluster.leader(queue)
    return leader, *cluster.others(leader)


async def healed(cluster):
    await cluster.until(lambda: not any(convergence_problems(cluster)))


async def checkpoint(node):
    """Move everything from the WAL to segments."""
    await trio.sleep(0.5)
    assert await node.parts.cluster.storage.store.checkpoint()
    await trio.sleep(0.5)


def rot(node, text, suffix):
    """Flip a bit of `text` in the file that holds it, and return that file."""
    for path in node.disk.files(STORE):
        if path.suffix == suffix and (offset := node.disk.synced_bytes(path).find(text)) >= 0:
            node.disk.flip_bit(path, offset)
            return path
    raise AssertionError(f"no {suffix} file of {node} holds {text}")


def kept_aside(node):
    return [path.name for path in node.disk.files() if "damaged" in path.parts]


def figures(cluster, queue):
    return cluster.replicas(queue)[cluster.leader_of(queue)].machine.figures()


def notices(client):
    """A list that fills with the reason of each connection.blocked, and None when unblocked."""
    heard, connection = [], client.channel.connection
    connection.add_on_connection_blocked_callback(lambda _, got: heard.append(got.method.reason))
    connection.add_on_connection_unblocked_callback(lambda *_: heard.append(None))
    return heard


def record_of(cluster, queue):
    """What the registry says of the queue's group."""
    registry = cluster.best_informed().parts.cluster.metadata.registry
    return registry.groups[cluster.group_id(queue)]


async def read_stream(node, stream, offset="first"):
    async with node.client() as client:
        consumer = await Consumer.on(client, stream, 100, arguments={"x-stream-offset": offset})
        await client.pause(3)
        return consumer.bodies
