"""Routes that publish, get and browse messages."""

import codecs
import io
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from starlette.responses import Response

from broker.core import browsing, fetching
from broker.core.browsing import QueueBrowser
from broker.formats.address import address, split_address
from broker.formats.convert import to_format
from broker.formats.properties import Properties, decode_properties, encode_properties
from broker.formats.tables import from_json, to_json
from broker.http.calls import (
    MAX_LARGE_BODY_BYTES,
    ApiRequest,
    Count,
    Json,
    Role,
    Routes,
    bad_request,
    checked_name,
    decode_json,
    if_missing,
    json_response,
)
from broker.http.exchanges import find_exchange
from broker.http.queues import open_for_reading
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageFormat, Outcome
from broker.pacing import paced

MAX_GET = 10_000
MAX_BROWSE = 500
MESSAGE_OVERHEAD_BYTES = 600
PAYLOAD_PIECE_BYTES = 3 << 13  # A multiple of three, so that pieces of base64 can be joined.

OUTCOMES = {
    "ack_requeue_true": Outcome.RETURN,
    "reject_requeue_true": Outcome.RETURN,
    "ack_requeue_false": Outcome.DONE,
    "reject_requeue_false": Outcome.REJECT,
}


class PublishBody(Struct):
    """The JSON of a message to publish."""

    routing_key: str
    payload: str
    payload_encoding: Literal["string", "base64"] = "string"
    properties: msgspec.Raw = msgspec.Raw(b"null")  # Parsed once there is memory for its values.

    async def message(self, exchange: str, properties: object) -> Message:
        key = checked_name("routing key", self.routing_key)
        return address(exchange, key), self._properties(properties), await self._body()

    def _properties(self, properties: object) -> bytes:
        given = {name: value for name, value in from_json(properties).items() if value != ""}
        given["headers"] = from_json(given.get("headers")) or None
        if isinstance(given.get("expiration"), int):
            given["expiration"] = str(given["expiration"])
        try:
            return encode_properties(msgspec.convert(given, Properties, strict=False))
        except msgspec.ValidationError as error:
            raise bad_request(f"bad properties: {error}") from None

    async def _body(self) -> bytes:
        is_text, body, rest = self.payload_encoding == "string", io.BytesIO(), ""
        async for start in paced(range(0, len(self.payload), PAYLOAD_PIECE_BYTES)):
            text = self.payload[start : start + PAYLOAD_PIECE_BYTES]
            if is_text:
                body.write(text.encode())
            else:
                # Whole groups of four, and never the last, which alone may have padding.
                text = rest + "".join(text.split())
                end = max(0, len(text.rstrip("=")) - 1) // 4 * 4
                body.write(_from_base64(text[:end], is_last=False))
                rest = text[end : end + 8]
        body.write(_from_base64(rest, is_last=True))
        return body.getvalue()


def _from_base64(text: str, is_last: bool) -> bytes:
    with suppress(ValueError):
        if is_last or not text.endswith("="):
            return b64decode(text, validate=True)
    raise bad_request("the payload is not base64")


class GetBody(Struct):
    """How many messages to get, how to settle them and how to show them."""

    ackmode: str
    count: Count = 1
    encoding: Literal["auto", "base64"] = "auto"
    truncate: Count | None = None


async def _write_messages(
    call: ApiRequest, found: list[tuple[Message, Json]], encoding: str, truncate: int | None
) -> Response:
    """Write the messages as JSON, each with its extra fields.

    A payload is encoded in pieces, because JSON can make it several times as large.
    """
    writer = call.writer
    await writer.begin_array()
    async for stored, fields in paced(found):
        [message] = to_format([stored], MessageFormat.AMQP_0_9_1)
        payload = memoryview(message[2])[:truncate]
        is_text = encoding == "auto" and await _is_text(payload, len(payload) == len(message[2]))
        head = (
            _head_json(message) | fields | {"payload_encoding": "string" if is_text else "base64"}
        )
        await writer.write_element(msgspec.json.encode(head).removesuffix(b"}") + b',"payload":"')
        decode = codecs.getincrementaldecoder("utf-8")().decode
        async for piece in paced(_pieces(payload)):
            await writer.write(
                msgspec.json.encode(decode(piece))[1:-1] if is_text else b64encode(piece)
            )
        await writer.write(b'"}')
    await writer.end_array()
    return writer.finish()


