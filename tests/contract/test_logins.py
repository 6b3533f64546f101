"""Logins that something else vouches for: JWTs, an HTTP backend, and a proxy's header.

These run on single nodes of their own, against servers that the tests start.
"""

import time

import jwt
import pika
import pytest

from tests.broker.auth.servers import Backend, Issuer, claims, rsa_key
from tests.broker.http.support import EVERYTHING
from tests.contract.conftest import ON_RABBITMQ
from tests.contract.own_nodes import add_vhost, answer, configured, hangs_up, http, session, wire_to
from tests.contract.support import eventually
from tests.contract.wire import (
    GREETING,
    confirming,
    declare,
    drain,
    proxy_v1,
    proxy_v2,
    publish,
    refused,
)

pytestmark = pytest.mark.skipif(ON_RABBITMQ, reason="these start Leveret nodes of their own")


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    with Issuer(tmp_path_factory.mktemp("issuer")) as running:
        yield running


@pytest.fixture(scope="module")
def backend():
    with Backend() as running:
        yield running


@pytest.fixture(scope="module")
def node(issuer, backend):
    conf = f"""
auth_backends.1 = internal
auth_backends.2 = rabbit_auth_backend_oauth2
auth_backends.3 = http
auth_oauth2.resource_server_id = broker
auth_oauth2.issuer = {issuer.url}
auth_oauth2.https.cacertfile = {issuer.ca_file}
auth_oauth2.additional_scopes_key = roles
auth_oauth2.preferred_username_claims.1 = user_name
auth_oauth2.preferred_username_claims.2 = email
auth_oauth2.preferred_username_claims.3 = sub
auth_http.http_method = post
{backend.conf}"""
    with configured(conf) as started:
        yield started
        assert "Traceback" not in (log := started.log()), log


@pytest.fixture(scope="module")
def proxied():
    with configured("proxy_protocol = true\nloopback_users = none\n") as started:
        yield started


def may_declare(connection, queue):
    try:
        return bool(declare(connection.channel(), queue))
    except pika.exceptions.ChannelClosedByBroker as error:
        assert error.reply_code == 403
        return False


def listed(node, **expected):
    """Wait for a connection with these fields, and return it."""
    return eventually(
        lambda: [c for c in node.api("GET", "connections") if expected.items() <= c.items()]
    )[0]


# Tokens


def test_token_logs_in_as_its_subject_whatever_the_user_name(node, issuer, name):
    with session(node, "ignored", issuer.token(sub=name)) as channel:
        publish(channel, declare(channel, name), b"x", user_id=name)
        assert drain(channel, name) == [b"x"]
        listed(node, user=name)
    assert name not in [user["name"] for user in node.api("GET", "users")]


def test_each_scope_grants_one_permission(node, issuer, name):
    with session(node, "", issuer.token(f"broker.configure:%2F/{name}")) as channel:
        declare(channel, name)
        with refused(403):
            channel.basic_get(name)
    with session(node, "", issuer.token("broker.write:%2F/*")) as channel:
        publish(channel, name, b"x")
        assert not may_declare(channel.connection, f"{name}.2")
    with session(node, "", issuer.token(f"broker.read:%2F/{name}")) as channel:
        assert drain(channel, name) == [b"x"]
        with refused(403):
            publish(channel, name, b"y")


def test_scope_patterns_are_whole_name_wildcards_and_not_regular_expressions(node, issuer, name):
    with session(node, "", issuer.token(f"broker.configure:*/{name}.*.in")) as channel:
        tried = [f"{name}.a.in", f"{name}.a.b.in", f"{name}-a.in", f"{name}.a.in2", f"x{name}.a.in"]
        assert [queue for queue in tried if may_declare(channel.connection, queue)] == tried[:2]


def test_token_opens_only_the_vhosts_of_its_own_servers_scopes(node, issuer, name):
    token = issuer.token(f"broker.read:{add_vhost(node, name)}/*", "another.read:*/*")
    assert (answer(node, "", token, name), answer(node, "", token, "/")) == (200, 530)


