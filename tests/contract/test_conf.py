"""Settings that are read from a rabbitmq.conf. These run on single nodes of their own."""

import contextlib
import json
import socket
import ssl

import pytest
from pika.exceptions import ChannelClosedByBroker
from pika.spec import Connection

from chaos.client import Login
from chaos.clusters.base import ClusterError
from tests.broker.transport.conftest import Authority
from tests.contract.conftest import ON_RABBITMQ
from tests.contract.own_nodes import add_vhost, configured, hangs_up, session, wire_to
from tests.contract.support import eventually, receive
from tests.contract.wire import (
    GREETING,
    declare,
    drain,
    proxy_v1,
    proxy_v2,
    publish,
    ready,
    refused,
)

pytestmark = pytest.mark.skipif(ON_RABBITMQ, reason="these start Leveret nodes of their own")

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
TUNED = """
# A comment, then a blank line.

heartbeat = 17  # A comment after a value.
   frame_max=65536
channel_max   =   33
# channel_max = 44
cluster_name = 'east # 1'
max_message_size = 20000
consumer_timeout = 2000
default_queue_type = quorum

default_user = ann
default_pass = $(FIRST_PASSWORD)
default_vhost = shop-$(STAGE)

default_limits.vhosts.1.pattern = ^small-
default_limits.vhosts.1.max_queues = 1
default_policies.operator.capped.vhost_pattern = ^capped-
default_policies.operator.capped.max_length = 2
"""
ANN = Login("ann", "from-the-environment")


def user(name):
    return {"name": name, "password": "secret", "tags": ["administrator"]}


def permission(name, vhost):
    return {"user": name, "vhost": vhost, **EVERYTHING}


def queue(name, vhost):
    return {"name": name, "vhost": vhost, "durable": True, "auto_delete": False, "arguments": {}}


@pytest.fixture(scope="module")
def tuned():
    with configured(TUNED, ANN, FIRST_PASSWORD=ANN[1], STAGE="test") as node:
        yield node


@pytest.fixture
def shop(tuned):
    with session(tuned, *ANN, "shop-test") as channel:
        yield channel


@pytest.fixture(scope="module")
def from_file(tmp_path_factory):
    binding = {"source": "amq.direct", "destination": "orders", "destination_type": "queue"}
    definitions = {
        "vhosts": [{"name": "shop"}],
        "users": [user("bob")],
        "permissions": [permission("bob", "shop")],
        "queues": [queue("orders", "shop")],
        "bindings": [{"vhost": "shop", "routing_key": "new", "arguments": {}, **binding}],
    }
    path = tmp_path_factory.mktemp("file") / "definitions.json"
    path.write_text(json.dumps(definitions))
    with configured(f"load_definitions = {path}\n", Login("bob", "secret")) as node:
        yield node


@pytest.fixture(scope="module")
def from_directory(tmp_path_factory):
    """Also behind a proxy, whose header lets a client come from afar."""
    directory, names = tmp_path_factory.mktemp("directory"), ["guest", "local"]
    for file, definitions in {
        "20-queues.json": {"queues": [queue("orders", "/")]},
        "10-access.json": {
            "vhosts": [{"name": "/"}],
            "users": [user(name) for name in names],
            "permissions": [permission(name, "/") for name in names],
        },
    }.items():
        (directory / file).write_text(json.dumps(definitions))
    conf = f"""
definitions.import_backend = local_filesystem
definitions.local.path = {directory}
proxy_protocol = true
loopback_users.guest = false
loopback_users.local = true
"""
    with configured(conf, Login("guest", "secret")) as node:
        yield node


@pytest.fixture(scope="module")
def proxied():
    with configured("proxy_protocol = true\nloopback_users = none\n", LEVERET_WORKERS="3") as node:
        yield node


def own_vhost(node, name):
    return session(node, *ANN, add_vhost(node, name))


def test_heartbeat_frame_max_and_channel_max_are_offered(tuned):
    with wire_to(tuned, ":".join(ANN)) as wire:
        wire.login()
        tune = wire.expect(Connection.Tune)
    assert (tune.heartbeat, tune.frame_max, tune.channel_max) == (17, 65536, 33)


def test_single_quotes_keep_a_hash_in_a_value(tuned):
    assert tuned.api("GET", "cluster-name")["name"] == "east # 1"


def test_default_user_and_vhost_replace_guest_and_may_come_from_the_environment(tuned):
    assert [(u["name"], u["tags"]) for u in tuned.api("GET", "users")] == [
        ("ann", ["administrator"])
    ]
    assert "/" not in [vhost["name"] for vhost in tuned.api("GET", "vhosts")]
    with session(tuned, *ANN, "shop-test") as channel:
        assert channel.is_open
    with wire_to(tuned) as wire:
        wire.login()
        assert wire.expect(Connection.Close).reply_code == 403


def test_max_message_size_is_the_largest_body(shop, name):
    publish(shop, declare(shop, name), bytes(20000))
    with refused(406):
        publish(shop, name, bytes(20001))


def test_default_queue_type_applies_to_queues_that_name_none(tuned, shop, name):
    shop.queue_declare(name, durable=True)
    declare(shop, f"{name}.classic")
    types = [tuned.api("GET", f"queues/shop-test/{q}")["type"] for q in (name, f"{name}.classic")]
    assert types == ["quorum", "classic"]


