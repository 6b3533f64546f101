"""A preview says what a policy would do, and the policy then does exactly that."""

import trio

from chaos.sim.story import story
from tests.broker.http.support import Api, start
from tests.sim.support import numbered


async def preview(api, pattern, definition, route="policies", **more):
    body = {"pattern": pattern, "definition": definition, **more}
    answer = await api.ok("POST", f"{route}/%2F/new/preview", body)
    del answer["warnings"]  # test_previews.py is about those.
    return answer, {effect["name"]: effect for effect in answer.pop("effects")}


def ignored(effect):
    return {each["key"]: each["reason"] for each in effect["ignored_keys"]}


async def depths(api):
    return {queue["name"]: queue["messages"] for queue in await api.get("queues")}


@story()
async def test_the_messages_that_it_counts_are_those_that_the_policy_drops(cluster):
    n1, *_ = await cluster.start(3, workers=2)
    api = Api(n1)
    await n1.declare("q.long", "quorum")
    await n1.declare("q.old", "classic", max_priority=3)
    await n1.declare("q.large", "quorum")
    await n1.declare("q.refusing", "classic", overflow="reject-publish")
    await n1.publish("q.old", *numbered(3), priority=2)
    await trio.sleep(100)
    for name in ("q.long", "q.old", "q.refusing"):
        await n1.publish(name, *numbered(9 if name != "q.old" else 2))
    await n1.publish("q.large", *numbered(4, size_bytes=400))
    limits = {"max-length": 5, "max-length-bytes": 1000, "message-ttl": 60_000}
    before = await depths(api)

    totals, effects = await preview(api, r"^q\.", limits)

    dropped = {name: effect["messages_dropped"] for name, effect in effects.items()}
    assert dropped == {"q.large": 2, "q.long": 4, "q.old": 3, "q.refusing": 0}
    assert totals == {"changed": 4, "messages_dropped": 9, "uncounted_queues": 0, "displaced": {}}
    assert (await depths(api), await api.get("policies")) == (before, [])
    await api.set_policy("new", r"^q\.", limits)
    await trio.sleep(1)
    assert await depths(api) == {name: before[name] - dropped[name] for name in before}

    n1.crash()
    await cluster.leader("q.long", but=n1)
    await trio.sleep(2)
    totals, effects = await preview(Api(cluster["n2"]), r"^q\.", {"max-length": 1})
    assert (effects["q.old"]["messages_dropped"], totals["uncounted_queues"]) == (None, 2)


@story()
async def test_it_names_displaced_policies_and_keys_that_cannot_apply(cluster):
    [api] = await start(cluster)
    [node] = cluster.nodes
    for name, kind in [("a.plain", "quorum"), ("a.vip", "quorum"), ("a.log", "stream")]:
        await node.declare(name, kind)
    await node.declare("a.own", "classic", message_ttl=1000)
    await node.declare("b", "quorum")
    await api.ok("PUT", "exchanges/%2F/a.in")
    await api.set_policy("dlx", "plain", {"dead-letter-exchange": "dlx"})
    await api.set_policy("spare", r"\.in", {"alternate-exchange": "spare"})
    await api.set_policy("vip", "vip", {"max-length": 9}, priority=9)

    totals, effects = await preview(api, r"^a\.", {"message-ttl": 5000}, priority=1)

    assert totals["displaced"] == {"dlx": 1, "spare": 1}
    assert list(effects) == ["a.log", "a.own", "a.plain", "a.vip", "a.in"]
    assert (effects["a.plain"]["old_policy"], effects["a.plain"]["new_policy"]) == ("dlx", "new")
    assert effects["a.plain"]["changes"] == [
        {"key": "message-ttl", "old": None, "new": 5000},
        {"key": "dead-letter-exchange", "old": "dlx", "new": None},
    ]
    assert effects["a.in"]["changes"] == [
        {"key": "alternate-exchange", "old": "spare", "new": None}
    ]
    assert {name: ignored(effect).get("message-ttl") for name, effect in effects.items()} == {
        "a.log": "the type stream cannot follow message-ttl, and so passes over the whole policy",
        "a.own": "its own argument wins",
        "a.plain": None,
        "a.vip": "the policy 'vip' outranks this one",
        "a.in": "it has no effect on exchanges",
    }

    totals, effects = await preview(api, "vip", {"max-length": 20}, "operator-policies")
    assert ignored(effects["a.vip"]) == {"max-length": "the policy 'vip' wins"}
    assert totals["displaced"] == {}


@story()
async def test_a_narrower_pattern_shows_the_queues_that_leave_the_policy(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "queues/%2F/orders")
    await api.set_policy("new", "orders", {"max-length": 5})

    totals, effects = await preview(api, "jobs", {"max-length": 5})
    assert (totals["displaced"], effects["orders"]["new_policy"]) == ({"new": 1}, None)

    body = {"pattern": "", "definition": {"max-length": 0}}
    for method in ("PUT", "DELETE"):
        assert "/preview" in (await api(method, "policies/%2F/new", body, dry_run="true")).reason
    assert (await api.get("policies/%2F/new"))["pattern"] == "orders"
