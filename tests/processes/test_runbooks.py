"""The runbooks' commands, as an operator types them."""

import json
import re
import shlex
import shutil
import subprocess

from chaos.clusters.base import CLUSTER_PORT, wait_for
from chaos.clusters.processes import LEVERET
from chaos.drills.drill import set_flag
from tests.broker.cli import support as cli
from tests.contract.wire import declare, drain, publish
from tests.paths import DOCS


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


def paste(node, heading, directory):
    """Run each command in a section of the runbooks, and return what they print."""
    section = (DOCS / "runbooks.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    printed = ""
    for line in re.findall(r"(?m)^ *(leveret .+)$", section):
        words = [str(directory / w) if w.endswith(".json") else w for w in shlex.split(line)[1:]]
        done = cli.leveret(*words, stdin="y\n", LEVERET_URL=node.http_url)
        assert done.exit_code == 0, (line, done.output)
        printed += f"$ {line}\n{done.output}"
    print(printed)
    return printed


def test_a_queue_is_changed_in_place_and_forced_online(new_nodes, channel_to, tmp_path):
    n1, n2, n3 = nodes = new_nodes(3)
    for node in nodes:
        node.start()
    for node in nodes:
        node.wait_ready()
    channel = channel_to(n1.amqp_url)
    declare(channel, "orders", "classic", message_ttl=600_000, quorum_initial_group_size=2)
    publish(channel, "orders", b"paid")
    queue = {"vhost": "/", "name": "orders", "arguments": {"x-quorum-initial-group-size": 2}}
    (tmp_path / "definitions.json").write_text(json.dumps({"queues": [queue]}))
    ctl(n1, "set_policy", "dlx", "^orders", '{"dead-letter-exchange": "dlx"}')

    assert "1 would lose the policy 'dlx'" in paste(n2, "Change a policy", tmp_path)
    paste(n3, "Change a queue in place", tmp_path)
    voters = n1.api("GET", "queues/%2F/orders")["voters"]
    assert len(voters) == 2

    n1.kill()
    wait_for(lambda: n2.api("GET", "queues/%2F/orders")["state"] == "minority", "the outage")
    altered = leveret("ctl", "--url", n2.http_url, "alter_queue", "orders", "--forget-former")
    assert "'orders' has no leader" in altered.stderr
    assert "with 1 message(s)" in paste(n2, "Force a queue online", tmp_path)
    assert sorted(n3.api("GET", "queues/%2F/orders")["voters"]) == ["n2", "n3"]

    assert "non-voters: 0 -> 1" in paste(n2, "Add a copy that does not vote", tmp_path)
    kept = n3.api("GET", "queues/%2F/orders")["effective_policy_definition"]
    assert kept == {"dead-letter-exchange": "dlx", "non-voters": 1}
    assert drain(channel_to(n3.amqp_url), "orders") == [b"paid"]
