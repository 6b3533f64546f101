"""A node's certificate and trusted CA for mutual TLS. Any certificate of the CA is admitted."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn, Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from cluster.tls import TlsEngine

ALPN_PROTOCOL = "h2"
# Fixed, so that a wrong clock cannot split a cluster and certificates never vary.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, tzinfo=UTC)
_AUTHORITY_NAME = "Leveret cluster"


class CredentialsError(ValueError):
    """The secret or the files cannot be used. The text says which and why."""


@dataclass
class Credentials:
    """Holds a node's TLS contexts for dialling and accepting links."""

    dialling: ssl.SSLContext
    accepting: ssl.SSLContext

    @classmethod
    def from_secret(cls, secret: str, node_name: str, secondary_secret: str = "") -> Self:
        """Derive the cluster's CA from its secret, and issue this node's certificate.

        Peers whose certificates come from the secondary secret are admitted too.
        """
        if not secret:
            raise CredentialsError("the cluster secret is empty")
        authority_key = _derive_key(secret, "authority")
        node_key = _derive_key(secret, f"node {node_name}")
        authority = b"".join(
            _authority_certificate(_derive_key(each, "authority")).public_bytes(Encoding.PEM)
            for each in filter(None, (secret, secondary_secret))
        )
        certificate = _node_certificate(node_key, authority_key).public_bytes(Encoding.PEM)
        key = node_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        contexts = _new_contexts()
        for context in contexts:
            context.load_verify_locations(cadata=authority.decode())
            with _as_path(certificate) as certificate_path, _as_path(key) as key_path:
                context.load_cert_chain(certificate_path, key_path)
        return cls(*contexts)

    @classmethod
    def from_files(cls, ca: str | Path, certificate: str | Path, key: str | Path) -> Self:
        """Use an operator's PEM files. The certificate must serve for client and server alike."""
        contexts = _new_contexts()
        for context in contexts:
            with loading(f"the CA certificate {ca}"):
                context.load_verify_locations(cafile=ca)
            load_identity(context, certificate, key)
        return cls(*contexts)

    def renew(self, newer: "Credentials") -> None:
        """Use those contexts for all further connections."""
        self.dialling, self.accepting = newer.dialling, newer.accepting

    def require_self_trust(self, what: str) -> None:
        """Raise CredentialsError unless two nodes with these same credentials could link."""
        dialler = TlsEngine(self.dialling, is_dialler=True)
        acceptor = TlsEngine(self.accepting, is_dialler=False)
        try:
            while dialler.has_output:
                acceptor.decrypt(dialler.encrypt(b""))
                dialler.decrypt(acceptor.encrypt(b""))
        except ConnectionError as error:
            raise CredentialsError(f"a peer would refuse {what}: {error}") from error


def load_identity(
    context: ssl.SSLContext, certificate: str | Path, key: str | Path, password: str | None = None
) -> None:
    def refuse_passphrase() -> NoReturn:  # OpenSSL would prompt on the terminal.
        raise CredentialsError(f"the key {key} is encrypted; supply it without a passphrase")

    with loading(f"the certificate {certificate} with the key {key}"):
        context.load_cert_chain(certificate, key, password or refuse_passphrase)


def _new_contexts() -> tuple[ssl.SSLContext, ssl.SSLContext]:
    dialling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    accepting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    accepting.num_tickets = 0
    for context in (dialling, accepting):
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # Nodes move between hosts; the greeting names them.
        context.verify_mode = ssl.CERT_REQUIRED
        context.set_alpn_protocols([ALPN_PROTOCOL])
    return dialling, accepting


@contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        cause = (error.reason or "not PEM").lower().replace("_", " ")
        raise CredentialsError(f"cannot load {what}: {cause}") from error
    except OSError as error:
        raise CredentialsError(f"cannot load {what}: {error.strerror}") from error


@contextmanager
def _as_path(pem: bytes) -> Iterator[str]:
    """`ssl` loads keys only by path. A pipe has one, and keeps the key off every disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(pem)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)


def _derive_key(secret: str, purpose: str) -> Ed25519PrivateKey:
    derivation = HKDF(SHA256(), length=32, salt=b"leveret links 1", info=purpose.encode())
    seed = derivation.derive(secret.encode(errors="surrogateescape"))
    return Ed25519PrivateKey.from_private_bytes(seed)


def _authority_certificate(key: Ed25519PrivateKey) -> x509.Certificate:
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        _certificate_builder(_AUTHORITY_NAME, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, None)
    )


def _node_certificate(key: Ed25519PrivateKey, authority_key: Ed25519PrivateKey) -> x509.Certificate:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
    return (
        _certificate_builder("Leveret node", key)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(issuer, critical=False)
        .sign(authority_key, None)
    )


def _certificate_builder(subject: str, key: Ed25519PrivateKey) -> x509.CertificateBuilder:
    identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(_common_name(subject))
        .issuer_name(_common_name(_AUTHORITY_NAME))
        .public_key(key.public_key())
        .serial_number(int.from_bytes(b"\x01" + identifier.digest[:15]))  # Always 16 bytes.
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(identifier, critical=False)
    )


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
