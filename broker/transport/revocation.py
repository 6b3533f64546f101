"""Has OpenSSL check clients' certificates against the operator's revocation lists (CRLs)."""

import re
import ssl
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from tempfile import NamedTemporaryFile

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from broker.model.errors import FatalError

_PEM_BLOCK = re.compile(rb"-----BEGIN (.+?)-----.*?-----END \1-----", re.DOTALL)


def list_files(paths: Sequence[Path]) -> list[Path]:
    """Each file, and those in each directory. Editors and Kubernetes leave hidden ones there."""
    listed = [sorted(path.glob("[!.]*")) if path.is_dir() else [path] for path in paths]
    return [file for files in listed for file in files if not file.is_dir()]


def enforce(
    contexts: Sequence[ssl.SSLContext], paths: Sequence[Path], covers_cas: bool
) -> datetime | None:
    """Returns when the first CA's lists run out, if they do. Raises FatalError.

    OpenSSL then refuses a certificate that is revoked, or whose CA has no current list.
    """
    if not (files := list_files(paths)):
        raise FatalError(f"{paths[0]} holds no revocation list")
    ends: dict[x509.Name, list[datetime]] = {}
    for path in files:
        try:
            for each in _load(contexts, path):
                if each.next_update_utc:
                    ends.setdefault(each.issuer, []).append(each.next_update_utc)
        except ValueError:
            raise FatalError(f"{path} must hold only revocation lists, as PEM or DER") from None
        except OSError as error:
            raise FatalError(f"cannot use the revocation list {path}: {error.strerror}") from None
    for context in contexts:
        context.verify_flags |= (
            ssl.VERIFY_CRL_CHECK_CHAIN if covers_cas else ssl.VERIFY_CRL_CHECK_LEAF
        )
    return min(map(max, ends.values()), default=None)


def _load(contexts: Sequence[ssl.SSLContext], path: Path) -> list[x509.CertificateRevocationList]:
    """Each block is parsed first, because OpenSSL would trust a certificate among them as a CA."""
    data = path.read_bytes()
    if lists := [x509.load_pem_x509_crl(block[0]) for block in _PEM_BLOCK.finditer(data)]:
        for context in contexts:
            context.load_verify_locations(cafile=path)
        return lists
    with NamedTemporaryFile() as pem:  # Python gives OpenSSL a list only as a PEM file.
        pem.write(x509.load_der_x509_crl(data).public_bytes(Encoding.PEM))
        pem.flush()
        return _load(contexts, Path(pem.name))
