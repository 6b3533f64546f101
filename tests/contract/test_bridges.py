"""Shovels and federation.

Two vhosts stand in for two brokers. Shovels and links are defined in `near`, and reach `far`
by a full URI, as they would reach another cluster. With COMPARE_RABBITMQ=1 the tests run twice
more, with a real RabbitMQ as either of the two.
"""

import json
import os
import time

import pytest

from chaos.clusters.rabbitmq import BRIDGE_PLUGINS, rabbitmq_cluster
from tests.contract.sites import (
    Site,
    consumers,
    dashed,
    dead_uri,
    listen,
    numbers,
    routes,
    soon,
    take,
    through,
)
from tests.contract.support import receive, url_of
from tests.contract.wire import declare, drain, exists, fetch, publish, ready

pytestmark = pytest.mark.timeout(120)


MIXED = ["rabbitmq-far", "rabbitmq-near"] if os.environ.get("COMPARE_RABBITMQ") else []


@pytest.fixture(scope="module")
def url_of_rabbitmq():
    with rabbitmq_cluster(1, statistics_ms=500, plugins=BRIDGE_PLUGINS) as cluster:
        [node] = cluster.nodes
        yield lambda kind, _: node.amqp_url if kind == "AMQP" else node.http_url


@pytest.fixture(scope="module", params=["one-cluster", *MIXED])
def brokers(request):
    return request.param


@pytest.fixture(scope="module")
def sites(request, brokers):
    def site(place):
        is_rabbitmq = brokers == f"rabbitmq-{place}"
        return Site(request.getfixturevalue("url_of_rabbitmq") if is_rabbitmq else url_of)

    with site("near") as near, site("far") as far:
        yield near, far


@pytest.fixture
def run_by_leveret(brokers):
    if brokers == "rabbitmq-near":
        pytest.skip("RabbitMQ's bridges do not do this")


@pytest.fixture
def near(sites):
    yield sites[0]
    for site in sites:
        site.tidy()


@pytest.fixture
def far(sites, near):
    return sites[1]


@pytest.fixture
def here(near):
    return near.channel()


@pytest.fixture
def there(far):
    return far.channel()


@pytest.fixture
def ends(near, far, name):
    """The keys of a shovel from the queue `name` of near to the queue `name` of far."""
    return {"src_uri": near.uri(1), "src_queue": name, "dest_uri": far.uri(2), "dest_queue": name}


@pytest.fixture
def queues(here, there, name):
    declare(here, name)
    declare(there, name)


# Shovels


@pytest.mark.parametrize(
    ("kind", "mode"), [("quorum", "on-confirm"), ("classic", "on-publish"), ("classic", "no-ack")]
)
def test_shovel_moves_the_backlog_and_what_follows_in_order(
    near, here, there, ends, name, kind, mode
):
    declare(here, name, kind)
    declare(there, name, kind)
    publish(here, name, *numbers(60))
    path = near.shovel(name, **ends, ack_mode=mode, src_prefetch_count=7)
    publish(here, name, *numbers(20, start=60))
    assert take(there, name, 80, linger=0.3) == numbers(80)
    near.api("DELETE", path)
    soon(lambda: consumers(here, name) == 0)
    assert ready(here, name) == 0


@pytest.mark.parametrize("kind", ["quorum", "classic", "stream"])
def test_shovel_pulls_from_the_other_broker(near, far, here, there, name, kind):
    declare(here, name, "quorum")
    publish(there, declare(there, name, kind), *numbers(60))
    source = {"src_uri": far.uri(), "src_queue": name, "src_prefetch_count": 7}
    source["src_consumer_args"] = {"x-stream-offset": "first"} if kind == "stream" else {}
    near.shovel(name, **source, dest_uri=f"amqp:///{near.vhost}", dest_queue=name)
    publish(there, name, *numbers(20, start=60))
    assert take(here, name, 80, linger=0.3) == numbers(80)


