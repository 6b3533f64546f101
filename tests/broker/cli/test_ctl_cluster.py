"""An operator's day with three real nodes."""

import pytest

from chaos.clusters.base import wait_for
from chaos.clusters.processes import process_cluster
from tests.broker.cli.support import Operator


@pytest.fixture(scope="module")
def cluster():
    with process_cluster() as ready:
        yield ready


@pytest.fixture
def operator(cluster):
    operator = Operator(cluster.nodes[0])
    yield operator
    for queue in operator.json("list_queues name"):
        operator.ctl("delete_queue", queue["name"])


def parts(replicas):
    return {replica["node"]: replica["membership"] for replica in replicas}


def column(operator, name):
    return {queue["name"]: queue[name] for queue in operator.json("list_queues name", name)}


def test_replicas_are_where_they_were_asked_for_when_the_command_returns(operator):
    operator.declare("jobs")
    operator.declare("log", "stream")
    operator.publish("log", "one", "two")
    operator.ctl("delete_member jobs n3")
    assert parts(operator.json("quorum_status jobs")) == {"n1": "voter", "n2": "voter"}
    operator.ctl("add_member jobs n3 --membership non_voter")
    assert parts(operator.json("quorum_status jobs"))["n3"] == "non_voter"
    operator.ctl("delete_replica log n2")
    operator.ctl("add_replica log n2")
    status = operator.json("stream_status log")
    assert (status["committed_offset"], parts(status["replicas"])["n2"]) == (1, "voter")
    assert "(n1, n2, n3)" in operator.error("ctl add_member jobs n9")
    assert "use quorum_status" in operator.error("ctl stream_status jobs")


def test_growing_and_shrinking_report_on_each_queue(operator):
    operator.declare("alone", x_quorum_initial_group_size=1)
    operator.declare("jobs")
    operator.declare("log", "stream")
    [home] = column(operator, "members")["alone"]
    result = operator.run("ctl shrink -s", home)
    assert result.exit_code == 1 and "1 of 2 queues refused" in result.stderr
    assert "only replica" in result.stdout and "/\tjobs\tok\n" in result.stdout
    assert [len(nodes) for nodes in column(operator, "members").values()] == [1, 2, 3]
    assert operator.ctl("-s grow", home, "all", "--queue-pattern", "^other") == ""
    assert operator.ctl("-s grow", home, "even") == "/\tjobs\tok\n"
    assert len(column(operator, "voters")["jobs"]) == 3


def test_a_drained_node_leads_nothing_until_it_is_revived_and_given_its_share(operator):
    for number in range(6):
        operator.declare(f"q{number}")
    operator.ctl("drain")
    assert "n1" not in column(operator, "leader").values()
    assert "n1\tdrained\t" in operator.ctl("cluster_status")
    assert "drained" in operator.error("ctl check_running")
    assert "no quorum for" in operator.error("ctl drain n2")
    operator.ctl("revive -n n1")
    operator.ctl("await_startup")
    assert operator.ctl("-s rebalance quorum") == "n1\t2\nn2\t2\nn3\t2\n"


def test_a_dead_node_is_shown_and_then_forgotten(cluster, operator):
    operator.declare("jobs")
    operator.ctl("await_online_quorum_plus_one")
    cluster.nodes[2].kill()
    wait_for(lambda: "n3\tdown\t" in operator.ctl("cluster_status"), "n3 to be missed")
    for verb in ("drain", "revive"):
        said = operator.run(f"ctl {verb} n3").output
        assert "Warning: Node 'n3' cannot be reached" in said and "Marked 'n3'" in said
    assert "jobs" in operator.error("ctl check_if_node_is_quorum_critical")
    assert "point --url at it" in operator.error("ctl check_running -n n2")
    operator.ctl("forget_cluster_node n3")
    assert operator.json("cluster_status")["disk_nodes"] == ["n1", "n2"]
