"""Write to a stream and read it back over RabbitMQ's stream protocol, with rstream."""

import asyncio
import os

import rstream

host = os.environ.get("BROKER_HOST", "127.0.0.1")
login = {"username": "guest", "password": "guest"}


async def main():
    async with rstream.Producer(host, **login) as producer:
        await producer.create_stream("clicks", {"max-age": "7D"}, exists_ok=True)
        await producer.send_wait("clicks", rstream.AMQPMessage(body=b"home page"))

    received = asyncio.Queue()
    async with rstream.Consumer(host, **login) as consumer:
        await consumer.subscribe(
            "clicks",
            lambda message, context: received.put_nowait((context.offset, message.body)),
            decoder=rstream.amqp_decoder,
            offset_specification=rstream.ConsumerOffsetSpecification(rstream.OffsetType.FIRST),
        )
        offset, body = await received.get()
        print(offset, body.decode())


asyncio.run(main())
