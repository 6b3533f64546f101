"""Shovels and upstreams through the commands, the manifests and the routes of one real node."""

import json
from urllib.parse import quote

import pytest
import requests

from tests.broker.cli.test_apply import manifest, secret
from tests.contract.support import eventually


@pytest.fixture
def local(operator):
    return f"amqp:///{operator.vhost}"


def state_of(operator, verb, column):
    return [row[column] for row in operator.json(verb)]


def test_an_imported_shovel_stays_stopped_until_it_is_started(operator, local):
    value = {"src-uri": local, "src-queue": "a", "dest-uri": local, "dest-queue": "b"}
    entry = {"vhost": operator.vhost, "component": "shovel", "name": "s", "value": value}
    operator.declare("a")
    operator.publish("a", "hello")
    operator.node.api("POST", "definitions", {"parameters": [entry | {"stopped": True}]})
    operator.ctl("set_parameter shovel s", json.dumps(value))  # A change keeps the state.
    assert state_of(operator, "shovel_status", "state") == ["stopped"]
    assert entry | {"stopped": True} in operator.node.api("GET", "definitions")["parameters"]

    assert "There is no" not in operator.run("ctl start_bridges").output
    assert "no shovel or federation upstream to start" in operator.run("ctl start_bridges").output
    eventually(lambda: state_of(operator, "shovel_status", "forwarded") == [1])
    assert operator.json("shovel_status exactly_once source_queue") == [
        {"exactly_once": True, "source_queue": "a"}
    ]
    assert entry in operator.node.api("GET", "definitions")["parameters"]
    operator.ctl("restart_shovel s")
    eventually(lambda: state_of(operator, "shovel_status", "forwarded") == [0])
    operator.ctl("stop_shovel s")
    eventually(lambda: state_of(operator, "shovel_status", "state") == ["stopped"])
    operator.ctl("delete_shovel s")
    assert "no shovel 's'" in operator.error("ctl start_shovel s")


def test_manifests_and_forms_declare_both_kinds_and_a_dry_run_shows_no_password(operator, local):
    login = local.replace("//", "//guest:guest@")
    text = (
        secret(f"srcUri: '{login}, {local}', destUri: '{local}', uri: '{login}'", "name: uris")
        + manifest("Shovel", "name: s, uriSecret: {name: uris}, srcQueue: a, srcDeleteAfter: '5'")
        + manifest("Federation", "name: u, uriSecret: {name: uris}, exchange: y, messageTTL: 9")
        + manifest("Policy", "name: f, pattern: ^x$, definition: {federation-upstream: u}")
        + manifest("Exchange", "name: x")
    )
    assert "guest" not in operator.run("apply --dry-run -f -", stdin=text).output
    assert operator.run("apply -f -", stdin=text).exit_code == 0
    operator.ctl(f"federation declare_upstream_for_queues --name v --uri {local} --queue-name q")
    values = {each["name"]: each["value"] for each in operator.json("list_parameters")}
    ends = {"src-uri": [login, local], "dest-uri": [local]}
    assert values == {
        "s": {**ends, "src-queue": "a", "src-delete-after": 5},
        "u": {"uri": [login], "exchange": "y", "message-ttl": 9},
        "v": {"uri": local, "queue": "q", "trust-user-id": True},
    }
    eventually(lambda: state_of(operator, "federation_status", "status") == ["running"])
    assert operator.json("federation_status --only-down") == []
    operator.ctl("restart_federation_link", *state_of(operator, "federation_status", "id"))
    operator.ctl("stop_federation_upstream u")
    eventually(lambda: state_of(operator, "federation_status --only-down", "status") == ["stopped"])
    shown = operator.ctl("shovels list") + operator.ctl("federation list_all_links")
    shown += json.dumps(operator.node.api("GET", f"shovels/vhost/{operator.vhost}/s"))
    assert local in shown and "guest" not in shown


def test_a_policymaker_reaches_and_reads_only_its_own_vhosts(operator, local):
    operator.ctl("add_user maker secret")
    operator.ctl("set_user_tags maker policymaker monitoring")
    operator.ctl("set_permissions maker .* .* .*")
    hidden = "parameters/federation-upstream/%2F/hidden"
    operator.node.api("PUT", hidden, {"value": {"uri": "amqp://u:unspoken@"}})

    def call(method, route, value=None):
        url = f"http://{operator.node.host}:15672/api/{route}"
        return requests.request(method, url, json={"value": value}, auth=("maker", "secret"))

    def put(uri, **keys):
        value = {"src-uri": [local, uri], "src-queue": "a", "dest-uri": local, **keys}
        return call("PUT", f"parameters/shovel/{quote(operator.vhost)}/s", value)

    try:
        assert 'may not connect to vhost \\"/\\"' in put("amqp://").text
        assert put("amqp://maker@").status_code == 400
        assert put("amqp://elsewhere", **{"src-protocol": "local"}).status_code == 400
        assert "needs that user's password" in put(local.replace("//", "//guest@")).text
        assert put(local.replace("//", "//maker@"), **{"dest-queue": "b"}).status_code == 201
        assert "unspoken" not in call("GET", "parameters").text + call("GET", hidden).text
    finally:
        operator.node.api("DELETE", hidden)
        operator.ctl("delete_user maker")
