"""Finds the certificates and secrets that need an operator's attention."""

from collections.abc import Iterator, Sequence

from broker.diagnosis.wording import capitalized, duration
from broker.model.findings import Finding, Report, Severity
from broker.transport.reloading import CertificateFiles
from raft.replica import WallClock

EXPIRY_NOTICE_S = 14 * 86_400
LIST_NOTICE_S = 3600  # Some CAs issue a list every few hours.


class TrustCheck:
    """Examines the certificates that this worker uses, and the secrets that it accepts."""

    def __init__(
        self,
        node: str,
        certificates: Sequence[CertificateFiles],
        has_secondary_secret: bool,
        clock: WallClock,
    ) -> None:
        self._node, self._certificates, self._clock = node, certificates, clock
        self._has_secondary_secret = has_secondary_secret

    async def diagnose(self, report: Report) -> None:
        for files in self._certificates:
            for finding in self._examine(files):
                report.add(finding)
        if self._has_secondary_secret:
            report.add(
                Finding(
                    "secondary_secret",
                    Severity.RISK,
                    f"Node '{self._node}' accepts a secondary cluster secret.",
                    "A change of the secret is unfinished, and either one admits a node.",
                    "Once every node has the new secret as its cluster secret, remove the "
                    "secondary one and restart the nodes one by one.",
                    node=self._node,
                )
            )

    def _examine(self, files: CertificateFiles) -> Iterator[Finding]:
        these = f"{files.title} of node '{self._node}', in {files.path},"
        left_s = files.expires_at.timestamp() - self._clock() / 1000
        if left_s < EXPIRY_NOTICE_S:
            when = (
                f"{'expire' if left_s > 0 else 'expired'} at {files.expires_at:%Y-%m-%d %H:%M} UTC"
            )
            yield Finding(
                "certificate_expiring",
                Severity.RISK if left_s > 0 else Severity.PROBLEM,
                f"The {these} {when}.",
                f"In {duration(left_s)}, new connections will fail."
                if left_s > 0
                else "New connections fail.",
                "Replace the files. The node loads them by itself, without a restart.",
                node=self._node,
            )
        ends_at = files.lists_expire_at
        if ends_at and (left_s := ends_at.timestamp() - self._clock() / 1000) < LIST_NOTICE_S:
            yield Finding(
                "revocation_list_expiring",
                Severity.RISK if left_s > 0 else Severity.PROBLEM,
                f"A revocation list of node '{self._node}' ends at {ends_at:%Y-%m-%d %H:%M} UTC.",
                "After that time, every client certificate of its CA is refused.",
                "Put the CA's current list in its place. The node loads it by itself.",
                node=self._node,
            )
        if files.refusal:
            yield Finding(
                "certificate_not_reloaded",
                Severity.RISK,
                f"The {these} have changed and cannot be used.",
                f"{capitalized(files.refusal)}.",
                "Correct the files before the node restarts. Until then it uses the former ones.",
                node=self._node,
            )
