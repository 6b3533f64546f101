"""Importing and exporting definitions."""

import copy
import hashlib
import json
from base64 import b64encode

from chaos.sim.story import story
from tests.broker.http.support import Api, start
from tests.paths import SAMPLES

SAMPLE = json.loads((SAMPLES / "definitions.json").read_text())
SALT = b"salt"

FROM_RABBITMQ_3 = {
    "rabbit_version": "3.5.7",
    "users": [
        {
            "name": "old",
            "password_hash": b64encode(SALT + hashlib.md5(SALT + b"secret").digest()).decode(),
            "tags": "monitoring, policymaker",
        },
        {"name": "by-certificate", "password_hash": "", "tags": "management"},
    ],
    "vhosts": [{"name": "shop", "limits": [], "metadata": {"default_queue_type": "undefined"}}],
    "parameters": [
        {"vhost": "shop", "component": "vhost-limits", "name": "limits", "value": {"max-queues": 5}}
    ],
    "policies": [
        {
            "vhost": "shop",
            "name": "ha",
            "pattern": r"^(?!amq\.).*",
            "definition": {"ha-mode": "all", "ha-sync-mode": "automatic"},
        }
    ],
    "exchanges": [{"name": "amq.rabbitmq.trace", "vhost": "shop", "type": "topic"}],
    "queues": [{"name": "jobs", "vhost": "shop", "durable": True, "arguments": []}],
}


def spoiled(section, index, **fields):
    document = copy.deepcopy(SAMPLE)
    document[section][index] |= fields
    return document


@story()
async def test_a_bad_entry_is_named_and_nothing_changes(cluster):
    [api] = await start(cluster)
    before = await api.get("definitions")
    for document, *fragments in [
        (spoiled("bindings", 8, destination="typo"), "bindings[8]", "no queue 'typo'"),
        (spoiled("queues", 2, durable=False), "queues[2] (name 'parked'", "non-durable"),
        (spoiled("queues", 0, arguments={"x-max-length": "9"}), "'strays'", "x-max-length"),
        (spoiled("exchanges", 1, type="ring"), "'orders'", "ring"),
        (spoiled("policies", 2, definition={"max-aeg": "7D"}), "keep-a-week", "mean 'max-age'"),
        (spoiled("permissions", 0, user="ghost"), "permissions[0]", "user 'ghost' not found"),
        (spoiled("permissions", 0, read="("), "permissions[0]", "invalid pattern"),
        (spoiled("users", 0, password_hash="AAAA"), "'checkout'", "wrong length"),
        (spoiled("parameters", 0, component="tracing"), "parameters[0]", "'tracing'"),
        (SAMPLE | {"bindings": [7]}, "bindings[0]"),
        (SAMPLE | {"queus": []}, "did you mean 'queues'"),
        ({"kind": "Queue"}, "not definitions"),
    ]:
        answer = await api("POST", "definitions", document)
        assert answer.status == 400
        assert all(fragment in answer.reason for fragment in fragments), answer.reason
        assert await api.get("definitions") == before


@story()
async def test_a_dry_run_says_what_is_new_and_changes_nothing(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "vhosts/bookshop")
    before = await api.get("definitions")
    plan = await api.ok("POST", "definitions", SAMPLE, dry_run="true")
    assert [step["new"] for step in plan if step["section"] == "vhosts"] == [False, True]
    assert await api.get("definitions") == before


