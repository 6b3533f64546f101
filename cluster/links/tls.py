"""The mutual TLS of a link between nodes."""

import ssl

from cluster.links.credentials import ALPN_PROTOCOL, Credentials
from cluster.links.errors import PeerError
from cluster.tls import TlsEngine, reason_of

_ADVICE = "give every node the same cluster secret, or valid certificates from the same CA"


class LinkTls(TlsEngine):
    """Runs the TLS of a link: requires h2, and explains failures as a PeerError."""

    def __init__(self, credentials: Credentials, *, is_dialler: bool) -> None:
        context = credentials.dialling if is_dialler else credentials.accepting
        super().__init__(context, is_dialler=is_dialler)

    def _shake_hands(self) -> None:
        self.session.do_handshake()
        if self.session.selected_alpn_protocol() != ALPN_PROTOCOL:
            raise PeerError("it speaks TLS but not h2, so it is not a Leveret node")
        self.is_established = True

    def _failure(self, error: ssl.SSLError) -> Exception:
        return PeerError(_explain(error))


class NoTls:
    """Takes the place of TLS between the workers of one node, and changes nothing."""

    is_established, has_output = True, False

    def encrypt(self, plaintext: bytes) -> bytes:
        return plaintext

    decrypt = encrypt


def _explain(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted here ({error.verify_message}): {_ADVICE}"
    reason = reason_of(error)
    if "alert" in reason and any(word in reason for word in ("certificate", " ca", "decrypt")):
        return f"it does not trust this node's certificate ({reason}): {_ADVICE}"
    return f"it does not speak the mutual TLS 1.3 of a Leveret peer port ({reason})"
