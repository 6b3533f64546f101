"""`leveret apply`, against a real node."""

import json

import pika
import pytest

from tests.broker.cli.support import Operator
from tests.paths import SAMPLES

TOPOLOGY = (SAMPLES / "topology.yaml").read_text().replace('  vhost: "/"\n', "")


def manifest(kind, spec):
    return f"---\napiVersion: rabbitmq.com/v1beta1\nkind: {kind}\nspec: {{{spec}}}\n"


def apply(operator, text, options=""):
    result = operator.run(f"apply --json -f - {options}", stdin=text)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_sample_export_applies_and_exports_again_with_its_passwords(node):
    operator, text = Operator(node, vhost=None), (SAMPLES / "definitions.json").read_text()
    apply(operator, text)
    sample, exported = json.loads(text), operator.json("export_definitions -")
    for kind in (
        "users",
        "permissions",
        "policies",
        "parameters",
        "exchanges",
        "queues",
        "bindings",
    ):
        assert [entry for entry in sample[kind] if entry not in exported[kind]] == []
    assert {row["result"] for row in apply(operator, json.dumps(exported))} == {"exists"}
    login = pika.PlainCredentials("checkout", "checkout-example")
    pika.BlockingConnection(pika.ConnectionParameters(node.host, 5672, "bookshop", login)).close()


def test_the_sample_manifests_apply_after_a_dry_run_that_changes_nothing(operator):
    before = operator.json("export_definitions -")
    assert [row["result"] for row in apply(operator, TOPOLOGY, "--dry-run")] == ["new"] * 9
    assert operator.json("export_definitions -") == before
    apply(operator, TOPOLOGY)
    exported = operator.json("export_definitions -")
    assert [len(exported[kind]) for kind in ("exchanges", "bindings")] == [2, 3]
    assert operator.ctl("-s list_queues name type policy").splitlines() == [
        *("orders.history\tstream\t", "orders.payment\tquorum\torder-failures", "parked\tclassic\t")
    ]
    assert [row["result"] for row in apply(operator, TOPOLOGY)] == ["exists"] * 9


def test_an_export_of_rabbitmq_3_keeps_its_mirroring_policy(operator):
    policy = {"name": "ha", "pattern": "", "definition": {"ha-mode": "all"}}
    queue = {"name": "old", "durable": True, "auto_delete": False, "arguments": {}}
    export = {"rabbit_version": "3.8.9", "policies": [policy], "queues": [queue]}
    apply(operator, json.dumps(export))
    assert operator.ctl("-s list_queues name type policy") == "old\tclassic\tha\n"


def test_only_replicated_queues_are_durable_unasked(operator):
    specs = ["name: a, type: quorum", "name: b, arguments: {x-queue-type: stream}", "name: c"]
    apply(operator, "".join(manifest("Queue", spec) for spec in specs))
    assert operator.ctl("-s list_queues name durable") == "a\ttrue\nb\ttrue\nc\tfalse\n"


def test_a_directory_is_applied_as_one_in_any_order(operator, tmp_path):
    cap = "name: cap, vhost: shop, pattern: ., definition: {max-length: 5}"
    (tmp_path / "a.yaml").write_text(manifest("Queue", "name: jobs, vhost: shop, durable: true"))
    (tmp_path / "b.yml").write_text(manifest("OperatorPolicy", cap))
    limits = "limits: {queues: 9, connections: null}"
    vhost = manifest("Vhost", f"name: shop, defaultQueueType: quorum, {limits}")
    (tmp_path / "c.yaml").write_text(vhost)
    (tmp_path / "README.md").write_text("Not a manifest.")
    assert operator.run("apply -f", tmp_path).exit_code == 0
    assert operator.ctl("-s -p shop list_queues type operator_policy") == "quorum\tcap\n"
    assert operator.json("-p shop list_vhost_limits")[0]["limits"] == {"max-queues": 9}


@pytest.mark.parametrize(
    ("kind", "spec", "expected"),
    [
        ("Queue", "name: q, type: ring", "ring"),
        ("Queue", "name: q, type: quorum, durable: false", "durable"),
        ("Queue", "name: q, autodelete: true", "did you mean autoDelete?"),
        ("Queue", "name: 2024", "spec.name`; put it in quotes"),
        ("Queue", "name: q, type: quorum, arguments: {x-queue-type: stream}", "differ"),
        ("Queue", "name: q, vhost: nowhere", "nowhere"),
        ("Binding", "source: orders, destination: gone, destinationType: queue", "gone"),
        ("Policy", "name: p, pattern: '(', definition: {max-length: 1}", "("),
        ("Shovel", "name: s", "kind must be one of"),
    ],
)
def test_a_bad_manifest_is_named_and_nothing_changes(operator, kind, spec, expected):
    error = operator.error("apply -f -", stdin=TOPOLOGY + manifest(kind, spec))
    place = f"Error: standard input, line {len(TOPOLOGY.splitlines()) + 2} ({kind}"
    assert error.startswith(place) and expected in error.removeprefix(place)
    assert operator.json("list_queues") == operator.json("list_policies") == []


def test_a_bad_entry_is_named_by_its_place_in_its_own_file(operator, tmp_path):
    (tmp_path / "a.json").write_text('{"queues": [{"name": "a"}, {"name": "b"}]}')
    (tmp_path / "b.json").write_text('{"queues": [{"name": "c", "durable": "perhaps"}]}')
    assert "b.json: queues[0] (name 'c'" in operator.error("apply -f", tmp_path)
    (tmp_path / "b.json").write_text('{"queues": [], "bindigns": [{}]}')
    assert "did you mean 'bindings'" in operator.error("apply -f", tmp_path)
    (tmp_path / "b.json").write_text('{"name": "something else"}')
    assert "b.json: expected a manifest" in operator.error("apply -f", tmp_path)
    assert operator.json("list_queues") == []
