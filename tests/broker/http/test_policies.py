"""Queue types by policy, limits, and patterns that backtrack."""

from contextlib import AsyncExitStack

import pytest

from broker.catalog.records import ConnectionId
from broker.model.errors import (
    NotAllowedError,
)
from chaos.sim.story import story
from tests.broker.http.support import start

BACKTRACKS, BAIT = r"^(a|aa)+(?=b)\1$", "a" * 200 + "c"


async def type_of(api, name, **body):
    await api.ok("PUT", f"queues/%2F/{name}", body)
    return (await api.get(f"queues/%2F/{name}"))["type"]


@story()
async def test_a_policy_beats_the_vhost_default_and_an_argument_beats_both(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "vhosts/%2F", {"default_queue_type": "quorum"})
    await api.set_policy("logs", "^log", {"queue-type": "stream", "max-age": "1D"})
    assert await type_of(api, "jobs") == "quorum"
    assert await type_of(api, "log") == "stream"
    assert await type_of(api, "log.plain", arguments={"x-queue-type": "classic"}) == "classic"
    assert await type_of(api, "log.fleeting", durable=False) == "classic"
    assert await type_of(api, "log.auto", auto_delete=True) == "classic"


@story()
async def test_a_client_that_names_no_type_can_redeclare_whatever_the_policy_says_later(cluster):
    [api] = await start(cluster)
    assert await type_of(api, "before") == "classic"
    await api.set_policy("all", "", {"queue-type": "quorum"})
    assert await type_of(api, "during") == "quorum"
    assert await type_of(api, "before") == "classic"
    await api.ok("DELETE", "policies/%2F/all")
    assert await type_of(api, "during") == "quorum"
    assert await type_of(api, "during", arguments={"x-queue-type": "quorum"}) == "quorum"
    wrong = await api("PUT", "queues/%2F/during", {"arguments": {"x-queue-type": "classic"}})
    assert "inequivalent arg 'x-queue-type'" in wrong.reason


@story()
async def test_the_queue_limit_stops_new_queues_only(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "vhost-limits/%2F/max-queues", {"value": 1})
    assert [(await api("PUT", f"queues/%2F/{name}")).status for name in "aab"] == [201, 204, 400]
    await api.ok("PUT", "vhost-limits/%2F/max-queues", {"value": -1})
    await api.ok("PUT", "queues/%2F/b")


@pytest.mark.parametrize("holder", ["vhost-limits/%2F", "user-limits/admin"])
@story()
async def test_the_connection_limit_counts_every_node(cluster, holder):
    api, *_ = await start(cluster, 3)
    await api.ok("PUT", f"{holder}/max-connections", {"value": 2})
    limits, newcomer = cluster.nodes[2].parts.connection_limits, ConnectionId("n3", 1)
    async with AsyncExitStack() as clients:
        for node in cluster.nodes[:2]:
            await clients.enter_async_context(node.client())
        with pytest.raises(NotAllowedError, match=r"connection limit \(2\) is reached"):
            await limits.admit(newcomer, "/", "admin")
    await cluster.until(lambda: not any(node.parts.clients for node in cluster.nodes))
    await limits.admit(newcomer, "/", "admin")


@story()
async def test_a_pattern_that_backtracks_is_refused_or_skipped_and_says_so(cluster):
    [api] = await start(cluster)
    await api.set_policy("slow", BACKTRACKS, {"max-length": 1}, priority=9)
    await api.set_policy("sane", "^a", {"max-length": 2})
    await api.ok("PUT", f"queues/%2F/{BAIT}")
    assert (await api.get(f"queues/%2F/{BAIT}"))["policy"] == "sane"
    assert (await api.get("policies/%2F/slow"))["too_slow_for"] == BAIT
    body = {"pattern": BACKTRACKS, "definition": {"max-length": 1}}
    assert "backtracks too much" in (await api("PUT", "policies/%2F/again", body)).reason
    listing = await api("GET", "queues", name=BACKTRACKS, use_regex="true")
    assert "backtracks too much" in listing.reason
    ann = await api.add_user("ann", "management", configure=BACKTRACKS)
    assert (await api("DELETE", f"queues/%2F/{BAIT}", auth=ann)).status == 401
