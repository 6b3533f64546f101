"""Answers one request for a diagnosis."""

from msgspec import Struct

from broker.catalog.catalog import Catalog
from broker.diagnosis.nodes import NodeCheck
from broker.diagnosis.queues import QueueCheck, queues_in
from broker.diagnosis.wording import count, subject
from broker.diagnosis.worker_checks import WorkerChecks
from broker.model.findings import Finding, Report, Scope, Severity
from cluster.interface import MetadataView


class Diagnosis(Struct):
    """All that was found, and one sentence that sums it up."""

    status: str  # "ok", or the worst severity.
    summary: str
    findings: list[Finding]
    omitted: dict[str, int]  # How many more there are of each kind.


class Diagnoser:
    """Runs all checks, those of the nodes first, since a node's fault explains many others."""

    def __init__(
        self,
        metadata: MetadataView[Catalog],
        nodes: NodeCheck,
        workers: WorkerChecks,
        queues: QueueCheck,
    ) -> None:
        self._metadata, self._nodes, self._workers, self._queues = metadata, nodes, workers, queues

    async def diagnose(self, scope: Scope) -> Diagnosis:
        report, queues = Report(scope), await queues_in(scope, self._metadata.catalog)
        await self._nodes.diagnose(report)
        await self._workers.gather(report)
        await self._queues.diagnose(queues, report)

        examined = subject(queues[0]) if scope.queue and queues else count(len(queues), "queue")
        if scope.nodes is None:
            examined = f"{count(len(self._metadata.registry.nodes), 'node')} and {examined}"
        if not (findings := report.findings()):
            return Diagnosis("ok", f"Examined {examined}, and all is well.", [], {})
        counts = dict.fromkeys(Severity, 0)
        for finding in findings:
            counts[finding.severity] += 1
        for kind, severity in {each.kind: each.severity for each in findings}.items():
            counts[severity] += report.omitted[kind]
        found = " and ".join(
            count(number, severity) for severity, number in counts.items() if number
        )
        summary = f"Examined {examined}, and found {found}."
        return Diagnosis(findings[0].severity, summary, findings, dict(report.omitted))
