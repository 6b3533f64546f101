"""The scenario with two clusters catches bugs that are planted in shovels and federation."""

import re
from dataclasses import replace

import pytest

from broker.bridges.amqp091.ends import ChannelDestination, QueueSource
from broker.bridges.ends import Confirmation
from broker.bridges.exchange_link import ExchangeLink
from broker.bridges.stream_positions import OffsetCopier, PositionKeeper
from broker.queues.fifo.transfers import SenderState
from chaos.sim import bridged_traffic as bridged
from chaos.sim.faults import FAULTS
from chaos.sim.scenarios import bridges
from chaos.sim.simulation import run_scenario

LOST = "'nothing confirmed is lost' was broken"
DOUBLED = "'nothing is doubled' was broken"

pytestmark = pytest.mark.timeout(600)


def assert_caught(symptom, workload, faults=bridges.SCENARIO.faults):
    """Only the faults that are aimed at the bridge are drawn, which keeps the search short."""
    scenario = replace(
        bridges.SCENARIO,
        workloads=lambda cluster: [workload(cluster, cluster.peer)],
        without=list(FAULTS),
        faults=faults,
    )
    for seed in range(1, 41):
        if re.search(symptom, "\n".join(run_scenario(seed, "planted", scenario).failures)):
            return
    pytest.fail(f"no seed showed {symptom!r}")


@pytest.mark.parametrize("workload", [bridged.QueueShovel, bridged.FederatedQueue])
def test_acknowledging_before_the_confirm(monkeypatch, workload):
    send = ChannelDestination.send
    monkeypatch.setattr(ChannelDestination, "send", lambda *args: send(*args) and Confirmation(0))
    assert_caught(LOST, workload)


def test_a_destination_that_remembers_no_ids(monkeypatch):
    monkeypatch.setattr(SenderState, "remember", lambda *_: None)
    assert_caught(DOUBLED, bridged.QueueShovel)


def test_forgetting_ids_before_the_source_has_committed_their_removal(monkeypatch):
    async def never(_source):
        pass

    monkeypatch.setattr(QueueSource, "commit_acknowledgements", never)
    assert_caught(DOUBLED, bridged.QueueShovel, [bridges.cut_clusters])


def test_a_shovel_that_forgets_its_place_in_a_stream(monkeypatch):
    monkeypatch.setattr(PositionKeeper, "resume", lambda keeper, n: keeper._source.start(n))
    assert_caught(LOST, bridged.StreamShovel)


def test_a_standby_that_resumes_one_offset_late(monkeypatch):
    between = OffsetCopier.between

    def skip_one(source, *rest):
        copier = between(source, *rest)
        source.request.arguments["x-stream-offset"] += bool(copier._next_offset)
        return copier

    monkeypatch.setattr(OffsetCopier, "between", skip_one)
    assert_caught("'the rest can be replayed' was broken", bridged.StreamStandby)


def test_a_link_that_deletes_its_queue_whenever_it_is_restarted(monkeypatch):
    stop = ExchangeLink.stop
    monkeypatch.setattr(ExchangeLink, "stop", lambda link, is_removed: stop(link, True))
    assert_caught(LOST, bridged.FederatedExchange)
