"""The verbs of `leveret ctl`, against a real node."""

import csv
import json
import stat

import pika
import pytest

from chaos.clusters.base import wait_for
from tests.broker.cli.support import Operator

HOSTILE = "a\x1b[2J\tb\x9b\u202e/?#%"
ESCAPED = r"a\x1b[2J\tb\x9b\u202e/?#%"


def connect(operator, user="guest", password="guest"):
    login = pika.PlainCredentials(user, password)
    return pika.BlockingConnection(
        pika.ConnectionParameters(operator.node.host, 5672, operator.vhost, login)
    )


def test_queues_are_listed_with_the_columns_asked_for(operator):
    operator.declare("jobs")
    operator.declare("日本", "classic")
    operator.publish("jobs", "one", "two")
    assert operator.ctl("list_queues") == "name\tmessages\njobs\t2\n日本\t0\n"
    assert operator.ctl("-s list_queues type,name") == "quorum\tjobs\nclassic\t日本\n"
    assert operator.ctl("list_queues name messages durable --formatter pretty_table") == (
        "name  messages  durable\njobs         2  true\n日本         0  true\n"
    )
    assert operator.ctl("list_queues name members --formatter=csv -s") == "jobs,[n1]\n日本,[n1]\n"
    assert operator.json("list_queues name message_stats.publish --local")[0] == {
        "name": "jobs",
        "message_stats.publish": 2,
    }
    assert operator.json("list_queues --offline") == []
    assert "did you mean messages?" in operator.error("ctl list_queues name mesages")


def test_names_and_bodies_cannot_steer_the_terminal(operator):
    operator.declare(HOSTILE)
    operator.publish(HOSTILE, f"{HOSTILE}\r\n")  # A queue's name has no line breaks.
    assert operator.ctl("-s list_queues") == f"{ESCAPED}\t1\n"
    assert f"payload\t{ESCAPED}\\r\\n\n" in operator.ctl("peek", HOSTILE)
    assert operator.json("list_queues name") == [{"name": HOSTILE}]
    for formatter in ("json", "csv", "pretty_table"):
        assert operator.ctl("list_bindings --formatter", formatter).replace("\n", "").isprintable()
    assert ESCAPED in operator.ctl("delete_queue", HOSTILE)
    assert ESCAPED in operator.error("ctl delete_queue", HOSTILE)


@pytest.mark.parametrize(
    ("text", "written"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1", "@SUM(A1)", " =1", '=A("b,c")')),
        ("a;=1+1;", "a;'=1+1;"),
        ("a-b,=c", "a-b,=c"),
    ],
)
def test_users_text_is_no_formula_in_any_column_of_csv(operator, text, written):
    def cells(line, *arguments):
        return list(csv.reader(operator.ctl(f"--formatter csv {line}", *arguments).splitlines()))

    operator.declare(text)
    operator.publish(text, text)
    operator.ctl("set_policy --priority -1 --", text, "^$", '{"max-length": 1}')
    assert cells("-s list_bindings destination_name routing_key") == [[written, written]]
    assert cells("-s list_policies name priority") == [[written, "-1"]]
    assert ["payload", written] in cells("peek --", text)
    assert operator.json("list_queues name") == [{"name": text}]
    assert [len(row) for row in cells("delete_queue --", text)] == [1]


def test_messages_are_seen_moved_and_purged(operator):
    operator.declare("parked")
    operator.declare("jobs")
    operator.declare("log", "stream")
    operator.publish("parked", "one", "two", "three")
    operator.publish("log", "first", "second")
    assert operator.json("peek parked 2")["payload"] == "two"
    assert operator.json("peek log 2")["payload"] == "second"
    assert "no ready message at position 4" in operator.error("ctl peek parked 4")
    assert "Moved 2 messages" in operator.ctl("move_messages parked jobs --count 2")
    assert operator.ctl("-s list_queues") == "jobs\t2\nlog\t2\nparked\t1\n"
    assert "not empty" in operator.error("ctl delete_queue jobs --if-empty")
    operator.ctl("purge_queue jobs")
    operator.ctl("delete_queue jobs -e")
    assert operator.ctl("-s list_queues name") == "log\nparked\n"