@pytest.mark.beyond
@pytest.mark.parametrize("keeps_offsets", [False, True])
def test_shovel_resumes_in_a_stream(run_by_leveret, near, far, here, there, name, keeps_offsets):
    publish(there, declare(there, name, "stream"), *numbers(10))
    source = {"src_uri": far.uri(), "src_queue": name, "src_consumer_args": {"x-stream-offset": 4}}
    target = {"dest_uri": near.uri(), "dest_queue": declare(here, name, "stream")}
    path = near.shovel(name, **source, **target, dest_keep_offsets=keeps_offsets)
    soon(lambda: near.running(name)["forwarded"] == 6)
    near.api("POST", f"{path}/stop")
    soon(lambda: [shovel["state"] for shovel in near.shovels(name)] == ["stopped"])
    publish(there, name, *numbers(5, start=10))
    near.api("POST", f"{path}/start")
    here.basic_qos(prefetch_count=100)
    got = receive(here, name, 11, timeout=30, linger=0.3, arguments={"x-stream-offset": "first"})
    assert [body for _, _, body in got] == numbers(11, start=4)
    first = 4 if keeps_offsets else 0
    assert [p.headers["x-stream-offset"] for _, p, _ in got] == [*range(first, first + 11)]


def test_shovel_declares_missing_queues_as_durable(near, far, ends, name):
    near.shovel(name, **ends, dest_queue_args={"x-queue-type": "quorum"})
    here, there = near.knows(name), far.knows(name)
    here.queue_declare(name, durable=True)
    declare(there, name, "quorum")
    publish(here, name, b"x")
    assert take(there, name, 1) == [b"x"]


def test_shovel_between_exchanges_takes_matching_keys_and_keeps_them(near, far, here, there, name):
    here.exchange_declare(name, "topic", durable=True)
    listen(there, name, "#")
    source = {"src_uri": near.uri(), "src_exchange": name, "src_exchange_key": "eu.*"}
    near.shovel(name, **source, dest_uri=far.uri(), dest_exchange=name)
    through(here, there, name, "eu.probe")
    for key in ["eu.fr", "us.ny", "eu.de"]:
        publish(here, key, b"x", exchange=name)
    assert [m.routing_key for m, _, _ in receive(there, name, 2)] == ["eu.fr", "eu.de"]


def test_shovel_can_replace_the_routing_key(near, far, here, there, name):
    publish(here, declare(here, name), b"x")
    listen(there, name, "fixed")
    target = {"dest_uri": far.uri(), "dest_exchange": name, "dest_exchange_key": "fixed"}
    near.shovel(name, src_uri=near.uri(), src_queue=name, **target)
    method, _, _ = fetch(far.knows(name), name)
    assert (method.exchange, method.routing_key) == (name, "fixed")


def test_uri_without_a_host_means_this_cluster(brokers, near, channel, there, far, name):
    if brokers in MIXED:
        pytest.skip("both ends are in one cluster")
    publish(channel, declare(channel, name), b"from the default vhost")
    declare(there, name)
    target = {"dest_uri": f"amqp:///{far.vhost}", "dest_queue": name}
    near.shovel(name, src_uri="amqp://", src_queue=name, **target)
    assert take(there, name, 1) == [b"from the default vhost"]


def test_shovel_finds_the_live_uri_in_a_list(near, far, here, there, ends, queues, name):
    publish(here, name, *numbers(3))
    with dead_uri() as dead:
        near.shovel(name, **ends | {"dest_uri": [dead, far.uri(1), far.uri(2)]})
        assert take(there, name, 3) == numbers(3)


def test_shovel_keeps_the_body_and_the_properties(near, here, there, ends, queues, name):
    sent = {
        "content_type": "image/png",
        "content_encoding": "gzip",
        "delivery_mode": 2,
        "priority": 3,
        "correlation_id": "c",
        "reply_to": "r",
        "expiration": "600000",
        "message_id": "m",
        "timestamp": 1_700_000_000,
        "type": "t",
        "app_id": "a",
        "headers": {"number": 7, "nested": {"list": [1, "two"]}},
    }
    body = os.urandom(300_000)
    publish(here, name, body, **sent)
    near.shovel(name, **ends)
    [(_, properties, arrived)] = receive(there, name, 1, timeout=30)
    assert {key: getattr(properties, key) for key in sent} == sent
    assert arrived == body


def test_publish_properties_replace_only_those_named(near, here, there, ends, queues, name):
    publish(here, name, b"x", delivery_mode=1, app_id="old", message_id="kept")
    near.shovel(name, **ends, dest_publish_properties={"delivery_mode": 2, "app_id": "new"})
    [(_, got, _)] = receive(there, name, 1, timeout=30)
    assert (got.delivery_mode, got.app_id, got.message_id) == (2, "new", "kept")


