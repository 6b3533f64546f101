"""The runbooks' commands, as an operator types them."""

import shutil
import subprocess

from chaos.clusters.base import CLUSTER_PORT, wait_for
from chaos.clusters.processes import LEVERET
from chaos.drills.drill import set_flag
from tests.contract.wire import declare, drain, publish


def leveret(*arguments, typed=""):
    return subprocess.run([*LEVERET, *arguments], input=typed, capture_output=True, text=True)


def ctl(node, *arguments):
    done = leveret("ctl", "--url", node.http_url, *arguments)
    assert done.returncode == 0, done.stderr


def await_voters(node, *names):
    wait_for(
        lambda: sorted(node.api("GET", "queues/%2F/orders")["voters"]) == list(names), "voters"
    )


def join(node, through):
    set_flag(node, "--peers", "")
    node.command += ["--join", f"{through.host}:{CLUSTER_PORT}"]
    node.start()
    node.wait_ready()


def test_a_cluster_gains_zones_loses_its_majority_and_is_recovered(new_nodes, channel_to):
    n1, n2, n3 = new_nodes(3)
    set_flag(n1, "--peers", "")
    n1.start()
    n1.wait_ready()
    channel = channel_to(n1.amqp_url)
    declare(channel, "orders", "quorum", quorum_initial_group_size=1)
    publish(channel, "orders", b"paid")
    for node in (n2, n3):
        join(node, through=n1)
        ctl(n1, "grow", node.name, "all")
    await_voters(n3, "n1", "n2", "n3")

    for node in (n1, n2, n3):
        node.kill()
    data = n3.directory / "data"
    assert "No damage found" in leveret("inspect", data).stdout
    declined = leveret("recover", data, typed="n\n")
    assert declined.returncode == 1 and "nothing was changed" in declined.stderr
    assert "queue 'orders' in vhost '/': kept" in leveret("recover", data, typed="y\n").stdout

    n3.start()  # With its old settings.
    n3.wait_ready()
    shutil.rmtree(n1.directory / "data")
    join(n1, through=n3)
    assert drain(channel_to(n1.amqp_url), "orders") == [b"paid"]
