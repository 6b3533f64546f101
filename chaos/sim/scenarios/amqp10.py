"""AMQP 1.0's outcomes, link credit and session windows."""

from chaos.sim.scenario import Scenario
from chaos.workloads.amqp10 import Amqp10Traffic

SCENARIO = Scenario(lambda cluster: [Amqp10Traffic("amqp10")])
