"""TLS without I/O: ciphertext in and plaintext out, and the reverse."""

import ssl

_RECORD_BYTES = 16 << 10


class TlsEngine:
    """Encrypts and decrypts for one end of a TLS session.

    It raises ConnectionError, unless a subclass overrides `_failure`.
    """

    def __init__(
        self, context: ssl.SSLContext, *, is_dialler: bool, server_name: str | None = None
    ) -> None:
        self.is_established = False
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self.session = context.wrap_bio(self._incoming, self._outgoing, not is_dialler, server_name)
        if is_dialler:
            self.decrypt(b"")  # Writes the ClientHello.

    @property
    def has_output(self) -> bool:
        return self._outgoing.pending > 0

    def encrypt(self, plaintext: bytes | memoryview) -> bytes:
        """All that is to be sent, handshake records and alerts included."""
        if plaintext:
            try:
                self.session.write(plaintext)
            except ssl.SSLError as error:
                raise self._failure(error) from error
        return self._outgoing.read()

    def decrypt(self, ciphertext: bytes) -> bytes:
        """The plaintext of the records that `ciphertext` completes."""
        incoming, read = self._incoming, self.session.read
        incoming.write(ciphertext)
        records: list[bytes] = []
        try:
            if not self.is_established:
                self._shake_hands()
            while incoming.pending:  # Asking first spares most reads an exception.
                if record := read(_RECORD_BYTES):
                    records.append(record)
                elif records:
                    break  # Return these first. The next read finds the end again.
                else:
                    raise ConnectionError("the peer ended the TLS session")
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise self._failure(error) from error
        return b"".join(records)

    def _shake_hands(self) -> None:
        self.session.do_handshake()
        self.is_established = True

    def _failure(self, error: ssl.SSLError) -> Exception:
        if isinstance(error, ssl.SSLCertVerificationError):
            return ConnectionError(f"its certificate is not trusted: {error.verify_message}")
        return ConnectionError(reason_of(error))


def reason_of(error: ssl.SSLError) -> str:
    return (error.reason or "unknown error").lower().replace("_", " ")
