"""The kinds of client that overload a node by what they publish."""

from functools import partial

import trio

from chaos.drills.overload import frames
from chaos.drills.overload.frames import method
from chaos.drills.overload.load import Clients, Load, binding_record, kind, queue_record
from chaos.drills.overload.raw_clients import connect
from storage.limits import KIB, MIB

DURABLE_TYPES = ("quorum", "classic")
ALL_TYPES = (*DURABLE_TYPES, "stream")
LONG_TTL_MS = 3_600_000


@kind(type=ALL_TYPES, clients=(2, 8, 16), mib=(2, 12, 16), stalling=(0, 1, 2), stall_s=(3, 60))
async def large_messages(
    load: Load, type: str, clients: int, mib: int, stalling: int, stall_s: float
) -> Clients:
    """Clients send large messages concurrently. Some pause before each message's last bytes."""
    message = frames.publish(mib * MIB, await load.declare(type))
    return [load.publisher([message], stall_s * (n < stalling)) for n in range(clients)]


@kind(clients=(1, 4, 8), mib=(1, 8, 20, 100), kib=(1, 64, 1024), left_open=(0, 1, 2))
async def transactions(load: Load, clients: int, mib: int, kib: int, left_open: int) -> Clients:
    """Each has `mib` in messages of `kib`, which may be too much. Some are never committed."""
    per_mib = KIB // kib
    one_mib = frames.publish(kib * KIB, await load.declare("quorum")) * per_mib

    async def transact(commits: bool) -> None:
        async with connect(load.node) as client:
            await client.send(method(frames.TX_SELECT))
            while not commits or load.may_store(mib * MIB):
                for _ in range(mib):
                    await client.send(one_mib)
                if commits:
                    await client.call(method(frames.TX_COMMIT), frames.TX_COMMIT_OK)
                    load.confirmed += mib * per_mib
                else:
                    await client.wait(frames.TX_COMMIT_OK)  # Only a refusal ends this.

    return [partial(transact, True)] * clients + [partial(transact, False)] * left_open


@kind(type=ALL_TYPES, shape=((200, 1), (50, 4), (12, 12)))
async def large_fan_out(load: Load, type: str, shape: tuple[int, int]) -> Clients:
    """One message to many queues. The shape is their number, and its size in MiB."""
    queues, mib = shape
    exchange = await load.declare_fan_out(type, queues)
    return [load.publisher([frames.publish(mib * MIB, exchange=exchange)])]


@kind(type=DURABLE_TYPES, queues=(50, 200, 500), burst=(50, 200))
async def expirations(load: Load, type: str, queues: int, burst: int) -> Clients:
    """Bursts of small messages to a wide fan-out, each with an expiration of its own."""
    exchange = await load.declare_fan_out(type, queues)
    ttls_ms = range(LONG_TTL_MS, LONG_TTL_MS + burst)
    messages = [frames.publish(100, exchange=exchange, expiration_ms=ms) for ms in ttls_ms]
    return [load.publisher(messages)]


@kind(bindings=(500, 4000), clients=(1, 4))
async def header_bindings(load: Load, bindings: int, clients: int) -> Clients:
    """All bindings share one condition, and each message matches one binding."""
    name = await load.declare("quorum")
    wishes = [{"type": "order", "tenant": f"t{number}"} for number in range(bindings)]
    await load.define(
        exchanges=[{"name": name, "type": "headers"}],
        bindings=[binding_record(name, name, **wish) for wish in wishes],
    )
    messages = [frames.publish(20, exchange=name, headers=wish) for wish in wishes[:1000]]
    return [load.publisher(messages)] * clients


@kind(type=ALL_TYPES, confirming=(5, 50, 200), careless=(0, 5, 50), size=(10, 1000))
async def flood(load: Load, type: str, confirming: int, careless: int, size: int) -> Clients:
    """Small messages on many connections. Careless clients ask for no confirms and never wait."""
    counted, uncounted = await load.declare(type), f"{load.name}-unconfirmed"
    await load.define(queues=[queue_record(uncounted, type)])
    burst = frames.publish(size, uncounted) * 500

    async def publish_carelessly() -> None:
        async with connect(load.other) as client:
            while load.may_store(len(burst)):
                await client.send(burst)
            await trio.sleep_forever()

    publisher = load.publisher([frames.publish(size, counted)] * 200)
    return [publisher] * confirming + [publish_carelessly] * careless


KINDS = (large_messages, transactions, large_fan_out, expirations, header_bindings, flood)
