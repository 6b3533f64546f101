"""The front end for AMQP 1.0. Its modules are imported when its first client connects."""


def is_amqp10_header(header: bytes) -> bool:
    """The fifth byte chooses between plain AMQP, TLS and SASL."""
    return header.startswith(b"AMQP") and header[5:] == b"\x01\x00\x00"