def test_forward_headers_tell_where_a_message_came_from(near, here, there, ends, queues, name):
    publish(here, name, b"x", headers={"own": 1})
    near.shovel(name, **ends, dest_add_forward_headers=True, dest_add_timestamp_header=True)
    [(_, properties, _)] = receive(there, name, 1, timeout=30)
    [hop] = properties.headers["x-shovelled"]
    expected = dashed(shovel_name=name, shovel_vhost=near.vhost, shovel_type="dynamic")
    assert hop.items() >= (expected | dashed(src_queue=name, dest_queue=name)).items()
    assert hop["src-uri"].endswith(near.vhost) and "guest:guest" not in str(hop)
    assert abs(properties.headers["x-shovelled-timestamp"] - time.time()) < 60
    assert properties.headers["own"] == 1


@pytest.mark.parametrize(("after", "moved"), [("queue-length", 10), (4, 4)])
def test_shovel_deletes_itself_when_it_has_moved_enough(
    near, here, there, ends, queues, name, after, moved
):
    publish(here, name, *numbers(10))
    path = near.shovel(name, **ends, src_delete_after=after)
    soon(lambda: near.api("GET", path).status_code == 404 and not near.shovels(name))
    assert take(there, name, moved, linger=0.3) == numbers(moved)
    left = take(here, name, 10 - moved, linger=0.5)  # RabbitMQ may lose its last acks.
    assert set(left) >= set(numbers(10 - moved, start=moved))


@pytest.mark.beyond
def test_shovel_that_deletes_itself_leaves_no_duplicates(
    run_by_leveret, near, here, there, ends, queues, name
):
    publish(here, name, *numbers(10))
    path = near.shovel(name, **ends, src_delete_after=4)
    soon(lambda: near.api("GET", path).status_code == 404 and consumers(here, name) == 0)
    assert take(here, name, 6, linger=0.5) == numbers(6, start=4)


def test_nothing_is_lost_while_the_destination_rejects(near, here, there, ends, name):
    declare(there, name, max_length=3, overflow="reject-publish")
    publish(here, declare(here, name), *numbers(12))
    near.shovel(name, **ends, src_prefetch_count=5)
    soon(lambda: ready(there, name) == 3)
    there.connection.sleep(0.5)
    got = set()
    soon(lambda: got.update(drain(there, name)) or got == set(numbers(12)))


def test_nothing_is_lost_when_the_destination_comes_late(near, far, here, there, ends, name):
    publish(here, declare(here, name), *numbers(5))
    near.shovel(name, **ends, dest_predeclared=True)
    soon(lambda: near.shovels(name))
    there.connection.sleep(1.5)
    assert not exists(far.channel().connection, name)
    declare(there, name)
    assert take(there, name, 5) == numbers(5)


def test_every_node_reports_the_shovel_once_and_without_passwords(near, far, ends, name):
    login = far.user(name, "unspoken")
    near.shovel(name, **ends | {"dest_uri": far.uri(2, login)})
    nodes = [node["name"] for node in near.api("GET", "nodes").json()]
    for node in range(len(nodes)):
        status = near.running(name, node)
        expected = {"vhost": near.vhost, "type": "dynamic", "src_queue": name, "dest_queue": name}
        assert status.items() >= expected.items() and status["node"] in nodes
        assert status["dest_uri"].endswith(f":5672/{far.vhost}")
        everything = near.api("GET", "shovels", node=node)
        assert [shovel["name"] for shovel in everything.json()].count(name) == 1
        assert "unspoken" not in everything.text
    assert far.shovels(name) == []


def test_shovel_that_cannot_connect_says_so_and_runs_once_corrected(
    near, here, there, ends, queues, name
):
    publish(here, name, b"x")
    with dead_uri() as dead:
        near.shovel(name, **ends | {"dest_uri": dead})
        [status] = soon(lambda: [s for s in near.shovels(name) if s["state"] == "terminated"])
        assert status["reason"] and "unspoken" not in json.dumps(status)
        assert ready(here, name) == 1
        near.shovel(name, **ends)
        assert take(there, name, 1) == [b"x"]


def test_restarted_shovel_reconnects_and_goes_on(near, here, there, ends, queues, name):
    def ports():
        listed = near.api("GET", f"consumers/{near.vhost}").json()
        mine = [c["channel_details"] for c in listed if c["queue"]["name"] == name]
        return {details["peer_port"] for details in mine if details and details["peer_port"]}

    near.shovel(name, **ends)
    near.running(name)
    before = soon(ports)
    assert near.api("DELETE", f"shovels/vhost/{near.vhost}/{name}/restart").status_code == 204
    soon(lambda: ports() - before)
    publish(here, name, b"x")
    assert take(there, name, 1) == [b"x"]
    assert near.api("DELETE", f"shovels/vhost/{near.vhost}/{name}.no/restart").status_code == 404


