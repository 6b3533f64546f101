"""TLS as a wrapper of the network seam, for protocols in which the client speaks first."""

import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import trio
from cryptography import x509
from structlog.typing import FilteringBoundLogger

from broker.transport.buffered import serve_buffered_reads
from broker.transport.certificates import ALTERNATIVE_NAMES, Certificates, alternative_name
from cluster.links.credentials import CredentialsError, load_identity, loading
from cluster.network import Address, Listener, Socket
from cluster.tls import TlsEngine

HANDSHAKE_TIMEOUT_S = 5
HANDSHAKE_READ_BYTES = 16 << 10
SEAL_BYTES = 256 << 10  # The most that is held encrypted and unsent.
PIECE_BYTES = 16 << 10  # OpenSSL's buffers keep the largest size that they have ever had.


class TlsListener:
    """Wraps accepted sockets in TLS. The first read shakes hands, so accepting never waits."""

    def __init__(
        self, listener: Listener, certificates: Certificates, log: FilteringBoundLogger
    ) -> None:
        self._listener, self._certificates, self._log = listener, certificates, log

    @property
    def local_address(self) -> Address:
        return self._listener.local_address

    async def accept(self) -> Socket:
        return TlsSocket(await self._listener.accept(), self._certificates, self._log)

    def close(self) -> None:
        self._listener.close()


class EncryptedSocket:
    """Encrypts and decrypts one socket.

    What `try_send` did not take must begin the next call, as it does with a SocketWriter.
    """

    def __init__(self, socket: Socket, tls: TlsEngine) -> None:
        self.local_address, self.remote_address = socket.local_address, socket.remote_address
        self.plain, self._tls = socket, tls
        self._handshake_deadline = trio.current_time() + HANDSHAKE_TIMEOUT_S
        self._unread = b""
        self._has_ended = False
        self._unsent = memoryview(b"")
        self._sealed_bytes = 0  # The plaintext in `_unsent`. It counts as taken once it has left.

    @staticmethod
    async def dial(socket: Socket, context: ssl.SSLContext, server_name: str | None) -> Socket:
        """Shake hands as the client. Raises OSError."""
        try:
            tls = TlsEngine(context, is_dialler=True, server_name=server_name)
        except ValueError:
            raise ConnectionError(f"{server_name!r} is not a valid name for TLS") from None
        encrypted = EncryptedSocket(socket, tls)
        while not encrypted._flush():
            await socket.wait_writable()
        await encrypted._shake_hands()
        if not tls.is_established:
            raise ConnectionError("it has hung up during the TLS handshake")
        return encrypted

    async def receive(self, max_bytes: int) -> bytes:
        data = None
        while data is None:
            await self.wait_readable()
            data = self.try_receive(max_bytes)
        return data

    async def wait_readable(self) -> None:
        if self._unread or self._has_ended:
            await trio.lowlevel.checkpoint()
        elif self._tls.is_established:
            await self.plain.wait_readable()
        else:
            try:
                await self._shake_hands()
            except OSError as error:
                self._on_failed_handshake(error)

    def _on_failed_handshake(self, error: OSError) -> None:
        self.close()

    def _on_established(self) -> None:
        """A subclass may refuse the peer here, by raising ConnectionError."""

    async def serve_reads(self, on_readable: Callable[[], bool]) -> None:
        def has_own() -> bool:
            return not self._tls.is_established or bool(self._unread) or self._has_ended

        await serve_buffered_reads(self, self.plain, has_own, on_readable)

    def try_receive(self, max_bytes: int) -> bytes | None:
        if not (self._unread or self._has_ended):
            try:
                self._decrypt(self.plain.try_receive(max_bytes))
            except OSError:
                self.close()
        if not self._unread:
            return b"" if self._has_ended else None
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    async def _shake_hands(self) -> None:
        with trio.move_on_at(self._handshake_deadline):
            while not (self._tls.is_established or self._has_ended):
                self._decrypt(await self.plain.receive(HANDSHAKE_READ_BYTES))
                while not self._flush():
                    await self.plain.wait_writable()
            return
        raise TimeoutError(f"it took longer than {HANDSHAKE_TIMEOUT_S} s")

    def _decrypt(self, ciphertext: bytes | None) -> None:
        if ciphertext:
            plaintext, was_established = [], self._tls.is_established
            try:
                for start in range(0, len(ciphertext), PIECE_BYTES):
                    plaintext.append(self._tls.decrypt(ciphertext[start : start + PIECE_BYTES]))
            finally:  # The session may end in a later piece.
                if self._tls.is_established and not was_established:
                    self._on_established()
                self._unread = b"".join(plaintext)
        elif ciphertext is not None:
            self._has_ended = True

    def try_send(self, data: bytes | memoryview) -> int:
        if not self._tls.is_established:
            raise ConnectionError("the TLS handshake is not complete")
        view, taken_bytes = memoryview(data), 0
        while self._flush():
            taken_bytes += self._sealed_bytes
            piece = view[taken_bytes : taken_bytes + SEAL_BYTES]
            self._sealed_bytes = len(piece)
            if not piece:
                break
            self._unsent = memoryview(self._encrypt(piece))
        return taken_bytes

    def _encrypt(self, plaintext: memoryview) -> bytes:
        starts = range(0, len(plaintext), PIECE_BYTES)
        return b"".join([self._tls.encrypt(plaintext[at : at + PIECE_BYTES]) for at in starts])

    def _flush(self) -> bool:
        """Whether all ciphertext has left, that of the handshake and of alerts too."""
        while self._unsent or self._tls.has_output:
            unsent = self._unsent or memoryview(self._tls.encrypt(b""))
            self._unsent = unsent[self.plain.try_send(unsent) :]
            if self._unsent:
                return False
            self._unsent = memoryview(b"")  # An empty slice would keep its whole buffer.
        return True

    def try_send_parts(self, parts: Sequence[bytes | memoryview]) -> int:
        return self.try_send(b"".join(parts))

    async def wait_writable(self) -> None:
        await self.plain.wait_writable()

    def limit_unsent(self, size_bytes: int) -> None:
        self.plain.limit_unsent(size_bytes)

    def close(self) -> None:
        self._has_ended = True
        with suppress(OSError):  # It would go on to wait for the peer's own close_notify.
            if self._tls.is_established:
                self._tls.session.unwrap()
        with suppress(OSError):
            self._flush()
        self.plain.close()


