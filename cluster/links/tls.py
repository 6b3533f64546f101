"""TLS without I/O: ciphertext in and plaintext out, and the reverse."""

import ssl

from cluster.links.credentials import ALPN_PROTOCOL, Credentials
from cluster.links.errors import PeerError

_RECORD_BYTES = 16 << 10
_ADVICE = "give every node the same cluster secret, or valid certificates from the same CA"


class Tls:
    def __init__(self, credentials: Credentials, *, is_dialler: bool) -> None:
        self.is_established = False
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        context = credentials.dialling if is_dialler else credentials.accepting
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=not is_dialler)
        if is_dialler:
            self.decrypt(b"")  # Writes the ClientHello.

    @property
    def has_output(self) -> bool:
        return self._outgoing.pending > 0

    def encrypt(self, plaintext: bytes) -> bytes:
        """All that is to be sent, handshake records and alerts included."""
        if plaintext:
            try:
                self._ssl.write(plaintext)
            except ssl.SSLError as error:
                raise PeerError(_explain(error)) from error
        return self._outgoing.read()

    def decrypt(self, ciphertext: bytes) -> bytes:
        """The plaintext of the records that `ciphertext` completes. Raises PeerError."""
        incoming, read = self._incoming, self._ssl.read
        incoming.write(ciphertext)
        records = []
        try:
            if not self.is_established:
                self._shake_hands()
            while incoming.pending:  # Asking first spares most reads an exception.
                record = read(_RECORD_BYTES)
                if not record:
                    raise ConnectionError("the peer ended the TLS session")
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise PeerError(_explain(error)) from error
        return b"".join(records)

    def _shake_hands(self) -> None:
        self._ssl.do_handshake()
        if self._ssl.selected_alpn_protocol() != ALPN_PROTOCOL:
            raise PeerError("it speaks TLS but not h2, so it is not a Leveret node")
        self.is_established = True


def _explain(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted here ({error.verify_message}): {_ADVICE}"
    reason = (error.reason or "unknown error").lower().replace("_", " ")
    if "alert" in reason and any(word in reason for word in ("certificate", " ca", "decrypt")):
        return f"it does not trust this node's certificate ({reason}): {_ADVICE}"
    return f"it does not speak the mutual TLS 1.3 of a Leveret peer port ({reason})"
