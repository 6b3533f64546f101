"""A login that is expired, revoked or under-privileged is refused alike in every protocol."""

from typing import NamedTuple

import pytest
import trio

from broker.auth.oauth2.provider import KEYS_LIFE_S
from broker.core.login_timer import RECHECK_S
from broker.formats.stream_entries import entry_of
from broker.protocols.mqtt.codes import Reason
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, ResponseCode
from chaos.client import Login
from chaos.sim.story import story
from tests.broker.core import front_ends
from tests.broker.core.front_ends import (
    Amqp091,
    Amqp10,
    Http,
    Refused,
    Stomp,
    StreamProtocol,
)
from tests.broker.http.support import start

TAG, CONFIGURE = "broker.tag:management", "broker.configure:*/*"
WRITE, READ = "broker.write:*/*/*", "broker.read:*/*/*"
ALL = TAG, CONFIGURE, WRITE, READ
BIND_OWN_QUEUE = "broker.write:*/mqtt-subscription-*"


class Mqtt(front_ends.Mqtt):
    """Takes a refusal from the code of an answer, and reads by subscribing alone."""

    async def publish(self, topic):
        async with self.connect() as client:
            [code] = (await client.publish(topic, b"m")).codes
        if code:
            raise Refused(code)

    async def read(self, topic):
        async with self.connect() as client:
            [code] = await client.subscribe((topic, 1))
        if code != 1:
            raise Refused(code)


class Codes(NamedTuple):
    """How a protocol says each refusal."""

    login: object
    vhost: object
    right: object
    expiry: object = None  # These two end an open connection, which HTTP does not have.
    withdrawal: object = None


UNAUTHORIZED = "amqp:unauthorized-access"
CODES = {
    Amqp091: Codes(403, 530, 403, 403, 320),
    Amqp10: Codes("sasl", "amqp:not-allowed", UNAUTHORIZED, UNAUTHORIZED, "amqp:connection:forced"),
    StreamProtocol: Codes(
        ResponseCode.AUTHENTICATION_FAILURE,
        ResponseCode.VHOST_ACCESS_FAILURE,
        ResponseCode.ACCESS_REFUSED,
        ResponseCode.ACCESS_REFUSED,
        0,
    ),
    Stomp: Codes(
        "Bad CONNECT", "Bad CONNECT", "access_refused", "access_refused", "connection_forced"
    ),
    Mqtt: Codes(
        Reason.BAD_USER_NAME_OR_PASSWORD,
        Reason.NOT_AUTHORIZED,
        Reason.NOT_AUTHORIZED,
        Reason.MAXIMUM_CONNECT_TIME,
        Reason.ADMINISTRATIVE_ACTION,
    ),
    Http: Codes(401, 401, 401),
}
WITH_CONNECTIONS = [each for each in CODES if each is not Http]


async def renew_by_update_secret(client, token):
    await client.call(client.channel.connection.update_secret, token, "renewal")


async def renew_by_management_node(client, token):
    status, _ = await client.manage("PUT", "/auth/tokens", token.encode())
    if status != 204:
        raise Refused(status)


async def renew_by_sasl(client, token):
    response = entry_of(f"\0\0{token}".encode())
    await client.request(CommandKey.SASL_AUTHENTICATE, wire.text("PLAIN"), response)


# STOMP has no way to renew a login. That of MQTT 5 needs enhanced authentication, which is refused.
RENEWALS = {
    Amqp091: renew_by_update_secret,
    Amqp10: renew_by_management_node,
    StreamProtocol: renew_by_sasl,
}


def for_each(kinds):
    return pytest.mark.parametrize("front_end", kinds, ids=lambda each: each.__name__)


async def start_node(cluster, issuer, backend):
    """It has the stream `s`, with one message."""
    settings = {"auth_backends": ("internal", "oauth2", "http"), "protocols": ("mqtt", "stomp")}
    [api] = await start(cluster, **settings, **issuer.settings, **backend.settings)
    await cluster.nodes[0].declare("s", "stream")
    await api.ok("POST", "bindings/%2F/e/amq.topic/q/s", {"routing_key": "s"})
    await cluster.nodes[0].publish("s", b"first")
    return api


async def code_of(attempt):
    try:
        await attempt
    except Refused as refusal:
        return refusal.code
    return None


