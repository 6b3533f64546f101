"""The part of the management HTTP API that command-line tools, operators and monitors use.

Statistics may lag behind the truth by a few seconds, so tests poll for them.
"""

import base64
import hashlib
import json
import os
from pathlib import Path
from urllib.parse import quote

import pika
import pytest
from pika.exceptions import (
    AMQPConnectionError,
    ChannelClosedByBroker,
    ConnectionClosedByBroker,
)

from tests.contract.support import bodies, eventually, receive

SAMPLE = Path(__file__).parent.parent / "samples" / "definitions.json"
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
TAKE = {"count": 10, "ackmode": "ack_requeue_false", "encoding": "auto"}


@pytest.fixture
def created(api):
    """Paths to delete after the test."""
    paths = []
    yield paths
    for path in reversed(paths):
        api("DELETE", path)


@pytest.fixture
def put(api, created):
    """put(path, **body) creates something that is deleted after the test; returns the path."""

    def create(path, **body):
        created.append(path)
        response = api("PUT", path, json=body)
        assert response.status_code == 201, response.text
        return path

    return create


@pytest.fixture
def queue(put, name):
    """queue(kind) creates the durable queue `name` + `suffix`; returns its path."""
    return lambda kind="classic", suffix="": put(
        f"queues/%2F/{name}{suffix}", durable=True, arguments={"x-queue-type": kind}
    )


def node_count():
    return len(os.environ["HTTP_URLS"].split(","))


def has(found, **expected):
    return all(key in found and found[key] == value for key, value in expected.items())


def shows(api, path, node=0, **expected):
    """Wait until the object at `path` has these fields, and return it."""

    def look():
        found = api("GET", path, node).json()
        return has(found, **expected) and found

    return eventually(look, timeout=20)


def listed(api, path, matches, node=0):
    """Wait until the list at `path` has a matching item, and return it."""
    return eventually(lambda: [*filter(matches, api("GET", path, node).json())], timeout=20)[0]


def login(connect, user, password="secret", **parameters):
    return connect(credentials=pika.PlainCredentials(user, password), **parameters)


# The cluster


def test_overview_and_nodes(api, queue):
    queue()
    nodes = api("GET", "nodes").json()
    assert [node["running"] for node in nodes] == [True] * node_count()
    overviews = [api("GET", "overview", node).json() for node in range(node_count())]
    assert {overview["node"] for overview in overviews} == {node["name"] for node in nodes}
    overview = overviews[0]
    assert overview["rabbitmq_version"].startswith("4.")  # tools choose features by it
    assert overview["cluster_name"] == api("GET", "cluster-name").json()["name"]
    assert overview["object_totals"].keys() >= {"connections", "channels", "consumers", "exchanges"}
    assert overview["object_totals"]["queues"] >= 1
    assert {"direct", "fanout", "headers", "topic"} <= {
        kind["name"] for kind in overview["exchange_types"]
    }
    assert has(api("GET", f"nodes/{overview['node']}").json(), running=True)
    assert has(api("GET", "whoami").json(), name="guest", tags=["administrator"])


def test_health_checks(api):
    for check in ["alarms", "local-alarms", "virtual-hosts", "port-listener/5672"]:
        response = api("GET", f"health/checks/{check}")
        assert (response.status_code, response.json()["status"]) == (200, "ok"), check
    response = api("GET", "health/checks/protocol-listener/mqtts")
    assert (response.status_code, response.json()["status"]) == (503, "failed")


def test_credentials_are_required(api):
    assert api("GET", "overview", auth=("guest", "wrong")).status_code == 401
    assert api("GET", "overview", auth=lambda request: request).status_code == 401


def test_missing_objects_are_404_with_a_reason(api, name):
    for path in ["queues/%2F", "exchanges/%2F", "vhosts", "users", "queues", "connections"]:
        response = api("GET", f"{path}/{name}")
        assert response.status_code == 404, path
        assert response.json().keys() >= {"error", "reason"}


