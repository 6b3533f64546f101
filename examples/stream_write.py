"""Append five events to a stream over AMQP 0-9-1."""

import asyncio
import os

import aio_pika

host = os.environ.get("BROKER_HOST", "127.0.0.1")


async def main():
    async with await aio_pika.connect(host=host) as connection:
        channel = await connection.channel(publisher_confirms=True)
        await channel.declare_queue("events", durable=True, arguments={"x-queue-type": "stream"})
        for event in (b"created", b"paid", b"packed", b"shipped", b"delivered"):
            await channel.default_exchange.publish(aio_pika.Message(event), routing_key="events")
        print("5 events are confirmed")


asyncio.run(main())
