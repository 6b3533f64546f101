"""A route's cost grows with what it shows, and is spread over turns of the event loop."""

from contextlib import AsyncExitStack

import pytest
import trio

from broker import pacing
from broker.auth.credentials import Origin, PasswordCredentials
from broker.core import cluster_clients
from broker.http import listing
from chaos.sim.cluster import LOGIN
from chaos.sim.story import story
from tests.broker.http.support import definitions, start
from tests.work import LINES_PER_SLICE, counting_lines, measuring_turns

READS = [
    "queues",
    "queues?sort=messages&page=2&page_size=10&columns=name",
    "exchanges",
    "bindings",
    "users",
    "permissions",
    "vhosts",
    "overview",
    "definitions",
    "health/checks/node-is-quorum-critical",
    "/metrics",
]
CONSTANT_READS = ["queues/%2F/q1", "permissions/%2F/u1", "health/checks/alarms", "nodes"]


async def get(api, target, **options):
    path, _, query = target.partition("?")
    fields = dict(field.split("=") for field in query.split("&") if field)
    answer = await api("GET", path, **fields, **options)
    assert answer.status == 200, answer
    return answer


async def costs(api, targets):
    found = {}
    for target in targets:
        with counting_lines() as work:
            await get(api, target)
        found[target] = work.lines
    return found


@story()
async def test_ten_times_the_catalog_costs_at_most_ten_times_as_much(cluster):
    [api] = await start(cluster)
    measured = []
    for count in (30, 300):
        await api.ok("POST", "definitions", definitions(range(count)))
        await trio.sleep(3)
        found = await costs(api, READS + CONSTANT_READS)
        with counting_lines() as work:
            await api.ok(
                "POST", "definitions", definitions(range(count, 2 * count)), dry_run="true"
            )
        measured.append(found | {"import": work.lines})
    few, many = measured
    for name in few:
        assert many[name] < (2 if name in CONSTANT_READS else 11) * few[name], name


@story()
async def test_many_requests_at_once_do_not_make_a_long_turn(cluster):
    [api] = await start(cluster)
    await api.ok("POST", "definitions", definitions(range(300)))
    await trio.sleep(3)
    with measuring_turns() as work:
        async with trio.open_nursery() as nursery:
            for target in ["queues?page=1&page_size=250&columns=name"] * 20 + READS:
                nursery.start_soon(get, api, target)
    assert work.longest_turn < 3 * LINES_PER_SLICE < work.lines / 5


@story()
async def test_a_burst_of_logins_does_not_make_a_long_turn(cluster):
    [node] = await cluster.start(1)
    credentials = PasswordCredentials(LOGIN[0], LOGIN[1].encode())

    async def log_in_often():
        for _ in range(100):
            await node.parts.authenticator.authenticate(credentials, Origin("10.0.1.1"), True)

    with measuring_turns() as work:
        async with trio.open_nursery() as nursery:
            for _ in range(200):
                nursery.start_soon(log_in_often)
    assert work.longest_turn < 2 * LINES_PER_SLICE < work.lines


@story()
async def test_pages_and_orders_agree_with_the_whole_list(cluster, monkeypatch):
    monkeypatch.setattr(pacing, "SORTED_AT_ONCE", 4)
    monkeypatch.setattr(listing, "DESCRIBED_AT_ONCE", 3)
    [api] = await start(cluster)
    await api.ok("POST", "definitions", definitions(range(25)))
    for number in range(0, 25, 3):
        await cluster.nodes[0].publish(f"q{number}", *[b"x"] * (1 + number % 4))
    for path, field in (("queues", "messages"), ("queues", "name"), ("exchanges", "type")):
        columns = {"columns": f"name,{field}"}
        everything = await api.get(path, **columns)
        for text, step in (("", 1), ("", -1), ("1", 1), ("1", -1)):
            matching = [row for row in everything if text in row["name"]]
            expected = sorted(matching, key=lambda row: row[field])[::step]
            query = {"name": text, "sort": field, "sort_reverse": step < 0, **columns}
            assert await api.get(path, **query) == expected
            assert await api.get(path, page=2, page_size=3, **query) == {
                "items": expected[3:6],
                "page": 2,
                "page_size": 3,
                "page_count": -(-len(matching) // 3),
                "item_count": 3,
                "filtered_count": len(matching),
                "total_count": len(everything),
            }
            assert (await api("GET", path, page=99, **query)).status == 400


async def connect(stack, node, count):
    for _ in range(count):
        client = await stack.enter_async_context(node.client())
        await client.call(client.channel.basic_consume, "q", lambda *_: None)


@pytest.mark.parametrize("is_first_release", [False, True])
@story()
async def test_another_nodes_clients_come_in_pages(cluster, monkeypatch, is_first_release):
    monkeypatch.setattr(cluster_clients, "PAGE_ROWS", 4)
    api, _ = await start(cluster, 2)
    other = cluster.nodes[1]
    if is_first_release:
        del other.parts.cluster.messenger._procedures[cluster_clients.PAGE.name]
    await other.declare("q")
    async with AsyncExitStack() as stack:
        await connect(stack, other, 7)
        for path in ("connections", "channels"):
            names = [each["name"] for each in await api.get(path)]
            assert len(names) == len(set(names)) == 7
        assert len(await api.get("consumers")) == 7
        assert len((await api.get("queues/%2F/q"))["consumer_details"]) == 7


class IdleClient:
    """Stands in for a connection, and notes when it is closed."""

    def __init__(self, name, session):
        self.name, self.session, self.error = name, session, None

    def close_with(self, error):
        self.error = error
        for _ in range(250):  # About the work of closing a real one.
            pass

    def describe(self):
        return {"name": self.name}


@story()
async def test_what_connections_cost_other_requests(cluster):
    [api] = await start(cluster)
    node, measured, clients = cluster.nodes[0], [], []
    login = await api.add_user("ann", "")
    user = await node.parts.broker.authenticate(PasswordCredentials("ann", login[1].encode()), "")
    session = node.parts.broker.open_for_request(user, "/")
    for count in (100, 1000):
        while len(clients) < count:
            clients.append(IdleClient(f"c{len(clients)}", session))
            node.parts.clients.add(clients[-1])
        await api.ok("PUT", "users/bob", {"password": "first"})
        with counting_lines() as work:
            node.parts.catalog.now.access_version += 1
            node.parts.clients._close_revoked()
        measured.append(
            await costs(api, ["connections", "connections/c7"]) | {"change": work.lines}
        )
    few, many = measured
    assert many["connections"] < 11 * few["connections"]
    assert many["connections/c7"] < 1.5 * few["connections/c7"]
    assert many["change"] == few["change"]

    with measuring_turns() as work:
        await api.ok("DELETE", "users/ann")
        await trio.sleep(1)
    assert all("is deleted" in client.error.detail for client in clients)
    assert work.longest_turn < LINES_PER_SLICE < work.lines / 4
    for client in clients:
        node.parts.clients.remove(client)
