"""The catalog keeps the first release's rules until the cluster has machine version 2."""

import pytest
from msgspec import msgpack

from broker.catalog import changes
from broker.catalog.records import TRACE_EXCHANGE, Binding, Destination, ExchangeRecord
from broker.catalog.results import CatalogResult
from broker.catalog.view import wrap
from broker.formats.tables import canonical
from chaos.sim.cluster import LOGIN
from chaos.sim.story import story
from tests.broker.http.support import EVERYTHING, Api, start
from tests.broker.http.test_accepted_input import RYE, can_log_in
from tests.sim.support import checkpoint

TRACED = f"bindings/%2F/e/{TRACE_EXCHANGE}/e/amq.topic"
NEW_IN_VERSION_2 = [
    ("POST", TRACED, {"routing_key": "#"}),
    ("POST", f"bindings/%2F/e/amq.topic/e/{TRACE_EXCHANGE}", {}),
    ("PUT", "users/baker", {"password_hash": RYE, "tags": "management"}),
    ("PUT", "vhosts/kept", {"metadata": {"protected_from_deletion": True}}),
    ("PUT", "queues/%2F/odd", {"arguments": {"x-delivery-limit": "5"}}),
    ("PUT", "policies/%2F/quoted", {"pattern": r"\Qa.b\E", "definition": {"max-length": 1}}),
    ("PUT", f"permissions/%2F/{LOGIN.user}", EVERYTHING | {"read": "(?x) .*"}),
    ("PUT", "topic-permissions/%2F/baker", {"exchange": "x", "write": r"\x{41}", "read": ""}),
]


async def proposed_unchecked(node, change):
    """The result of a change as a node of the first release would propose it."""
    answer = await node.parts.cluster.metadata.change(wrap(change), 1)
    return msgpack.decode(answer, type=CatalogResult)


@pytest.mark.parametrize("restores", ["log", "snapshot"])
@story()
async def test_new_things_wait_for_the_upgrade_and_old_entries_keep_their_results(
    cluster, restores
):
    api, *_ = await start(cluster, 3, hold_upgrade=True)
    n1, n2, _ = cluster.nodes
    before = await api.get("definitions")
    for request in NEW_IN_VERSION_2:
        assert "until every node is upgraded" in (await api(*request)).reason, request
    export = {"users": [{"name": "first"}, {"name": "baker", "password_hash": RYE}]}
    assert (await api("POST", "definitions", export)).reason.startswith("users[1]")
    assert await api.get("definitions") == before
    assert TRACE_EXCHANGE.encode() not in n1.parts.catalog.now.snapshot()

    # The first release takes this pattern, so programs that send it go on working.
    await api.ok("PUT", f"permissions/%2F/{LOGIN.user}", EVERYTHING | {"read": r".*\Z"})

    early = changes.Bind(Binding("/", TRACE_EXCHANGE, Destination(False, "amq.topic"), "early"))
    refusal = 404, f"no exchange '{TRACE_EXCHANGE}' in vhost '/'"
    assert (await proposed_unchecked(n1, early)).error == refusal
    await api.ok("PUT", "exchanges/%2F/plain")
    extended = ExchangeRecord("/", "plain", "direct", arguments=canonical({"x-note": 1}))
    assert (await proposed_unchecked(n1, changes.DeclareExchange(extended))).error[0] == 406

    await n1.parts.cluster.admin.finalize_upgrade()
    assert await proposed_unchecked(n1, changes.DeclareExchange(extended)) == CatalogResult()
    for request in NEW_IN_VERSION_2:
        await api.ok(*request)
    if restores == "snapshot":
        await checkpoint(n2)
    n2.restart()
    await cluster.ready()
    restarted = Api(n2)
    assert [each["routing_key"] for each in await restarted.get(TRACED)] == ["#"]
    assert await restarted.get("definitions") == await api.get("definitions")
    assert await can_log_in(restarted, "baker", "rye")
    assert (await restarted("DELETE", "vhosts/kept")).status == 412
