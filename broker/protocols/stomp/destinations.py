"""RabbitMQ's destinations, such as /queue/orders, as exchanges, routing keys and queues."""

from enum import Enum
from typing import NamedTuple

from broker.core.topology import without_line_breaks
from broker.formats.address import split_address
from broker.formats.primitives import SHORT_STRING_MAX_BYTES
from broker.model.option_values import NAME
from broker.protocols.stomp.errors import IgnoredFrameError

NAME_FORM = f"UTF-8 of at most {SHORT_STRING_MAX_BYTES} bytes"


class Kind(Enum):
    """The prefix with which a destination begins."""

    QUEUE = "/queue/"  # Declared at its first use.
    EXISTING_QUEUE = "/amq/queue/"
    REPLY_QUEUE = "/reply-queue/"
    TOPIC = "/topic/"
    EXCHANGE = "/exchange/"
    TEMP_QUEUE = "/temp-queue/"  # Only in a reply-to header.


PREFIXES = tuple(kind.value for kind in Kind)


class Destination(NamedTuple):
    """Where a message goes or comes from. A queue has no exchange, and its name is the key."""

    kind: Kind
    exchange: str
    key: str


def parse_destination(text: str, topic_exchange: str) -> Destination:
    whole = text if "/" in text else Kind.QUEUE.value + text
    kind = next((kind for kind in Kind if whole.startswith(kind.value)), None)
    if kind is None:
        detail = f"'{text:.255}' is not a valid destination; each begins with {', '.join(PREFIXES)}"
        raise IgnoredFrameError("Unknown destination", detail)
    rest = whole.removeprefix(kind.value)
    parts = [rest] if kind is Kind.REPLY_QUEUE else rest.split("/", 2)
    names = [part.replace("%2F", "/").replace("%2f", "/") for part in parts]
    if kind is Kind.QUEUE:  # Its messages must go to the name under which it is declared.
        names[0] = without_line_breaks(names[0])
    if not names[0]:
        raise invalid_destination(text, "it names nothing")
    if len(names) > (2 if kind is Kind.EXCHANGE else 1):
        raise invalid_destination(text, "a slash within a name is written as %2F")
    if not all(map(NAME.accepts, names)):
        raise invalid_destination(text, f"a name must be {NAME_FORM}")
    if kind is Kind.EXCHANGE:
        return Destination(kind, names[0], "".join(names[1:]))
    return Destination(kind, topic_exchange if kind is Kind.TOPIC else "", names[0])


def invalid_destination(text: str, cause: str) -> IgnoredFrameError:
    return IgnoredFrameError("Invalid destination", f"'{text:.255}' is not valid: {cause}")


def format_destination(address: bytes, topic_exchange: str) -> str:
    exchange, key = (name.replace("/", "%2F") for name in split_address(address))
    if not exchange:
        return Kind.QUEUE.value + key
    if exchange == topic_exchange:
        return Kind.TOPIC.value + key
    return Kind.EXCHANGE.value + exchange + (f"/{key}" if key else "")