@story()
async def test_an_export_survives_a_restart_and_imports_as_itself(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await api.ok(
        "POST", "definitions", json.dumps(SAMPLE, indent=1).replace("\n", "\r\n").encode("utf-16")
    )
    await api.ok("PUT", "user-limits/checkout/max-connections", {"value": 3})
    await api.ok("POST", "definitions/bookshop", {"queues": [{"name": "untyped"}]})
    exported = await api.get("definitions")
    await node.stop()
    node.start()
    await cluster.ready()
    assert await Api(node).get("definitions") == exported
    node.wipe()
    node.start()
    await cluster.ready()
    api = Api(node)
    await api.ok("POST", "definitions", exported)
    assert await api.get("definitions") == exported


@story()
async def test_an_old_export_keeps_its_passwords_and_its_mirrors_become_replicas(cluster):
    api, *_ = await start(cluster, 3)
    await api.ok("POST", "definitions", FROM_RABBITMQ_3)
    assert (await api.get("whoami", auth=("old", "secret")))["tags"] == [
        "monitoring",
        "policymaker",
    ]
    assert (await api("GET", "whoami", auth=("by-certificate", ""))).status == 401
    assert await api.get("vhost-limits/shop") == [{"vhost": "shop", "value": {"max-queues": 5}}]
    group = cluster.nodes[0].parts.catalog.now.vhost("shop").queue("jobs").group
    await cluster.until(lambda: len(cluster.replicas(group)) == 3)


@story()
async def test_a_large_import_takes_few_log_entries_and_lists_whole(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    names = [f"q{number:04}" for number in range(600)]
    before = node.parts.cluster.metadata.applied_index
    await api.ok("POST", "definitions/%2F", {"queues": [{"name": name} for name in names]})
    assert node.parts.cluster.metadata.applied_index - before < 20
    listed = await api.get("queues", columns="name,state,message_stats.publish")
    assert listed == [
        {"name": name, "state": "running", "message_stats": {"publish": 0}} for name in names
    ]


@story()
async def test_whole_numbers_written_with_a_point_are_integers(cluster):
    [api] = await start(cluster)
    document = json.loads(json.dumps(SAMPLE), parse_int=float)
    await api.ok("POST", "definitions", document)
    await api.ok("POST", "definitions", SAMPLE)
    assert b'"x-max-length":10000,' in (await api("GET", "queues/bookshop/strays")).body


@story()
async def test_a_binding_with_an_empty_key_is_deleted_without_naming_the_key(cluster):
    [api] = await start(cluster)
    path = "bindings/%2F/e/amq.direct/e/amq.topic"
    for key in ("", "kept"):
        await api.ok("POST", path, {"routing_key": key})
    await api.ok("DELETE", f"{path}/")
    assert [binding["routing_key"] for binding in await api.get(path)] == ["kept"]


@story()
async def test_a_limit_that_exists_is_not_reported_as_new(cluster):
    [api] = await start(cluster)
    limit = {"component": "vhost-limits", "vhost": "/", "value": {"max-queues": 5}}
    for is_new in (True, False):
        [step] = await api.ok("POST", "definitions", {"parameters": [limit]}, dry_run="true")
        assert step["new"] is is_new
        await api.ok("POST", "definitions", {"parameters": [limit]})


@story()
async def test_exchanges_from_lavinmq_route_as_they_did_there(cluster):
    [api] = await start(cluster)
    exchanges = [
        {"name": "main", "arguments": {"x-alternate-exchange": "spread"}},
        {"name": "spread", "type": "x-consistent-hash", "arguments": {"x-hash-on": "shop"}},
        {"name": "later", "type": "x-delayed-exchange", "arguments": {"x-delayed-type": "topic"}},
    ]
    bound = {"source": "spread", "destination_type": "queue", "routing_key": "1"}
    export = {
        "lavinmq_version": "2.9.0",
        "exchanges": exchanges,
        "queues": [{"name": name} for name in "ab"],
        "bindings": [bound | {"destination": name} for name in "ab"],
    }
    await api.ok("POST", "definitions/%2F", export)
    for shop in range(20):
        message = {"routing_key": "", "payload": "", "payload_encoding": "string"}
        message["properties"] = {"headers": {"shop": str(shop)}}
        await api.ok("POST", "exchanges/%2F/main/publish", message)
    depths = [queue["messages"] for queue in await api.get("queues")]
    assert sum(depths) == 20 and all(depths)
    assert (await api.get("exchanges/%2F/later"))["type"] == "x-delayed-message"

    ann = await api.add_user("ann", "management", write="^mine$")
    assert (await api("PUT", "exchanges/%2F/mine", exchanges[0], auth=ann)).status == 401
