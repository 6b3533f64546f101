"""The RabbitMQ stream protocol (port 5552), as the rstream client speaks it."""

import asyncio
import functools
import os
import time
from urllib.parse import urlsplit

import pika
import pytest
import rstream
from rstream import AMQPMessage, Consumer, OffsetType, Producer, exceptions

from tests.contract.support import bodies, eventually, receive, url_of


def login(node=0):
    return {
        "host": urlsplit(url_of("AMQP", node)).hostname,
        "username": "guest",
        "password": "guest",
    }


def in_event_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


async def until(check, timeout=10):
    deadline = time.monotonic() + timeout
    while not check():
        assert time.monotonic() < deadline, f"not true after {timeout} s"
        await asyncio.sleep(0.02)


def message(label, publishing_id=None, **fields):
    built = AMQPMessage(body=str(label).encode(), **fields)
    built.publishing_id = publishing_id
    return built


async def send(stream, messages, publisher_name=None, **settings):
    """Publish one at a time, waiting for each confirmation."""
    async with Producer(**login(), **settings) as producer:
        for each in messages:
            await producer.send_wait(stream, each, publisher_name, timeout=10)


async def subscribe(consumer, stream, start=(OffsetType.FIRST, None), **options):
    """Subscribe, and return a dict of offset to message that fills as messages arrive."""
    got = {}
    await consumer.subscribe(
        stream,
        lambda received, context: got.update({context.offset: received}),
        decoder=rstream.amqp_decoder,
        offset_specification=rstream.ConsumerOffsetSpecification(*start),
        **options,
    )
    return got


async def read(stream, last, *start, **options):
    """What a new subscription gets, up to the offset `last`."""
    async with Consumer(**login()) as consumer:
        got = await subscribe(consumer, stream, *start, **options)
        await until(lambda: last in got)
    return got


def labels(got):
    return {offset: int(each.body) for offset, each in got.items()}


def replicated(api, stream):
    """Wait for a new stream's replicas, because the client reads from any one of them."""
    path = f"queues/%2F/{stream}"
    nodes = len(os.environ["AMQP_URLS"].split(","))
    for node in range(nodes):
        eventually(lambda n=node: len(api("GET", path, n).json().get("online", [])) == nodes)


@pytest.fixture
def stream(channel, api, name):
    channel.queue_declare(name, durable=True, arguments={"x-queue-type": "stream"})
    replicated(api, name)
    yield name
    api("DELETE", f"queues/%2F/{name}")


@in_event_loop
async def test_create_and_delete(api, name):
    async with Producer(**login()) as producer:
        await producer.create_stream(name, {"max-length-bytes": "1000000"})
        queue = api("GET", f"queues/%2F/{name}").json()
        assert (queue["type"], queue["arguments"]["x-max-length-bytes"]) == ("stream", 1_000_000)
        with pytest.raises(exceptions.StreamAlreadyExists):
            await producer.create_stream(name, {"max-length-bytes": "1000000"})
        await producer.delete_stream(name)
        assert not await producer.stream_exists(name)
        with pytest.raises(exceptions.StreamDoesNotExist):
            await producer.delete_stream(name)


@in_event_loop
async def test_every_message_of_a_batch_is_confirmed_and_stored_in_order(stream):
    confirms = []
    async with Producer(**login(1)) as producer:
        batch = [message(label) for label in range(500)]
        ids = await producer.send_batch(stream, batch, on_publish_confirm=confirms.append)
        await until(lambda: len(confirms) >= 500)
    assert sorted(c.message_id for c in confirms if c.is_confirmed) == sorted(ids)
    assert list(labels(await read(stream, 499)).items()) == [(n, n) for n in range(500)]


@in_event_loop
async def test_starting_points(stream):
    await send(stream, map(message, range(3)))
    await asyncio.sleep(0.1)
    moment = int(time.time() * 1000)
    await asyncio.sleep(0.1)
    await send(stream, map(message, range(3, 6)))
    assert list(await read(stream, 5, (OffsetType.OFFSET, 2))) == [2, 3, 4, 5]
    assert list(await read(stream, 5, (OffsetType.TIMESTAMP, moment))) == [3, 4, 5]
    assert list(await read(stream, 5, (OffsetType.LAST, None))) == [5]
    async with Consumer(**login()) as consumer:
        got = await subscribe(consumer, stream, (OffsetType.NEXT, None))
        await send(stream, [message(6)])
        await until(lambda: 6 in got)
    assert labels(got) == {6: 6}


@in_event_loop
async def test_a_stored_offset_can_be_queried_on_another_node(stream):
    await send(stream, map(message, range(5)))
    async with Consumer(**login(0)) as writer, Consumer(**login(1)) as reader:
        with pytest.raises(exceptions.OffsetNotFound):
            await reader.query_offset(stream, "audit")
        await writer.store_offset(stream, "audit", 3)
        async with asyncio.timeout(10):  # storing has no reply to wait for
            while True:
                try:
                    assert await reader.query_offset(stream, "audit") == 3
                    break
                except exceptions.OffsetNotFound:
                    await asyncio.sleep(0.05)


