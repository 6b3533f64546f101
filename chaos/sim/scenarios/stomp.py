"""STOMP's receipts, transactions and acknowledgements."""

from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads.stomp import StompTraffic

SCENARIO = Scenario(
    lambda cluster: [StompTraffic("stomp")],
    nodes=lambda random: [{**each, "protocols": ("stomp",)} for each in usual_nodes(random)],
)
