"""Tells any node of the bridges of the whole cluster, and passes restarts to their nodes."""

from broker.bridges.plans import Plan, Planner
from broker.bridges.reports import BridgeReport
from broker.bridges.runner import BridgeRunner
from broker.catalog.bridges import BridgeKey
from broker.catalog.view import CatalogView
from broker.model.findings import Finding, Report, Severity
from broker.pacing import paced
from cluster.interface import Peers, Procedure
from raft.replica import WallClock

TIMEOUT_S = 2

BRIDGE_REPORTS = Procedure("bridge-reports", bool, list[BridgeReport])
RESTART_BRIDGE = Procedure("restart-bridge", BridgeKey, bool)

# Why a bridge in that state moves no messages, and what to do about it.
_PROBLEMS = {
    "failed": (
        "Its last attempt failed: {reason}.",
        "Check that the other broker is running, and the URI, its login and its rights.",
    ),
    "refused": (
        "Its destination refuses them.",
        "Make room in the destination, or bring it back up. Nothing is dropped meanwhile.",
    ),
    "blocked": (
        "Its destination's broker holds publishers back.",
        "Clear that broker's memory or disk alarm. Nothing is dropped meanwhile.",
    ),
}


class BridgeDirectory:
    """Joins each bridge's plan with the report of the node that runs it."""

    def __init__(
        self,
        peers: Peers,
        catalog: CatalogView,
        planner: Planner,
        runner: BridgeRunner,
        clock: WallClock,
    ) -> None:
        self._peers, self._catalog, self._clock = peers, catalog, clock
        self._planner, self._runner = planner, runner
        peers.serve(BRIDGE_REPORTS, self._report)
        peers.serve(RESTART_BRIDGE, self._restart)

    async def survey(self) -> list[tuple[Plan, BridgeReport]]:
        """A bridge counts as starting while it has no node, or its node does not answer."""
        plans, nodes = await self._planner.plans(), dict(self._catalog.now.bridges.nodes)
        asked = list(dict.fromkeys(nodes.values()))
        answers = await self._peers.call_all(BRIDGE_REPORTS, True, TIMEOUT_S, asked)
        reports = {(each.key, each.node): each for answer in answers.values() for each in answer}
        found = []
        async for key in paced(sorted(plans)):
            plan, node = plans[key], nodes.get(key)
            waiting = BridgeReport(key, "stopped" if plan.is_stopped else "starting", self._clock())
            found.append((plan, reports.get((key, node), waiting)))
        return found

    async def restart(self, key: BridgeKey) -> bool:
        """Returns whether it exists. One without a node is about to start anyway."""
        if node := self._catalog.now.bridges.nodes.get(key):
            await self._peers.call_all(RESTART_BRIDGE, key, TIMEOUT_S, [node])
        return key in await self._planner.plans()

    async def _report(self, _: bool) -> list[BridgeReport]:
        return self._runner.reports()

    async def _restart(self, key: BridgeKey) -> bool:
        return self._runner.restart(key)

    async def diagnose(self, report: Report) -> None:
        async for each in paced(self._runner.reports()):
            if each.state in _PROBLEMS:
                key, subject = each.key, str(each.key)
                why, advice = _PROBLEMS[each.state]
                report.add(
                    Finding(
                        "bridge_down",
                        Severity.PROBLEM,
                        what=f"{subject[0].upper()}{subject[1:]} is not moving messages.",
                        why=why.format(reason=each.reason.rstrip(".")),
                        advice=advice,
                        vhost=key.vhost,
                        queue=key.name if key.kind == "queue" else None,
                        node=each.node,
                    )
                )
