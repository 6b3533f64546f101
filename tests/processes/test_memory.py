"""Loads that once exhausted a real node's memory, or blocked its publishers for good."""

import pytest
import trio

from broker.node.process import DEFAULT_MEMORY_FRACTION
from chaos.clusters.base import wait_for
from chaos.drills.overload.load import Load
from chaos.drills.overload.observations import leftovers
from chaos.drills.overload.publishers import large_fan_out, large_messages, transactions
from chaos.drills.overload.raw_clients import VHOST
from storage.limits import MIB

LIMIT_BYTES = 128 * MIB
MACHINE_BYTES = LIMIT_BYTES / DEFAULT_MEMORY_FRACTION  # Where that limit would be the default.
PATIENCE_S = 45


@pytest.fixture
def node(new_nodes):
    (node,) = new_nodes(1)
    node.command += ["--memory-limit-bytes", str(LIMIT_BYTES)]
    node.start()
    node.wait_ready()
    node.api("PUT", f"vhosts/{VHOST}", {})
    return node


def run_to_its_end(node, kind, storable_bytes, **parameters):
    """Every client must get its answer, and the node must keep what it confirmed and recover."""
    load = Load(kind.name, node, node, storable_bytes)

    async def run():
        with trio.fail_after(PATIENCE_S):
            await load.run(await kind.prepare(load, **parameters))

    trio.run(run)
    wait_for(lambda: not leftovers(node), "the alarms to clear and the shares to empty")
    wait_for(lambda: not load.count_missing(depths(node)), "the queues to hold what was confirmed")
    assert not load.errors
    return load


def depths(node):
    return {queue["name"]: queue.get("messages", 0) for queue in node.api("GET", "queues")}


def test_a_burst_of_large_messages_is_stored_within_memory(node):
    shape = {"type": "quorum", "clients": 8, "mib": 12, "stalling": 8, "stall_s": 0.2}
    load = run_to_its_end(node, large_messages, 8 * 12 * MIB, **shape)

    assert load.confirmed == 8
    assert node.peak_rss_bytes() < MACHINE_BYTES


def test_a_large_transaction_commits_or_is_refused_by_name(node):
    load = run_to_its_end(node, transactions, 1, clients=1, mib=100, kib=1024, left_open=0)

    assert (load.confirmed, load.refusals.total()) in ((100, 0), (0, 1))
    assert node.peak_rss_bytes() < MACHINE_BYTES


def test_one_message_to_many_queues_stays_within_memory(node):
    load = run_to_its_end(node, large_fan_out, 1, type="quorum", shape=(200, 1))

    assert load.confirmed == 1
    assert node.peak_rss_bytes() < MACHINE_BYTES
