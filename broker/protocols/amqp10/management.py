"""The management node, through which RabbitMQ's clients declare queues, exchanges and bindings.

A request is a message whose subject is an HTTP method and whose `to` is a path. The subject of the
response is a status code.
"""

import re
from base64 import urlsafe_b64encode
from hashlib import blake2b
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote

import msgspec
from msgspec import Struct

from broker.catalog.records import Binding, Destination, ExchangeRecord, QueueRecord
from broker.core.broker import Broker
from broker.core.session import Session
from broker.core.topology import DeclaredQueue, QueueDeclaration
from broker.formats import amqp10
from broker.formats.amqp10_mapping import table_of
from broker.formats.amqp10_message import APPLICATION, PROPERTIES, VALUE, fields_of, section_code
from broker.formats.primitives import short_string, to_bytes
from broker.formats.properties import DIRECT_REPLY_TO
from broker.formats.tables import Table, canonical, decode_table
from broker.model import errors
from broker.protocols.amqp10.addresses import percent_decoded
from broker.protocols.amqp10.errors import Condition, ConditionError
from broker.queues.base import QueueDepth
from broker.routing import require_exchange_type

Response = tuple[int, object]
NO_CONTENT: Response = 204, None

_BINDING_PATH = re.compile("src=([^;]*);dst([qe])=([^;]*);key=([^;]*);args=([^;]*)")
# The first that matches counts, and any other error is a bad request.
_STATUSES = {errors.ReservedNameError: 403, errors.UnavailableError: 503}


class _Body(Struct, forbid_unknown_fields=True, kw_only=True):
    """What every declaration may have."""

    arguments: dict[str, Any] | None = None

    @property
    def table(self) -> Table:
        for name in self.arguments or ():
            short_string(name)  # It refuses a name that a table cannot hold.
        return table_of(self.arguments)


class _QueueBody(_Body):
    """Declares a queue."""

    durable: bool = True
    auto_delete: bool = False
    exclusive: bool = False


class _ExchangeBody(_Body):
    """Declares an exchange."""

    type: str = "direct"
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False


class _BindingBody(_Body):
    """Declares a binding to one of two kinds of destination."""

    source: str
    binding_key: str | None = None
    destination_queue: str | None = None
    destination_exchange: str | None = None


Body = TypeVar("Body", bound=_Body)


class _StatusError(Exception):
    """Answers a request with a status code, and a text that explains it."""

    def __init__(self, status: int, detail: str) -> None:
        self.response = status, amqp10.text(detail)


class ManagementNode:
    """Turns management requests into calls of a client's session."""

    def __init__(self, broker: Broker, session: Session) -> None:
        self._broker, self._session = broker, session

    async def serve(self, request: bytes) -> bytes:
        """Raises BrokerError for a malformed message, a missing right or a refused token."""
        message_id, method, uri, body = _parse_request(request)
        try:
            status, answer = await self._route(method, uri, body)
        except _StatusError as error:
            status, answer = error.response
        except errors.BrokerError as error:
            is_refusal = isinstance(error, errors.AccessRefusedError | errors.NotAllowedError)
            if is_refusal and not isinstance(error, errors.ReservedNameError):
                raise
            status, answer = _status_of(method, uri, error), amqp10.text(error.detail)
        return (
            amqp10.described(PROPERTIES, [None, None, None, str(status), None, message_id])
            + amqp10.described(APPLICATION, {"http:response": "1.1"})
            + amqp10.described(VALUE, answer)
        )

    async def _route(self, method: str, uri: str, body: object) -> Response:
        path, _, query = uri.partition("?")
        session = self._session
        match method, path.split("/"):
            case "GET", ["", "queues", name]:
                return 200, await self._inspect_queue(_name(name))
            case "PUT", ["", "queues", name]:
                return await self._declare_queue(_name(name), _read(body, _QueueBody))
            case "DELETE", ["", "queues", name]:
                return 200, _count(await self._delete_queue(_name(name)))
            case "DELETE", ["", "queues", name, "messages"]:
                return 200, _count(await session.purge_queue(_name(name)))
            case "PUT", ["", "exchanges", name]:
                await self._declare_exchange(_name(name), _read(body, _ExchangeBody))
            case "DELETE", ["", "exchanges", name]:
                await session.delete_exchange(_name(name), if_unused=False)
            case "GET", ["", "bindings"]:
                return 200, await self._list_bindings(query)
            case "POST", ["", "bindings"]:
                await self._bind(_read(body, _BindingBody))
            case "DELETE", ["", "bindings", location]:
                await self._unbind(location)
            case "PUT", ["", "auth", "tokens"] if isinstance(body, bytes | str):
                await self._broker.renew(session, to_bytes(body) if isinstance(body, str) else body)
            case _:
                raise _StatusError(400, f"the management node does not know {method} {path}")
        return NO_CONTENT

    # Queues and exchanges

    async def _inspect_queue(self, name: str) -> Table:
        session = self._session
        if not name.startswith(DIRECT_REPLY_TO):
            return self._describe(await session.inspect_queue(name))
        await session.require_reply_consumer(name)
        record = QueueRecord(session.vhost, name, "rabbit_volatile_queue", False, True)
        return _queue_fields(record, QueueDepth(0, 1))

    def _describe(self, queue: DeclaredQueue) -> Table:
        leader, replicas = self._session.locate_queue(queue.record.name)
        place = {"leader": leader or replicas[0]} if leader or replicas else {}
        fields = _queue_fields(queue.record, queue.depth)
        return fields | place | {"replicas": amqp10.array(str, replicas)}

    async def _declare_queue(self, name: str, body: _QueueBody) -> Response:
        if not name:
            raise _StatusError(400, "declare queue with empty name not allowed")
        session = self._session
        owner = session.connection if body.exclusive else None
        queue = await session.declare_queue(
            QueueDeclaration(session.vhost, name, body.durable, body.auto_delete, owner, body.table)
        )
        return 201 if queue.is_new else 200, self._describe(queue)

    async def _delete_queue(self, name: str) -> int:
        try:
            return await self._session.delete_queue(name, if_unused=False, if_empty=False)
        except errors.NotFoundError:
            return 0

    async def _declare_exchange(self, name: str, body: _ExchangeBody) -> None:
        try:
            require_exchange_type(body.type)
        except errors.BrokerError as error:
            raise _StatusError(400, error.detail) from None
        flags, session = (body.durable, body.auto_delete, body.internal), self._session
        await session.declare_exchange(
            ExchangeRecord(session.vhost, name, str(body.type), *flags, canonical(body.table))
        )

    # Bindings

    def _binding(self, source: str, is_queue: bool, destination: str, key: str) -> Binding:
        ends = _checked(source), Destination(is_queue, _checked(destination))
        short_string(key)
        return Binding(self._session.vhost, *ends, str(key))

    async def _bind(self, body: _BindingBody) -> None:
        queue, exchange = body.destination_queue, body.destination_exchange
        if (queue is None) == (exchange is None):
            raise _StatusError(400, "a binding needs destination_queue or destination_exchange")
        ends = body.source, queue is not None, queue or exchange or ""
        binding = self._binding(*ends, body.binding_key or "")
        await self._session.bind(msgspec.structs.replace(binding, arguments=canonical(body.table)))

    async def _list_bindings(self, query: str) -> list[Table]:
        given = dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))
        destination = given.get("dstq", given.get("dste"))
        if destination is None or "src" not in given or "key" not in given:
            raise _StatusError(400, "the query needs src, key, and dstq or dste")
        wanted = self._binding(given["src"], "dstq" in given, destination, given["key"])
        return [_binding_fields(each) for each in await self._session.find_bindings(wanted)]

    async def _unbind(self, location: str) -> None:
        if not (match := _BINDING_PATH.fullmatch(location)):
            raise _StatusError(400, f"bad binding path segment '{location}'")
        source, kind, destination, key, digest = map(percent_decoded, match.groups())
        wanted = self._binding(source, kind == "q", destination, key)
        for binding in await self._session.find_bindings(wanted):
            if _digest_of(binding) == digest:
                await self._session.unbind(binding)


def _parse_request(request: bytes) -> tuple[object, str, str, object]:
    """Return its message id, still encoded, its method, its URI and its body."""
    decoder, message_id, fields, body = amqp10.Decoder(), None, None, None
    try:
        for descriptor, _, at, _ in decoder.described_values(request):
            if (code := section_code(descriptor)) == PROPERTIES:
                fields = decoder.read(request, at)[0]
                message_id = next(iter(decoder.split(request, at)), None)
            elif code == VALUE:
                body = decoder.read(request, at)[0]
    except ValueError as error:
        detail = f"a management request cannot be decoded: {error}"
        raise ConditionError(Condition.DECODE_ERROR, detail) from None
    _, _, uri, method = fields_of(fields, 4)
    if not (isinstance(uri, str) and isinstance(method, str)):
        detail = "a management request needs a path in 'to' and a method in 'subject'"
        raise ConditionError(Condition.INVALID_FIELD, detail)
    return message_id, method, uri, body


def _status_of(method: str, uri: str, error: errors.BrokerError) -> int:
    if isinstance(error, errors.NotFoundError) and uri.startswith("/queues/"):
        return 404
    if isinstance(error, errors.InvalidRequestError) and method == "PUT":
        return 409
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)


def _read(body: object, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(body or {}, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _StatusError(400, f"bad request body: {error}") from None


def _name(segment: str) -> str:
    return _checked(percent_decoded(segment))


def _checked(name: str) -> str:
    if "\n" in name or "\r" in name or len(to_bytes(name)) > 255:
        raise _StatusError(400, "a name may have 255 bytes, and no line feed or carriage return")
    return str(name)


def _count(messages: int) -> Table:
    return {"message_count": amqp10.ulong(messages)}


def _queue_fields(record: QueueRecord, depth: QueueDepth) -> Table:
    return {
        **_count(depth.messages),
        "consumer_count": amqp10.uint(depth.consumers),
        "name": record.name,
        "vhost": record.vhost,
        "durable": record.durable,
        "auto_delete": record.auto_delete,
        "exclusive": record.owner is not None,
        "type": record.type,
        "arguments": decode_table(record.arguments),
        "replicas": amqp10.array(str, []),
    }


def _digest_of(binding: Binding) -> str:
    """Tells bindings apart that differ only in their arguments. It is empty if there are none."""
    digest = blake2b(binding.arguments, digest_size=9).digest() if binding.arguments else b""
    return urlsafe_b64encode(digest).decode()


def _binding_fields(binding: Binding) -> Table:
    is_queue, name = binding.destination.is_queue, binding.destination.name
    source, destination, key = (
        quote(to_bytes(s), safe="") for s in (binding.source, name, binding.key)
    )
    ends = f"src={source};dst{'q' if is_queue else 'e'}={destination}"
    return {
        "source": binding.source,
        "destination_queue" if is_queue else "destination_exchange": name,
        "binding_key": binding.key,
        "arguments": binding.table,
        "location": f"/bindings/{ends};key={key};args={_digest_of(binding)}",
    }
