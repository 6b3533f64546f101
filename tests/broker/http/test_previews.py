"""The API says what a request would destroy or put at risk, and refuses no more than it did."""

import json

import pytest
import trio

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.broker.http.support import Api, start
from tests.sim.support import numbered

JOBS = "queues/%2F/jobs"


def warnings_of(answer):
    assert answer.status < 300, answer
    return json.loads(answer.headers.get(b"leveret-warnings", b"[]"))


async def depth(api, name):
    return (await api.get(f"queues/%2F/{name}"))["messages"]


@pytest.mark.parametrize("is_held", [False, True], ids=["upgraded", "held upgrade"])
@story()
async def test_a_strict_deletion_counts_every_message(cluster, is_held, monkeypatch):
    [api], [node] = await start(cluster), cluster.nodes
    if is_held:
        for module in ("broker.http.queues", "broker.queues.fifo.operations"):
            monkeypatch.setattr(f"{module}.STRICT_CLOSE_VERSION", 99)
    await node.declare("jobs", dead_letter_exchange="none", dead_letter_strategy="at-least-once")
    await node.publish("jobs", *numbered(3))
    await api.ok("POST", f"{JOBS}/get", {"ackmode": "reject_requeue_false"})
    async with node.client() as client:
        await (await Consumer.on(client, "jobs", prefetch=2)).received(2)
        refusal = await api("DELETE", JOBS, strict="true")
        assert refusal.reason.endswith("not empty: 2 unacknowledged, 1 waiting to be dead-lettered")
        assert await depth(api, "jobs") == 2
        await api.ok("DELETE", JOBS, **{"if-empty": "true"})  # As in RabbitMQ.
    await node.declare("jobs")
    await api.ok("DELETE", JOBS, strict="true")


@story()
async def test_a_declaration_is_warned_of_each_mistake_and_still_accepted(cluster):
    api, *_ = await start(cluster, 3)
    for arguments, words in [
        ({"x-mesage-ttl": 5}, "did you mean 'x-message-ttl'"),
        ({"max-length": 5}, "did you mean 'x-max-length'"),
        ({"x-max-age": "1D"}, "no effect on the type quorum"),
        ({"x-delivery-limit": "5"}, "it is not "),
        ({"x-dead-letter-exchange": "no\r\nne \N{SNOWMAN}"}, "does not exist"),
        ({"x-quorum-initial-group-size": 5}, "no room for 5 voters"),
        ({"x-quorum-initial-group-size": 1}, "With 1 voter"),
        ({"x-non-voters": 3}, "no room for 3 non-voters"),
        ({"x-max-length": 5, "x-dead-letter-exchange": ""}, None),
    ]:
        body = {"type": "quorum", "arguments": arguments}
        foreseen = (await api.ok("POST", f"{JOBS}/preview", body))["warnings"]
        assert [words in each for each in foreseen] == ([True] if words else []), foreseen
        assert await api.get("queues") == []
        assert warnings_of(await api("PUT", JOBS, body)) == foreseen
        await api.ok("DELETE", JOBS)

    many = {"arguments": {str(n) + "\N{SNOWMAN}" * 80: 1 for n in range(50)}}
    assert len((await api("PUT", JOBS, many)).headers[b"leveret-warnings"]) <= 3000
    exchange = {"arguments": {"alternate_exchange": "a", "x-alternate-exchange": "b"}}
    typo, missing = warnings_of(await api("PUT", "exchanges/%2F/x", exchange))
    assert "did you mean 'alternate-exchange'" in typo
    assert "exchange 'b' does not exist" in missing
    policy = {"pattern": "", "definition": {"dead-letter-exchange": "none"}}
    assert len((await api.ok("POST", "policies/%2F/p/preview", policy))["warnings"]) == 2


@pytest.mark.parametrize(
    ("limits", "excess", "fate"),
    [
        ({"max_length": 2}, 12, "drop 12 messages"),
        ({"max_length_bytes": 450}, 10, "drop 10 messages"),
        ({"max_length": 5, "dead_letter_exchange": "amq.direct"}, 9, "dead-letter 9 messages"),
        ({"max_length": 14}, 0, None),
    ],
)
@story()
async def test_the_excess_that_is_foreseen_is_what_a_move_loses(cluster, limits, excess, fate):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("jobs")
    await node.declare("small", "classic", **limits)
    await node.publish("jobs", *numbered(13, size_bytes=100))
    await node.publish("small", *numbered(1, size_bytes=100))
    capacity = await api.get("queues/%2F/small/capacity", messages=13, bytes=1300)
    assert capacity["excess"] == excess
    assert [fate in each for each in capacity["warnings"]] == ([True] if fate else [])
    await api.ok("POST", f"{JOBS}/move", {"destination": "small"})
    assert await depth(api, "small") == 14 - excess


