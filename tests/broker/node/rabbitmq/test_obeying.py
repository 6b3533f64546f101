"""Simulated nodes do what their rabbitmq.conf says."""

import json
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest
import trio

from broker.node.rabbitmq import reader
from chaos.client import connect
from chaos.sim.cluster import LOGIN
from chaos.sim.node import CLIENTS_IP
from chaos.sim.story import story
from cluster.network import Address
from storage.files import replace_file
from tests.broker.http.support import EVERYTHING, Api
from tests.broker.queues.fifo.support import refusal

FILE = Path("/definitions.json")
DEFINITIONS = {
    "users": [{"name": "admin", "password": "simulated", "tags": ["administrator"]}],
    "vhosts": [{"name": "/"}, {"name": "kept", "protected_from_deletion": True}],
    "permissions": [{"user": "admin", "vhost": "/", **EVERYTHING}],
    "queues": [{"name": "orders", "vhost": "/", "arguments": {"x-queue-type": "quorum"}}],
}


@pytest.fixture
def conf(home):
    def conf(text):
        (home / "rabbitmq.conf").write_text(text)
        return reader.read(home, {}, {})

    return conf


async def start_with_definitions(cluster, count, definitions=DEFINITIONS, **settings):
    nodes = cluster.plan(count, definition_files=(FILE,), **settings)
    for node in nodes:
        replace_file(node.disk, FILE, json.dumps(definitions).encode("utf-16"))
        node.start()
    return nodes


@story()
async def test_the_first_vhost_and_user_are_made_once_however_often_nodes_start(cluster, conf):
    text = (
        "default_vhost = shop\ndefault_permissions.read = ^own\ndefault_user_tags.monitoring = true"
    )
    nodes = await cluster.start(3, **conf(f"{text}\ndefault_user_tags.administrator = true"))
    api = Api(nodes[0])
    assert [(u["name"], u["tags"]) for u in await api.get("users")] == [
        ("admin", ["monitoring", "administrator"])
    ]
    assert await api.get("permissions") == [
        {"user": "admin", "vhost": "shop", **EVERYTHING, "read": "^own"}
    ]
    await api.ok("PUT", "vhosts/%2F")
    await api.ok("DELETE", "vhosts/shop")
    for node in nodes[1:]:
        node.restart()
        await cluster.ready()
    assert [each["name"] for each in await api.get("vhosts")] == ["/"]
    assert len(await api.get("users")) == 1


@story()
async def test_a_vhost_gets_its_defaults_whichever_way_it_is_made(cluster, conf):
    text = (
        "default_queue_type = quorum\ndefault_limits.vhosts.1.max_queues = 4\n"
        "default_policies.operator.short.max_length = 2\n"
        "default_users.eye.password = secret\ndefault_users.eye.tags = monitoring\n"
        "default_users.eye.vhost_pattern = ^[ab]$\ndefault_users.eye.write = ^$"
    )
    (node,) = await cluster.start(1, **conf(text))
    api = Api(node)
    await api.ok("PUT", "vhosts/a")
    await api.ok("PUT", "users/eye", {"password": "changed"})
    await api.ok("POST", "definitions", {"vhosts": [{"name": "b"}]})
    for path in ("vhost-limits", "operator-policies"):
        assert sorted(each["vhost"] for each in await api.get(path)) == ["/", "a", "b"]
    assert {each["default_queue_type"] for each in await api.get("vhosts")} == {"quorum"}
    rights = await api.get("users/eye/permissions")
    assert [(each["vhost"], each["write"]) for each in rights] == [("a", "^$"), ("b", "^$")]
    assert (await api.get("whoami", auth=("eye", "changed")))["tags"] == ["monitoring"]


@story()
async def test_nodes_that_all_import_the_same_file_make_each_thing_once(cluster):
    nodes = await start_with_definitions(cluster, 3, cluster_name="east", workers=2)
    await cluster.ready()
    await nodes[2].publish("orders", b"paid")
    api = Api(nodes[0])
    [queue] = await api.get("queues")
    assert len(queue["members"]) == 3 and await api.get("cluster-name") == {"name": "east"}
    nodes[1].restart()
    await cluster.ready()
    assert await nodes[1].drain("orders") == [b"paid"]


@pytest.mark.parametrize("skips", [False, True])
@story()
async def test_unchanged_definitions_are_imported_again_unless_they_are_to_be_skipped(
    cluster, skips
):
    async def queues_after_restart():
        node.restart()
        await cluster.ready()
        return [each["name"] for each in await Api(node).get("queues")]

    (node,) = await start_with_definitions(cluster, 1, skips_unchanged_definitions=skips)
    await cluster.ready()
    await node.delete("orders")
    assert await queues_after_restart() == ([] if skips else ["orders"])
    replace_file(node.disk, FILE, json.dumps(DEFINITIONS | {"bindings": []}).encode())
    assert await queues_after_restart() == ["orders"]