def test_third_part_of_a_scope_limits_topic_routing_keys(node, issuer):
    with session(node, "", issuer.token("broker.write:*/amq.topic/eu.*")) as channel:
        publish(channel, "eu.fr", b"x", exchange="amq.topic")
        with refused(403):
            publish(channel, "us.ny", b"x", exchange="amq.topic")


def test_token_must_be_meant_for_this_broker(node, issuer):
    audiences = ["broker", ["mail", "broker"], ["mail"], "brokers", None]
    assert [answer(node, "", issuer.token(aud=a)) for a in audiences] == [200, 200, 403, 403, 403]


def test_expired_forged_and_unsigned_tokens_are_refused(node, issuer):
    assert answer(node, "", issuer.token()) == 200
    header, _, signature = issuer.token().split(".")
    for why, token in {
        "expired": issuer.token(life_s=-120),
        "wrong key": issuer.token(key=rsa_key()),
        "unknown key": issuer.token(kid="unknown", key=rsa_key()),
        "unsigned": jwt.encode(claims(), None, "none", {"kid": issuer.first}),
        "altered": f"{header}.{issuer.token(sub='other').split('.')[1]}.{signature}",
        "not a token": "a.b.c",
    }.items():
        assert answer(node, why, token) == 403, why


def test_key_that_the_issuer_adds_is_fetched(node, issuer):
    assert answer(node, "", issuer.token()) == 200
    rotated = issuer.token(kid=issuer.add_key())
    eventually(lambda: answer(node, "", rotated) == 200)
    assert answer(node, "", issuer.token()) == 200


def test_open_connection_loses_its_rights_when_the_token_expires(node, issuer, name):
    expiry = int(time.time()) + 6
    with session(node, "", issuer.token(exp=expiry)) as channel:
        declare(channel, name)
        closed = pika.exceptions.ChannelClosedByBroker, pika.exceptions.ConnectionClosedByBroker
        with pytest.raises(closed):
            channel.connection.sleep(expiry + 1.5 - time.time())
            declare(channel, f"{name}.late")


def test_update_secret_extends_a_connection_beyond_its_first_token(node, issuer, name):
    expiry = int(time.time()) + 6
    with session(node, "", issuer.token(exp=expiry)) as channel:
        channel.connection.update_secret(issuer.token(), "renewed")
        channel.connection.sleep(expiry + 1.5 - time.time())
        declare(channel, name)


def test_update_secret_replaces_the_permissions(node, issuer, name):
    with session(node, "", issuer.token(f"broker.configure:*/{name}.old")) as channel:
        connection = channel.connection
        assert may_declare(connection, f"{name}.old")
        connection.update_secret(issuer.token(f"broker.configure:*/{name}.new"), "changed")
        assert may_declare(connection, f"{name}.new")
        assert not may_declare(connection, f"{name}.old")


def test_update_secret_with_a_bad_token_closes_the_connection(node, issuer):
    with session(node, "", issuer.token()) as channel, refused(530):
        channel.connection.update_secret(issuer.token(key=rsa_key()), "forged")


def test_bearer_token_has_the_tags_of_its_scopes_on_the_http_api(node, issuer, name):
    monitor = issuer.token("broker.tag:monitoring", sub=name)
    me = http(node, "GET", "whoami", monitor).json()
    assert (me["name"], me["tags"]) == (name, ["monitoring"])
    assert http(node, "GET", "nodes", monitor).status_code == 200
    assert http(node, "GET", "users", monitor).status_code == 401
    assert http(node, "GET", "users", issuer.token("broker.tag:administrator")).status_code == 200
    for token in [issuer.token(), issuer.token("broker.tag:administrator", life_s=-120)]:
        assert http(node, "GET", "overview", token).status_code == 401


def test_additional_scopes_key_adds_to_the_scope_claim(node, issuer, name):
    roles = [f"broker.configure:*/{name}.b"]
    token = issuer.token(
        f"broker.configure:*/{name}.a", roles=roles, other=["broker.configure:*/*"]
    )
    with session(node, "", token) as channel:
        allowed = [may_declare(channel.connection, f"{name}.{letter}") for letter in "abc"]
        assert allowed == [True, True, False]


