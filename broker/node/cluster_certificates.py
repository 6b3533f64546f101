"""The certificates with which nodes trust each other, if the operator supplies them."""

from pathlib import Path

from structlog.typing import FilteringBoundLogger

from broker.transport.reloading import CertificateFiles, expiries_in
from cluster.links import Credentials


class ClusterCertificates(CertificateFiles):
    """Keeps the links' credentials in step with their files. Links that are up stay up."""

    title = "cluster certificates"
    credentials: Credentials

    def __init__(self, ca: Path, certificate: Path, key: Path, log: FilteringBoundLogger) -> None:
        self._ca, self._key = ca, key
        super().__init__(certificate, [key, ca], log)

    def _load(self) -> None:
        loaded = Credentials.from_files(self._ca, self.path, self._key)
        # While a CA is being replaced, its file also holds the one that is about to expire.
        expires_at = min(*expiries_in(self.path), max(expiries_in(self._ca)))
        if not hasattr(self, "credentials"):
            self.credentials = loaded
        else:
            # Otherwise a wrong file would show only when a link is next lost, perhaps weeks later.
            loaded.require_self_trust(f"the certificate {self.path} with the CA {self._ca}")
            self.credentials.renew(loaded)
        self.expires_at = expires_at
