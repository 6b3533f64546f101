"""What the drills do to real processes, under load in the simulator."""

import pytest
import trio

from chaos.history import Confirmed, select
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from chaos.trial import run_trial
from chaos.workloads.traffic import Traffic
from cluster.partitions import AUTOHEAL, MODES
from tests.cluster.support import (
    THREE_AND_FOUR,
    ZONES,
    confirm_time_s,
    done,
    join,
    set_policy,
    settled,
    voters_and_non_voters,
)
from tests.sim.support import cast, healed


async def under_load(cluster, act):
    outcome = await run_trial([Traffic("q", "quorum")], cluster.target(5), act, cluster.random)
    assert outcome.failures() == []
    assert any(select(outcome.histories["q"], Confirmed))


@story()
async def test_distant_replicas_slow_confirms_only_if_they_vote(cluster):
    nodes = await cluster.start(7, THREE_AND_FOUR)
    for far in nodes[3:]:
        for other in cluster.others(far):
            cluster.network.set_delay(far.ip, other.ip, 0.05)
            cluster.network.set_delay(other.ip, far.ip, 0.05)
    await nodes[0].declare("q", non_voters=4)
    await settled(cluster, "q", 3, 4)
    assert await confirm_time_s(nodes[0]) < 0.01

    cluster.move("q", nodes, voters=7)
    await settled(cluster, "q", 7)
    assert await confirm_time_s(nodes[0]) > 0.1


@story()
async def test_three_nodes_grow_to_seven_and_back(cluster):
    founders = await cluster.start(3, ZONES)
    await set_policy(founders[0], target_group_size=5, non_voters=2)

    async def act():
        joiners = [await join(cluster, founders[0], **zone) for zone in ZONES[3:]]
        await settled(cluster, "q", 5, 2)
        for node in [*joiners[:2], *founders[:2]]:
            await done(founders[2], "DELETE", f"nodes/{node}")
            await cluster.until(lambda node=node: not node.is_running)
        assert await settled(cluster, "q", 3) == (["n3", "n6", "n7"], [])

    await under_load(cluster, act)


@story()
async def test_a_whole_zone_is_lost(cluster):
    nodes = await cluster.start(7, ZONES, promote_after=2)
    await set_policy(nodes[0], non_voters=4)
    await nodes[0].declare("probed")

    async def act():
        await settled(cluster, "q", 3, 4)
        for node in nodes[::3]:
            node.cut_power()
        assert await confirm_time_s(nodes[1], "probed") < 2
        await trio.sleep(4)
        assert not {node.name for node in nodes[::3]}.intersection(
            voters_and_non_voters(cluster, "q")[0]
        )

    await under_load(cluster, act)


@story()
async def test_a_new_leader_finishes_a_half_done_swap(cluster):
    nodes = await cluster.start(5, THREE_AND_FOUR, promote_after=5)
    await nodes[0].declare("q", non_voters=2)
    await settled(cluster, "q", 3, 2)
    leader = await cluster.leader("q")
    gone = cluster.others(leader)[0]

    gone.crash()
    await cluster.until(lambda: len(voters_and_non_voters(cluster, "q")[0]) == 4)
    leader.restart()

    await cluster.until(lambda: gone.name in voters_and_non_voters(cluster, "q")[1], within_s=10)
    assert len(voters_and_non_voters(cluster, "q")[0]) == 3
    assert max(replica.log.term for replica in cluster.replicas("q").values()) > 1


@pytest.mark.parametrize("mode", MODES)
@story()
async def test_a_partition_and_its_heal_keep_their_limits_and_change_no_voter(cluster, mode):
    leader, other, _ = await cast(cluster, "probed", partition_handling=mode, promote_after=1)

    async def act():
        async with leader.client(stall_s=3) as client:
            publisher = await Publisher.on(client)
            cluster.isolate(leader)
            assert await confirm_time_s(other, "probed") < 2
            if mode == AUTOHEAL:
                publisher.send("probed", b"in doubt")
                await publisher.answered()
        await trio.sleep(3)
        assert (leader.is_ready, publisher.acked) == (mode == AUTOHEAL, [])
        cluster.heal()
        with trio.fail_after(10):
            await cluster.ready()
            await settled(cluster, "q", 3)

    await under_load(cluster, act)
    assert not cluster.timeline.find("members changed")
    await healed(cluster)
