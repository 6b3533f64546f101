"""A message's address: its exchange and routing key, as two short strings."""

from broker.formats.primitives import SHORT_STRING_MAX_BYTES, short_string, to_bytes, to_text


def address(exchange: str, routing_key: str) -> bytes:
    return short_string(exchange) + short_string(routing_key)


def shortened_address(exchange: str, routing_key: str) -> bytes:
    """For a key that the broker has made itself, and that may be too long."""
    if len(encoded := to_bytes(routing_key)) > SHORT_STRING_MAX_BYTES:
        routing_key = encoded[:SHORT_STRING_MAX_BYTES].decode(errors="ignore")
    return address(exchange, routing_key)


def split_address(address: bytes) -> tuple[str, str]:
    """The exchange and the routing key of a well-formed address."""
    exchange_end = 1 + address[0]
    return to_text(address[1:exchange_end]), to_text(address[exchange_end + 1 :])
