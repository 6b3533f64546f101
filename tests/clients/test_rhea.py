"""The JavaScript AMQP 1.0 client rhea, which is installed from npm for the occasion."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.clients import test_javascript_streams

pytestmark = test_javascript_streams.pytestmark


def test_it_sends_receives_and_modifies(cluster, tmp_path):
    node = cluster.nodes[0]
    script = shutil.copy(Path(__file__).with_name("rhea_client.cjs"), tmp_path)
    install = ["npm", "install", "--prefix", tmp_path, "--ignore-scripts", "--no-audit", "rhea@3"]
    subprocess.run(install, check=True, timeout=60)
    node.api("PUT", "queues/%2F/rhea", {"durable": True, "arguments": {"x-queue-type": "quorum"}})

    seen = json.loads(subprocess.check_output(["node", script, node.host, "rhea"], timeout=50))

    bodies = [*range(1000), "x" * 300_000]
    assert seen == {"accepted": 1001, "received": bodies, "retried": [1, "busy"]}
