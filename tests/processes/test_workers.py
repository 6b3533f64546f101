"""A supervisor and its workers, as real processes."""

import signal

import pika
import psutil
import pytest

from chaos.clusters.base import wait_for

QUEUES = [f"q{number}" for number in range(4)]


@pytest.fixture
def node(new_nodes, channel_to):
    (node,) = new_nodes(1)
    node.command += "--workers", "3"
    node.start()
    node.wait_ready()
    for queue in QUEUES:  # Each connection goes to the next worker.
        channel = channel_to(node.amqp_url)
        channel.queue_declare(queue, durable=True)
        channel.basic_publish("", queue, queue.encode(), pika.BasicProperties(delivery_mode=2))
    return node


def first_bodies(channel):
    return [channel.basic_get(queue)[2].decode() for queue in QUEUES]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_worker_is_replaced_and_loses_nothing(node, channel_to):
    for number in (2, 0):
        before = node.workers()
        before[number].kill()
        wait_for(lambda: len(set(node.workers()) - set(before)) == 3, "new workers")  # noqa: B023
        node.wait_ready()
        assert first_bodies(channel_to(node.amqp_url)) == QUEUES
    assert node.log().count("a worker has died") == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_all_processes_stops_the_node_cleanly(node, channel_to, number):
    workers = node.workers()
    node.send_signal(number)
    assert node.wait_exit() == 0 and all(map(has_ended, workers))
    assert "Traceback" not in node.log() and "died" not in node.log()
    node.command[-1] = "1"
    node.start()
    node.wait_ready()
    assert first_bodies(channel_to(node.amqp_url)) == QUEUES
    assert not list((node.data_directory / "workers").iterdir())


def test_the_workers_end_with_their_supervisor(node):
    workers = node.workers()
    workers[0].parent().kill()
    wait_for(lambda: all(map(has_ended, workers)), "the workers to end")


def test_a_frozen_worker_does_not_keep_the_others_alive_without_their_supervisor(node):
    *others, frozen = node.workers()
    frozen.suspend()
    try:
        frozen.parent().kill()
        wait_for(lambda: all(map(has_ended, others)), "the other workers to end", 5)
    finally:
        frozen.kill()


def test_an_error_at_the_start_is_told_once_and_nothing_is_restarted(node):
    node.terminate()
    node.command += "--name", "other", "--peers", f"other={node.host}:25672"
    node.start()
    assert node.wait_exit() == 1
    assert node.log().count("belongs to the node n1") == 1 and "Traceback" not in node.log()
