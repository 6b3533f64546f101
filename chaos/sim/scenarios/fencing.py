"""Stream producers that displace each other, and go on publishing when displaced."""

from chaos.sim.scenario import Scenario
from chaos.workloads.fencing import Fencing

SCENARIO = Scenario(lambda cluster: [Fencing("fenced")])
