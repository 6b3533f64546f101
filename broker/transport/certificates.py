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
from broker.transport.tls_options import TlsOptions, TlsRules
from cluster.links.credentials import CredentialsError, load_identity, loading

WATCH_PERIOD_S = 1.0
ALTERNATIVE_NAMES: dict[str, type[x509.GeneralName]] = {
    "dns": x509.DNSName,
    "email": x509.RFC822Name,
    "ip": x509.IPAddress,
    "uri": x509.UniformResourceIdentifier,
}


class _Loaded(NamedTuple):
    """The TLS contexts that were made from one version of the files."""

    messaging: ssl.SSLContext
    http: ssl.SSLContext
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
        if self._options.rules.alternative_name:
            return _alternative_name(certificate, *self._options.rules.alternative_name)
        if not self._options.user_is_common_name:
            return certificate.subject.rfc4514_string()
        names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        return str(names[0].value) if len(names) == 1 else None

    def require_short_chain(self, session: ssl.SSLObject) -> None:
        """Raises ConnectionError. `ssl` has no setting for this, so it follows the handshake."""
        if (most := self._options.rules.most_intermediates) is not None:
            # The method is public from Python 3.13 on.
            chain = session._sslobj.get_verified_chain() or ()  # type: ignore[attr-defined]
            if len(chain) - 2 > most:
                raise ConnectionError(f"its certificate has more than {most} intermediate CAs")

    def _read_stamps(self) -> list[object]:
        files = self._options.cert, self._options.key, self._options.ca
        return [_stamp(path) for path in files if path]

    def _load(self) -> _Loaded:
        options, rules = self._options, self._options.rules
        expires_at = min(each.not_valid_after_utc for each in _read_chain(options.cert))
        read_text(options.key)  # OpenSSL would not say which of the two it cannot open.
        messaging, http = _new_context(rules), _new_context(rules)
        for context in (messaging, http):
            load_identity(context, options.cert, options.key, rules.key_password)
            verifies = options.ca and (context is messaging or rules.verifies_http)
            if ca := options.ca if verifies else rules.chain_from:
                with loading(f"the CA certificate {ca}"):
                    context.load_verify_locations(cafile=ca)
            if verifies:
                is_required = options.requires_client_cert
                context.verify_mode = ssl.CERT_REQUIRED if is_required else ssl.CERT_OPTIONAL
        http.set_alpn_protocols(["h2", "http/1.1"])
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


def _alternative_name(certificate: x509.Certificate, kind: str, index: int) -> str | None:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return str([name for name in names if type(name) is ALTERNATIVE_NAMES[kind]][index].value)
    except (x509.ExtensionNotFound, x509.UnsupportedGeneralNameType, IndexError, ValueError):
        return None


def _new_context(rules: TlsRules) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.maximum_version = rules.lowest_version, rules.highest_version
    context.set_ciphers(rules.ciphers)
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0  # A resumed session would skip the check of its certificate.
    return context
