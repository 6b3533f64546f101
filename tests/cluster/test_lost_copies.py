"""A classic queue's only copy is destroyed while further replicas are listed, but still empty."""

from contextlib import suppress

import pytest
import trio

from broker.catalog.changes import PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from chaos.client import ConnectionLost
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from tests.sim.support import record_of, rot

MIRROR = PutPolicy(PolicyRecord("/", "ha", "", canonical({"ha-mode": "all"})))
DAMAGE = ["replica stopped", "the only copy is damaged"]


async def classic_queue_with_a_rotten_entry(cluster, home):
    await home.declare("orders", "classic")
    await home.publish("orders", b"needle" * 100)
    for number in range(5):
        await home.publish("orders", b"hay %d" % number)
    await home.parts.cluster.storage.store.checkpoint()
    await home.stop()
    path = rot(home, b"needle", ".segment")
    home.start()
    await cluster.ready(home)
    await trio.sleep(5)
    return path


@story(errors=DAMAGE)
async def test_a_queue_that_is_lost_confirms_nothing(cluster):
    """The damage is found in a partition, and the mirroring policy lands before the loss."""
    n1, n2, n3 = await cluster.start(3, partition_handling="autoheal")
    await classic_queue_with_a_rotten_entry(cluster, n3)
    await n1.publish("orders", b"n1 has the queue in use")
    cluster.isolate(n3)
    await trio.sleep(5)
    with suppress(ConnectionLost):
        await n3.drain("orders")  # Reads the bad entry.
    n1.parts.catalog.submit(MIRROR)
    await trio.sleep(5)
    cluster.heal()
    await trio.sleep(30)
    assert record_of(cluster, "orders").lost
    assert not any(each.log.last_index for each in cluster.replicas("orders").values())
    for node in (n1, n2, n3):
        async with node.client() as client:
            publisher = await Publisher.on(client)
            publisher.send("orders", b"paid")
            await publisher.answered()
        assert publisher.nacked


@story(errors=DAMAGE)
async def test_damage_that_mirroring_finds_is_reported_as_lost(cluster):
    """Copying a queue reads all of it, so this is when latent damage is found."""
    n1, _, n3 = await cluster.start(3)
    path = await classic_queue_with_a_rotten_entry(cluster, n3)
    n1.parts.catalog.submit(MIRROR)
    await trio.sleep(30)
    assert str(path) in record_of(cluster, "orders").lost


@story(errors=DAMAGE)
async def test_damage_that_a_departure_finds_is_reported_as_lost(cluster):
    n1, _, n3 = await cluster.start(3)
    await classic_queue_with_a_rotten_entry(cluster, n3)
    await n1.parts.cluster.admin.forget("n3")
    await trio.sleep(30)
    assert record_of(cluster, "orders").lost
    assert not n3.is_running


@pytest.mark.parametrize("ending", ["wiped", "forgotten", "returns"])
@story()
async def test_a_home_node_that_was_down_when_mirroring_began(cluster, ending):
    n1, _, n3 = await cluster.start(3)
    await n3.declare("orders", "classic")
    await n1.publish("orders", b"paid")
    n3.crash()
    n1.parts.catalog.submit(MIRROR)
    await trio.sleep(30)
    assert not record_of(cluster, "orders").lost
    if ending == "wiped":
        n3.wipe()
    if ending == "forgotten":
        await n1.parts.cluster.admin.forget("n3", force=True)
    else:
        n3.start()
    await trio.sleep(30)
    assert bool(record_of(cluster, "orders").lost) == (ending != "returns")
    assert ending != "returns" or await n1.drain("orders") == [b"paid"]
