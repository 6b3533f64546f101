"""Routes that publish, get, browse and move messages."""

import binascii
import codecs
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette.responses import Response

from broker.core import fetching
from broker.core.browsing import QueueBrowser
from broker.formats.address import address, split_address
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
    json_response,
)
from broker.http.exchanges import find_exchange
from broker.http.queues import find_queue, open_for_reading
from broker.model.errors import BrokerError
from broker.model.message import Message, Outcome
from broker.pacing import paced

MAX_GET = 10_000
MAX_BROWSE = 500
MAX_MOVE = 10_000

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
    properties: Any = None

    def message(self, exchange: str) -> Message:
        key = checked_name("routing key", self.routing_key)
        return address(exchange, key), self._properties(), self._body()

    def _properties(self) -> bytes:
        given = {name: value for name, value in from_json(self.properties).items() if value != ""}
        given["headers"] = from_json(given.get("headers")) or None
        if isinstance(given.get("expiration"), int):
            given["expiration"] = str(given["expiration"])
        try:
            return encode_properties(msgspec.convert(given, Properties, strict=False))
        except msgspec.ValidationError as error:
            raise bad_request(f"bad properties: {error}") from None

    def _body(self) -> bytes:
        if self.payload_encoding == "string":
            return self.payload.encode()
        try:
            return b64decode("".join(self.payload.split()), validate=True)
        except (binascii.Error, ValueError):
            raise bad_request("the payload is not base64") from None


class GetBody(Struct):
    """How many messages to get, how to settle them and how to show them."""

    ackmode: str
    count: Count = 1
    encoding: Literal["auto", "base64"] = "auto"
    truncate: Count | None = None


class MoveBody(Struct):
    """Where to move a queue's messages, and how many."""

    destination: str
    count: Annotated[int, Meta(ge=1, le=MAX_MOVE)] = MAX_MOVE


def _message_json(message: Message, encoding: str, truncate: int | None) -> Json:
    (exchange, key), body = split_address(message[0]), message[2]
    properties: Json = {}
    with suppress(BrokerError):  # Headers are not checked when they are published.
        properties = asdict(decode_properties(message[1]))
    present = {name: value for name, value in properties.items() if value is not None}
    return {
        **to_json({"exchange": exchange, "routing_key": key, "properties": present}),
        "payload_bytes": len(body),
        **_payload_json(
            body[:truncate], encoding, is_whole=truncate is None or len(body) <= truncate
        ),
    }


def _payload_json(body: bytes, encoding: str, is_whole: bool) -> Json:
    if encoding == "auto":
        with suppress(UnicodeDecodeError):  # Text that is cut inside a character is still text.
            text = codecs.getincrementaldecoder("utf-8")().decode(body, final=is_whole)
            return {"payload": text, "payload_encoding": "string"}
    return {"payload": b64encode(body).decode(), "payload_encoding": "base64"}


class MessageRoutes:
    """Publishes, gets, browses and moves messages."""

    def __init__(self, browser: QueueBrowser) -> None:
        self._browser = browser

    def routes(self) -> Routes:
        return [
            ("POST", "exchanges/{vhost}/{exchange}/publish", self.publish, Role.MANAGEMENT),
            ("POST", "queues/{vhost}/{queue}/get", self.get, Role.MANAGEMENT),
            ("GET", "queues/{vhost}/{queue}/messages", self.list_messages, Role.MANAGEMENT),
            ("POST", "queues/{vhost}/{queue}/move", self.move, Role.MANAGEMENT),
        ]

    async def publish(self, call: ApiRequest) -> Response:
        body = await call.body(PublishBody, MAX_LARGE_BODY_BYTES)
        message = body.message((await find_exchange(call)).name)
        return json_response({"routed": await call.session.publish(message)})

    async def get(self, call: ApiRequest) -> Response:
        body = await call.body(GetBody)
        if body.ackmode not in OUTCOMES:
            raise bad_request(f"ackmode must be one of {', '.join(OUTCOMES)}")
        queue = await open_for_reading(call)
        with fetching.FetchedMessages(queue) as held:
            await held.take(min(body.count, MAX_GET))
            response = json_response(
                [
                    _message_json(fetched.message, body.encoding, body.truncate)
                    | {"redelivered": fetched.redelivered, "message_count": fetched.remaining}
                    async for fetched in paced(held.fetched)
                ]
            )
            held.settle(OUTCOMES[body.ackmode], len(held.fetched))
        with suppress(
            BrokerError
        ):  # The messages are the caller's by now, whatever the queue says.
            await queue.depth()  # Whoever asks next finds them settled.
        return response

    async def list_messages(self, call: ApiRequest) -> Response:
        offset, count = (
            call.number("offset", 0, -(1 << 62), 1 << 62),
            call.number("count", 20, 1, MAX_BROWSE),
        )
        truncate = call.number("truncate", 50_000, 0, 1 << 31)
        encoding = call.request.query_params.get("encoding", "auto")
        if encoding not in ("auto", "base64"):
            raise bad_request("encoding must be auto or base64")
        return json_response(
            [
                _message_json(peeked.message, encoding, truncate)
                | {"offset": peeked.offset, "redelivered": peeked.redelivered}
                for peeked in await self._browser.browse(
                    await open_for_reading(call), offset, count
                )
            ]
        )

    async def move(self, call: ApiRequest) -> Response:
        body = await call.body(MoveBody)
        source, destination = await find_queue(call), checked_name("destination", body.destination)
        return json_response(
            (await call.session.move(source.name, destination, body.count))._asdict()
        )
