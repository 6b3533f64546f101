"""Transactions of publishes and of acknowledgements."""

from chaos.sim.scenario import Scenario
from chaos.workloads.transactions import Transactions

SCENARIO = Scenario(lambda cluster: [Transactions("accounts")])
