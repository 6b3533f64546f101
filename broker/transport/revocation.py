"""Has OpenSSL check clients' certificates against the operator's revocation lists (CRLs)."""

import glob
import os
import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from broker.model.errors import FatalError

_PEM_BLOCK = re.compile(rb"-----BEGIN (.+?)-----.*?-----END \1-----", re.DOTALL)


def list_files(paths: Sequence[Path]) -> list[Path]:
    """Each file, and those in each directory. Editors and Kubernetes leave hidden ones there.

    A running node calls this every second, so it must not raise OSError, as pathlib would.
    """
    listed = [
        [path / name for name in sorted(glob.glob("*", root_dir=path))]
        if os.path.isdir(path)
        else [path]
        for path in paths
    ]
    return [file for files in listed for file in files if not os.path.isdir(file)]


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
        except (ValueError, x509.InvalidVersion):
            raise FatalError(f"{path} must hold only revocation lists, as PEM or DER") from None
        except OSError as error:
            raise FatalError(f"cannot use the revocation list {path}: {error.strerror}") from None
    for context in contexts:
        context.verify_flags |= (
            ssl.VERIFY_CRL_CHECK_CHAIN if covers_cas else ssl.VERIFY_CRL_CHECK_LEAF
        )
    return min(map(max, ends.values()), default=None)


def _load(contexts: Sequence[ssl.SSLContext], path: Path) -> list[x509.CertificateRevocationList]:
    """OpenSSL gets only what was parsed, in the usual form.

    It would trust a certificate among the lists as a CA, and pass over a list that is indented.
    """
    data = path.read_bytes()
    blocks = [block[0] for block in _PEM_BLOCK.finditer(data)]
    if len(blocks) != data.count(b"-----BEGIN "):
        raise ValueError("a block has no end")
    lists = [*map(x509.load_pem_x509_crl, blocks)] or [x509.load_der_x509_crl(data)]
    with _file_of(b"".join(each.public_bytes(Encoding.PEM) for each in lists)) as pem:
        for context in contexts:
            context.load_verify_locations(cafile=pem)
    return lists


@contextmanager
def _file_of(data: bytes) -> Iterator[str]:
    """Python gives OpenSSL a list only by a path, and a container may have no writable /tmp."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("revocation lists"), "wb") as file:
            file.write(data)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with TemporaryDirectory() as directory:
            (path := Path(directory, "lists.pem")).write_bytes(data)
            yield str(path)
