"""Simulated AMQP 1.0 clients that stay connected when a link fails."""

from broker.protocols.amqp10 import performatives as p
from chaos.amqp10_client import Amqp10Client, durable
from chaos.client import connect_as
from chaos.sim.cluster import LOGIN
from chaos.sim.node import CLIENTS_IP

JOBS = "/queues/jobs"


def connect(cluster, node=0, login=LOGIN, **options):
    kind = type("Client", (Amqp10Client,), {"outlives_links": True, **options})
    network = cluster.network.host(CLIENTS_IP)
    return connect_as(kind, network, cluster.nodes[node].amqp_address, login, 10)


async def start(cluster, count=1, kind="quorum", settings=None, **arguments):
    """Start nodes with the queue `jobs`, and return the first."""
    nodes = await cluster.start(count, **(settings or {}))
    await nodes[0].declare("jobs", kind, **arguments)
    return nodes[0]


async def fill(client, *bodies, address=JOBS):
    link = await client.sender(address)
    for body in bodies:
        assert await client.outcome_of(link, durable(body)) == p.Accepted()
    return link


async def condition_of(client, link):
    await client.until(lambda: link.detach, "a detach")
    return link.detach.error.condition


def bodies(received):
    return [each.body for each in received]
