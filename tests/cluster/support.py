"""An operator for simulated clusters: the HTTP API without its socket, and views of a group."""

import json
from base64 import b64encode
from typing import Any, NamedTuple

import trio

from broker.catalog.changes import DeletePolicy, PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from chaos.sim.clients import Publisher
from chaos.sim.cluster import CLUSTER_PORT, LOGIN
from chaos.sim.health import missing_copies
from cluster.network import Address

ZONES = [{"zone": zone} for zone in "abcabca"]
THREE_AND_FOUR = ZONES[:3] + [{**zone, "role": "non-voter"} for zone in ZONES[3:]]


class Answer(NamedTuple):
    status: int
    body: Any


async def api(node, method, path, /, **body):
    path, _, query = f"/api/{path}".partition("?")
    scope = {
        "type": "http",
        "method": method,
        "path": path,
        "raw_path": path.encode(),
        "query_string": query.encode(),
        "headers": [(b"authorization", b"Basic " + b64encode(":".join(LOGIN).encode()))],
        "client": ("127.0.0.1", 1),
    }
    sent = []

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def send(message):
        sent.append(message)

    await node.process.http_app(scope, receive, send)
    content = b"".join(message.get("body", b"") for message in sent)
    return Answer(sent[0]["status"], json.loads(content) if content else None)


async def done(node, method, path, /, **body):
    assert await api(node, method, path, **body) == (204, None)


async def refused(node, method, path, /, **body):
    status, answer = await api(node, method, path, **body)
    assert status == 400
    return answer["reason"]


async def set_policy(node, **keys):
    """For all queues. Without keys, the policy is deleted."""
    definition = canonical({key.replace("_", "-"): value for key, value in keys.items()})
    change = PutPolicy(PolicyRecord("/", "all", "", definition))
    await node.parts.catalog.change(change if keys else DeletePolicy("/", "all", False))


def inside(node):
    return node.parts.cluster


def voters_and_non_voters(cluster, group):
    """The voters and the non-voters that its leader has committed, each sorted."""
    if leader := cluster.leader_of(group):
        core = cluster.replicas(group)[leader].core
        if core.may_reconfigure:
            return sorted(core.config.voters), sorted(core.config.non_voters)
    return [], []


async def settled(cluster, group, voters, non_voters=0):
    def is_settled():
        counts = tuple(map(len, voters_and_non_voters(cluster, group)))
        return counts == (voters, non_voters) and not any(missing_copies(cluster))

    await cluster.until(is_settled)
    return voters_and_non_voters(cluster, group)


def zones_of(cluster, names):
    return "".join(sorted(cluster[name].settings.zone for name in names))


async def join(cluster, through, **settings):
    node = cluster.add(join=Address(through.ip, CLUSTER_PORT), **settings)
    node.start()
    await cluster.ready(node)
    return node


async def confirm_time_s(node, queue="q"):
    async with node.client() as client:
        publisher = await Publisher.on(client)
        began_at_s = trio.current_time()
        publisher.send(queue, b"timed")
        await publisher.confirmed()
        return trio.current_time() - began_at_s
