"""What a node shows to clients and trusts in them, kept in step with the operator's files."""

import ssl
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.x509.oid import NameOID
from structlog.typing import FilteringBoundLogger

from broker.textfiles import read_text
from broker.transport.reloading import CertificateFiles, expiries_in
from broker.transport.tls_options import TlsOptions, TlsRules
from cluster.links.credentials import load_identity, loading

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


class Certificates(CertificateFiles):
    """Holds the TLS contexts for clients. Only new connections use those of reloaded files."""

    title = "TLS certificates"

    def __init__(self, options: TlsOptions, log: FilteringBoundLogger) -> None:
        self._options = options
        super().__init__(options.cert, [options.key, options.ca], log)

    def user_named_by(self, certificate: x509.Certificate) -> str | None:
        if self._options.rules.alternative_name:
            return alternative_name(certificate, *self._options.rules.alternative_name)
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

    def _load(self) -> None:
        options, rules = self._options, self._options.rules
        expires_at = min(expiries_in(options.cert))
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
        self.current, self.expires_at = _Loaded(messaging, http), expires_at


def alternative_name(certificate: x509.Certificate, kind: str, index: int) -> str | None:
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
