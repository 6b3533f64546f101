"""What clients find after nodes are killed or stopped."""

import pika
import pytest

from chaos.experiment import ExperimentPlan, run_experiment
from tests.contract.support import bodies, receive
from tests.contract.wire import declare, drain, fetch, publish, reach

ORDERS = [b"order %d" % number for number in range(50)]


def leader_and_survivor(cluster, queue):
    leader = cluster.leader_of(queue)
    return leader, next(node for node in cluster.nodes if node is not leader)


def test_a_client_on_a_surviving_node_rides_through_a_leader_kill(cluster, channel_to):
    declare(channel_to(cluster.nodes[0].amqp_url), "orders", "quorum")
    leader, survivor = leader_and_survivor(cluster, "orders")
    channel = channel_to(survivor.amqp_url)
    publish(channel, "orders", *ORDERS[:25])
    held, _, first = fetch(channel, "orders")

    leader.kill()
    publish(channel, "orders", *ORDERS[25:])
    channel.basic_ack(held.delivery_tag)

    rest = receive(channel, "orders", len(ORDERS) - 1, linger=0.2)
    assert [first, *bodies(rest)] == ORDERS
    assert not any(method.redelivered for method, _, _ in rest)
    channel.close()
    assert drain(channel_to(survivor.amqp_url), "orders") == []


def test_confirmed_messages_survive_killing_every_node(cluster, channel_to):
    channel = channel_to(cluster.nodes[0].amqp_url)
    publish(channel, declare(channel, "orders", "quorum"), *ORDERS)

    for node in cluster.nodes:
        node.kill()
    for node in cluster.nodes:
        node.start()
    cluster.wait_ready()

    assert drain(channel_to(cluster.nodes[2].amqp_url), "orders") == ORDERS


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_classic_queue_keeps_persistent_messages_and_drops_transient_ones(
    new_nodes, channel_to, ending
):
    (node,) = new_nodes(1)
    node.start()
    node.wait_ready()
    channel = channel_to(node.amqp_url)
    declare(channel, "mixed")
    for number, body in enumerate(ORDERS):
        publish(channel, "mixed", body, delivery_mode=2 - number % 2)

    getattr(node, ending)()
    node.start()
    node.wait_ready()

    assert drain(reach(channel_to(node.amqp_url).connection, "mixed"), "mixed") == ORDERS[::2]


def test_sigterm_hands_leadership_over_tells_clients_and_exits_cleanly(cluster, channel_to):
    declare(channel_to(cluster.nodes[0].amqp_url), "orders", "quorum")
    leader, survivor = leader_and_survivor(cluster, "orders")
    on_leader, on_survivor = channel_to(leader.amqp_url), channel_to(survivor.amqp_url)
    publish(on_leader, "orders", *ORDERS[:25])

    assert leader.terminate() == 0

    successor = survivor.api("GET", "queues/%2F/orders")["leader"]
    assert successor in [node.name for node in cluster.nodes if node is not leader]
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker) as closed:
        on_leader.connection.sleep(5)
    assert closed.value.reply_code == 320
    publish(on_survivor, "orders", *ORDERS[25:])
    assert drain(on_survivor, "orders") == ORDERS
    assert "Traceback" not in leader.log()


def test_all_guarantees_hold_under_load_through_each_kind_of_fault(cluster):
    result = run_experiment(cluster, ExperimentPlan(seed=1, faults=3))

    assert result.failures() == []
    assert [fault.kind for fault in result.faults] == ["kill", "freeze", "kill-all"]
