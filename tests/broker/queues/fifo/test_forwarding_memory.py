"""Forwarders hold a bounded number of bytes, however many queues and targets there are."""

from types import SimpleNamespace

import pytest
import trio

from broker.queues.fifo import forwarding_budget
from broker.queues.fifo.dead_letter_source import DeadLetterSource
from broker.queues.fifo.handle import FifoQueueHandle
from chaos.sim.story import story
from storage.limits import KIB
from tests.broker.queues.fifo.support import declare_exchange, set_policy, to
from tests.sim.support import figures

BODY = bytes(100 * KIB)
QUEUES = [f"q{number}" for number in range(30)]


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(forwarding_budget, "READ_BYTES", 512 * KIB)
    monkeypatch.setattr(forwarding_budget, "UNANSWERED_BYTES", 1024 * KIB)
    monkeypatch.setattr(forwarding_budget, "UNANSWERED_BYTES_PER_TARGET", 256 * KIB)


def note_payloads(monkeypatch):
    """A list that fills with the bytes of each `Enqueue` that this process builds."""
    payloads, build = [], FifoQueueHandle.enqueue_operation

    def build_and_note(queue, messages, metadata):
        operation, size_bytes = build(queue, messages, metadata)
        payloads.append(operation.messages)
        return operation, size_bytes

    monkeypatch.setattr(FifoQueueHandle, "enqueue_operation", build_and_note)
    return payloads


@story()
async def test_queues_that_expire_together_take_turns(cluster, monkeypatch):
    (node,) = await cluster.start(1)
    await node.declare("dead")
    for queue in QUEUES:
        await node.declare(queue, **to("dead"))
        await node.publish(queue, BODY)
    held, take, settle = (
        SimpleNamespace(now=0, most=0),
        DeadLetterSource.take,
        DeadLetterSource.settle,
    )

    async def take_and_count(source):
        batch = await take(source)
        held.now += len(batch.dead_letters)
        held.most = max(held.most, held.now)
        return batch

    async def settle_and_count(source, batch, waiting):
        await settle(source, batch, waiting)
        held.now -= len(batch.dead_letters)

    monkeypatch.setattr(DeadLetterSource, "take", take_and_count)
    monkeypatch.setattr(DeadLetterSource, "settle", settle_and_count)
    await set_policy(node, "^q", message_ttl=1)
    await trio.sleep(3)
    assert figures(cluster, "dead")["messages"] == len(QUEUES)
    assert held.most <= 5


@story()
async def test_a_silent_target_is_sent_little_and_holds_up_no_other(cluster, monkeypatch):
    (node,) = await cluster.start(1)
    for target in ("dead", "other"):
        await node.declare(target)
    await node.declare("last", message_ttl=1, **to("other"))
    for queue in QUEUES:
        await node.declare(queue, **to("dead"))
        await node.publish(queue, BODY)
    withheld, publish = [], FifoQueueHandle.publish

    def withhold(queue, *arguments):
        if queue.record.name == "dead":
            withheld.append((queue, *arguments))
        else:
            publish(queue, *arguments)

    with monkeypatch.context() as silence:
        silence.setattr(FifoQueueHandle, "publish", withhold)
        await set_policy(node, "^q", message_ttl=1)
        await trio.sleep(10)
        await node.publish("last", BODY)
        await trio.sleep(0.2)
        assert (len(withheld), figures(cluster, "other")["messages"]) == (3, 1)
    for arguments in withheld:
        publish(*arguments)
    await trio.sleep(20)
    assert figures(cluster, "dead")["messages"] == len(QUEUES)


@story()
async def test_a_dead_letter_for_many_queues_is_encoded_once(cluster, monkeypatch):
    node, *_ = await cluster.start(3)
    await node.declare("source", dead_letter_exchange="all", message_ttl=500)
    for queue in QUEUES:
        await node.declare(queue, "classic")
    async with node.client() as client:
        await declare_exchange(client, "all", "fanout", QUEUES)
    await node.publish("source", BODY)
    payloads = note_payloads(monkeypatch)
    await trio.sleep(2)
    assert (len(payloads), len(set(map(id, payloads)))) == (len(QUEUES), 1)
    assert [await node.drain(queue) for queue in QUEUES[::10]] == [[BODY]] * 3
