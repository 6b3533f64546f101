"""What a node shows to clients and trusts in them, kept in step with the operator's files."""

import ssl
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.x509.oid import NameOID
from structlog.typing import FilteringBoundLogger

from broker.textfiles import read_text
from broker.transport import revocation
from broker.transport.reloading import CertificateFiles, expiries_in
from broker.transport.tls_options import TlsOptions, TlsRules
from cluster.links.credentials import load_identity, loading

ALTERNATIVE_NAMES: dict[str, type[x509.GeneralName]] = {
    "dns": x509.DNSName,
    "email": x509.RFC822Name,
    "ip": x509.IPAddress,
    "uri": x509.UniformResourceIdentifier,
    "other_name": x509.OtherName,
}
DER_STRING_TAGS = 0x0C, 0x13, 0x16  # UTF8String, PrintableString and IA5String.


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

    def _watched_files(self) -> list[Path]:
        return super()._watched_files() + revocation.list_files(
            self._options.rules.revocation_lists
        )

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
        if rules.revocation_lists:
            lists, covers_cas = rules.revocation_lists, rules.checks_cas_for_revocation
            self.lists_expire_at = revocation.enforce((messaging, http), lists, covers_cas)
        http.set_alpn_protocols(["h2", "http/1.1"])
        if expires_at < datetime.now(UTC):
            self._log.warning("the TLS certificate has expired", file=str(options.cert))
        self.current, self.expires_at = _Loaded(messaging, http), expires_at


def alternative_name(certificate: x509.Certificate, kind: str, index: int) -> str | None:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        value = [name for name in names if type(name) is ALTERNATIVE_NAMES[kind]][index].value
        return _der_text(value) if isinstance(value, bytes) else str(value)
    except (x509.ExtensionNotFound, x509.UnsupportedGeneralNameType, IndexError, ValueError):
        return None


def _der_text(encoded: bytes) -> str | None:
    """The text of an otherName that is a string, as a Windows user principal name is."""
    if encoded[0] not in DER_STRING_TAGS:
        return None
    length_bytes = encoded[1] - 0x80 if encoded[1] > 0x80 else 0
    return encoded[2 + length_bytes :].decode()


def _new_context(rules: TlsRules) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.maximum_version = rules.lowest_version, rules.highest_version
    context.set_ciphers(rules.ciphers)
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0  # A resumed session would skip the check of its certificate.
    return context
