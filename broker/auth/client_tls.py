"""TLS for a node's own connections to the servers of login backends."""

import ssl

from broker.auth.options import ClientTls
from broker.model.errors import FatalError


def client_context(options: ClientTls) -> ssl.SSLContext:
    """Raises FatalError."""
    path = options.ca
    try:
        context = ssl.create_default_context(cafile=path)
        if path := options.cert:
            # Without a password, OpenSSL would prompt for one on the terminal.
            context.load_cert_chain(path, options.key, options.key_password or "")
    except OSError as error:
        cause = (
            "it is not PEM, or its key does not fit" if isinstance(error, ssl.SSLError) else None
        )
        raise FatalError(f"cannot use the certificate {path}: {cause or error.strerror}") from None
    context.check_hostname = options.verifies and options.checks_name
    if not options.verifies:
        context.verify_mode = ssl.CERT_NONE
    return context
