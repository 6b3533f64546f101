"""The scenario `mqtt` notices a broker that loses, repeats or forgets."""

from broker.core.mqtt_publisher import MqttPublisher
from broker.protocols.mqtt.inbox import Inbox
from broker.queues.mqtt.checkout import Checkout
from broker.queues.mqtt.retained import RetainedMessages
from broker.queues.mqtt.sessions import SessionTable
from chaos.sim.scenarios.mqtt import MQTT_SETTINGS
from chaos.workloads.mqtt import Devices
from tests.sim import test_planted_bugs


def assert_caught(symptom, *faults):
    nodes = (MQTT_SETTINGS,) * 3
    test_planted_bugs.assert_caught(symptom, *faults, workload=lambda _: Devices(), nodes=nodes)


def test_forgetting_qos_2_packet_ids_with_the_connection(monkeypatch):
    start = Inbox.__init__

    def start_afresh(inbox, session, output, packets, unreleased, *rest):
        start(inbox, session, output, packets, [], *rest)

    monkeypatch.setattr(Inbox, "__init__", start_afresh)
    assert_caught(r"got qos-2-\d+ twice", "reset")


def test_acknowledging_before_the_commit(monkeypatch):
    give = MqttPublisher._give_to_store

    def give_and_go_on(publisher, run):
        give(publisher, run)
        run.is_storing = False

    monkeypatch.setattr(MqttPublisher, "_give_to_store", give_and_go_on)
    assert_caught("never got qos-", "crash")


def test_not_repeating_unanswered_deliveries(monkeypatch):
    monkeypatch.setattr(Checkout, "repeat", lambda *_: None)
    assert_caught("never got", "reset")


def test_ending_the_sessions_of_a_node_that_fails(monkeypatch):
    connected_at = SessionTable.connected_at

    def doomed(table, worker):
        for session in (sessions := connected_at(table, worker)):
            session.expiry_ms = 0
        return sessions

    monkeypatch.setattr(SessionTable, "connected_at", doomed)
    assert_caught("lost its session", "blackout")


def test_keeping_the_first_retained_message(monkeypatch):
    put = RetainedMessages.put
    monkeypatch.setattr(
        RetainedMessages,
        "put",
        lambda self, topic, *new: topic in self.topics or put(self, topic, *new),
    )
    assert_caught(r"retained \d+ after \d+ was acknowledged", "reset")
