"""The checks of AMQP 1.0 bite: each bug is planted alone, and an early seed must show it."""

from broker.protocols.amqp10 import session
from broker.protocols.amqp10.incoming import PublishingLink
from broker.protocols.amqp10.outgoing import ConsumingLink
from chaos.workloads.amqp10 import Amqp10Traffic
from tests.sim.test_planted_bugs import assert_caught

LOSS = "'nothing confirmed is lost' was broken"


def assert_shown(symptom, *faults):
    assert_caught(symptom, *faults, workload=lambda cluster: Amqp10Traffic("amqp10"))


def test_accepting_before_the_queue_has_answered(monkeypatch):
    expect = PublishingLink.expect

    def accept_at_once(link, count):
        expect(link, count)(count)
        return lambda _: None

    monkeypatch.setattr(PublishingLink, "expect", accept_at_once)
    assert_shown(LOSS, "blackout")


def test_taking_a_release_for_an_acceptance(monkeypatch):
    monkeypatch.setattr(session, "_outcome_of", lambda _: session.Outcome.DONE)
    assert_shown(LOSS, "crash")


def test_sending_beyond_the_credit(monkeypatch):
    apply = ConsumingLink._apply
    monkeypatch.setattr(ConsumingLink, "_apply", lambda link, n, flow: apply(link, n + 50, flow))
    assert_shown("more messages than its credit", "crash")
