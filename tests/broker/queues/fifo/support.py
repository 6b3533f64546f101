"""Shorthand for stories about queues."""

import trio

from broker.catalog.changes import DeletePolicy, PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer


def to(queue):
    return {"dead_letter_exchange": "", "dead_letter_routing_key": queue}


async def change(node, what):
    await node.parts.catalog.change(what)


async def set_policy(node, pattern, **definition):
    """With no keys, it deletes the policy."""
    table = canonical({key.replace("_", "-"): value for key, value in definition.items()})
    put = PutPolicy(PolicyRecord("/", "policy", pattern, table))
    await change(node, put if definition else DeletePolicy("/", "policy", False))


async def declare_exchange(client, name, kind, bound=(), key="key", **arguments):
    table = {key.replace("_", "-"): value for key, value in arguments.items()}
    await client.call(client.channel.exchange_declare, name, kind, durable=True, arguments=table)
    for queue in bound:
        await client.call(client.channel.queue_bind, queue, name, key)


async def fetch(client, queue):
    """One unacknowledged delivery, or None."""
    consumer = Consumer(client)
    await client.get(queue, consumer.on_message)
    return consumer.deliveries[0] if consumer.deliveries else None


async def refusal(connecting, act):
    """The reply code and text with which the broker ends what `act` does with a client."""
    try:
        async with connecting as client:
            await act(client)
            await client.pause(1)
    except ConnectionLost as loss:
        return str(loss)
    return None


async def without_majority(cluster, queue, kind="quorum"):
    """Five nodes, of which n1 to n3 still run. The queue was on n3 to n5, and stores nothing."""
    n1, n2, n3, n4, n5 = await cluster.start(5)
    await n1.declare(queue, kind)
    cluster.move(queue, [n3, n4, n5], 3)
    await trio.sleep(10)
    n4.crash()
    n5.crash()
    await trio.sleep(10)
    return n1, n2, n3
