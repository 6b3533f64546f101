"""A declare costs few packets, and is still answered only once every node has the queue."""

from collections import Counter

import pytest
import trio

from chaos.sim.story import story
from cluster.applied_reports import REPORT_WAIT_S, AppliedReports
from cluster.leases import AWAIT_APPLIED
from cluster.messenger import PeerMessenger
from cluster.registry import METADATA_GROUP

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls between nodes, by name."""
    counts, call = Counter(), PeerMessenger.call

    async def counting(messenger, node, procedure, request):
        counts[procedure.name] += 1
        return await call(messenger, node, procedure, request)

    monkeypatch.setattr(PeerMessenger, "call", counting)
    return counts


async def declare(client, name, **arguments):
    arguments = QUORUM | arguments
    await client.call(client.channel.queue_declare, name, durable=True, arguments=arguments)


def has_queue(node, name):
    return name in node.parts.catalog.now.vhosts["/"].queues


@story()
async def test_no_node_need_be_asked_whether_it_has_a_new_queue(cluster, calls):
    for node in await cluster.start(3):
        await node.declare(f"first of {node.name}")
        calls.clear()
        await node.declare(node.name)
        assert all(has_queue(each, node.name) for each in cluster.nodes)
        assert calls[AWAIT_APPLIED.name] == 0


@pytest.mark.parametrize("delay_s", [REPORT_WAIT_S / 2, 4 * REPORT_WAIT_S])
@story()
async def test_a_declare_waits_for_a_node_that_hears_of_it_late(cluster, delay_s):
    await cluster.start(3)
    leader = await cluster.leader(METADATA_GROUP)
    author, late = cluster.others(leader)
    await author.declare("first")
    cluster.network.set_delay(leader.ip, late.ip, delay_s)
    async with author.client() as client:
        await declare(client, "second")
        assert has_queue(late, "second")


@story()
async def test_nodes_that_send_no_reports_are_asked_at_once(cluster, calls, monkeypatch):
    monkeypatch.setattr(AppliedReports, "send", lambda *_: None)  # As in the first release.
    node, *_ = await cluster.start(3)
    async with node.client() as client:
        with trio.fail_after(REPORT_WAIT_S):
            await declare(client, "q")
    assert all(has_queue(each, "q") for each in cluster.nodes)
    assert calls[AWAIT_APPLIED.name] == 2