def test_malformed_requests_are_400_with_a_reason(api, name):
    for path, data in [
        ("queues/%2F", "{not json"),
        ("queues/%2F", '{"durable": true, "arguments": {"x-queue-type": "ring"}}'),
        ("exchanges/%2F", '{"type": "ring"}'),
    ]:
        response = api("PUT", f"{path}/{name}", data=data)
        assert (response.status_code, response.json()["error"]) == (400, "bad_request"), data
        assert response.json()["reason"]
        assert api("GET", f"{path}/{name}").status_code == 404


# Queues


def test_queue_lifecycle(api, channel, put, name):
    name += " a/b"
    body = {"durable": True, "arguments": {"x-queue-type": "classic", "x-max-length": 5}}
    path = put(f"queues/%2F/{quote(name, safe='')}", **body)
    assert api("PUT", path, json=body).status_code == 204
    assert api("PUT", path, json={**body, "arguments": {"x-max-length": 6}}).status_code == 400
    shows(api, path, 1, name=name, vhost="/", type="classic", auto_delete=False, **body)
    channel.queue_declare(name, **body)
    assert [api(verb, path).status_code for verb in ("DELETE", "GET", "DELETE")] == [204, 404, 404]


@pytest.mark.parametrize("kind", ["quorum", "stream"])
def test_replicated_queue_reports_its_leader_and_members(api, queue, kind):
    path, nodes = queue(kind), sorted(node["name"] for node in api("GET", "nodes").json())
    eventually(lambda: sorted(api("GET", path, 1).json().get("online", [])) == nodes, timeout=20)
    found = shows(api, path, 1, type=kind, durable=True, state="running")
    assert sorted(found["members"]) == nodes
    assert found["leader"] in nodes


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_queue_counts_are_reported_by_any_node(api, channel, queue, name, kind):
    path = queue(kind)
    for _ in range(5):
        channel.basic_publish("", name, b"job")
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume(name, lambda *_: None)
    counts = {"messages": 5, "messages_ready": 3, "messages_unacknowledged": 2, "consumers": 1}
    shows(api, path, 1, **counts)
    listed(api, "queues/%2F", lambda item: has(item, name=name, **counts), node=2)


def test_publish_rate_is_reported(api, channel, queue, name):
    path = queue()

    def rate():
        channel.basic_publish("", name, b"job")
        return api("GET", path).json().get("message_stats", {}).get("publish_details", {})

    eventually(lambda: rate().get("rate", 0) > 0, timeout=20)


def test_queue_list_pages_filters_and_columns(api, queue, name):
    for number in range(5):
        queue(suffix=f".{number}")
    query = {"page": 2, "page_size": 2, "name": name, "sort": "name"}
    page = api("GET", "queues/%2F", params=query).json()
    assert has(page, page=2, page_size=2, page_count=3, filtered_count=5, item_count=2)
    assert page["total_count"] >= 5
    assert [item["name"] for item in page["items"]] == [f"{name}.2", f"{name}.3"]
    query = {"page": 1, "name": rf"^{name}\.[04]$", "use_regex": "true", "pagination": "false"}
    assert api("GET", "queues", params=query).json()["filtered_count"] == 2
    everything = api("GET", "queues", params={"columns": "name,durable"}).json()
    assert {"name": f"{name}.0", "durable": True} in everything


def test_quorum_replicas_can_be_removed_and_added(api, channel, queue, name):
    if node_count() < 3:
        pytest.skip("needs three nodes")
    path, replicas = queue("quorum"), f"queues/quorum/%2F/{name}/replicas"
    channel.basic_publish("", name, b"kept")
    found = shows(api, path, state="running")
    everyone = set(found["members"])
    follower = min(everyone - {found["leader"]})
    assert api("DELETE", f"{replicas}/delete", json={"node": follower}).status_code in (202, 204)
    eventually(lambda: set(api("GET", path).json()["members"]) == everyone - {follower}, timeout=20)
    assert api("POST", f"{replicas}/add", json={"node": follower}).status_code in (202, 204)
    eventually(lambda: set(api("GET", path).json()["online"]) == everyone, timeout=20)
    assert bodies(receive(channel, name, 1)) == [b"kept"]


# Messages


