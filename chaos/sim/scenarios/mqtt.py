"""MQTT clients with lasting sessions, retained messages and wills, which change nodes often."""

from random import Random
from typing import Any

from broker.model.mqtt_options import MqttOptions
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads.mqtt import Devices

# Clocks jump by more than the day after which a session would otherwise end.
MQTT_SETTINGS = {"protocols": ("mqtt",), "mqtt": MqttOptions(max_session_expiry_s=None)}


def nodes(random: Random) -> list[dict[str, Any]]:
    return [settings | MQTT_SETTINGS for settings in usual_nodes(random)]


SCENARIO = Scenario(lambda cluster: [Devices()], nodes=nodes, messages_per_s=5, weight=2)
