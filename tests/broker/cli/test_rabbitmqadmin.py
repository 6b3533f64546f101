"""The forms of rabbitmqadmin 1 and 2, in `leveret ctl` and under their own name."""

import json
import shlex

import pika
import pytest

from tests.broker.cli.support import Operator, leveret, one_line_error


@pytest.fixture
def admin(operator, tmp_path):
    """Runs `rabbitmqadmin` in the operator's vhost."""

    def run(line, **environment):
        place = ["-H", operator.node.host, "-V", operator.vhost]
        result = leveret(
            "rabbitmqadmin", *place, *shlex.split(line), HOME=str(tmp_path), **environment
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


VERSION_1 = """
declare exchange name=orders type=topic durable=false internal=False
declare queue name=jobs queue_type=quorum arguments='{"x-delivery-limit": 5}'
declare queue name=s queue_type=stream arguments='{"x-max-age": "7D"}'
declare binding source=orders destination=jobs destination_type=queue routing_key=a=b.#
declare policy name=cap pattern=^j definition='{"max-length": 9}' apply-to=queues priority=-2
declare operator_policy name=top pattern=. definition='{"max-length": 99}'
declare vhost_limit name=max-queues value=5
"""
VERSION_2 = """
exchanges declare --name orders --type topic --durable false
queues declare --name jobs --type quorum --arguments '{"x-delivery-limit": 5}'
streams declare --name s --expiration 7D
exchanges bind --source orders --destination-type queue --destination jobs --routing-key a=b.#
policies set --name cap --pattern ^j --definition '{"max-age":"1D"}' --apply-to queues --priority -2
policies patch --name cap --definition '{"max-length": 1}'
policies update_definitions_of_all_in --definition-key max-length --new-value 9
policies delete_definition_keys --name cap --definition-keys max-age,absent
declare operator_policy --name top --pattern . --definition '{"max-length": 99}'
vhost_limits declare --name max-queues --value 5
"""
UNDO_1 = """
delete binding source=orders destination_type=queue destination=jobs properties_key=a%3Db.%23
delete queue name=jobs
delete queue name=s
delete exchange name=orders
delete policy name=cap
delete operator_policy name=top
delete vhost_limit name=max-queues
"""
UNDO_2 = """
bindings delete --source orders --destination jobs --routing-key a=b.#
bindings delete --source orders --destination jobs --routing-key a=b.# --idempotently
streams delete --name s
queues delete --name s --idempotently
queues delete_multiple --name-pattern ^j --approve
exchanges delete --name orders
policies delete --name cap
operator_policies delete --name top
vhost_limits delete --name max-queues
"""


@pytest.mark.parametrize(("script", "undo"), [(VERSION_1, UNDO_1), (VERSION_2, UNDO_2)], ids="12")
def test_both_versions_declare_and_delete_the_same_topology(operator, script, undo):
    empty = operator.json("export_definitions -")
    for line in script.strip().splitlines():
        operator.ctl(line)
    assert operator.ctl(
        "-s list queues name type arguments.x-delivery-limit arguments.x-max-age"
    ) == ("jobs\tquorum\t5\t\ns\tstream\t\t7D\n")
    assert "orders\ttopic\tfalse\n" in operator.ctl("exchanges list --columns name,type,durable")
    assert "orders\tjobs\ta=b.#\n" in operator.ctl("list bindings")
    assert operator.ctl("-s policies list name apply-to priority definition") == (
        'cap\tqueues\t-2\t{"max-length":9}\n'
    )
    assert operator.ctl("-s streams list name") == "s\n"
    assert operator.json("list vhost_limits")[0]["value"] == {"max-queues": 5}
    for line in undo.strip().splitlines():
        operator.ctl(line)
    assert operator.json("export_definitions -") == empty


def test_a_blanket_policy_comes_last_and_an_override_first(operator):
    operator.ctl("""policies declare_blanket --name all --definition '{"max-length": 1}'""")
    operator.ctl("""policies declare_override --name all --definition '{"overflow":"drop-head"}'""")
    assert [tuple(row.values()) for row in operator.json("policies list priority definition")] == [
        (-20, {"max-length": 1}),
        (80, {"max-length": 1, "overflow": "drop-head"}),
    ]


def test_version_1_puts_a_message_back_and_version_2_takes_it(operator):
    operator.ctl("declare queue name=jobs")
    published = "publish routing_key=jobs payload='a=1 é' properties='{\"priority\": 3}'"
    assert operator.ctl(published) == "Message published\n"
    assert "NOT routed" in operator.ctl("-q publish message -k nowhere -m lost")
    for line in ("get queue=jobs", "get queue=jobs count=5", "get messages -q jobs -c 5"):
        [message] = operator.json(line)
        assert (message["payload"], message["properties"]) == ("a=1 é", {"priority": 3})
    assert operator.json("get queue=jobs") == []


def test_a_binary_payload_goes_from_a_pipe_to_a_file_and_is_not_taken_unless_saved(
    operator, tmp_path
):
    operator.ctl("declare queue name=jobs")
    operator.ctl("publish routing_key=jobs", stdin=(payload := bytes(range(256))))
    take = "get queue=jobs ackmode=ack_requeue_false"
    assert "No such file" in operator.error(f"ctl {take}", f"payload_file={tmp_path}/no/file")
    (file := tmp_path / "body").write_bytes(b"older and longer" * 100)
    operator.ctl(take, f"payload_file={file}")
    assert "no ready message" in operator.error(f"ctl {take}", f"payload_file={file}")
    assert file.read_bytes() == payload


@pytest.mark.parametrize(
    "declaration",
    [
        "declare user name=ann password=rye tags=management --username guest --password guest",
        "-u guest -p guest users declare --name ann --password rye --hashing-algorithm SHA512",
    ],
)
def test_a_new_users_password_is_told_from_the_login(operator, admin, declaration):
    admin(declaration)
    admin("permissions declare --username ann --configure '' --write '' --read ''")
    login = pika.PlainCredentials("ann", "rye")
    with pika.BlockingConnection(
        pika.ConnectionParameters(operator.node.host, 5672, operator.vhost, login)
    ):
        assert "| ann " in admin("users connections -u ann")
    admin("delete user name=ann")


def test_tables_have_the_formats_of_version_1(admin):
    for name in ("a", "long"):
        admin(f"declare queue name={name}")
    rule = "+------+----------+\n"
    rows = "| a    | 0        |\n| long | 0        |\n"
    assert admin("list queues") == f"{rule}| name | messages |\n{rule}{rows}{rule}"
    assert admin("-f tsv -q list queues name durable -S name -R") == "long\tTrue\na\tTrue\n"
    assert admin("queues list --page 2 --page-size 1 --non-interactive") == "long\t0\n"
    assert admin("-f bash list queues") == "a long\n"
    assert admin("-f kvp list queues").startswith('name="a" messages="0"\n')
    assert admin("-f long list queues").startswith("name: a\nmessages: 0\n")
    assert json.loads(admin("list queues -f raw_json"))[0]["durable"] is True
    assert admin("list queues name -f raw_json") == '[{"name":"a"},{"name":"long"}]\n'
    assert admin("list policies") == "No items\n"


@pytest.mark.parametrize(
    "section",
    [
        "hostname = {host}\nport = 15672\nssl = False\nvhost = {vhost}  # A remark.",
        '  hostname = "{host}"\n    virtual_host = \'{vhost}\'\ntls = false # A "remark".',
    ],
    ids=["ini", "toml"],
)
def test_the_configuration_file_of_either_version_names_the_node(operator, tmp_path, section):
    text = "[staging]\n" + section.format(host=operator.node.host, vhost=operator.vhost)
    (tmp_path / ".rabbitmqadmin.conf").write_text(text, "utf-8-sig", newline="\r\n")
    line, home = ["rabbitmqadmin", "declare", "queue", "name=q", "-N"], str(tmp_path)
    assert leveret(*line, "staging", HOME=home).exit_code == 0
    assert operator.ctl("-s list queues name") == "q\n"
    assert leveret(*line, "staging", HOME=home, RABBITMQADMIN_PASSWORD="wrong").exit_code == 65
    assert "no section [live]" in leveret(*line, "live", HOME=home).stderr


def test_definitions_go_from_one_vhost_to_another(node, operator, tmp_path):
    operator.ctl("declare queue name=jobs")
    operator.ctl("export", tmp_path / "one.json")
    copy = Operator(node, "copy")
    copy.ctl("declare vhost name=copy")
    copy.ctl("definitions import_into_vhost --file", tmp_path / "one.json")
    assert copy.ctl("-s queues list name") == "jobs\n"
    assert "users" in operator.json("definitions export")
    copy.ctl("vhosts delete --name copy")


@pytest.mark.parametrize(
    "line",
    [
        *(f"list {noun}" for noun in ("connections", "channels", "consumers", "nodes", "users")),
        *(f"{noun} list" for noun in ("vhosts", "permissions", "parameters", "feature_flags")),
        *(f"show {noun}" for noun in ("overview", "churn", "endpoint")),
        *(f"health_check {check}" for check in ("local_alarms", "port_listener --port 5672")),
        "feature_flags enable_all",
        "rebalance queues",
        "passwords salt_and_hash rye",
    ],
)
def test_a_report_prints_something(admin, line):
    assert admin(line).strip()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("declare queue nam=q", "did you mean name=?"),
        ("declare queue name=a name=b", "given twice"),
        ("declare queue durable=true", "Missing option '--name'"),
        ("declare queue name=q durable=perhaps", "not a valid boolean"),
        ("declare queue name=q arguments={x:1}", "did the shell take its double quotes?"),
        ("""declare stream name=q arguments='{"x-queue-type":"quorum"}'""", "contradicts"),
        ("declare queu name=q", "queu"),
        ("declare", "one of these must follow"),
        ("declare user name=ann tags=", "either a password or its hash"),
        ("queues delete_multiple --name-pattern .", "--approve"),
        ("-u ann -p rye list queues", "leveret rabbitmqadmin"),
    ],
)
def test_a_wrong_form_is_named_before_anything_is_sent(line, expected):
    assert expected in one_line_error(leveret("ctl", "--url", "127.0.0.1:1", *shlex.split(line)))