@story()
async def test_a_node_that_starts_cut_off_imports_once_the_majority_is_back(cluster):
    nodes = await start_with_definitions(cluster, 3)
    await cluster.ready()
    await nodes[0].delete("orders")
    cluster.isolate(nodes[2])
    nodes[2].restart()
    await cluster.until(lambda: cluster.timeline.find("wait for a majority"))
    cluster.heal()
    await cluster.until(lambda: nodes[0].parts.catalog.now.queues)


@story(errors=["cannot import"])
async def test_definitions_that_cannot_be_imported_stop_the_start(cluster):
    (node,) = await start_with_definitions(cluster, 1, DEFINITIONS | {"vhosts": []})
    await cluster.until(lambda: not node.is_running)
    assert cluster.timeline.find("cannot import /definitions.json: permissions[0]")


@pytest.mark.parametrize("workers", [1, 3])
@story()
async def test_a_node_limits_its_connections_and_channels_over_all_workers(cluster, conf, workers):
    async def nothing(_):
        pass

    async def another_channel(client):
        client._connection.channel()

    (node,) = await cluster.start(
        1, workers=workers, **conf("connection_max = 3\nchannel_max_per_node = 3")
    )
    async with AsyncExitStack() as stack:
        for _ in range(2):
            await stack.enter_async_context(node.client())
        assert "maximum allowed limit of (3)" in await refusal(node.client(), another_channel)
        await trio.sleep(1)
        await stack.enter_async_context(node.client())
        assert "node connection limit (3)" in await refusal(node.client(), nothing)
    await trio.sleep(1)
    assert await refusal(node.client(), nothing) is None


@story()
async def test_the_other_limits_refuse_only_what_is_new(cluster, conf):
    async def two_consumers(client):
        for _ in range(2):
            client.channel.basic_consume("first", print)

    text = "vhost_max = 1\ncluster_queue_limit = 1\ncluster_exchange_limit = 1"
    (node,) = await cluster.start(1, **conf(f"{text}\nconsumer_max_per_channel = 1"))
    api = Api(node)
    for path in ("vhosts/%2F", "queues/%2F/first", "queues/%2F/first"):
        await api.ok("PUT", path, {})
    for kind, path in {"vhost": "", "queue": "%2F/", "exchange": "%2F/"}.items():
        answer = await api(
            "PUT", f"{kind}s/{path}second", {"type": "direct"} if kind == "exchange" else {}
        )
        assert f"{kind} limit in cluster (1) is reached" in answer.reason
    assert "maximum (1) of consumers" in await refusal(node.client(), two_consumers)


@story()
async def test_only_the_listed_mechanisms_log_in(cluster, conf):
    (node,) = await cluster.start(1, **conf("auth_mechanisms.1 = AMQPLAIN"))
    assert "AuthenticationError" in await refusal(node.client(), None)
    assert await refusal(node.stream_client(), None)


@story()
async def test_every_listener_serves_on_every_worker(cluster, conf):
    (node,) = await cluster.start(1, workers=3, **conf("listeners.tcp.a = 1\nlisteners.tcp.b = 2"))
    for port in (1, 1, 1, 2, 2, 2):
        async with connect(
            cluster.network.host(CLIENTS_IP), Address(node.ip, port), LOGIN
        ) as client:
            assert client.channel.is_open


@story()
async def test_a_proxy_that_sends_no_whole_header_is_dropped_and_frees_its_place(cluster, conf):
    (node,) = await cluster.start(1, **conf("proxy_protocol = true\nhandshake_timeout = 3000"))
    with closing(await cluster.network.host(CLIENTS_IP).connect(node.amqp_address)) as socket:
        started_s = trio.current_time()
        socket.try_send(b"PROXY TCP4 ")
        assert await socket.receive(100) == b""
    assert round(trio.current_time() - started_s) == 3 and node.parts.sockets.used == 0


def discovering(cluster, count, **settings):
    """Nodes that are named as their reverse records are, which here are their addresses."""
    names = [f"rabbit@10.0.0.{number}" for number in range(1, count + 1)]
    return [cluster.add(name=name, peers_hostname="all", **settings) for name in names]


def founders(nodes):
    records = [node.parts.cluster.storage.identity.founding for node in nodes]
    assert len({record.cluster_id for record in records}) == 1
    return len(records[0].nodes)