@story()
async def test_usage_names_what_depends_on_an_exchange_or_a_queue(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await api.ok("PUT", "exchanges/%2F/dlx", {"type": "fanout"})
    await api.ok("PUT", "exchanges/%2F/main", {"arguments": {"alternate-exchange": "dlx"}})
    await node.declare("own", dead_letter_exchange="dlx")
    for name in ("ruled", "dead"):
        await node.declare(name)
    await api.set_policy("p", "^ruled$", {"dead-letter-exchange": "dlx"})
    await api.ok("POST", "bindings/%2F/e/dlx/q/dead", {})
    sources = {"dead_letter_sources": {"names": ["own", "ruled"], "count": 2}}
    alternates = {"alternate_of": {"names": ["main"], "count": 1}}
    assert await api.get("exchanges/%2F/dlx/usage") == sources | alternates
    assert await api.get("queues/%2F/dead/usage") == sources
    assert await api.get("policies/%2F/p/followers", columns="name") == [{"name": "ruled"}]


@story()
async def test_deleting_or_importing_a_policy_is_previewed_too(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("jobs", "classic")
    await api.set_policy("roomy", "jobs", {"max-length": 100}, priority=1)
    await api.set_policy("tight", "", {"max-length": 1})
    await node.publish("jobs", *numbered(5))
    preview = await api.ok("POST", "policies/%2F/roomy/preview", delete="true")
    assert (preview["messages_dropped"], preview["displaced"]) == (4, {"roomy": 1})

    policy = {"vhost": "/", "name": "roomy", "pattern": "", "definition": {"max-length": 3}}
    users = [{"name": (await api.get("whoami"))["name"], "tags": "monitoring"}, {"name": "new"}]
    file = {"policies": [policy], "users": users}
    risks = await api.ok("POST", "definitions", file, dry_run="true", risks="true")
    assert risks.pop("warnings")[0].endswith("would drop 2 messages.")
    assert risks == {
        "new": {"users": 1},
        "replaced": {"users": 1, "policies": 1},
        "skipped": 0,
        "keeps_an_administrator": False,
    }
    assert await depth(api, "jobs") == 5


@story()
async def test_the_loss_of_the_last_administrator_is_announced(cluster):
    [api] = await start(cluster)
    me = f"users/{(await api.get('whoami'))['name']}"
    await api.add_user("ann", "administrator")
    assert warnings_of(await api("DELETE", "users/ann")) == []
    tag, lockout = warnings_of(await api("PUT", me, {"tags": "administrator monitoring"}))
    assert "Commas separate tags" in tag
    assert "reset_admin" in lockout


@story()
async def test_a_bulk_deletion_of_the_last_administrator_is_announced(cluster):
    [api] = await start(cluster)
    everyone = {"users": [user["name"] for user in await api.get("users")]}
    [lockout] = warnings_of(await api("POST", "users/bulk-delete", everyone))
    assert "reset_admin" in lockout


@story()
async def test_what_a_node_means_to_each_queue_is_told_before_and_after_it_fails(cluster):
    n1, _, n3 = await cluster.start(3)
    api = Api(n1)
    await api.ok("PUT", "queues/%2F/lone", {"node": "n3"})
    await n1.declare("jobs")
    await n1.declare("pair")
    await trio.sleep(2)
    demotion = {"node": "n2", "membership": "non_voter"}
    [few] = warnings_of(await api("POST", "queues/quorum/%2F/pair/replicas/add", demotion))
    assert few.startswith("With 2 voters")
    await trio.sleep(3)
    at_risk = {each["name"]: each["at_risk"] for each in await api.get("queues")}
    assert (at_risk["jobs"], at_risk["pair"], at_risk["lone"]) == (False, True, False)

    for _ in range(2):
        fates = {e["queue"]: e["fate"] for e in (await api.get("nodes/n3/impact"))["affected"]}
        assert fates == {None: "at_risk", "jobs": "at_risk", "pair": "down", "lone": "only_copy"}
        n3.crash()
        await trio.sleep(5)

    refusal = await api("POST", "queues/quorum/%2F/jobs/replicas/add", demotion)
    assert refusal.reason.startswith("cannot demote the replica of queue 'jobs'")
    [warning] = warnings_of(await api("POST", "nodes/n3/revive"))
    assert "'n3' cannot be reached" in warning


@story()
async def test_users_learn_their_own_rights(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "vhosts/other", {})
    ann = await api.add_user("ann", "monitoring", configure="^$", write="^jobs$")
    assert await api.get("rights", auth=ann) == [
        {"vhost": "/", "configure": False, "write": True, "read": True}
    ]
    rights = await api.get("rights/%2F/queue/jobs", auth=ann)
    assert rights == {"configure": False, "write": True, "read": True, "publish": False}
    assert not any((await api.get("rights/other/queue/jobs", auth=ann)).values())
