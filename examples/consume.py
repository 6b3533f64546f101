"""Take the orders that publish.py left, and acknowledge each once it has been handled."""

import asyncio
import contextlib
import os

import aio_pika

host = os.environ.get("BROKER_HOST", "127.0.0.1")


async def main():
    async with await aio_pika.connect(host=host) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=50)
        queue, handled = await channel.get_queue("orders"), 0
        with contextlib.suppress(TimeoutError):  # Stop when nothing has come for two seconds.
            async for order in queue.iterator(timeout=2):
                handled += 1
                # If the program died before this line, another consumer would get the order.
                await order.ack()
        print(f"{handled} orders were handled")


asyncio.run(main())