def test_publish_reports_routing_and_reaches_amqp(api, channel, queue, name):
    queue("quorum")
    body = {"payload": "AP8=", "payload_encoding": "base64"}
    body["properties"] = {"delivery_mode": 2, "headers": {"shop": "north"}}
    for key, routed in [(name, True), (f"{name}.nowhere", False)]:
        response = api(
            "POST", "exchanges/%2F/amq.default/publish", json={**body, "routing_key": key}
        )
        assert (response.status_code, response.json()) == (200, {"routed": routed})
    [(_, properties, payload)] = receive(channel, name, 1)
    assert (payload, properties.delivery_mode) == (b"\x00\xff", 2)
    assert properties.headers["shop"] == "north"


def test_get_can_peek_or_take(api, channel, queue, name):
    path = queue() + "/get"
    channel.basic_publish("", name, "häst", pika.BasicProperties(message_id="m1"))
    channel.basic_publish("", name, b"\x00\xff")
    [seen] = api("POST", path, json={**TAKE, "count": 1, "ackmode": "ack_requeue_true"}).json()
    assert has(seen, payload="häst", payload_encoding="string", payload_bytes=5, message_count=1)
    assert has(seen, exchange="", routing_key=name, redelivered=False)
    assert seen["properties"]["message_id"] == "m1"
    text, binary = api("POST", path, json=TAKE).json()
    assert has(text, payload="häst", redelivered=True)
    assert has(binary, payload="AP8=", payload_encoding="base64")
    assert api("POST", path, json=TAKE).json() == []


def test_purge_and_conditional_delete(api, channel, queue, name):
    path = queue()
    channel.basic_publish("", name, b"job")
    assert api("DELETE", path, params={"if-empty": "true"}).status_code == 400
    assert api("DELETE", f"{path}/contents").status_code == 204
    assert channel.queue_declare(name, passive=True).method.message_count == 0
    assert api("DELETE", path, params={"if-empty": "true"}).status_code == 204


# Exchanges and bindings


def test_exchange_lifecycle(api, put, name):
    body = {"type": "topic", "durable": True, "auto_delete": False, "internal": True}
    body["arguments"] = {"alternate-exchange": "amq.fanout"}
    path = put(f"exchanges/%2F/{name}", **body)
    assert api("PUT", path, json=body).status_code == 204
    assert api("PUT", path, json={**body, "type": "direct"}).status_code == 400
    shows(api, path, 1, name=name, vhost="/", **body)
    names = {item["name"] for item in api("GET", "exchanges/%2F").json()}
    assert names >= {name, "", "amq.direct", "amq.fanout", "amq.topic", "amq.headers"}
    assert [api(verb, path).status_code for verb in ("DELETE", "GET")] == [204, 404]


@pytest.mark.parametrize(
    ("key", "arguments", "properties_key"),
    [("order.new", {}, "order.new"), ("", {}, "~"), ("a/#", {"note": "x"}, None)],
    ids=["key", "empty-key", "arguments"],
)
def test_binding_is_addressed_by_properties_key(
    api, channel, put, queue, name, key, arguments, properties_key
):
    exchange, target = put(f"exchanges/%2F/{name}", type="direct"), queue()
    path, body = f"bindings/%2F/e/{name}/q/{name}", {"routing_key": key, "arguments": arguments}
    response = api("POST", path, json=body)
    assert response.status_code == 201
    [binding] = api("GET", path).json()
    assert has(binding, source=name, destination=name, destination_type="queue", vhost="/", **body)
    assert properties_key in (None, binding["properties_key"])  # with arguments it is opaque
    for listing in ["bindings/%2F", f"{exchange}/bindings/source", f"{target}/bindings"]:
        assert binding in api("GET", listing).json()
    channel.basic_publish(name, key, b"routed", mandatory=True)
    assert api("GET", f"{path}/{response.headers['Location'].split('/')[-1]}").json() == binding
    assert api("DELETE", f"{path}/{quote(binding['properties_key'], safe='')}").status_code == 204
    assert api("GET", path).json() == []


