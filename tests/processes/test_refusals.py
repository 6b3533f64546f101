"""A node that cannot start says why in one line."""

import socket

import pytest

from chaos.clusters.base import AMQP_PORT, CLUSTER_PORT, HTTP_PORT, wait_for


def refusal(node):
    """Start the node, which must give up. Returns its reason."""
    node.start()
    assert node.wait_exit() == 1, node.log()
    (line,) = (line for line in node.log().splitlines() if not line.startswith("{"))
    assert "Traceback" not in node.log()
    return line


@pytest.mark.parametrize("port", [AMQP_PORT, HTTP_PORT, CLUSTER_PORT])
def test_a_port_in_use_is_named(new_nodes, port):
    (node,) = new_nodes(1)
    with socket.create_server((node.host, port)):
        line = refusal(node)
    assert f"{node.host}:{port}" in line and "in use" in line


def test_a_data_directory_serves_one_node_at_a_time(new_nodes):
    (owner,), (intruder,) = new_nodes(1), new_nodes(1)
    owner.start()
    owner.wait_ready()
    intruder.command += ["--data-dir", str(owner.directory / "data")]

    line = refusal(intruder)

    assert str(owner.directory / "data") in line and ("in use" in line or "locked" in line)
    owner.wait_ready()


def test_a_directory_with_other_files_is_left_alone(new_nodes):
    (node,) = new_nodes(1)
    (data := node.directory / "data").mkdir()
    (data / "thesis.txt").write_text("years of work")

    assert "data" in refusal(node)
    assert [path.name for path in data.iterdir()] == ["thesis.txt"]


def test_the_directory_of_another_node_is_refused(new_nodes):
    (node,) = new_nodes(1)
    node.start()
    node.wait_ready()
    node.kill()
    node.command += ["--name", "other", "--peers", f"other={node.host}:{CLUSTER_PORT}"]

    line = refusal(node)

    assert "n1" in line and "other" in line


def test_nodes_with_different_secrets_say_so_and_form_no_cluster(new_nodes):
    one, other = new_nodes(2)
    other.environment["LEVERET_CLUSTER_SECRET"] = "a long text that is not the right one"
    one.start()
    other.start()

    wait_for(lambda: "secret" in one.log() and "secret" in other.log(), "both to blame the secret")

    for node in (one, other):
        assert "Traceback" not in node.log() and "not the right one" not in node.log()
        with pytest.raises(OSError):
            node.api("GET", "health/checks/ready-to-serve-clients")
