"""`leveret apply`, against a real node."""

import json
from base64 import b64encode

import pika
import pytest

from tests.broker.cli.support import Operator
from tests.paths import SAMPLES

TOPOLOGY = (SAMPLES / "topology.yaml").read_text().replace('  vhost: "/"\n', "")


def manifest(kind, spec, metadata="", version="rabbitmq.com/v1beta1"):
    return f"---\napiVersion: {version}\nkind: {kind}\nmetadata: {{{metadata}}}\nspec: {{{spec}}}\n"


def secret(values, metadata="name: login", field="stringData"):
    return f"---\napiVersion: v1\nkind: Secret\nmetadata: {{{metadata}}}\n{field}: {{{values}}}\n"


def user(name, spec="tags: [management]", metadata=""):
    spec = f"importCredentialsSecret: {{name: login}}, {spec}"
    return manifest("User", spec, f"name: {name}, {metadata}")


def permission(reference, patterns="read: '.*'", kind="Permission"):
    return manifest(kind, f"userReference: {{name: {reference}}}, permissions: {{{patterns}}}")


def log_in(node, vhost, name, password):
    login = pika.PlainCredentials(name, password)
    pika.BlockingConnection(pika.ConnectionParameters(node.host, 5672, vhost, login)).close()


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
    log_in(node, "bookshop", "checkout", "checkout-example")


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
        ("Queu", "name: s", "kind must be one of"),
        ("Permission", "permissions: {read: .}", "either user or userReference"),
        ("Permission", "user: guest, permissions: {raed: .}", "unknown field `raed`"),
        ("Permission", "user: nobody, permissions: {}", "'nobody' not found"),
        ("TopicPermission", "user: guest, permissions: {read: .}", "exchange"),
        ("SuperStream", "name: s, partitions: 3, routingKeys: [a, b]", "one key for each"),
        ("SuperStream", "name: s, partitions: 1001", "<= 1000"),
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


def test_a_list_from_kubectl_is_unpacked(operator):
    spec = {"name": "jobs", "deletionPolicy": "retain", "arguments": None}
    item = {"apiVersion": "rabbitmq.com/v1beta1", "kind": "Queue", "spec": spec, "status": {}}
    listed = {"apiVersion": "v1", "kind": "List", "items": [item]}
    assert [row["vhost"] for row in apply(operator, json.dumps(listed))] == [operator.vhost]
    spec["type"] = "ring"
    assert "items[0] (Queue 'jobs')" in operator.error("apply -f -", stdin=json.dumps(listed))


@pytest.mark.parametrize("form", ["stringData", "data", "hash"])
def test_a_user_gets_its_login_from_the_secret_of_its_namespace(node, operator, form):
    hashed = operator.ctl("hash_password rye").strip()
    encoded = {text: b64encode(text.encode()).decode() for text in ("ann", "rye")}
    values = {
        "stringData": "username: ann, password: rye",
        "data": f"username: {encoded['ann']}, password: {encoded['rye']}",
        "hash": f"username: ann, password: ignored, passwordHash: '{hashed}'",
    }[form]
    text = (
        permission("baker")
        + permission("baker", "exchange: amq.topic, write: ^a", "TopicPermission")
        + user("baker", "limits: {channels: 4}", "namespace: bakery")
        + secret("username: other, password: other", "name: login, namespace: mill")
        + secret(values, "name: login, namespace: bakery", form.replace("hash", "stringData"))
    )
    apply(operator, text)
    log_in(node, operator.vhost, "ann", "rye")
    assert "ann\t\t\t.*\n" in operator.ctl("list_permissions")
    assert operator.ctl("-s list_topic_permissions") == "ann\tamq.topic\t^a\t\n"
    assert operator.json("list_user_limits --user ann")[0]["limits"] == {"max-channels": 4}
    assert [row["changes"] for row in apply(operator, text, "--dry-run")] == [[], [], []]
    operator.ctl("delete_user ann")


@pytest.mark.parametrize(
    ("secrets", "expected"),
    [
        (secret("password: sesame"), "has no username"),
        (secret("username: ann, password: 1234"), "put it in quotes"),
        (secret("username: YW5u, password: sesame!", field="data"), "goes in stringData"),
        (secret("username: YW5uCg==", field="data"), "line break"),
        (secret("username: ann") + secret("username: bob"), "two different Secrets"),
    ],
    ids=range(5),
)
def test_a_bad_secret_is_named_and_never_quoted(operator, secrets, expected):
    error = operator.error("apply -f -", stdin=secrets + user("baker"))
    assert expected in error and "sesame" not in error and "1234" not in error


