"""The audit log: what it records, for whom, and what cannot push it out."""

import json

import pytest
import trio
from msgspec import Struct, msgpack

from broker.auth.credentials import LoginError, PasswordCredentials
from broker.catalog import audit_log
from broker.catalog.audit_log import AuditLog, Event, Section
from broker.catalog.catalog import Catalog
from broker.catalog.events import events_of
from broker.model.actor import CLUSTER, Actor
from chaos.client import Login
from chaos.sim.cluster import LOGIN
from chaos.sim.node import CLIENTS_IP
from chaos.sim.story import story
from tests.broker.core.front_ends import Amqp091, Stomp, StreamProtocol
from tests.broker.http.support import EVERYTHING, Api, start

ANN = Actor("ann", "10.0.0.7", "http")


async def actions(api, **query):
    return [(each["action"], each["name"]) for each in (await api.get("audit", **query))[::-1]]


async def last_id(api):
    return (await api.get("audit", limit=1))[0]["id"]


@story()
async def test_changes_of_access_are_recorded_once_without_secrets_on_every_node(cluster):
    first, second, third = await start(cluster, 3)
    after = await last_id(first)
    policy = {"pattern": "^a", "definition": {"max-length": 1}}
    for _ in range(2):
        await first.ok("PUT", "vhosts/shop")
        await first.ok("PUT", "users/ann", {"tags": "monitoring"})
        await second.ok("PUT", "permissions/shop/ann", EVERYTHING, client="10.9.9.9")
        await first.ok("PUT", "policies/shop/short", policy)
        await first.ok("PUT", "global-parameters/key", {"value": "unspoken"})
        await first.ok("PUT", "user-limits/ann/max-channels", {"value": 3})
    await first.ok("PUT", "users/ann", {"password": "unspoken"})
    assert (await first("PUT", "permissions/shop/nobody", EVERYTHING)).status == 400
    password_hash = cluster.nodes[0].parts.catalog.now.users["ann"].password_hash
    for path in ("policies/shop/short", "permissions/shop/ann", "users/ann", "vhosts/shop"):
        await first.ok("DELETE", path)

    assert await actions(third, after=after) == [
        ("vhost.created", "shop"),
        ("permission.created", LOGIN[0]),
        ("user.created", "ann"),
        ("user.tags.set", "ann"),
        ("permission.created", "ann"),
        ("policy.set", "short"),
        ("parameter.set", "key"),
        ("user.limits.set", "ann"),
        ("user.password.changed", "ann"),
        ("policy.cleared", "short"),
        ("permission.deleted", "ann"),
        ("user.deleted", "ann"),
        ("vhost.deleted", "shop"),
    ]
    [granted] = await third.get("audit", action="permission.created", object="ann")
    who = {"user": LOGIN[0], "peer_host": "10.9.9.9", "protocol": "http", "node": "n2"}
    assert granted.items() >= {**who, "vhost": "shop"}.items()
    assert abs(granted["timestamp"] - cluster.nodes[0].parts.cluster.clock.now_ms()) < 5000
    stored = msgpack.encode(cluster.nodes[2].parts.catalog.now.audit.stored())
    assert b"unspoken" not in stored and password_hash not in stored


@story()
async def test_topology_purges_and_forced_actions_outlive_a_power_cut(cluster):
    n1, n2, n3 = await cluster.start(3, workers=2)
    await n2.declare("orders")
    await n2.publish("orders", b"1", b"2")
    async with n2.client() as client:
        await client.call(client.channel.queue_bind, "orders", "amq.direct", "k")
        await client.call(client.channel.queue_unbind, "orders", "amq.direct", "k")
        await client.call(client.channel.queue_purge, "orders")
    await Api(n1).ok("POST", "nodes/n3/drain", force="true")
    await Api(n1).ok("DELETE", "queues/%2F/orders")
    for node in (n1, n2, n3):
        node.cut_power()
        node.start()
    await cluster.ready()

    entries = (await Api(n3).get("audit", user=LOGIN[0]))[::-1]
    assert [(each["action"], each["name"], each["protocol"]) for each in entries] == [
        ("queue.created", "orders", "amqp091"),
        ("binding.created", "orders", "amqp091"),
        ("binding.deleted", "orders", "amqp091"),
        ("queue.purged", "orders", "amqp091"),
        ("node.drained", "n3", "http"),
        ("queue.deleted", "orders", "http"),
    ]
    assert (entries[3]["details"], entries[4]["details"]) == ({"messages": 2}, {"force": True})
    assert entries[3]["node"] == "n2" and entries[3]["peer_host"]


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@story()
async def test_a_deletion_names_its_user_even_if_the_queues_leader_is_quicker(cluster, kind):
    n1, _, _ = await cluster.start(3)
    await n1.declare("orders", kind)
    await n1.declare("unused", expires=1000)
    asked = cluster.others(await cluster.leader("orders"))[0]
    await Api(asked).ok("DELETE", "queues/%2F/orders")
    await trio.sleep(2)
    entries = await Api(n1).get("audit", action="queue.deleted")
    assert [(each["name"], each["user"]) for each in entries] == [
        ("unused", "rmq-internal"),
        ("orders", LOGIN[0]),
    ]
    assert entries[1]["node"] == asked.name


