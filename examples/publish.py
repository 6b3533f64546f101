"""Publish 100 orders to a quorum queue over AMQP 0-9-1, and wait for the confirm of each.

The optional argument is the node's port.
"""

import asyncio
import os
import sys

import aio_pika

host = os.environ.get("BROKER_HOST", "127.0.0.1")
port = int(sys.argv[1]) if len(sys.argv) > 1 else 5672


async def main():
    async with await aio_pika.connect(host=host, port=port) as connection:
        channel = await connection.channel(publisher_confirms=True)
        await channel.declare_queue("orders", durable=True, arguments={"x-queue-type": "quorum"})
        for number in range(100):
            order = aio_pika.Message(f"order {number}".encode())
            # This returns once a majority of the queue's replicas has the message on disk.
            await channel.default_exchange.publish(order, routing_key="orders")
        print("100 orders are confirmed")


asyncio.run(main())
