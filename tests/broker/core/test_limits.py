"""Stated limits and bad input: a clear error, and nothing that came before is lost."""

import pika
import pytest
import trio

from broker.core import publisher
from broker.transport.terms import HANDSHAKE_TIMEOUT_S
from chaos.sim.node import CLIENTS_IP
from chaos.sim.story import story
from tests.broker.queues.fifo.support import fetch, refusal


@pytest.mark.parametrize(
    ("properties", "body", "cause"),
    [
        ({"expiration": "soon"}, b"", "invalid expiration 'soon'"),
        ({"headers": {"CC": "jobs"}}, b"", "the header CC must be an array"),
        ({"reply_to": "amq.rabbitmq.reply-to"}, b"", "fast reply consumer does not exist"),
        ({}, bytes(2001), "2001"),
    ],
)
@story()
async def test_a_bad_publish_closes_its_channel_after_the_good_ones(
    cluster, properties, body, cause
):
    (node,) = await cluster.start(1, max_message_bytes=2000)
    await node.declare("jobs")

    async def act(client):
        client.channel.basic_publish("", "jobs", b"before")
        client.channel.basic_publish("", "jobs", body, pika.BasicProperties(**properties))
        client.channel.basic_publish("", "jobs", b"after")

    found = await refusal(node.client(), act)
    assert found.startswith("406 PRECONDITION_FAILED") and cause in found
    assert await node.drain("jobs") == [b"before"]


@story()
async def test_a_transaction_that_outgrows_its_limit_publishes_nothing(cluster, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_TRANSACTION_BYTES", 2500)
    (node,) = await cluster.start(1)
    await node.declare("jobs")

    async def act(client):
        await client.call(client.channel.tx_select)
        for _ in range(3):
            client.channel.basic_publish("", "jobs", bytes(1000))
        await client.call(client.channel.tx_commit)

    assert "may hold at most 2500 bytes" in await refusal(node.client(), act)
    assert await node.drain("jobs") == []


@story()
async def test_a_second_ack_closes_the_channel_and_returns_the_rest(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs")
    await node.publish("jobs", b"acked", b"kept")

    async def act(client):
        for _ in range(2):
            await fetch(client, "jobs")
        for _ in range(2):
            client.channel.basic_ack(1)

    assert await refusal(node.client(), act) == "406 PRECONDITION_FAILED - unknown delivery tag 1"
    assert await node.drain("jobs") == [b"kept"]


@story()
async def test_a_client_that_never_finishes_its_handshake_is_dropped(cluster):
    (node,) = await cluster.start(1)
    socket = await cluster.network.host(CLIENTS_IP).connect(node.amqp_address)
    started_s = trio.current_time()
    assert await socket.receive(100) == b""
    assert round(trio.current_time() - started_s) == HANDSHAKE_TIMEOUT_S
    socket.close()
