"""`leveret dev`, as someone who tries Leveret for the first time would use it."""

import contextlib
import os
import re
import signal
import socket
import subprocess

import psutil
import pytest

from chaos.clusters.processes import LEVERET, loopback_hosts
from tests.contract.wire import declare, drain, publish


@pytest.fixture
def host():
    return loopback_hosts(1)[0]


@pytest.fixture
def dev(tmp_path, host):
    with contextlib.ExitStack() as stack:

        def start(*flags):
            process = subprocess.Popen(
                [*LEVERET, "dev", "--bind", host, "--data-dir", tmp_path, *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.callback(stack.enter_context(process).terminate)
            return process

        yield start


def read_until(process, words):
    text = ""
    while words not in text:
        line = process.stdout.readline()
        assert line, f"it ended before saying {words!r}:\n{text}"
        text += line
    return text


def announced_nodes(process):
    """The AMQP URL and the process of each node."""
    lines = re.findall(r"(amqp://\S+) +http://\S+ +pid (\d+)", read_until(process, "kill -USR1"))
    return [(url, psutil.Process(int(pid))) for url, pid in lines]


def test_a_node_can_be_killed_and_brought_back_and_messages_outlive_ctrl_c(dev, host, channel_to):
    cluster = dev()
    urls, nodes = zip(*announced_nodes(cluster), strict=True)
    assert list(urls) == [f"amqp://guest:guest@{host}:{port}/%2F" for port in (5672, 5673, 5674)]
    declare(channel_to(urls[0]), "orders", "quorum")

    nodes[0].kill()
    read_until(cluster, "n1 was ended by signal 9")
    publish(channel_to(urls[1]), "orders", b"paid")
    os.kill(cluster.pid, signal.SIGUSR1)
    read_until(cluster, "n1 is back")

    assert "another `leveret dev` is using" in dev().communicate()[0]
    cluster.send_signal(signal.SIGINT)
    assert cluster.wait() == 0
    assert not any(node.is_running() for node in nodes)

    assert "pass --nodes 3" in dev("--nodes", "5").communicate()[0]
    announced_nodes(dev())
    assert drain(channel_to(urls[0]), "orders") == [b"paid"]


def test_a_node_that_cannot_start_ends_the_command_with_its_reason(dev, host):
    with socket.create_server((host, 5673)):
        cluster = dev("--nodes", "2")
        (line,) = cluster.communicate()[0].splitlines()
    assert cluster.returncode == 1
    assert line.startswith("Error: n2 failed:") and f"{host}:5673" in line


def test_a_directory_with_other_files_is_left_alone(dev, tmp_path):
    (tmp_path / "thesis.txt").touch()
    assert "choose another --data-dir" in dev().communicate()[0]
    assert os.listdir(tmp_path) == ["thesis.txt"]