def test_deleted_shovel_stops_and_leaves_its_queues(near, here, there, ends, queues, name):
    path = near.shovel(name, **ends)
    soon(lambda: consumers(here, name) == 1)
    assert near.api("DELETE", path).status_code == 204
    soon(lambda: consumers(here, name) == 0 and not near.shovels(name))
    publish(here, name, b"stays")
    assert (ready(here, name), ready(there, name)) == (1, 0)


def test_bad_shovel_definitions_are_refused(near, ends, name):
    path = near.shovel(f"{name}.good", **ends).removesuffix(".good")
    for change in [
        {"src_uri": None},
        {"dest_uri": None},
        {"src_queue": None},
        {"src_uri": "not a uri"},
        {"src_exchange": "as well as a queue"},
        {"dest_exchange": "as well as a queue"},
        {"ack_mode": "sometimes"},
        {"src_prefetch_count": "many"},
        {"src_delete_after": "lunch"},
        {"src_delete_after": 5, "ack_mode": "no-ack"},
        {"dest_publish_properties": {"colour": "red"}},
    ]:
        value = dashed(**{k: v for k, v in (ends | change).items() if v is not None})
        assert near.api("PUT", path, {"value": value}).status_code == 400, change
    assert near.api("GET", path).status_code == 404


def test_exported_shovel_runs_again_when_imported(near, here, there, ends, queues, name):
    path = near.shovel(name, **ends)
    [entry] = [p for p in near.api("GET", "definitions").json()["parameters"] if p["name"] == name]
    assert (entry["component"], entry["vhost"]) == ("shovel", near.vhost)
    assert entry["value"].items() >= dashed(**ends).items()
    near.running(name)
    near.api("DELETE", path)
    soon(lambda: consumers(here, name) == 0 and not near.shovels(name))
    publish(here, name, b"x")
    assert near.api("POST", "definitions", {"parameters": [entry]}).ok
    assert take(there, name, 1) == [b"x"]


# Federation


@pytest.fixture
def federated(near, far, here, there, name):
    """Near's topic exchange `name` follows far's, and feeds the queue `name` by "a.*".

    Returns the policy's path.
    """
    there.exchange_declare(name, "topic", durable=True)
    listen(here, name, "a.*")
    near.upstream(name, far.uri())
    policy = near.federate(name, "exchanges")
    through(there, here, name, "a.probe")
    return policy


def test_federated_exchange_gets_copies_in_order_and_sends_none_back(here, there, federated, name):
    listen(there, name, "#")
    publish(here, "a.1", b"local", exchange=name)
    assert take(here, name, 1) == [b"local"]
    publish(there, "a.1", *numbers(40), exchange=name)
    assert take(here, name, 40, linger=0.3) == numbers(40)
    assert drain(there, name) == numbers(40)


def test_upstream_routes_only_what_is_bound_downstream(here, there, federated, name):
    assert not routes(there, name, "b.1")
    here.queue_bind(name, name, "b.*")
    soon(lambda: routes(there, name, "b.1"))
    assert take(here, name, 1) == [b"probe"]
    here.queue_unbind(name, name, "b.*")
    soon(lambda: not routes(there, name, "b.1"))
    assert routes(there, name, "a.1")


def test_federated_message_says_where_it_was_received_from(far, here, there, federated, name):
    publish(there, "a.1", b"x", exchange=name, headers={"own": 1}, message_id="m")
    method, properties, _ = fetch(here, name)
    assert (method.exchange, method.routing_key, properties.message_id) == (name, "a.1", "m")
    [hop] = properties.headers["x-received-from"]
    cluster_name = far.api("GET", "cluster-name", node=1).json()["name"]
    expected = dashed(exchange=name, redelivered=False, cluster_name=cluster_name, vhost=far.vhost)
    assert hop.items() >= expected.items() and properties.headers["own"] == 1
    assert hop["uri"].endswith(far.vhost) and "guest:guest" not in hop["uri"]


def test_link_is_listed_until_its_policy_goes(near, far, there, federated, name):
    [link] = near.linked(name)
    expected = {"type": "exchange", "vhost": near.vhost, "upstream": name}
    assert link.items() >= (expected | {"upstream_exchange": name}).items()
    everything = near.api("GET", "federation-links", node=2)
    assert [link["upstream"] for link in everything.json()].count(name) == 1
    assert link["uri"].endswith(far.vhost) and "guest:guest" not in everything.text
    near.api("DELETE", federated)
    soon(lambda: not near.links(name) and not routes(there, name, "a.1"))


