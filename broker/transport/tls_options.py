"""What the operator asks of TLS for clients. It imports little, since the settings hold it."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20"  # Of TLS 1.2, what HTTP/2 allows.


@dataclass(frozen=True)
class TlsRules:
    """The finer points, which only a rabbitmq.conf can set."""

    key_password: str | None = field(default=None, repr=False)
    chain_from: Path | None = None  # CAs that complete the node's own chain.
    lowest_version: ssl.TLSVersion = ssl.TLSVersion.TLSv1_2
    highest_version: ssl.TLSVersion = ssl.TLSVersion.TLSv1_3
    ciphers: str = CIPHERS
    most_intermediates: int | None = None  # Between a client's certificate and its CA.
    verifies_http: bool = False  # Otherwise HTTPS asks for none, as browsers would prompt.
    # The kind and the index of the alternative name that names the user, if one does.
    alternative_name: tuple[str, int] | None = None
    revocation_lists: tuple[Path, ...] = ()  # Files, or directories of them.
    checks_cas_for_revocation: bool = True  # Otherwise only the client's own certificate.


class TlsOptions(NamedTuple):
    """The operator's files, and what is asked of a client's certificate."""

    cert: Path
    key: Path
    ca: Path | None
    requires_client_cert: bool
    user_is_common_name: bool  # Otherwise it is the whole distinguished name.
    rules: TlsRules = TlsRules()