@pytest.mark.parametrize(
    ("front_end", "protocol"), [(StreamProtocol, "stream"), (Stomp, "stomp"), (Amqp091, "amqp091")]
)
@story()
async def test_a_declaration_names_its_user_and_protocol(cluster, front_end, protocol):
    [api] = await start(cluster, protocols=("stomp",))
    await front_end(cluster, Login(*await api.add_user("ann", ""))).declare("log")
    [entry] = await api.get("audit", object="log")
    assert (entry["user"], entry["peer_host"], entry["protocol"]) == ("ann", CLIENTS_IP, protocol)


@story()
async def test_temporary_queues_are_summarised(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    after = await last_id(api)
    async with node.client() as client:
        for number in range(8):
            await client.call(client.channel.queue_declare, f"reply{number}", exclusive=True)
            await client.call(client.channel.queue_bind, f"reply{number}", "amq.fanout")
    await cluster.until(lambda: not node.parts.catalog.now.queues)
    entries = await api.get("audit", after=after)
    assert [(each["action"], each["section"], each["count"]) for each in entries] == [
        ("queue.deleted", "temporary", 8),
        ("binding.created", "temporary", 8),
        ("queue.created", "temporary", 8),
    ]
    assert entries[2]["details"]["latest"] == [f"reply{number}" for number in range(3, 8)]


@story()
async def test_a_flood_of_failed_logins_is_counted_in_few_entries_of_the_metadata(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    index = node.parts.catalog.applied_index

    async def guess(number):
        with pytest.raises(LoginError):
            credentials = PasswordCredentials(f"user{number}\udc80", b"unspoken")
            await node.parts.broker.authenticate(credentials, "10.6.6.6", "amqp091")

    async with trio.open_nursery() as nursery:
        for number in range(300):
            nursery.start_soon(guess, number)
            await trio.sleep(0.01)
    await trio.sleep(10)
    entries = await api.get("audit", section="logins")
    assert sum(each["count"] for each in entries) == 300 and len(entries) <= 42
    assert entries[-1].items() >= {"user": "user0?", "peer_host": "10.6.6.6"}.items()
    assert "unspoken" not in json.dumps(entries)
    assert node.parts.catalog.applied_index - index <= 3


@story()
async def test_only_administrators_read_it_and_only_after_the_upgrade(cluster):
    [api], [node] = await start(cluster, hold_upgrade=True), cluster.nodes
    login = await api.add_user("ann", "monitoring")
    await node.declare("orders")
    await api.ok("DELETE", "queues/%2F/orders/contents")
    assert b"audit" not in node.parts.catalog.now.snapshot()
    assert "once every node is upgraded" in (await api("GET", "audit")).reason
    await api.ok("POST", "upgrade/finalize")
    assert await actions(api) == [("upgrade.finalized", "")]
    assert (await api("GET", "audit", auth=login)).status == 401
    assert "section must be" in (await api("GET", "audit", section="typo")).reason


def test_a_full_section_forgets_only_its_own_oldest_entries(monkeypatch):
    monkeypatch.setattr(audit_log, "LIMITS_BYTES", dict.fromkeys(Section, 2000))
    log = AuditLog()
    log.add(Event("user.created", {"name": "ann", "tags": ["x" * 20_000]}), ANN, "n1", 0)
    for number in range(200):
        for section in (Section.TOPOLOGY, Section.TEMPORARY, Section.LOGINS):
            log.add(Event("some.thing", {"name": "q"}, section), Actor(f"u{number}"), "n1", number)
        log = AuditLog(log.stored())
    entries = list(log.newest_first())
    assert entries[-1].event.details == {"name": "ann", "omitted": "details over 16384 bytes"}
    assert [entry.actor.user for entry in entries[:4]] == ["u199"] * 3 + ["u198"]
    assert all(sum(map(len, each.values())) <= 2000 for each in log.stored().sections.values())


def test_a_new_kind_of_change_is_recorded_by_its_names_alone():
    class PutSecret(Struct, tag="PutSecret"):
        vhost: str
        name: str
        uri: str

    change = PutSecret("/", "key", "amqp://ann:unspoken@host")
    assert events_of(Catalog(), change, ANN) == [Event("put.secret", {"vhost": "/", "name": "key"})]
    assert events_of(Catalog(), change, CLUSTER) == []
