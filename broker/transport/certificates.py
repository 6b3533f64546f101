"""What a node shows to clients and trusts in them, kept in step with the operator's files."""

import ssl
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import trio
from cryptography import x509
from cryptography.x509.oid import NameOID
from structlog.typing import FilteringBoundLogger

from broker.model.errors import FatalError
from broker.textfiles import read_text
from cluster.links.credentials import CredentialsError, load_identity, loading

WATCH_PERIOD_S = 1.0


class TlsOptions(NamedTuple):
    """The operator's files, and what is asked of a client's certificate."""

    cert: Path
    key: Path
    ca: Path | None
    requires_client_cert: bool
    user_is_common_name: bool  # Otherwise it is the whole distinguished name.


class _Loaded(NamedTuple):
    """The TLS contexts that were made from one version of the files."""

    messaging: ssl.SSLContext
    http: ssl.SSLContext  # It asks for no certificate, which would make browsers prompt.
    expires_at: datetime


class Certificates:
    """Loads the TLS files, and again when they change. Only new connections use the new ones."""

    def __init__(self, options: TlsOptions, log: FilteringBoundLogger) -> None:
        """Raises FatalError or CredentialsError."""
        self._options, self._log = options, log
        self._stamps = self._read_stamps()
        self.current = self._load()

    async def watch(self) -> None:
        while True:
            await trio.sleep(WATCH_PERIOD_S)
            await trio.to_thread.run_sync(self.reload_if_changed, abandon_on_cancel=True)

    def reload_if_changed(self) -> None:
        """Files are replaced one by one, so a pair that does not match yet is only a warning."""
        stamps = self._read_stamps()
        if stamps == self._stamps:
            return
        self._stamps = stamps
        try:
            self.current = self._load()
        except (FatalError, CredentialsError) as error:
            self._log.warning("keeping the former TLS certificates", cause=str(error))
        else:
            self._log.info("TLS certificates reloaded", expires=str(self.current.expires_at))

    def user_named_by(self, certificate: x509.Certificate) -> str | None:
        if not self._options.user_is_common_name:
            return certificate.subject.rfc4514_string()
        names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        return str(names[0].value) if len(names) == 1 else None

    def _read_stamps(self) -> list[object]:
        files = self._options.cert, self._options.key, self._options.ca
        return [_stamp(path) for path in files if path]

    def _load(self) -> _Loaded:
        options = self._options
        expires_at = min(each.not_valid_after_utc for each in _read_chain(options.cert))
        read_text(options.key)  # OpenSSL would not say which of the two it cannot open.
        messaging, http = _new_context(), _new_context()
        for context in (messaging, http):
            load_identity(context, options.cert, options.key)
        http.set_alpn_protocols(["h2", "http/1.1"])
        if options.ca:
            with loading(f"the CA certificate {options.ca}"):
                messaging.load_verify_locations(cafile=options.ca)
            is_required = options.requires_client_cert
            messaging.verify_mode = ssl.CERT_REQUIRED if is_required else ssl.CERT_OPTIONAL
        if expires_at < datetime.now(UTC):
            self._log.warning("the TLS certificate has expired", file=str(options.cert))
        return _Loaded(messaging, http, expires_at)


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_chain(path: Path) -> list[x509.Certificate]:
    with loading(f"the certificate {path}"):
        try:
            return x509.load_pem_x509_certificates(path.read_bytes())
        except ValueError:
            raise FatalError(f"{path} holds no certificate in PEM form, as ASCII text") from None


def _new_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")  # Of TLS 1.2, what HTTP/2 allows.
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0  # A resumed session would skip the check of its certificate.
    return context
