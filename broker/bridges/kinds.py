"""Makes the bridge that a plan describes."""

from broker.bridges.bridge import Bridge, BridgeContext
from broker.bridges.exchange_link import ExchangeLink
from broker.bridges.plans import Plan, ShovelPlan
from broker.bridges.queue_link import QueueLink
from broker.bridges.shovel import Shovel


def new_bridge(plan: Plan, context: BridgeContext) -> Bridge:
    if isinstance(plan, ShovelPlan):
        return Shovel(plan, context)
    return (ExchangeLink if plan.key.kind == "exchange" else QueueLink)(plan, context)
