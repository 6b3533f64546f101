"""Workloads, client and checkers together, on a real node."""

from random import Random

import pytest

from chaos.client import ConnectionLost, connect
from chaos.clusters.processes import process_cluster
from chaos.trial import run_trial
from chaos.workloads import WORKLOADS
from chaos.workloads.base import TargetCluster
from cluster.network import LocalNetwork


@pytest.fixture(scope="module")
def address():
    with process_cluster(1) as cluster:
        yield cluster.nodes[0].amqp_address


async def test_a_stolen_message_and_a_forged_one_are_both_noticed(address):
    network = LocalNetwork("")

    async def meddle():
        stolen = []
        async with connect(network, address) as client:
            channel = client.channel
            channel.basic_consume("quorum", lambda *got: stolen.append(got), auto_ack=True)
            await client.until(lambda: len(stolen) > 10, "messages to steal")
            await client.call(channel.basic_cancel, channel.consumer_tags[0])
            channel.basic_publish("", "quorum", b"forged")
            await client.close()

    outcome = await run_trial(
        [WORKLOADS["quorum"]], TargetCluster(network, [address]), meddle, Random(1), timeout_s=3
    )

    assert not outcome.passed
    assert [each.guarantee for each in outcome.checker_results if each.violations] == [
        "nothing confirmed is lost",
        "only what was sent is delivered",
        "work resumes after the faults",
    ]


async def test_a_refusal_reaches_the_workload_with_its_code(address):
    with pytest.raises(ConnectionLost, match="missing") as lost:
        async with connect(LocalNetwork(""), address) as client:
            await client.get("missing", print)
    assert lost.value.reply_code == 404