def _head_json(message: Message) -> Json:
    exchange, key = split_address(message[0])
    properties: Json = {}
    with suppress(BrokerError):  # Headers are not checked when they are published.
        properties = asdict(decode_properties(message[1]))
    present = {name: value for name, value in properties.items() if value is not None}
    return {
        **to_json({"exchange": exchange, "routing_key": key, "properties": present}),
        "payload_bytes": len(message[2]),
    }


def _pieces(payload: memoryview) -> Iterator[memoryview]:
    for start in range(0, len(payload), PAYLOAD_PIECE_BYTES):
        yield payload[start : start + PAYLOAD_PIECE_BYTES]


async def _is_text(payload: memoryview, is_whole: bool) -> bool:
    decode = codecs.getincrementaldecoder("utf-8")().decode
    try:
        async for piece in paced(_pieces(payload)):
            decode(piece)
        decode(b"", final=is_whole)  # Text that is cut inside a character is still text.
    except UnicodeDecodeError:
        return False
    return True


def _size_bytes(found: list[tuple[Message, Json]]) -> int:
    return sum(MESSAGE_OVERHEAD_BYTES + len(each[1]) + len(each[2]) for each, _ in found)


async def _read_publish(call: ApiRequest) -> Message:
    body = decode_json(await call.unparsed_body(MAX_LARGE_BODY_BYTES), PublishBody)
    # The copy lets the buffer of the whole request be freed.
    body.properties = body.properties.copy()
    properties = await call.parse(bytes(body.properties), object)
    call.note_unknown_fields(properties if isinstance(properties, dict) else (), Properties)
    with if_missing(404, "not_found", "exchange_not_found"):
        exchange = await find_exchange(call)
    return await body.message(exchange.name, properties)


class MessageRoutes:
    """Publishes, gets and browses messages."""

    def __init__(self, browser: QueueBrowser) -> None:
        self._browser = browser

    def routes(self) -> Routes:
        return [
            ("POST", "exchanges/{vhost}/{exchange}/publish", self.publish, Role.MANAGEMENT),
            ("POST", "queues/{vhost}/{queue}/get", self.get, Role.MANAGEMENT),
            ("GET", "queues/{vhost}/{queue}/messages", self.list_messages, Role.MANAGEMENT),
        ]

    async def publish(self, call: ApiRequest) -> Response:
        message = await _read_publish(call)
        return json_response({"routed": await call.session.publish(message)})

    async def get(self, call: ApiRequest) -> Response:
        body = await call.body(GetBody)
        if body.ackmode not in OUTCOMES:
            raise bad_request(f"ackmode must be one of {', '.join(OUTCOMES)}")
        with if_missing(404, "not_found", "queue_not_found"):
            queue = await open_for_reading(call)
        await call.memory.reserve_messages(fetching.MAX_HELD_BYTES + call.session.max_message_bytes)
        with fetching.FetchedMessages(queue) as held:
            await held.take(min(body.count, MAX_GET))
            found = [
                (each.message, {"redelivered": each.redelivered, "message_count": each.remaining})
                for each in held.fetched
            ]
            call.memory.keep_messages(_size_bytes(found))
            reporter = call.session.reporter
            for each in held.fetched:
                reporter.trace_deliveries(queue.record.name, each.redelivered, [each.message])
            held.settle(OUTCOMES[body.ackmode], len(held.fetched))
        with suppress(
            BrokerError
        ):  # The messages are the caller's by now, whatever the queue says.
            await queue.depth()  # Whoever asks next finds them settled.
        return await _write_messages(call, found, body.encoding, body.truncate)

    async def list_messages(self, call: ApiRequest) -> Response:
        offset, count = (
            call.number("offset", 0, -(1 << 62), 1 << 62),
            call.number("count", 20, 1, MAX_BROWSE),
        )
        truncate = call.number("truncate", 50_000, 0, 1 << 31)
        encoding = call.request.query_params.get("encoding", "auto")
        if encoding not in ("auto", "base64"):
            raise bad_request("encoding must be auto or base64")
        queue = await open_for_reading(call)
        await call.memory.reserve_messages(browsing.MAX_BYTES + call.session.max_message_bytes)
        found = [
            (each.message, {"offset": each.offset, "id": each.id, "redelivered": each.redelivered})
            for each in await self._browser.browse(queue, offset, count)
        ]
        call.memory.keep_messages(_size_bytes(found))
        return await _write_messages(call, found, encoding, truncate)
