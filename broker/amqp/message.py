"""A message, kept as the wire bytes that it arrived in and will leave in."""

from broker.amqp.primitives import short_string, to_text

# (address, properties, body). The address is the exchange and the routing key as two short
# strings; the properties start at their flags word. A plain tuple is the cheapest thing to build.
Message = tuple[bytes, bytes, bytes]


def address(exchange: str, routing_key: str) -> bytes:
    return short_string(exchange) + short_string(routing_key)


def split_address(address: bytes) -> tuple[str, str]:
    """The exchange and the routing key of a well-formed address."""
    exchange_end = 1 + address[0]
    return to_text(address[1:exchange_end]), to_text(address[exchange_end + 1 :])
