"""A backlog of three priorities, which must come through snapshots and restarts whole."""

from chaos.sim.scenario import Scenario
from chaos.workloads.backlog import Backlog

SCENARIO = Scenario(lambda cluster: [Backlog("ranked", priorities=(1, 4, 9))], messages_per_s=4)