def test_first_preferred_claim_that_is_present_names_the_user(node, issuer):
    def whoami(**changes):
        token = issuer.token("broker.tag:management", **changes)
        return http(node, "GET", "whoami", token).json()["name"]

    assert whoami(user_name="ann", email="a@example.org", sub="1") == "ann"
    assert whoami(email="a@example.org", sub="1") == "a@example.org"
    assert whoami(sub="1", client_id="app") == "1"


# The HTTP backend


def test_backend_decides_who_logs_in_and_with_which_tags(node, backend, name):
    password = "p&ss=w rd+%"
    backend.admit(name, password, "allow monitoring policymaker")
    assert (answer(node, name, password), answer(node, name, "wrong")) == (200, 403)
    assert backend.asked("user", name)[0]["method"] == "POST"
    me = http(node, "GET", "whoami", auth=(name, password)).json()
    assert (me["name"], sorted(me["tags"])) == (name, ["monitoring", "policymaker"])


def test_backend_decides_which_vhosts_open(node, backend, name):
    backend.admit(name, "secret", vhost=lambda asked: asked["vhost"] == name)
    assert answer(node, name, "secret", add_vhost(node, name)) == 200
    assert answer(node, name, "secret", "/") == 530
    assert "127." in backend.asked("vhost", name)[0]["ip"]


def test_backend_is_asked_about_each_resource_and_permission(node, backend, name):
    backend.admit(name, "secret", resource=lambda asked: asked["permission"] != "read")
    with session(node, name, "secret") as channel:
        publish(channel, declare(channel, name), b"x")
        with refused(403):
            channel.basic_get(name)
    fields = ["vhost", "resource", "name", "permission"]
    assert {tuple(asked[f] for f in fields) for asked in backend.asked("resource", name)} == {
        ("/", "queue", name, "configure"),
        ("/", "exchange", "amq.default", "write"),
        ("/", "queue", name, "read"),
    }


def test_backend_is_asked_about_topic_routing_keys(node, backend, name):
    backend.admit(name, "secret", topic=lambda asked: asked["routing_key"].startswith("eu."))
    with session(node, name, "secret") as channel:
        publish(channel, "us.ny", b"not a topic exchange", exchange="amq.direct")
        publish(channel, "eu.fr", b"x", exchange="amq.topic")
        with refused(403):
            publish(channel, "us.ny", b"x", exchange="amq.topic")
        channel = confirming(channel.connection)
        with refused(403):
            channel.queue_bind(declare(channel, name), "amq.topic", "#")
    fields = ["resource", "name", "permission", "routing_key"]
    assert {tuple(asked[f] for f in fields) for asked in backend.asked("topic", name)} == {
        ("topic", "amq.topic", "write", "eu.fr"),
        ("topic", "amq.topic", "write", "us.ny"),
        ("topic", "amq.topic", "read", "#"),
    }


def test_backend_is_asked_only_when_the_internal_login_fails(node, backend, name):
    node.api("PUT", f"users/{name}", {"password": "internal", "tags": ""})
    node.api("PUT", f"permissions/%2F/{name}", EVERYTHING | {"configure": "^$"})
    backend.admit(name, "external")
    with session(node, name, "internal") as channel:
        assert not may_declare(channel.connection, name)
    assert backend.asked("user", name) == backend.asked("resource", name) == []
    with session(node, name, "external") as channel:
        assert may_declare(channel.connection, name)


# The PROXY protocol


@pytest.mark.parametrize(("header", "port"), [(proxy_v1, 40001), (proxy_v2, 40002)])
def test_connection_has_the_addresses_of_its_proxy_header(proxied, header, port):
    with wire_to(proxied) as wire:
        wire.send(header("198.51.100.7", port))
        wire.open()
        connection = listed(proxied, peer_host="198.51.100.7", peer_port=port)
        assert connection["name"] == f"198.51.100.7:{port} -> 192.0.2.1:5672"


def test_connection_without_a_proxy_header_is_dropped(proxied):
    with wire_to(proxied) as wire:
        wire.send(GREETING, bytes(16))
        assert hangs_up(wire)


def test_proxy_header_is_not_believed_unless_configured(node):
    with wire_to(node) as wire:
        wire.send(proxy_v1("198.51.100.7", 40003), GREETING)
        assert hangs_up(wire)
