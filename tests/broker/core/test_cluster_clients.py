"""Lists of a node's clients, which are handed out in pages."""

import gc
import weakref
from contextlib import AsyncExitStack

import trio

from broker.core import cluster_clients
from broker.core.cluster_clients import CONNECTIONS, ClientFilter, ClusterClients
from chaos.sim.story import story


@story()
async def test_a_list_that_is_never_finished_keeps_one_closed_connection(cluster, monkeypatch):
    monkeypatch.setattr(cluster_clients, "PAGE_ROWS", 4)
    (node,) = await cluster.start(1)
    async with AsyncExitStack() as stack:
        for _ in range(20):
            await stack.enter_async_context(node.client())
        connections = weakref.WeakSet(node.parts.clients)
        peers, groups = node.parts.cluster.messenger, node.parts.cluster.groups
        lists = ClusterClients(peers, groups, node.parts.clients, None)
        with trio.move_on_after(1):
            await lists.list_in_pages(
                CONNECTIONS, ClientFilter(), lambda rows: trio.sleep_forever()
            )
        assert len(connections) == 20
    await trio.sleep(60)
    gc.collect()
    assert len(connections) <= 2  # The listener may still refer to the one it accepted last.
