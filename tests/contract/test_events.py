"""The event exchange and the trace exchange. RabbitMQ needs its plugin for the former."""

import time

import pika
import pytest

from tests.contract.sites import Site, listen
from tests.contract.support import receive
from tests.contract.wire import declare, exists, fetch, publish, pump, subscribe


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        yield site


@pytest.fixture
def near(site):
    yield site
    site.tidy()


@pytest.fixture
def here(near):
    return near.channel()


class Events:
    """What amq.rabbitmq.event publishes under `keys` from now on."""

    def __init__(self, channel, *keys):
        self.connection = channel.connection
        queue = channel.queue_declare("", exclusive=True).method.queue
        for key in keys:
            channel.queue_bind(queue, "amq.rabbitmq.event", key)
        self.got = subscribe(channel, queue, auto_ack=True)

    def seen(self, key, **headers):
        return [
            (properties, body)
            for method, properties, body in self.got
            if method.routing_key == key and headers.items() <= properties.headers.items()
        ]

    def wait(self, key, **headers):
        """Wait for an event with this routing key and these headers; returns all its headers."""
        return pump(self.connection, lambda: self.seen(key, **headers))[0][0].headers


def test_queue_events_of_every_node_and_vhost_reach_the_default_vhost(channel, near, name):
    events = Events(channel, "queue.*")
    remote = near.channel(node=2)
    declare(remote, name)
    created = events.wait("queue.created", name=name, vhost=near.vhost)
    expected = {"durable": True, "auto_delete": False, "user_who_performed_action": "guest"}
    assert created.items() >= expected.items()
    assert abs(created["timestamp_in_ms"] / 1000 - time.time()) < 60
    remote.queue_delete(name)
    events.wait("queue.deleted", name=name, vhost=near.vhost)
    [(properties, body)] = events.seen("queue.created", name=name)
    assert body == b"" and properties.timestamp == created["timestamp_in_ms"] // 1000
    assert not exists(remote.connection, exchange="amq.rabbitmq.event")


def test_exchange_and_binding_events(channel, near, here, name):
    events = Events(channel, "exchange.*", "binding.*")
    listen(here, name, "k", queue=f"{name}.q")
    events.wait("exchange.created", name=name, vhost=near.vhost, type="topic", durable=True)
    binding = {"source_name": name, "destination_name": f"{name}.q", "routing_key": "k"}
    events.wait("binding.created", **binding, destination_kind="queue", vhost=near.vhost)
    here.queue_unbind(f"{name}.q", name, "k")
    events.wait("binding.deleted", **binding)
    here.exchange_delete(name)
    events.wait("exchange.deleted", name=name, vhost=near.vhost)


def test_connection_and_channel_events(channel, near, name):
    login = near.user(name, "secret")
    events = Events(channel, "connection.*", "channel.*")
    with pika.BlockingConnection(pika.URLParameters(near.uri(1, login))) as connection:
        created = events.wait("connection.created", user=name, vhost=near.vhost)
        assert f":{created['peer_port']} -> " in created["name"] and created["port"] == 5672
        connection.channel(5)
        events.wait("channel.created", user=name, vhost=near.vhost, number=5)
    events.wait("connection.closed", name=created["name"])


def test_consumer_events(channel, near, here, name):
    events = Events(channel, "consumer.*")
    here.basic_qos(prefetch_count=9)
    subscribe(here, declare(here, name), consumer_tag=f"{name}.tag")
    consumer = {"consumer_tag": f"{name}.tag", "queue": name, "vhost": near.vhost}
    events.wait("consumer.created", **consumer, ack_required=True, prefetch_count=9)
    here.basic_cancel(f"{name}.tag")
    events.wait("consumer.deleted", **consumer)


def test_user_and_permission_events_hold_no_password(channel, near, name):
    events = Events(channel, "user.#", "permission.*")
    near.user(name, "unspoken", read="^r")
    events.wait("user.created", name=name, user_who_performed_action="guest")
    events.wait("permission.created", user=name, vhost=near.vhost, read="^r", write=".*")
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        pika.BlockingConnection(pika.URLParameters(near.uri(1, f"{name}:unspoken-too")))
    events.wait("user.authentication.failure", name=name)
    near.api("DELETE", f"users/{name}")
    events.wait("user.deleted", name=name)
    assert "unspoken" not in str([properties.headers for _, properties, _ in events.got])


def test_policy_events(channel, near, name):
    events = Events(channel, "policy.*")
    policy = {"pattern": f"^{name}", "priority": 3, "definition": {"max-length": 1}}
    path = near.put(f"policies/{near.vhost}/{name}", policy)
    events.wait("policy.set", name=name, vhost=near.vhost, pattern=f"^{name}", priority=3)
    near.api("DELETE", path)
    events.wait("policy.cleared", name=name, vhost=near.vhost)


def test_publishes_and_deliveries_are_traced(near, here, name):
    here.queue_bind(declare(here, f"{name}.traces"), "amq.rabbitmq.trace", "#")
    declare(here, name)
    near.api("PUT", f"vhosts/{near.vhost}", {"tracing": True}).raise_for_status()
    assert near.api("GET", f"vhosts/{near.vhost}").json()["tracing"] is True
    publish(channel := near.channel(), name, b"x", headers={"own": 1}, app_id="a")
    fetch(channel, name)
    traces = receive(here, f"{name}.traces", 2)
    near.api("PUT", f"vhosts/{near.vhost}", {"tracing": False}).raise_for_status()

    assert [(m.routing_key, body) for m, _, body in traces] == [
        ("publish.", b"x"),
        (f"deliver.{name}", b"x"),
    ]
    published, delivered = (properties.headers for _, properties, _ in traces)
    common = {"exchange_name": "", "routing_keys": [name], "vhost": near.vhost, "user": "guest"}
    assert published.items() >= (common | {"routed_queues": [name]}).items()
    assert delivered.items() >= (common | {"redelivered": 0}).items()
    for headers in (published, delivered):
        assert headers["properties"].items() >= {"headers": {"own": 1}, "app_id": "a"}.items()
        assert headers["channel"] == channel.channel_number and " -> " in headers["connection"]
