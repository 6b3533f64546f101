"""The program of docs/mqtt.md, Mosquitto's commands, MQTT.js, and a page in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from chaos.clusters.processes import process_cluster
from tests.paths import DOCS

PACKAGE = "mqtt@5.14.1"
needs_npm = pytest.mark.skipif(
    not os.environ.get("NPM_CLIENTS"), reason="NPM_CLIENTS=1 asks for it"
)

ROUND_TRIP = """async (url) => {
  const client = await mqtt.connectAsync(url, {protocolVersion: 5});
  await client.publishAsync("page/state", "h\\u00e9", {qos: 2, retain: true});
  const arrived = new Promise((done) =>
    client.on("message", (topic, body, {retain}) => done([topic, body.toString(), retain])));
  await client.subscribeAsync("page/#", {qos: 1});
  return arrived;
}"""


@pytest.fixture(scope="module")
def node():
    with process_cluster(1, protocols=("mqtt", "web-mqtt")) as cluster:
        yield cluster.nodes[0]


@pytest.fixture(scope="module")
def npm_prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("npm")
    install = ["npm", "install", "--prefix", prefix, "--ignore-scripts", "--no-audit", PACKAGE]
    subprocess.run(install, check=True, timeout=120)
    return prefix


def output_of(*command):
    return subprocess.check_output(command, text=True, timeout=60)


def test_the_manuals_program_runs(node):
    program = re.search(r"```python\n(.*?)```", (DOCS / "mqtt.md").read_text(), re.DOTALL)[1]
    printed = output_of(sys.executable, "-c", program.replace("127.0.0.1", node.host))
    assert printed == "pumps/7/set open\n"


@pytest.mark.skipif(
    not (shutil.which("mosquitto_pub") or os.environ.get("CI")), reason="needs mosquitto-clients"
)
@pytest.mark.parametrize("version", ["31", "311", "5"])
def test_mosquittos_commands_leave_a_session_that_ctl_lists_and_deletes(node, version):
    def ctl(*words):
        return output_of(sys.executable, "-m", "broker", "ctl", f"--url={node.http_url}", *words)

    common = "-h", node.host, "-V", version, "-q", "2"
    subscribe = "mosquitto_sub", *common, "-c", "-i", "mosquitto", "-t", f"{version}/#"
    output_of(*subscribe, "-E")
    for body in ("one", "two"):
        output_of("mosquitto_pub", *common, "-t", f"{version}/a.b", "-m", body, "-r")
    assert output_of(*subscribe, "-v", "-C", "2") == f"{version}/a.b one\n{version}/a.b two\n"

    assert f"{version}/#" in ctl("list_mqtt_sessions")
    assert f"{version}/a.b" in ctl("list_mqtt_retained")
    ctl("delete_mqtt_session", "mosquitto")
    assert "mosquitto" not in str(node.api("GET", "mqtt/sessions/%2F"))


@needs_npm
def test_mqtt_js_resumes_a_session_in_each_version_over_tcp_and_websockets(node, npm_prefix):
    script = shutil.copy(Path(__file__).with_name("mqtt_client.cjs"), npm_prefix)
    assert json.loads(output_of("node", script, node.host)) == [["é1 at 1", "é2 at 2"]] * 6


@needs_npm
def test_a_page_gets_a_retained_message(node, npm_prefix, browser):
    with browser.new_context() as context:
        (page := context.new_page()).add_script_tag(
            path=npm_prefix / "node_modules/mqtt/dist/mqtt.min.js"
        )
        assert page.evaluate(ROUND_TRIP, f"ws://{node.host}:15675/ws") == ["page/state", "hé", True]
        [shown] = [
            each for each in node.api("GET", "connections") if "mqttjs_" in each["client_id"]
        ]
        assert shown["protocol"] == "Web MQTT 5-0"