def test_consumer_timeout_takes_back_an_unacknowledged_delivery(tuned, shop, name):
    publish(shop, declare(shop, name, "quorum"), b"x")
    with session(tuned, *ANN, "shop-test") as slow:
        next(slow.consume(name))
        assert ready(shop, name) == 0

        def taken_back():
            with contextlib.suppress(ChannelClosedByBroker):
                slow.connection.sleep(0.2)
            return ready(shop, name)

        eventually(taken_back, timeout=30)
    assert receive(shop, name, 1)[0][0].redelivered


def test_default_limits_go_to_new_vhosts_that_match(tuned, name):
    with own_vhost(tuned, f"small-{name}") as channel:
        [limits] = tuned.api("GET", f"vhost-limits/small-{name}")
        assert limits["value"] == {"max-queues": 1}
        declare(channel, "first")
        with refused(406):
            declare(channel, "second")
    assert tuned.api("GET", f"vhost-limits/{add_vhost(tuned, name)}") == []


def test_default_operator_policy_goes_to_new_vhosts_that_match(tuned, name):
    with own_vhost(tuned, f"capped-{name}") as channel:
        [policy] = tuned.api("GET", f"operator-policies/capped-{name}")
        assert (policy["name"], policy["definition"]) == ("capped", {"max-length": 2})
        publish(channel, declare(channel, name), *[b"%d" % n for n in range(5)])
        assert drain(channel, name) == [b"3", b"4"]
    assert tuned.api("GET", "operator-policies/shop-test") == []


def test_definitions_file_is_loaded_at_the_start(from_file):
    with session(from_file, "bob", "secret", "shop") as channel:
        publish(channel, "new", b"x", exchange="amq.direct")
        assert drain(channel, "orders") == [b"x"]


def test_node_that_loads_definitions_creates_no_guest(from_file):
    assert [found["name"] for found in from_file.api("GET", "users")] == ["bob"]


def test_definitions_directory_is_loaded_in_the_order_of_its_names(from_directory):
    assert from_directory.api("GET", "queues/%2F/orders")["durable"]
    assert from_directory.api("GET", "permissions/%2F/local")["read"] == ".*"


def test_guest_may_come_from_afar_when_it_is_no_loopback_user(from_directory):
    with wire_to(from_directory, "guest:secret") as wire:
        wire.send(proxy_v1("198.51.100.7", 40001))
        wire.open()


def test_loopback_user_is_refused_when_the_proxy_says_it_comes_from_afar(from_directory):
    with wire_to(from_directory, "local:secret") as wire:
        wire.send(proxy_v1("127.0.0.9", 40002, "127.0.0.1"))
        wire.open()
    with wire_to(from_directory, "local:secret") as wire:
        wire.send(proxy_v1("198.51.100.7", 40003))
        wire.login()
        assert wire.expect(Connection.Close).reply_code == 403


def test_misspelt_key_stops_the_start():
    with pytest.raises(ClusterError, match="line 1: 'hartbeat'"), configured("hartbeat = 10\n"):
        pass


@pytest.mark.parametrize("header", [proxy_v1, proxy_v2])
def test_connection_has_the_addresses_of_its_proxy_header_on_every_worker(proxied, header):
    def listed():
        return [(each["name"], each["peer_port"]) for each in proxied.api("GET", "connections")]

    for port in range(40001, 40004):
        with wire_to(proxied) as wire:
            wire.send(header("198.51.100.7", port))
            wire.open()
            assert (f"198.51.100.7:{port} -> 192.0.2.1:5672", port) in listed()


def test_connection_without_a_proxy_header_is_dropped(proxied):
    with wire_to(proxied) as wire:
        wire.send(GREETING, bytes(16))
        assert hangs_up(wire)


def test_proxy_header_is_not_believed_unless_configured(tuned):
    with wire_to(tuned) as wire:
        wire.send(proxy_v1("198.51.100.7", 40003), GREETING)
        assert hangs_up(wire)


def test_tls_follows_the_proxy_header_and_https_has_a_certificate_and_rules_of_its_own(tmp_path):
    (tmp_path / "web").mkdir()
    amqp, web = Authority(tmp_path), Authority(tmp_path / "web")
    conf = "proxy_protocol = true\nlisteners.ssl.1 = 5671\nmanagement.tcp.port = 15672\n"
    for section, authority in {"ssl_options": amqp, "management.ssl": web}.items():
        authority.issue_server("broker.example")
        files = {
            "cert": authority.cert_file,
            "key": authority.key_file,
            "cacert": authority.ca_file,
        }
        conf += "".join(f"{section}.{kind}file = {path}\n" for kind, path in files.items())

    def first_answer(port, context, header, request):
        with socket.create_connection((node.host, port), timeout=10) as plain:
            plain.sendall(header)
            with (
                contextlib.suppress(ssl.SSLError, ConnectionError),
                context.wrap_socket(plain, server_hostname="broker.example") as secure,
            ):
                secure.sendall(request)
                return secure.recv(12)
        return b""

    with configured(f"{conf}management.ssl.verify = verify_peer\n") as node:
        assert first_answer(5671, amqp.client(), proxy_v2("198.51.100.7", 1), GREETING)[0] == 1
        get = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
        assert first_answer(15671, web.client("ann"), b"", get) == b"HTTP/1.1 200"
        assert first_answer(15671, web.client(), b"", get) == b""
