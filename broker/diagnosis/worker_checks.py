"""Runs the checks that need what only one worker knows."""

from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from broker.model.findings import Check, Finding, Report, Scope, Severity
from broker.pacing import paced
from cluster.interface import Peers, Procedure
from raft.workers import node_of

TIMEOUT_S = 3


class _WorkerReport(Struct):
    """What one worker's checks have found."""

    findings: list[Finding]
    omitted: dict[str, int]


RUN_CHECKS = Procedure("run-checks", Scope, _WorkerReport)


class WorkerChecks:
    """Keeps this worker's checks and runs them for any node, and gathers those of all workers."""

    def __init__(self, peers: Peers, log: FilteringBoundLogger) -> None:
        self._peers, self._log = peers, log
        self._checks: list[Check] = []
        peers.serve(RUN_CHECKS, self._run)

    def add(self, check: Check) -> None:
        self._checks.append(check)

    async def gather(self, report: Report) -> None:
        asked = self._peers.workers()
        answers = await self._peers.call_all(RUN_CHECKS, report.scope, TIMEOUT_S, asked)
        for worker in sorted(asked):
            if answer := answers.get(worker):
                report.omitted.update(answer.omitted)
                async for finding in paced(answer.findings):
                    report.add_for_everyone(finding)  # That worker has applied the scope.
            else:
                why = f"It gave no answer in {TIMEOUT_S} s. It is overloaded, or an older release."
                report.add_for_everyone(_not_examined(node_of(worker), why))

    async def _run(self, scope: Scope) -> _WorkerReport:
        report = Report(scope)
        for check in self._checks:
            try:
                await check(report)
            except Exception:  # A question about the node's health must not end the node.
                self._log.exception("a check of the diagnosis failed")
                why = "One of its checks failed, which is a bug."
                report.add_for_everyone(_not_examined(self._peers.node, why))
        return _WorkerReport(report.findings(), dict(report.omitted))


def _not_examined(node: str, why: str) -> Finding:
    return Finding(
        "node_not_examined",
        Severity.RISK,
        f"Node '{node}' could not be examined fully, so this diagnosis may be incomplete.",
        why,
        "Ask again, and read that node's log.",
        node=node,
    )