@for_each(CODES)
@story()
async def test_each_kind_of_bad_login_is_refused(cluster, issuer, backend, front_end):
    api, codes = await start_node(cluster, issuer, backend), CODES[front_end]

    def token(*scopes, **changes):
        return Login("ignored", issuer.token(*scopes, **changes))

    def admitted(name, **rules):
        backend.admit(name, "secret", "allow management", **rules)
        return Login(name, "secret")

    def all_but(right):
        return lambda asked: asked["permission"] != right

    spare_key = issuer.add_key()
    revoked = {
        "a withdrawn key": token(*ALL, kid=spare_key),
        "a user whom the backend dropped": admitted("dropped"),
        "a deleted user": Login(*await api.add_user("deleted", "management")),
    }
    for login in revoked.values():
        await front_end(cluster, login).publish("s")
    del issuer.keys[spare_key], backend.users["dropped"]
    await api.ok("DELETE", "users/deleted")
    await trio.sleep(KEYS_LIFE_S + 1)

    table = {  # A login, and what publishing and reading give.
        "a good token": (token(*ALL), None, None),
        "a token of 12 KB": (token(*ALL, groups=["g" * 36] * 230), None, None),
        "a good password": (admitted("good"), None, None),
        "an expired token": (token(*ALL, life_s=-1), codes.login, codes.login),
        **{case: (login, codes.login, codes.login) for case, login in revoked.items()},
        "another vhost's token": (token(TAG, "broker.read:other/*"), codes.vhost, codes.vhost),
        "a denied vhost": (admitted("out", vhost=lambda _: False), codes.vhost, codes.vhost),
        "a token to read": (token(TAG, CONFIGURE, READ, BIND_OWN_QUEUE), codes.right, None),
        "a token to write": (token(TAG, CONFIGURE, WRITE), None, codes.right),
        "denied reading": (admitted("writer", resource=all_but("read")), None, codes.right),
        "denied everything": (admitted("idle", resource=lambda _: False), codes.right, codes.right),
    }
    for case, (login, *expected) in table.items():
        client = front_end(cluster, login)
        assert [await code_of(client.publish("s")), await code_of(client.read("s"))] == expected, (
            case
        )
    allowed = sum(publishing is None for _, publishing, _ in table.values())
    assert (await api.get("queues/%2F/s"))["messages"] == 1 + len(revoked) + allowed


async def stay(front_end, seconds, act=None):
    """Keep a connection open that long, after `act` has had it."""
    async with front_end.connect() as client:
        if act:
            await act(client)
        await client.pause(seconds)


@for_each(WITH_CONNECTIONS)
@story()
async def test_an_open_connection_ends_with_its_login(cluster, issuer, backend, front_end):
    api, codes = await start_node(cluster, issuer, backend), CODES[front_end]
    began_s = trio.current_time()
    expiring = front_end(cluster, Login("", issuer.token(life_s=20)))
    assert await code_of(stay(expiring, 100)) == codes.expiry
    assert 19 <= trio.current_time() - began_s < 21

    async def drop_user(client):
        await client.pause(RECHECK_S / 2)
        backend.users.clear()

    backend.admit("ann", "secret")
    dropped = front_end(cluster, Login("ann", "secret"))
    assert await code_of(stay(dropped, RECHECK_S / 2 + 1, drop_user)) == codes.withdrawal
    assert cluster.timeline.find("has lost access to vhost")
    await trio.sleep(5)
    assert await api.get("connections") == []


@for_each(RENEWALS)
@story()
async def test_only_a_good_token_of_the_same_user_renews_a_login(
    cluster, issuer, backend, front_end
):
    api = await start_node(cluster, issuer, backend)

    async def lifetime_s(**renewal):
        """Of a connection whose first token has 10 s."""
        began_s, token = trio.current_time(), issuer.token(**renewal)

        async def renew(client):
            await code_of(RENEWALS[front_end](client, token))

        first = front_end(cluster, Login("", issuer.token(life_s=10)))
        assert await code_of(stay(first, 100, renew)) is not None
        return round((trio.current_time() - began_s) / 10) * 10

    assert await lifetime_s(life_s=30) == 30
    for bad in [{"sub": "another"}, {"life_s": -1}, {"aud": "x"}, {"scope": "broker.read:other/*"}]:
        assert await lifetime_s(**bad) == 0, bad
    await trio.sleep(5)
    assert await api.get("connections") == []
