"""RabbitMQ's JavaScript stream client, which is installed from npm for the occasion."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pika
import pytest

from tests.contract.support import bodies, receive

PACKAGE = "rabbitmq-stream-js-client@1.0.0"

pytestmark = [
    pytest.mark.skipif(not os.environ.get("NPM_CLIENTS"), reason="NPM_CLIENTS=1 asks for it"),
    pytest.mark.skipif(
        not (shutil.which("node") and shutil.which("npm")), reason="needs node and npm"
    ),
]


def test_it_publishes_and_consumes(cluster, tmp_path):
    node, script = (
        cluster.nodes[0],
        shutil.copy(Path(__file__).with_name("stream_client.cjs"), tmp_path),
    )
    install = ["npm", "install", "--prefix", tmp_path, "--ignore-scripts", "--no-audit", PACKAGE]
    subprocess.run(install, check=True, timeout=60)
    with pika.BlockingConnection(pika.URLParameters(node.amqp_url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("js", durable=True, arguments={"x-queue-type": "stream"})
        properties = pika.BasicProperties("text/plain", headers={"shop": "south", "floor": 2})
        channel.basic_publish("", "js", b"from pika", properties)

        seen = json.loads(subprocess.check_output(["node", script, node.host, "js"], timeout=50))

        expected = ["from pika", *map(str, range(1000)), "a", "b"]
        got = receive(channel, "js", len(expected), arguments={"x-stream-offset": "first"})
    assert seen == {
        "bodies": expected,
        "first": ["text/plain", {"shop": "south", "floor": 2}],
        "sequence": 1000,
        "stored": 7,
        "partitioned": "abcdef",
    }
    assert [body.decode() for body in bodies(got)] == expected
    assert (got[1][1].message_id, got[1][1].headers["shop"]) == ("m0", "north")
