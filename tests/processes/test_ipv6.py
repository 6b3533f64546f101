"""Real nodes that have only IPv6: their flags, links, clients, URLs and advertised hosts."""

import asyncio
import contextlib
import json
import socket
import subprocess

import pytest
import requests
from rstream import Producer

from chaos.clusters.base import wait_for
from chaos.clusters.processes import CHECKOUT, LEVERET, ProcessNode
from cluster.network import Address, LocalNetwork
from tests.contract.wire import declare, drain, publish

PORTS = ("amqp", "stream", "http", "cluster", "prometheus")


def has_ipv6_loopback():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


pytestmark = pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no ::1")


def free_ports(nodes):
    """There is only one loopback address, so each node needs ports of its own."""
    with contextlib.ExitStack() as stack:

        def take():
            taken = socket.create_server(("::1", 0), family=socket.AF_INET6)
            return stack.enter_context(taken).getsockname()[1]

        return [{name: take() for name in PORTS} for _ in range(nodes)]


def get(port, path):
    with requests.Session() as session:
        session.auth, session.trust_env = ("guest", "guest"), False
        (answer := session.get(f"http://[::1]:{port}{path}", timeout=10)).raise_for_status()
    return answer


@pytest.fixture
def ports(tmp_path):
    """Of two founders, and of a further node with the same peers and two workers."""
    ports = free_ports(3)
    environment = {
        "PYTHONPATH": str(CHECKOUT),
        "LEVERET_CLUSTER_SECRET": "long and random",
        "LEVERET_PEERS": f"n0=[::1]:{ports[0]['cluster']},n1=[0:0::1]:{ports[1]['cluster']}",
    }
    flags = ["--bind=::1"], ["--bind=[::1]"], ["--bind=::1", "--advertise=::1", "--workers=2"]
    with contextlib.ExitStack() as stack:
        for number, own in enumerate(ports):
            command = [*LEVERET, "serve", f"--name=n{number}", *flags[number]]
            command += [f"--{name}-port={port}" for name, port in own.items()]
            node = ProcessNode(f"n{number}", "::1", tmp_path / str(number), command, environment)
            stack.callback(node.kill)
            node.start()

        def has_all_workers():
            return "leveret_workers 2" in get(ports[2]["http"], "/metrics").text

        wait_for(has_all_workers, "the further node to join", 60)
        for own in ports:
            path = "/api/health/checks/ready-to-serve-clients"
            wait_for(lambda own=own, path=path: get(own["http"], path).ok, "a node", 60)
        yield ports


def test_a_cluster_works_with_ipv6_alone(ports, channel_to):
    first, last = (channel_to(f"amqp://[::1]:{ports[n]['amqp']}/%2F") for n in (0, 2))
    declare(first, "orders", "quorum")
    declare(first, "log", "stream")
    publish(first, "orders", b"paid")
    assert drain(last, "orders") == [b"paid"]

    async def publish_at_the_advertised_leader():
        login = {"username": "guest", "password": "guest"}
        async with Producer("::1", ports[2]["stream"], **login) as producer:
            await producer.send_wait("log", b"entry", timeout=10)

    asyncio.run(publish_at_the_advertised_leader())
    assert get(ports[1]["http"], "/api/queues/%2F/log").json()["messages"] == 1

    ctl = [*LEVERET, "ctl", "--url", f"http://[::1]:{ports[1]['http']}", "--formatter", "json"]
    listed = subprocess.check_output([*ctl, "list_connections", "name", "peer_host"], cwd=CHECKOUT)
    connections = json.loads(listed)
    assert {each["peer_host"] for each in connections} == {"::1"}
    assert any(each["name"].endswith(f" -> [::1]:{ports[0]['amqp']}") for each in connections)
    assert "rabbitmq_connections 1.0" in get(ports[0]["prometheus"], "/metrics").text


@pytest.mark.parametrize("hosts", [["127.0.0.1", "::1"], ["127.0.0.1"]])
async def test_a_listener_on_every_address_shows_clients_in_their_own_family(hosts, monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: "::1" in hosts)
    network = LocalNetwork("::")
    with contextlib.closing(await network.listen(Address("::", 0))) as listener:
        for host in hosts:
            client = await network.connect(Address(host, listener.local_address.port))
            with contextlib.closing(client), contextlib.closing(await listener.accept()) as served:
                assert served.remote_address == client.local_address
                assert served.local_address.host == host