class TlsSocket(EncryptedSocket):
    """Is the node's end of a client's TLS session, and knows that client's certificate."""

    def __init__(
        self, socket: Socket, certificates: Certificates, log: FilteringBoundLogger
    ) -> None:
        super().__init__(socket, TlsEngine(certificates.current.messaging, is_dialler=False))
        self._certificates, self._log = certificates, log

    def _on_failed_handshake(self, error: OSError) -> None:
        self._log.warning("TLS handshake failed", client=str(self.remote_address), cause=str(error))
        self.close()

    def _on_established(self) -> None:
        self._certificates.require_short_chain(self._tls.session)

    @property
    def certified_user(self) -> str | None:
        """Whom the client's certificate names, if it showed one."""
        certificate = self._peer_certificate()
        return self._certificates.user_named_by(certificate) if certificate else None

    def certified_name(self, kind: str, index: int) -> str | None:
        """The subject of the client's certificate, or one of its alternative names of that kind."""
        if (certificate := self._peer_certificate()) is None:
            return None
        if kind not in ALTERNATIVE_NAMES:
            return certificate.subject.rfc4514_string()
        return alternative_name(certificate, kind, index)

    def describe(self) -> dict[str, object]:
        """As the management API does."""
        session, certificate = self._tls.session, self._peer_certificate()
        return {
            "ssl": True,
            "ssl_protocol": str(session.version()).lower(),
            "ssl_cipher": (session.cipher() or [None])[0],
            "peer_cert_subject": certificate.subject.rfc4514_string() if certificate else None,
            "peer_cert_issuer": certificate.issuer.rfc4514_string() if certificate else None,
        }

    def _peer_certificate(self) -> x509.Certificate | None:
        encoded = self._tls.session.getpeercert(binary_form=True)
        with suppress(ValueError):  # OpenSSL takes some that are not well formed.
            return x509.load_der_x509_certificate(encoded) if encoded else None
        return None


def new_client_context(
    ca: Path | None, cert: Path | None, key: Path | None, key_password: str | None
) -> ssl.SSLContext:
    """For dialling. Without `ca` it trusts the system's CAs. Raises OSError."""
    try:
        with loading(f"the CA certificate {ca}"):
            context = ssl.create_default_context(cafile=ca)
        if cert:
            load_identity(context, cert, key or cert, key_password)
    except (CredentialsError, ValueError) as error:
        raise OSError(str(error)) from error
    return context


def without_tls(socket: Socket) -> Socket:
    """The socket on which a proxy's header arrives, ahead of any handshake."""
    return socket.plain if isinstance(socket, TlsSocket) else socket


def certified_user(socket: Socket) -> str | None:
    """Who may log in on this socket by SASL EXTERNAL. Ask once something has been received."""
    return socket.certified_user if isinstance(socket, TlsSocket) else None


def certified_name(socket: Socket, kind: str, index: int) -> str | None:
    return socket.certified_name(kind, index) if isinstance(socket, TlsSocket) else None


def describe_security(socket: Socket) -> dict[str, object]:
    return socket.describe() if isinstance(socket, TlsSocket) else {"ssl": False}