def test_exchange_to_exchange_binding(api, channel, put, queue, name):
    put(f"exchanges/%2F/{name}.in", type="fanout")
    inner = put(f"exchanges/%2F/{name}", type="fanout")
    queue()
    channel.queue_bind(name, name)
    assert api("POST", f"bindings/%2F/e/{name}.in/e/{name}", json={}).status_code == 201
    [binding] = api("GET", f"{inner}/bindings/destination").json()
    assert has(binding, source=f"{name}.in", destination=name, destination_type="exchange")
    channel.basic_publish(f"{name}.in", "", b"relayed")
    assert bodies(receive(channel, name, 1)) == [b"relayed"]


# Virtual hosts, users and permissions


def test_vhost_is_isolated_has_a_default_queue_type_and_takes_its_queues_along(
    api, connect, put, name
):
    path = put(f"vhosts/{name}", description="Shop", tags="eu,live", default_queue_type="quorum")
    shows(api, path, name=name, description="Shop", tags=["eu", "live"])
    assert api("PUT", f"permissions/{name}/guest", json=EVERYTHING).status_code in (201, 204)
    connect(virtual_host=name).channel().queue_declare(name, durable=True)
    shows(api, f"queues/{name}/{name}", type="quorum")
    assert api("GET", f"queues/%2F/{name}").status_code == 404
    assert api("DELETE", path).status_code == 204
    put(path)
    assert api("GET", f"queues/{name}").json() == []


def test_user_lifecycle(api, connect, put, name):
    path = put(f"users/{name}", password="secret", tags="management,policymaker")
    put(f"permissions/%2F/{name}", **EVERYTHING)
    user = shows(api, path, 1, name=name, tags=["management", "policymaker"])
    assert "secret" not in json.dumps(user)
    assert login(connect, name).is_open
    assert api("PUT", path, json={"password": "changed", "tags": ""}).status_code == 204
    with pytest.raises(AMQPConnectionError):
        login(connect, name)
    assert login(connect, name, "changed").is_open
    assert api("DELETE", path).status_code == 204
    with pytest.raises(AMQPConnectionError):
        login(connect, name, "changed")


def test_user_from_a_salted_password_hash(connect, put, name):
    salt = b"\x01\x02\x03\x04"
    hashed = base64.b64encode(salt + hashlib.sha256(salt + b"secret").digest()).decode()
    algorithm = "rabbit_password_hashing_sha256"
    put(f"users/{name}", password_hash=hashed, hashing_algorithm=algorithm, tags="")
    put(f"permissions/%2F/{name}", **EVERYTHING)
    assert login(connect, name).is_open
    with pytest.raises(AMQPConnectionError):
        login(connect, name, hashed)


def test_permissions_are_enforced_over_amqp(api, connect, put, queue, name):
    queue()
    put(f"users/{name}", password="secret", tags="")
    with pytest.raises(AMQPConnectionError):
        login(connect, name)  # no access to the virtual host yet
    rights = {"configure": rf"^{name}\.own$", "write": r"^amq\.topic$", "read": rf"^{name}\.own$"}
    path = put(f"permissions/%2F/{name}", **rights)
    assert api("GET", path).json() == {"user": name, "vhost": "/", **rights}
    assert api("GET", f"users/{name}/permissions").json() == [api("GET", path).json()]
    connection = login(connect, name)
    for allowed, refused, action in [
        (f"{name}.own", f"{name}.other", lambda on, it: on.queue_declare(it, exclusive=True)),
        ("amq.topic", "amq.direct", lambda on, it: on.basic_publish(it, name, b"")),
        (f"{name}.own", name, lambda on, it: on.basic_get(it)),
    ]:
        channel = connection.channel()
        channel.confirm_delivery()
        action(channel, allowed)
        with pytest.raises(ChannelClosedByBroker) as refusal:
            action(channel, refused)
        assert refusal.value.reply_code == 403


@pytest.mark.parametrize(
    ("tag", "allowed"),
    [
        ("", []),
        ("management", ["overview"]),
        ("policymaker", ["overview", "policy"]),
        ("monitoring", ["overview", "nodes"]),
        ("administrator", ["overview", "nodes", "policy", "users"]),
    ],
    ids=lambda value: "may" if isinstance(value, list) else value or "untagged",
)
def test_user_tags_decide_what_the_api_allows(api, put, created, name, tag, allowed):
    put(f"users/{name}", password="secret", tags=tag)
    put(f"permissions/%2F/{name}", **EVERYTHING)
    created.append(path := f"policies/%2F/{name}")
    auth, policy = (name, "secret"), {"pattern": f"^{name}$", "definition": {"max-length": 1}}
    responses = {what: api("GET", what, auth=auth) for what in ("overview", "nodes", "users")}
    responses["policy"] = api("PUT", path, json=policy, auth=auth)
    for what, response in responses.items():
        assert response.status_code in ((200, 201) if what in allowed else (401,)), what


