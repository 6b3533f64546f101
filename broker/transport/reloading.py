"""Keeps what was loaded from certificate files in step with those files."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from pathlib import Path

import trio
from cryptography import x509
from structlog.typing import FilteringBoundLogger

from broker.model.errors import FatalError
from cluster.links.credentials import CredentialsError, loading
from raft.periods import next_period

WATCH_PERIOD_S = 1.0


class CertificateFiles(ABC):
    """Loads a certificate, its key and its CA, and loads them again when they change."""

    title: str  # What the log calls them.
    expires_at: datetime
    lists_expire_at: datetime | None = None  # The first of the revocation lists, if there are any.

    def __init__(
        self, certificate: Path, others: Sequence[Path | None], log: FilteringBoundLogger
    ) -> None:
        """Raises FatalError or CredentialsError."""
        self.path, self._log = certificate, log
        self.refusal: str | None = None  # Why the files that are there now are not in use.
        self._paths = [certificate, *filter(None, others)]
        self._stamps = self._read_stamps()
        self._load()

    @abstractmethod
    def _load(self) -> None:
        """Put the files to use, or else raise FatalError or CredentialsError and change nothing."""

    async def watch(self, on_reloaded: Callable[[], Awaitable[None]]) -> None:
        while True:
            await next_period(WATCH_PERIOD_S)
            if await trio.to_thread.run_sync(self.reload_if_changed, abandon_on_cancel=True):
                await on_reloaded()

    def reload_if_changed(self) -> bool:
        """Files are replaced one by one, so a pair that does not match yet is only a warning.

        Refused files are tried again even if they stay the same, since they may not be valid yet.
        """
        stamps = self._read_stamps()
        if stamps == self._stamps and self.refusal is None:
            return False
        self._stamps = stamps
        try:
            self._load()
        except (FatalError, CredentialsError) as error:
            if self.refusal != str(error):
                self._log.warning(f"keeping the former {self.title}", cause=str(error))
            self.refusal = str(error)
            return False
        self.refusal = None
        self._log.info(f"{self.title} reloaded", expires=str(self.expires_at))
        return True

    def _watched_files(self) -> list[Path]:
        return self._paths

    def _read_stamps(self) -> list[object]:
        return [_stamp(path) for path in self._watched_files()]


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def expiries_in(path: Path) -> list[datetime]:
    """When each certificate in a PEM file expires."""
    with loading(f"the certificate {path}"):
        try:
            chain = x509.load_pem_x509_certificates(path.read_bytes())
        except ValueError:
            raise FatalError(f"{path} holds no certificate in PEM form, as ASCII text") from None
    return [each.not_valid_after_utc for each in chain]
