"""Helpers that put a simulated stream under load, on a node with little memory."""

import gc
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import trio

from broker.core.memory import SMALLEST_BUDGET_BYTES
from broker.model.message import MessageFormat, Outcome
from broker.queues.base import ConsumerOptions
from tests.broker.queues.stream.support import stream_on

MIB = 1 << 20


async def small_nodes(cluster, count=1, **arguments):
    """Only the first holds the stream `log`."""
    nodes = cluster.plan(count)
    for node in nodes:
        node.memory_limit_bytes = SMALLEST_BUDGET_BYTES
        node.start()
    await cluster.ready()
    placement = {"initial_cluster_size": 1, "queue_leader_locator": "client-local"}
    await nodes[0].declare("log", "stream", **placement, **arguments)
    return nodes


class Reader:
    """An AMQP consumer without a socket, which keeps only the start of each body."""

    shares_prefetch, room_bytes, message_format = False, MIB, MessageFormat.AMQP_0_9_1

    def __init__(self):
        self.starts, self.is_stalled, self._settled = [], False, 0

    @classmethod
    async def on(cls, node, count, prefetch=1, offset=lambda _: 0, **arguments):
        readers = [cls() for _ in range(count)]

        async def subscribe(number, reader):
            table = {"x-stream-offset": offset(number), **arguments}
            options = ConsumerOptions(f"reader {number}", False, False, prefetch, table)
            reader.subscription = await stream_on(node).subscribe(options, reader)

        async with trio.open_nursery() as nursery:
            for each in enumerate(readers):
                nursery.start_soon(subscribe, *each)
        return readers

    def acknowledge(self):
        if count := len(self.starts) - self._settled:
            self.subscription.settle(Outcome.DONE, [(self._settled, count)])
            self._settled += count

    def deliver(self, holder, first_id, redelivered, messages):
        self.starts += [body[:8].strip() for _, _, body in messages]

    def has_room_for(self, size_bytes, on_room):
        return not self.is_stalled

    def stop_waiting(self, on_room):
        pass

    def guarded(self, job):
        return job

    def on_subscribed(self):
        pass


async def acknowledge_until(readers, count):
    while unfinished := [each for each in readers if len(each.starts) < count]:
        for reader in unfinished:
            reader.acknowledge()
        await trio.sleep(0.01)


@contextmanager
def tracing_memory():
    memory = SimpleNamespace()
    gc.collect()
    tracemalloc.start()
    try:
        yield memory
        memory.kept_bytes, memory.peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(None)
        return function(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls
