"""Declares the queues that a client's frames ask for."""

from base64 import urlsafe_b64encode
from hashlib import md5

from broker.core.session import Session
from broker.core.topology import DeclaredQueue, QueueDeclaration, without_line_breaks
from broker.formats.primitives import to_bytes
from broker.formats.tables import Table
from broker.model.option_values import NAME
from broker.model.queue_options import OPTIONS
from broker.protocols.stomp.destinations import NAME_FORM, Destination
from broker.protocols.stomp.frames import Frame, invalid_header, whole_number

MOST_REMEMBERED_QUEUES = 64
SUBSCRIPTION_PREFIX = "stomp-subscription-"


class QueueDeclarer:
    """Declares one connection's queues, with the flags and arguments that its headers give."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._declared: dict[str, None] = {}  # Oldest first.

    def has_declared(self, name: str) -> bool:
        return name in self._declared and self._session.knows_queue(name)

    async def declare_named(self, name: str, frame: Frame) -> None:
        """For /queue/NAME."""
        if self.has_declared(name):
            return
        is_durable = frame.switch("durable", True)
        await self._declare(name, frame, is_durable, auto_delete=False, exclusive=False)
        self._declared[name] = None
        if len(self._declared) > MOST_REMEMBERED_QUEUES:
            del self._declared[next(iter(self._declared))]

    async def declare_for_subscription(
        self, destination: Destination, frame: Frame
    ) -> DeclaredQueue:
        """For a topic or an exchange."""
        is_durable, name = asks_for_durable(frame), frame.headers.get("x-queue-name")
        if name and not NAME.accepts(name):
            raise invalid_header("x-queue-name", NAME_FORM)
        is_private = not (is_durable or name)
        if is_private:
            name = self._session.generate_name(SUBSCRIPTION_PREFIX)
        name = name or durable_queue_name(destination.key, frame.required("id"))
        return await self._declare(name, frame, is_durable, auto_delete=True, exclusive=is_private)

    async def declare_for_replies(self) -> str:
        session = self._session
        name = session.generate_name("amq.gen-")
        await session.declare_queue(
            QueueDeclaration(session.vhost, name, False, True, session.connection, {}, True)
        )
        return name

    async def _declare(
        self, name: str, frame: Frame, is_durable: bool, auto_delete: bool, exclusive: bool
    ) -> DeclaredQueue:
        """The frame's headers override `auto_delete` and `exclusive`."""
        session = self._session
        declaration = QueueDeclaration(
            session.vhost,
            without_line_breaks(name),
            is_durable,
            frame.switch("auto-delete", auto_delete),
            session.connection if frame.switch("exclusive", exclusive) else None,
            queue_arguments(frame),
        )
        return await session.declare_queue(declaration)


def asks_for_durable(frame: Frame) -> bool:
    return frame.switch("durable", False) or frame.switch("persistent", False)


def durable_queue_name(key: str, subscription_id: str) -> str:
    """The name that RabbitMQ gives, so that a subscriber finds its queue after a migration.

    That is the MD5 of the pair in Erlang's external term format.
    """
    term = b"\x83h\x02"
    for data in map(to_bytes, (key, subscription_id)):
        term += b"k" + len(data).to_bytes(2) + data if data else b"j"
    digest = md5(term, usedforsecurity=False).digest()
    return SUBSCRIPTION_PREFIX + urlsafe_b64encode(digest).decode().rstrip("=")


def queue_arguments(frame: Frame) -> Table:
    """Every header is text, so each becomes whichever type its option takes."""
    arguments: Table = {}
    for name, text in frame.headers.items():
        if name.startswith("x-") and (option := OPTIONS.get(name[2:])) and option.argument:
            text = text.strip()
            forms = whole_number(text), {"true": True, "false": False}.get(text.lower())
            arguments[name] = next(filter(option.values.accepts, forms), text)
    return arguments