def test_exchanges_that_follow_each_other_deliver_once_on_each_side(near, far, here, there, name):
    for site, channel, other in [(near, here, far), (far, there, near)]:
        listen(channel, name, "#")
        site.upstream(name, other.uri())
    near.federate(name, "exchanges")
    far.federate(name, "exchanges")
    through(here, there, name, "k")
    drain(here, name)
    through(there, here, name, "k")
    drain(there, name)
    publish(here, "k", b"near", exchange=name)
    publish(there, "k", b"far", exchange=name)
    for channel in (here, there):
        assert sorted(take(channel, name, 2, linger=1)) == [b"far", b"near"]


@pytest.mark.parametrize("hops", [1, 2])
def test_max_hops_limits_how_far_a_message_travels(near, far, here, there, name, hops):
    with Site(near.url_of) as farthest:
        origin = farthest.channel()
        origin.exchange_declare(name, "topic", durable=True)
        for site, channel, other in [(far, there, farthest), (near, here, far)]:
            listen(channel, name, "#")
            site.upstream(name, other.uri(), max_hops=hops)
            site.federate(name, "exchanges")
        through(origin, there, name, "k")
        through(there, here, name, "k")
        drain(there, name)
        publish(origin, "k", b"two links away", exchange=name)
        assert take(there, name, 1) == [b"two links away"]
        publish(there, "k", b"one link away", exchange=name)
        got = receive(here, name, hops, linger=0.5)
        travelled = {body: len(p.headers["x-received-from"]) for _, p, body in got}
        assert travelled == {b"one link away": 1} | ({b"two links away": 2} if hops == 2 else {})
        far.tidy()


def test_upstream_set_links_to_its_members_only(near, far, here, there, name):
    listen(here, name, "#")
    for region in ["eu", "us", "asia"]:
        there.exchange_declare(f"{name}.{region}", "topic", durable=True)
        near.upstream(f"{name}.{region}", far.uri(), exchange=f"{name}.{region}")
    members = [f"{name}.eu", f"{name}.us"]
    near.parameter("federation-upstream-set", name, [{"upstream": m} for m in members])
    near.federate(name, "exchanges", federation_upstream_set=name)
    assert sorted(link["upstream"] for link in near.linked(name, 2)) == members
    for member in members:
        through(there, here, member, "k", queue=name)
    assert not routes(there, f"{name}.asia", "k")


def test_link_that_cannot_connect_reports_an_error_and_local_traffic_goes_on(near, here, name):
    listen(here, name, "#")
    with dead_uri() as dead:
        near.upstream(name, dead)
        near.federate(name, "exchanges")
        [link] = soon(lambda: [link for link in near.links(name) if link["status"] == "error"])
        assert link["error"] and "unspoken" not in json.dumps(link)
        publish(here, "k", b"local", exchange=name)
        assert take(here, name, 1) == [b"local"]
        near.tidy()


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_federated_queue_pulls_only_while_it_has_consumers(near, far, here, there, name, kind):
    declare(here, name, kind)
    publish(there, declare(there, name, kind), *numbers(10))
    near.upstream(name, far.uri())
    near.federate(name, "queues")
    [link] = near.linked(name)
    assert (link["type"], link["upstream_queue"]) == ("queue", name)
    here.connection.sleep(0.5)
    assert (ready(here, name), ready(there, name)) == (0, 10)
    assert take(here, name, 10) == numbers(10)
    soon(lambda: consumers(there, name) == 0)
    publish(there, name, b"stays")
    here.connection.sleep(0.5)
    assert (ready(here, name), ready(there, name)) == (0, 1)


def test_bad_federation_definitions_are_refused(near, far, name):
    near.upstream(f"{name}.good", far.uri())
    for component, value in [
        ("federation-upstream", {}),
        ("federation-upstream", {"uri": "not a uri"}),
        ("federation-upstream", {"uri": far.uri(), "max-hops": "many"}),
        ("federation-upstream", {"uri": far.uri(), "ack-mode": "sometimes"}),
        ("federation-upstream-set", [{"exchange": "but no upstream"}]),
    ]:
        response = near.api("PUT", f"parameters/{component}/{near.vhost}/{name}", {"value": value})
        assert response.status_code == 400, value
    both = {"federation-upstream": f"{name}.good", "federation-upstream-set": "all"}
    policy = {"pattern": name, "definition": both}
    assert near.api("PUT", f"policies/{near.vhost}/{name}", policy).status_code == 400