def test_dead_letters_are_replayed_and_single_messages_picked_out(operator):
    operator.declare("dead")
    operator.declare("jobs", x_dead_letter_exchange="", x_dead_letter_routing_key="dead")
    operator.publish("jobs", "one", "poison", "odd", "four")
    operator.ctl("get queue=jobs count=4 ackmode=reject_requeue_false")
    wait_for(lambda: "dead\t4" in operator.ctl("list_queues"), "dead letters")
    operator.ctl("delete_message dead 2 --id", operator.json("peek dead 2")["id"])
    assert "Moved 1 message" in operator.ctl("move_messages dead jobs --position 2")
    assert "left 2 other" in operator.ctl("replay_dead_letters dead --header tenant=7")
    assert "NAME=VALUE" in operator.error("ctl replay_dead_letters dead --header tenant")
    assert "Replayed 2 dead" in operator.ctl(
        "replay_dead_letters dead --queue jobs --newer-than 1h"
    )
    assert [operator.json("peek jobs", n)["payload"] for n in (1, 2, 3)] == ["odd", "one", "four"]
    assert [each["moved"] for each in operator.json("list_moves dead")] == [1, 0, 2]
    assert "has ended" in operator.ctl("cancel_move dead 3")
    assert "has no move 9" in operator.error("ctl cancel_move dead 9")


def test_a_move_says_how_far_it_got(operator):
    operator.declare("parked")
    operator.declare("small", "classic", x_max_length=1, x_overflow="reject-publish")
    operator.publish("parked", "one", "two", "three")
    assert "stopped after 1 message:" in operator.error("ctl move_messages parked small")
    assert operator.ctl("-s list_queues") == "parked\t2\nsmall\t1\n"


@pytest.mark.parametrize(
    ("noun", "plural"), [("policy", "policies"), ("operator_policy", "operator_policies")]
)
def test_a_policy_is_set_listed_and_cleared(operator, noun, plural):
    operator.declare("jobs")
    operator.ctl(f"""set_{noun} Cap ".*" '{{"max-length":5}}' --apply-to queues --priority -1""")
    assert operator.ctl(f"-s list_{plural}").split("\t")[1:] == [
        *("Cap", ".*", "queues", '{"max-length":5}', "-1\n")
    ]
    assert operator.ctl("-s list_queues", noun) == "Cap\n"
    assert "did the shell take" in operator.error(f"ctl set_{noun} Cap . {{max-length:5}}")
    assert "max-length" in operator.error(f"""ctl set_{noun} Cap . '{{"max-length":"x"}}'""")
    operator.ctl(f"clear_{noun} Cap")
    assert operator.json(f"list_{plural}") == []


def test_a_user_from_creation_to_deletion(operator):
    operator.ctl("add_user ann", stdin="pä:ss word\r\n")
    assert "already exists" in operator.error("ctl add_user ann other")
    operator.ctl("set_user_tags ann monitoring policymaker")
    operator.ctl("set_permissions ann '^$' 'w.*' '.*'")
    assert operator.ctl("-s list_user_permissions ann") == f"{operator.vhost}\t^$\tw.*\t.*\n"
    assert "ann\t^$\tw.*\t.*\n" in operator.ctl("list_permissions")
    connect(operator, "ann", "pä:ss word").close()

    operator.ctl("change_password ann new")
    assert "ann\t[monitoring, policymaker]\n" in operator.ctl("list_users")
    as_ann = {"LEVERET_USER": "ann", "LEVERET_PASSWORD": "new"}
    assert "'ann'" in operator.ctl("ping", **as_ann)
    assert "administrator" in operator.error("ctl list_users", **as_ann)
    operator.ctl("clear_password ann")
    assert "refused the login of 'ann'" in operator.error("ctl ping", **as_ann)

    operator.ctl("set_permissions_globally ann a b c")
    assert len(operator.json("list_user_permissions ann")) == len(operator.json("list_vhosts"))
    operator.ctl("clear_permissions ann")
    assert "ann" not in operator.ctl("list_permissions")
    operator.ctl("delete_user ann")
    assert "ann" in operator.error("ctl change_password ann again")
    assert "ann" not in operator.ctl("list_users")


def test_topic_permissions_and_an_empty_name_that_would_mean_all(operator):
    for exchange in ("amq.topic", "other"):
        operator.ctl("set_topic_permissions guest", exchange, "^w", "^r")
    assert "must not be empty" in operator.error("ctl clear_topic_permissions guest ''")
    operator.ctl("clear_topic_permissions guest other")
    assert operator.ctl("-s list_topic_permissions") == "guest\tamq.topic\t^w\t^r\n"
    operator.ctl("clear_topic_permissions guest")
    assert operator.json("list_user_topic_permissions guest") == []


