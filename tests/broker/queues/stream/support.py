from broker.queues.stream.handle import StreamHandle
from chaos.sim.clients import Consumer
from storage.limits import KIB, StorageLimits

FIRST = {"x-stream-offset": "first"}
TRACKED = {**FIRST, "x-stream-automatic-offset-tracking": True}
SMALL_STORE = StorageLimits(
    wal_file_bytes=64 * KIB,
    wal_padding_bytes=4 * KIB,
    segment_bytes=32 * KIB,
    reclaim_bytes=16 * KIB,
    reserve_bytes=16 * KIB,
    entry_cache_bytes=4 * KIB,
)


def bodies(numbers, size=0):
    return [str(number).ljust(size).encode() for number in numbers]


def offsets(consumer):
    return [each.properties.headers["x-stream-offset"] for each in consumer.deliveries]


async def read(node, count, arguments=FIRST, **options):
    """The offsets of a new consumer's first deliveries from the stream `log`, unacknowledged."""
    async with node.client() as client:
        consumer = await Consumer.on(client, "log", count, arguments=arguments, **options)
        await consumer.received(count)
        await client.close()
    return offsets(consumer)


def stream_on(node) -> StreamHandle:
    return node.parts.queues.open(node.parts.catalog.now.vhost("/").queue("log"))


def figures(cluster):
    return cluster.replicas("log")[cluster.leader_of("log")].machine.figures()