@story()
async def test_nodes_that_first_see_different_records_found_one_cluster(cluster):
    nodes = discovering(cluster, 4)
    for count, starting in ((2, nodes[:1]), (3, nodes[1:3]), (4, nodes[3:])):
        cluster.network.dns["all"] = [node.ip for node in nodes[:count]]
        for node in starting:
            node.start()
        await (trio.sleep(0.5) if count == 2 else cluster.ready())
    assert founders(nodes) == 3 and len(await Api(nodes[3]).get("nodes")) == 4


@story()
async def test_no_cluster_is_founded_until_dns_lists_the_expected_nodes(cluster):
    nodes = discovering(cluster, 2, expected_nodes=2)
    nodes[1].start()
    for listed in ([], nodes[1:]):
        await trio.sleep(30)
        cluster.network.dns["all"] = [node.ip for node in listed]
    await trio.sleep(30)
    assert not nodes[1].is_ready
    for cause in ("is not known", "does not list this node", "fewer than 2"):
        assert cluster.timeline.find(cause)
    cluster.network.dns["all"].append(nodes[0].ip)
    nodes[0].start()
    await cluster.ready()
    assert founders(nodes) == 2


@story()
async def test_quorum_queues_get_the_configured_voters_unless_they_ask_for_others(cluster, conf):
    nodes = await cluster.start(5, **conf("quorum_queue.initial_cluster_size = 5"))
    await nodes[0].declare("usual", "quorum")
    await nodes[0].declare("small", "quorum", quorum_initial_group_size=3)
    await nodes[0].declare("log", "stream")
    for wait_s in (0, 30):  # The number is right at first, and is not corrected later.
        await trio.sleep(wait_s)
        voters = {each["name"]: len(each["voters"]) for each in await Api(nodes[0]).get("queues")}
        assert voters == {"usual": 5, "small": 3, "log": 3}
    await nodes[1].declare("usual", "quorum")


@story()
async def test_every_new_password_gets_the_configured_hashing(cluster, conf):
    module = "rabbit_password_hashing_sha512"
    text = f"password_hashing_module = {module}\ndefault_users.eye.password = secret"
    (node,) = await cluster.start(1, **conf(text))
    api = Api(node)
    login = await api.add_user("ann", "management")
    await api.ok("POST", "definitions", {"users": [{"name": "bob", "password": "rye"}]})
    assert [each["hashing_algorithm"] for each in await api.get("users")] == [module] * 4
    assert (await api.get("whoami", auth=login))["name"] == "ann"


@story()
async def test_the_api_and_the_console_also_answer_under_the_path_prefix(cluster, conf):
    (node,) = await cluster.start(1, **conf("management.path_prefix = /ops/rabbit/"))
    api = Api(node)
    assert (await api.get("/ops/rabbit/api/exchanges/%2F//"))["name"] == ""
    assert await api.get("/ops/rabbit/api/whoami") == await api.get("whoami")
    assert (await api("GET", "/ops/rabbit")).headers[b"location"] == b"/ops/rabbit/"
    paths = "/ops/rabbit/", "/ops/rabbit/console/main.js", "/ops/rabbits/api/whoami"
    assert [(await api("GET", path)).status for path in paths] == [200, 200, 404]


@pytest.mark.parametrize("written", ["https://Ops.example/", "*"])
@story()
async def test_only_the_configured_sites_may_call_the_api(cluster, conf, written):
    def page_of(origin, **more):
        return {"origin": origin, "sec-fetch-site": "cross-site", **more}

    text = f"management.cors.allow_origins.1 = {written}\nmanagement.cors.max_age = 60"
    (node,) = await cluster.start(1, **conf(text))
    api, ops, is_named = Api(node), "https://ops.example", written != "*"
    asking = page_of(ops, **{"access-control-request-method": "PUT"})
    preflight = await api("OPTIONS", "vhosts/a", auth=None, headers=asking)
    assert preflight.status < 300 and preflight.headers[b"access-control-max-age"] == b"60"
    for method, path in (("PUT", "vhosts/a"), ("GET", "definitions")):
        answer = await api(method, path, headers=page_of(ops))
        assert answer.status < 300
        assert answer.headers[b"access-control-allow-origin"].decode() == (ops if is_named else "*")
        assert (b"access-control-allow-credentials" in answer.headers) == is_named
    other = await api("PUT", "vhosts/b", headers=page_of("https://ops.example.net"))
    assert other.status == (403 if is_named else 201)
    assert (await api("PUT", "vhosts/c", headers=page_of("null"))).status == 403