@in_event_loop
async def test_a_named_producer_is_deduplicated_across_connections(stream):
    await send(stream, [message(n, publishing_id=n) for n in (1, 2, 3)], "till-1")
    await send(stream, [message(n, publishing_id=n) for n in (2, 3, 4)], "till-1")
    await send(stream, [message(99, publishing_id=1)], "till-2")
    assert list(labels(await read(stream, 4)).values()) == [1, 2, 3, 4, 99]


@in_event_loop
async def test_a_super_stream_routes_by_key_to_its_partitions(api, name):
    async def region(each):
        return each.application_properties["region"]

    def producer():
        return rstream.SuperStreamProducer(
            **login(),
            super_stream=name,
            super_stream_creation_option=rstream.SuperStreamCreationOption(0, ["eu", "us"]),
            routing=rstream.RouteType.Key,
            routing_extractor=region,
        )

    confirms = []
    for label, key in enumerate(["eu", "us", "eu"]):
        async with producer() as fresh:  # an rstream producer reuses its first route for every key
            each = message(label, application_properties={"region": key})
            await fresh.send(each, on_publish_confirm=confirms.append)
            await until(lambda count=label + 1: len(confirms) == count)
    for key, expected in [("eu", {0: 0, 1: 2}), ("us", {0: 1})]:
        replicated(api, f"{name}-{key}")
        assert labels(await read(f"{name}-{key}", max(expected))) == expected
    assert api("GET", f"exchanges/%2F/{name}").json()["type"] == "direct"
    async with producer() as last:
        assert await last.super_stream_metadata.partitions() == [f"{name}-eu", f"{name}-us"]
    async with producer() as last:
        await last.delete_super_stream(name)
    eventually(lambda: api("GET", f"queues/%2F/{name}-eu").status_code == 404)


@in_event_loop
async def test_the_api_reports_a_consumers_position_and_lag(api, stream):
    def reported():
        found = api("GET", "stream/consumers/%2F").json()
        return [(c["offset"], c["offset_lag"]) for c in found if c["queue"]["name"] == stream]

    await send(stream, map(message, range(5)))
    async with Consumer(**login()) as consumer:
        await subscribe(consumer, stream)
        await until(lambda: reported() == [(4, 0)], timeout=20)


@in_event_loop
async def test_single_active_consumer_hands_over_when_it_leaves(stream):
    def joining(resume_at):
        async def on_update(is_active, context):
            return rstream.OffsetSpecification(OffsetType.OFFSET, resume_at)

        group = {"single-active-consumer": "true", "name": "billing"}
        return {"properties": group, "consumer_update_listener": on_update}

    async with Consumer(**login()) as second:
        async with Consumer(**login()) as first:
            active = await subscribe(first, stream, **joining(0))
            waiting = await subscribe(second, stream, **joining(3))
            await send(stream, map(message, range(3)))
            await until(lambda: len(active) == 3)
            assert not waiting
        await send(stream, map(message, range(3, 5)))
        await until(lambda: 4 in waiting)
    assert labels(waiting) == {3: 3, 4: 4}


@in_event_loop
async def test_the_broker_skips_chunks_without_the_filter_value(stream):
    async def colour(each):
        return each.application_properties["colour"]

    colours = enumerate(["red", "blue", "blue", "red"])
    sent = [message(n, application_properties={"colour": value}) for n, value in colours]
    await send(stream, sent, filter_value_extractor=colour)
    got = await read(stream, 3, filter_input=rstream.FilterConfiguration(["red"]))
    assert labels(got) == {0: 0, 3: 3}


@in_event_loop
async def test_amqp_publisher_to_stream_consumer(channel, stream):
    properties = pika.BasicProperties(content_type="text/plain", headers={"shop": "north"})
    channel.basic_publish("", stream, b"hello", properties)
    got = (await read(stream, 0))[0]
    assert got.body == b"hello"
    assert got.properties.content_type == b"text/plain"
    assert got.application_properties == {b"shop": b"north"}


@in_event_loop
async def test_stream_publisher_to_amqp_consumer(channel, stream):
    fields = {
        "properties": rstream.Properties(message_id="m1", content_type="text/plain"),
        "application_properties": {"shop": "north"},
    }
    await send(stream, [message(7, **fields), message(8)])
    got = receive(channel, stream, 2, arguments={"x-stream-offset": "first"})
    assert bodies(got) == [b"7", b"8"]
    properties = got[0][1]
    assert (properties.message_id, properties.content_type) == ("m1", "text/plain")
    assert properties.headers.items() >= {"shop": "north", "x-stream-offset": 0}.items()