def test_limits_and_metadata(operator):
    operator.ctl("""set_vhost_limits '{"max-queues": 3, "max-connections": 9}'""")
    operator.ctl("""set_vhost_limits '{"max-queues": 4}'""")
    assert operator.json("list_vhost_limits")[0]["limits"] == {"max-queues": 4}
    operator.ctl("clear_vhost_limits")
    assert operator.json("list_vhost_limits") == []
    operator.ctl("""set_user_limits guest '{"max-channels": 70}'""")
    assert operator.ctl("-s list_user_limits --user guest") == 'guest\t{"max-channels":70}\n'
    operator.ctl("clear_user_limits guest all")
    assert operator.json("list_user_limits --global") == []

    operator.ctl("update_vhost_metadata --tags a,b --default-queue-type stream", operator.vhost)
    listed = operator.ctl("list_vhosts name tags default_queue_type")
    assert f"{operator.vhost}\t[a, b]\tstream\n" in listed
    assert "misspelt" in operator.error("ctl update_vhost_metadata misspelt --tags a")
    operator.ctl("set_global_parameter answer [42]")
    assert "answer\t[42]\n" in operator.ctl("list_global_parameters")
    operator.ctl("clear_global_parameter answer")
    assert "answer" not in operator.ctl("list_global_parameters")


@pytest.mark.parametrize(
    "close", ["close_connection '{}'", "close_all_connections", "close_all_user_connections guest"]
)
def test_clients_are_listed_and_closed(operator, close):
    operator.declare("log", "stream")
    channel = connect(operator).channel()
    channel.basic_qos(prefetch_count=7)
    channel.basic_consume("log", print, consumer_tag="reader")
    assert operator.ctl("-s list_consumers queue_name consumer_tag prefetch_count") == (
        "log\treader\t7\n"
    )
    wait_for(lambda: "log\treader" in operator.ctl("list_stream_consumers"), "the reader")
    [listed] = operator.json("list_channels connection consumer_count")
    assert listed["consumer_count"] == 1
    assert operator.json("list_connections name") == [{"name": listed["connection"]}]
    operator.ctl(close.format(listed["connection"]), "back at\nnoon")
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"back at.*noon"):
        channel.connection.sleep(10)
    wait_for(lambda: not operator.json("list_connections"), "the connection to go")


def test_an_export_is_private_and_can_fill_another_vhost(operator, tmp_path):
    operator.declare("jobs")
    operator.ctl("export_definitions", file := tmp_path / "export.json")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert json.loads(file.read_text()) == operator.json("export_definitions -")
    assert "cannot write" in operator.error("ctl export_definitions", tmp_path / "no" / "such")
    operator.ctl("import_definitions --vhost /", file)
    root = Operator(operator.node)
    assert "jobs\tquorum" in root.ctl("list_queues name type")
    root.ctl("delete_queue jobs")


def test_a_node_of_another_cluster_is_not_taken_for_this_one(operator):
    operator.declare("jobs")
    assert "not a node of the cluster" in operator.error("ctl -n rabbit@prod delete_queue jobs")
    assert operator.ctl("-n n1 -s list_queues name") == "jobs\n"


def test_status_and_checks(operator):
    status = operator.json("status")
    assert (status["name"], status["state"]) == ("n1", "running")
    assert "amqp:5672" in status["listeners"]
    operator.ctl("set_cluster_name shop")
    assert operator.json("cluster_status")["cluster_name"] == "shop"
    assert "amq.topic\ttopic\n" in operator.ctl("list_exchanges")
    assert "quorum_queue\tenabled\n" in operator.ctl("list_feature_flags")
    for verb in ("check_running", "check_alarms", "check_local_alarms", "enable_feature_flag all"):
        assert operator.json(verb)["result"] == "ok"
    assert "waited 0.1 s for 2 running nodes" in operator.error("ctl await_online_nodes 2 -t 0.1")


def test_a_super_stream_is_added_and_deleted(operator):
    operator.ctl("add_super_stream bills --max-length-bytes 20gb --max-age PT10M30S")
    operator.ctl("add_super_stream sales --binding-keys eu,us --max-age 7D")
    queues = {
        each["name"]: each["arguments"] for each in operator.json("list_queues name arguments")
    }
    assert list(queues) == ["bills-0", "bills-1", "bills-2", "sales-eu", "sales-us"]
    limits = {"x-max-length-bytes": 20 * 10**9, "x-max-age": "630s"}
    assert queues["bills-2"] == {"x-queue-type": "stream", **limits}
    assert "exists" in operator.error("ctl add_super_stream bills")
    assert "x-max-age" in operator.error("ctl add_super_stream other --max-age soon")
    operator.ctl("delete_super_stream bills")
    assert operator.ctl("-s list_queues name") == "sales-eu\nsales-us\n"
