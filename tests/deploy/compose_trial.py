"""Runs the image and the three-node Compose file for real, on a Docker engine of its own.

It moves into a private network for good, so it is a program: python -m tests.deploy.compose_trial
"""

import contextlib
import json
import secrets
from functools import partial

import pika

from chaos.clusters import containers, image
from chaos.clusters.processes import CHECKOUT

BODIES = [b"order %d" % number for number in range(100)]
RECORD = pika.BasicProperties(delivery_mode=2)


def try_the_image_alone(engine):
    container = engine.containers.run(image.IMAGE, detach=True, network_mode="none")
    status, output = container.exec_run("leveret ctl await_startup --timeout 120")
    assert status == 0, output
    container.stop()
    assert container.wait()["StatusCode"] == 0, container.logs()


def try_the_cluster(compose, password):
    def ctl(node, *words):
        return compose("exec", "-T", node, "leveret", "ctl", "--timeout", "120", *words)

    def connect(port):
        url = f"amqp://admin:{password}@127.0.0.1:{port}/%2F"
        return pika.BlockingConnection(pika.URLParameters(url))

    compose("up", "--wait")
    print(ctl("n1", "cluster_status", "--formatter", "pretty_table"))
    topology = (CHECKOUT / "tests/samples/topology.yaml").read_text()
    compose("exec", "-T", "n2", "leveret", "apply", "-f", "-", stdin=topology)
    with connect(5673) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for body in BODIES:
            channel.basic_publish("orders", "order.placed.paper", body, RECORD, mandatory=True)

    compose("kill", "n1")
    compose("up", "--wait")
    ctl("n2", "await_online_quorum_plus_one")  # As Kubernetes does before it stops a node.
    ctl("n2", "drain")
    compose("down")
    compose("up", "--wait")  # New containers, perhaps at each other's old addresses.
    assert json.loads(ctl("n3", "cluster_status", "--json"))["disk_nodes"] == ["n1", "n2", "n3"]
    with connect(5674) as connection:
        channel = connection.channel()
        assert [channel.basic_get("orders.payment")[2] for _ in BODIES] == BODIES


def main():
    password = secrets.token_hex()
    with containers.engine_with_image() as (engine, root), contextlib.ExitStack() as stack:
        try_the_image_alone(engine)
        (root / "env").write_text(
            f"LEVERET_IMAGE={image.IMAGE}\nLEVERET_DEFAULT_PASS={password}\n"
            f"LEVERET_CLUSTER_SECRET={secrets.token_hex()}\n"
        )
        compose = partial(
            containers.compose,
            root,
            f"--env-file={root}/env",
            f"--file={CHECKOUT}/deploy/compose/three-nodes.yaml",
        )
        stack.callback(compose, "down", "--volumes")
        stack.callback(lambda: print(compose("logs", "--tail", "20")))
        try_the_cluster(compose, password)
    print("Every confirmed message was there.")


if __name__ == "__main__":
    main()
