"""A replica that is replaced while its links stay up."""

from chaos.sim.errands import Consumer
from chaos.sim.story import story
from tests.raft.hosts import QUEUE, caught_up, orders, segment_files, start_with_queue


@story(errors=["replica stopped", "a replica is damaged"])
async def test_a_damaged_follower_of_an_idle_queue_is_rebuilt_without_any_traffic(cluster):
    leader, _, damaged = await start_with_queue(cluster)
    for body in orders(0, 6):
        await leader.publish(QUEUE, body)
    await caught_up(cluster, damaged)
    assert await damaged.broker.services.cluster.holdings.store.checkpoint()
    [segment] = cluster.replicas(QUEUE)[damaged].log.state.segments
    [path] = [path for path in segment_files(damaged) if int(path.stem) == segment.number]
    async with leader.client() as client:  # The rewrite that this invites will meet the damage.
        consumer = Consumer(client)
        for _ in range(4):
            await client.get(QUEUE, consumer.on_message)
        await consumer.ack_all()
        await client.close()
    damaged.disk.flip_bit(path, segment.frame_bytes * 9 // 10)
    await cluster.until(lambda: cluster.timeline.find("rebuilding a damaged replica"))

    await cluster.until(lambda: cluster.replicas(QUEUE)[damaged].core.is_voter)
    await caught_up(cluster, damaged)
    leader.crash()
    assert await damaged.drain(QUEUE) == orders(4, 2)
