"""Who gets through to what."""

import re

import trio

from broker.http.calls import MAX_BODY_BYTES, Role
from chaos.sim.story import story
from tests.broker.http.support import EVERYTHING, start


def filled(path, **names):
    return re.sub(r"\{(\w+)\}", lambda found: names.get(found[1], "thing"), path)


@story()
async def test_every_route_needs_a_login_and_its_tag(cluster):
    [api] = await start(cluster)
    untagged, manager = await api.add_user("nobody", ""), await api.add_user("ann", "management")
    for method, path, _, role in api.routes:
        refused = [None, untagged] + ([] if role is Role.MANAGEMENT else [manager])
        for auth in refused:
            answer = await api(method, filled(path, vhost="%2F"), auth=auth)
            assert answer.status == 401, (method, path, auth)


@story()
async def test_nothing_of_another_vhost_is_reachable_or_listed(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "vhosts/private")
    await api.ok("PUT", "queues/private/thing")
    await api.ok("PUT", "queues/private/log", {"arguments": {"x-queue-type": "stream"}})
    await api.ok("PUT", "vhost-limits/private/max-queues", {"value": 9})
    await api.ok("PUT", "policies/private/thing", {"pattern": "", "definition": {"max-length": 1}})
    ann = await api.add_user("ann", "policymaker")
    for method, path, _, _ in api.routes:
        answer = await api(method, filled(path, vhost="private"), auth=ann)
        if "{vhost}" in path:
            assert answer.status == 401, (method, path)
        else:
            assert b"private" not in answer.body, (method, path)
    assert (await api.get("overview", auth=ann))["object_totals"]["queues"] == 0


@story()
async def test_only_administrators_and_policymakers_change_more_than_amqp_could(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "queues/%2F/thing")
    await api.ok("PUT", "queues/%2F/other")
    await api.ok("PUT", "exchanges/%2F/thing")
    for kind in "qe":
        for key in ("thing", ""):
            await api.ok("POST", f"bindings/%2F/e/thing/{kind}/thing", {"routing_key": key})
    before = await api.get("definitions/%2F")
    watcher = await api.add_user("bob", "monitoring", configure="", write="", read="")
    body = {
        "routing_key": "thing",
        "payload": "",
        "ackmode": "ack_requeue_false",
        "destination": "other",
        "partitions": 1,
    }
    for method, path, _, _ in api.routes:
        is_own = path.startswith(("connections", "stream/connections"))  # Anyone may close theirs.
        if (method != "GET" or path.endswith("/messages")) and not is_own:
            answer = await api(method, filled(path, vhost="%2F"), body, auth=watcher)
            assert answer.status == 401, (method, path)
    assert await api.get("definitions/%2F") == before


@story()
async def test_topic_permissions_restrict_keys_and_follow_changes(cluster):
    [api] = await start(cluster)
    ann = await api.add_user("ann", "management")
    topics = {"exchange": "amq.topic", "write": r"^{username}\.", "read": "^$"}
    await api.ok("PUT", "topic-permissions/%2F/ann", topics)

    async def publish(key):
        body = {"routing_key": key, "payload": ""}
        return await api("POST", "exchanges/%2F/amq.topic/publish", body, auth=ann)

    assert (await publish("ann.news")).status == 200
    assert "write access to topic 'bob.news'" in (await publish("bob.news")).reason
    await api.ok("DELETE", "topic-permissions/%2F/ann/amq.topic")
    assert (await publish("bob.news")).status == 200


@story()
async def test_others_connections_are_neither_seen_nor_closed(cluster):
    [api] = await start(cluster)
    ann = await api.add_user("ann", "management")
    async with cluster.nodes[0].client():
        [connection] = await api.get("connections")
        assert await api.get("connections", auth=ann) == await api.get("channels", auth=ann) == []
        assert (await api("DELETE", f"connections/{connection['name']}", auth=ann)).status == 404
        assert (await api("DELETE", "connections/username/admin", auth=ann)).status == 401
        assert len(await api.get("connections")) == 1


@story()
async def test_another_sites_page_cannot_use_a_remembered_login(cluster):
    [api] = await start(cluster)
    for headers, status in [
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site", "origin": "http://localhost:8000"}, 403),
        ({"origin": "http://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:15672"}, 201),
        ({"sec-fetch-site": "same-origin", "origin": "https://proxy.example"}, 204),
    ]:
        answer = await api("PUT", "vhosts/new", headers=headers)
        assert (answer.status, answer.headers[b"x-content-type-options"]) == (status, b"nosniff")


@story()
async def test_guest_is_for_this_machine_under_its_own_name(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "users/guest", {"password": "guest", "tags": "administrator"})
    for client, host, status in [
        ("127.0.0.1", "localhost:15672", 200),
        ("::1", "[::1]:15672", 200),
        ("127.0.0.1", "127.0.0.2", 200),
        ("127.0.0.1", "rebound.example:15672", 401),
        ("10.0.1.1", "localhost", 401),
    ]:
        options = {"auth": ("guest", "guest"), "client": client, "headers": {"host": host}}
        assert (await api("GET", "whoami", **options)).status == status


@story()
async def test_wrong_passwords_slow_that_client_alone_even_in_parallel(cluster):
    [api] = await start(cluster)
    refusals = []

    async def mistype():
        while True:
            assert (
                await api("GET", "whoami", auth=("admin", "wrong"), client="10.0.1.9")
            ).status == 401
            refusals.append(trio.current_time())
            await trio.sleep(0.2)

    with trio.move_on_after(30):
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(mistype)
    assert 5 < len(cluster.timeline.find("invalid credentials")) < 40 < len(refusals)
    metrics = (await api("GET", "/metrics")).body.decode()
    assert float(re.search(r"login_failures_total\S* ([\d.]+)", metrics)[1]) == len(refusals)
    before = trio.current_time()
    await api.get("whoami")
    assert trio.current_time() == before
    await trio.sleep(10)
    await api.get("whoami", client="10.0.1.9")


@story()
async def test_bad_requests_get_a_reason_from_every_route(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "queues/%2F/thing")
    await api.ok("PUT", "exchanges/%2F/thing")
    await api.ok("PUT", "users/thing", {"password": "x"})
    fields = [
        "arguments",
        "properties",
        "definition",
        "tags",
        "value",
        "priority",
        "count",
        "destination",
        "name",
    ]
    plausible = EVERYTHING | {"pattern": "", "routing_key": "", "payload": "", "exchange": "thing"}
    odd_values = [10**30, "x" * 300, {"y" * 300: 1}, [[]], {"priority": 10**9, "timestamp": -1}]
    bodies = [b"\xff{", b"[" * 5000, b'{"name": "\\ud800"}']
    bodies += [plausible | {field: value} for field in fields for value in odd_values]
    for method, path, _, _ in api.routes:
        if method in ("PUT", "POST") and not path.startswith(("nodes", "rebalance")):
            for body in bodies:
                answer = await api(method, filled(path, vhost="%2F", limit="max-connections"), body)
                assert answer.status < 300 or (answer.status < 500 and answer.reason), (path, body)
    too_large = await api("PUT", "vhosts/big", b" " * (MAX_BODY_BYTES + 1))
    assert too_large.status == 413
    assert str(MAX_BODY_BYTES) in too_large.reason
    assert (await api("GET", "queues/%2F/%FF")).status == 400
    assert (await api("PUT", "queues/%2F/" + "x" * 256)).status == 400