@pytest.mark.parametrize(
    "secrets", ["", secret("username: ENC, password: ENC") + "sops: {}\n"], ids=["absent", "sops"]
)
def test_a_teams_folder_declares_what_it_can_and_says_what_it_skips(operator, tmp_path, secrets):
    (deep := tmp_path / "broker").mkdir()
    (tmp_path / "values.yaml").write_text("replicas: 3")
    (tmp_path / "database.yaml").write_text(manifest("User", "host: db", "", "k8s.mariadb.com/v1"))
    (deep / "all.yaml").write_text(
        manifest("RabbitmqCluster", "replicas: 3")
        + manifest("Shovel", "name: out, uriSecret: {name: uris}")
        + manifest("SchemaReplication", "endpoints: a")
        + manifest("Queue", "name: jobs")
        + (secrets + user("baker") + permission("baker"))
    )
    for options in ("--dry-run", ""):
        assert "--skip-missing-users" in operator.error(f"apply {options} -R -f", tmp_path)
        assert operator.ctl("-s list_queues name") == ("" if options else "jobs\n")
    operator.ctl("delete_queue jobs")
    result = operator.run("apply --skip-missing-users -R -f", tmp_path)
    assert result.exit_code == 0 and "1 in all, 1 new, 0 changed, 4 skipped" in result.stderr
    assert "RabbitmqCluster (1), User (1)" in result.stderr and "values.yaml" in result.stderr
    warnings = operator.run("apply --skip-missing-users -q -R -f", tmp_path).stderr.splitlines()
    expected = [
        "secret uris",
        "this feature",
        "kubectl get secret login",
        "its User 'baker' is skipped",
    ]
    assert all(text in line for text, line in zip(expected, warnings, strict=True))
    assert operator.ctl("-s list_queues name") == "jobs\n"


@pytest.mark.parametrize("version", ["rabitmq.com/v1beta1", "v1beta1", "rabbitmq.com/v9"])
def test_a_misspelt_api_version_does_not_pass_for_another_operators(operator, version):
    text = manifest("Queue", "name: q, rabbitmqClusterReference: {name: r}", version=version)
    assert "apiVersion must be" in operator.error("apply -f -", stdin=text)


def test_a_super_stream_is_the_one_that_ctl_makes_and_can_grow(operator):
    def sales(partitions):
        spec = f"name: sales, partitions: {partitions}"
        return manifest("SuperStream", spec, "name: sales", "rabbitmq.com/v1alpha1")

    operator.ctl("add_super_stream sales --partitions 3")
    expected = operator.json("export_definitions -")
    operator.ctl("delete_super_stream sales")
    apply(operator, sales(2))
    grown = [row["name"] for row in apply(operator, sales(3)) if row["result"] == "new"]
    assert grown == ["sales-2", "sales -> sales-2 (2)"]
    assert operator.json("export_definitions -") == expected


def test_a_dry_run_shows_each_field_that_would_change(operator):
    def files(password, limit, read, definition):
        return (
            secret(f"username: ann, password: {password}")
            + user("ann", f"limits: {{connections: {limit}}}")
            + permission("ann", f"read: {read}")
            + manifest("Policy", f"name: cap, pattern: ., definition: {{{definition}}}")
        )

    apply(operator, files("rye", 1, "a", "max-length: 1, message-ttl: 5"))
    changed = files("spelt", 2, "b", "max-length: 2") + manifest("Queue", "name: q")
    result = operator.run("apply --dry-run -f -", stdin=changed)
    assert [line.split("\t")[3:] for line in result.stdout.splitlines()[1:]] == [
        ["exists", 'password: "(hidden)" -> "(new)", limits.max-connections: 1 -> 2'],
        ["exists", 'read: "a" -> "b"'],
        ["exists", "definition.max-length: 1 -> 2, definition.message-ttl: 5 -> unset"],
        ["new", 'durable: false, auto_delete: false, arguments.x-queue-type: "classic"'],
    ]
    assert "1 new, 3 changed" in result.stderr
    assert apply(operator, changed)[1]["changes"] == [{"field": "read", "old": "a", "new": "b"}]
    operator.ctl("delete_user ann")


def test_a_queue_with_other_settings_stops_apply_but_not_an_import(operator):
    operator.declare("jobs")
    export = '{"queues": [{"name": "jobs", "type": "stream"}, {"name": "more"}]}'
    assert "nothing was changed" in operator.error("apply -f -", stdin=export)
    result = operator.run("ctl import_definitions", stdin=export)
    assert result.exit_code == 0 and "Skipped standard input: queues[0]" in result.stderr
    assert operator.ctl("-s list_queues name type") == "jobs\tquorum\nmore\tclassic\n"
