"""aio-pika's robust connection, which reconnects and restores its channels by itself."""

import asyncio

import aio_pika

COUNT = 100


async def declare(channel):
    return await channel.declare_queue("orders", durable=True, arguments={"x-queue-type": "quorum"})


async def prepare(url):
    async with await aio_pika.connect(url) as connection:
        await declare(await connection.channel())


async def exchange_orders(leader, survivor):
    """The consumer is on the leader, which dies and returns. The publisher never notices."""
    received, reconnected = set(), []
    consuming = await aio_pika.connect_robust(leader.amqp_url, reconnect_interval=0.2)
    publishing = await aio_pika.connect_robust(survivor.amqp_url)
    for connection in (consuming, publishing):
        connection.reconnect_callbacks.add(reconnected.append)

    async def on_message(message):
        received.add(int(message.body))
        await message.ack()

    async with consuming, publishing, asyncio.timeout(60):
        channel = await consuming.channel()
        await channel.set_qos(prefetch_count=10)
        await (await declare(channel)).consume(on_message)
        exchange = (await publishing.channel(publisher_confirms=True)).default_exchange
        for number in range(COUNT):
            await exchange.publish(aio_pika.Message(b"%d" % number, delivery_mode=2), "orders")
            if number == COUNT // 2:
                leader.kill()
        leader.start()
        while len(received) < COUNT or not reconnected:
            await asyncio.sleep(0.05)
    return received, [connection is consuming for connection in reconnected]


def test_a_robust_connection_gets_every_confirmed_message_through_a_leader_kill(cluster):
    asyncio.run(prepare(cluster.nodes[0].amqp_url))
    leader = cluster.leader_of("orders")
    survivor = next(node for node in cluster.nodes if node is not leader)

    received, reconnected = asyncio.run(exchange_orders(leader, survivor))

    assert (received, reconnected) == (set(range(COUNT)), [True])