# Connections, channels and consumers


def test_connection_is_listed_and_closed_from_another_node(api, connect, name):
    connection = connect(client_properties={"connection_name": name})
    found = listed(
        api,
        "connections",
        lambda item: has(item.get("client_properties", {}), connection_name=name),
        node=1,
    )
    assert has(found, user="guest", vhost="/", protocol="AMQP 0-9-1", port=5672)
    path = f"connections/{quote(found['name'], safe='')}"
    assert api("DELETE", path, node=1, headers={"X-Reason": "maintenance"}).status_code == 204
    with pytest.raises(ConnectionClosedByBroker) as closing:
        connection.sleep(10)
    assert closing.value.reply_code == 320
    assert "maintenance" in closing.value.reply_text


def test_consumer_and_its_channel_are_listed(api, channel, queue, name):
    queue()
    channel.basic_publish("", name, b"job")
    channel.basic_qos(prefetch_count=7)
    channel.basic_consume(name, lambda *_: None, consumer_tag=name)
    consumer = listed(api, "consumers/%2F", lambda item: has(item, consumer_tag=name), node=1)
    assert has(consumer, prefetch_count=7, ack_required=True, exclusive=False, active=True)
    assert has(consumer["queue"], name=name, vhost="/")
    consumer = listed(
        api, "consumers", lambda c: has(c, consumer_tag=name) and c["channel_details"]
    )
    expected = {"number": channel.channel_number, "confirm": True, "messages_unacknowledged": 1}
    expected |= {"name": consumer["channel_details"]["name"], "consumer_count": 1, "user": "guest"}
    listed(api, "channels", lambda item: has(item, **expected))


# Definitions


def test_sample_definitions_import_work_and_export_again(api, connect, created):
    sample = json.loads(SAMPLE.read_text())
    created += [f"{kind}/{item['name']}" for kind in ("vhosts", "users") for item in sample[kind]]
    for _ in range(2):  # importing is idempotent
        assert api("POST", "definitions", json=sample).status_code == 204
    exported = api("GET", "definitions").json()
    for kind in (
        "users",
        "permissions",
        "policies",
        "parameters",
        "exchanges",
        "queues",
        "bindings",
    ):
        assert [item for item in sample[kind] if item not in exported[kind]] == [], kind
    channel = login(connect, "checkout", "checkout-example", virtual_host="bookshop").channel()
    channel.basic_publish("orders", "order.placed.paper", b"1001")
    assert bodies(receive(channel, "orders.payment", 1)) == [b"1001"]
    replay = receive(channel, "orders.history", 1, arguments={"x-stream-offset": "first"})
    assert bodies(replay) == [b"1001"]
    shows(api, "queues/bookshop/orders.payment", type="quorum", policy="order-failures")


def test_one_vhost_can_be_copied_to_another(api, put, name):
    for vhost in (name, f"{name}.copy"):
        put(f"vhosts/{vhost}")
        api("PUT", f"permissions/{vhost}/guest", json=EVERYTHING)
    put(f"queues/{name}/jobs", durable=True, arguments={"x-queue-type": "quorum"})
    api("POST", f"bindings/{name}/e/amq.topic/q/jobs", json={"routing_key": "job.*"})
    exported = api("GET", f"definitions/{name}").json()
    assert [item["name"] for item in exported["queues"]] == ["jobs"]
    assert api("POST", f"definitions/{name}.copy", json=exported).status_code == 204
    shows(api, f"queues/{name}.copy/jobs", type="quorum")
    [binding] = api("GET", f"bindings/{name}.copy/e/amq.topic/q/jobs").json()
    assert binding["routing_key"] == "job.*"
