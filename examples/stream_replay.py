"""Read the stream that stream_write.py filled.

The optional argument is the offset at which to start.
"""

import asyncio
import contextlib
import os
import sys

import aio_pika

host = os.environ.get("BROKER_HOST", "127.0.0.1")
start = {"x-stream-offset": int(sys.argv[1]) if len(sys.argv) > 1 else "first"}


async def main():
    async with await aio_pika.connect(host=host) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=100)  # A stream's consumer must have one.
        stream = await channel.get_queue("events")
        with contextlib.suppress(TimeoutError):  # Stop when nothing has come for two seconds.
            async for event in stream.iterator(arguments=start, timeout=2):
                print(event.headers["x-stream-offset"], event.body.decode())
                await event.ack()  # This asks for more. The stream keeps the event.


asyncio.run(main())
