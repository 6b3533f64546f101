"""Reads RabbitMQ's two forms of address, and makes the queues that links ask for."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from broker.catalog.records import Binding, Destination
from broker.core.session import Session
from broker.core.topology import QueueDeclaration
from broker.formats.address import address
from broker.formats.amqp10_mapping import QUEUE_PREFIX
from broker.formats.primitives import SHORT_STRING_MAX_BYTES, to_bytes
from broker.model.errors import NotFoundError
from broker.protocols.amqp10.errors import Condition, ConditionError

EXCHANGE_PREFIX = "/exchanges/"
TOPIC_EXCHANGE = "amq.topic"
MAX_NAME_BYTES = SHORT_STRING_MAX_BYTES  # AMQP 0-9-1 must be able to carry every name and key.

_BAD_ESCAPE = re.compile("%(?![0-9A-Fa-f]{2})")


class Place(NamedTuple):
    """What an address names."""

    exchange: str = ""
    key: str | None = None  # Without one, each message's subject is its routing key.
    declares: bool = False  # Whether a queue that is missing is to be declared.

    @property
    def queue(self) -> str | None:
        return None if self.exchange else self.key

    def address_for(self, subject: object) -> bytes:
        default_key = subject if isinstance(subject, str) else ""
        return address(self.exchange, default_key if self.key is None else self.key)


def percent_decoded(text: str) -> str:
    if _BAD_ESCAPE.search(text):
        raise ConditionError(Condition.INVALID_FIELD, f"'{text}' is not percent-encoded")
    return unquote(text, errors="surrogateescape")


def parse_v2(text: str) -> Place | None:
    """Returns None if it is not of this form. Raises BrokerError if it is, but is malformed."""
    if text.startswith(QUEUE_PREFIX):
        if not (queue := percent_decoded(text.removeprefix(QUEUE_PREFIX))):
            raise _bad_address(text)
        return Place("", queue)
    if not text.startswith(EXCHANGE_PREFIX):
        return None
    exchange, _, key = text.removeprefix(EXCHANGE_PREFIX).partition("/")
    if exchange in ("", "amq.default") or "/" in key:
        raise _bad_address(text)
    return Place(percent_decoded(exchange), percent_decoded(key))


def parse_address(text: str) -> Place:
    place = parse_v2(text) or _parse_v1(text)
    if max(len(to_bytes(name)) for name in (place.exchange, place.key or "")) > MAX_NAME_BYTES:
        detail = f"a name or a key in an address may have {MAX_NAME_BYTES} bytes"
        raise ConditionError(Condition.INVALID_FIELD, detail)
    return place


def _parse_v1(text: str) -> Place:
    match [part.replace("%2F", "/") for part in text.split("/")]:
        case ["", "exchange", exchange, *keys] if exchange and len(keys) < 2:
            return Place(exchange, "".join(keys) or None)
        case ["", "topic", key]:
            return Place(TOPIC_EXCHANGE, key or None)
        case ["", "amq", "queue", queue] if queue:
            return Place("", queue)
        case ["", "queue", queue] | [queue] if queue:
            return Place("", queue, declares=True)
        case ["", "queue"]:
            return Place()
    raise _bad_address(text)


def _bad_address(text: str) -> ConditionError:
    forms = "/queues/QUEUE or /exchanges/EXCHANGE/KEY, with each name percent-encoded"
    return ConditionError(Condition.INVALID_FIELD, f"bad address '{text[:200]}': use {forms}")


async def declare_if_missing(session: Session, name: str, is_durable: bool) -> None:
    try:
        await session.inspect_queue(name)
    except NotFoundError:
        await session.declare_queue(
            QueueDeclaration(session.vhost, name, is_durable, False, None, {})
        )


async def declare_temporary(session: Session) -> str:
    """Declare an exclusive queue for one link, and return its name."""
    name, owner = session.generate_name("amq.dyn-"), session.connection
    await session.declare_queue(
        QueueDeclaration(session.vhost, name, False, False, owner, {}, is_server_named=True)
    )
    return name


async def bind_to(session: Session, queue: str, place: Place) -> None:
    destination = Destination(True, queue)
    await session.bind(Binding(session.vhost, place.exchange, destination, place.key or ""))
