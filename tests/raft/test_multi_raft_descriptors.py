"""A node that runs out of file descriptors."""

import errno

import pytest
import trio

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.raft.multi_raft_support import (
    QUEUE,
    caught_up,
    orders,
    publish_and_compact,
    start_with_queue,
)


@story()
@pytest.mark.parametrize("reader", ["own consumer", "snapshot"])
async def test_a_leader_outlasts_a_lack_of_file_descriptors(cluster, monkeypatch, reader):
    def refuse(path, *, writable=False):
        raise OSError(errno.EMFILE, "Too many open files")

    leader, _, behind = await start_with_queue(cluster)
    behind.crash()
    await publish_and_compact(cluster, leader, orders(0, 64))
    await trio.sleep(10)
    async with leader.client() as client:
        with monkeypatch.context() as patch:
            patch.setattr(leader.disk, "open", refuse)
            if reader == "snapshot":
                behind.start()
                await trio.sleep(3)
            consumer = await Consumer.on(client, QUEUE)
            await client.pause(3)
        await consumer.received(64)
    assert consumer.bodies == orders(0, 64) and not leader.exits
    behind.start()
    await caught_up(cluster, behind)
