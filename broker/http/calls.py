"""What every route has in common: who calls, with what, and how errors look."""

import binascii
from base64 import b64decode
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import unquote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from broker.amqp.errors import AmqpError, Reply
from broker.auth import LoginError, authenticate
from broker.catalog.records import UserRecord
from broker.node import Node

MAX_BODY_BYTES = 1 << 20

T = TypeVar("T")


class ApiError(Exception):
    def __init__(self, status: int, error: str, reason: str) -> None:
        super().__init__(reason)
        self.status, self.error, self.reason = status, error, reason


def not_found(reason: str = "Not Found") -> ApiError:
    return ApiError(404, "Object Not Found", reason)


def bad_request(reason: str) -> ApiError:
    return ApiError(400, "bad_request", reason)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Call:
    """One authenticated request."""

    def __init__(self, node: Node, request: Request, user: UserRecord) -> None:
        self.node, self.broker, self.request, self.user = node, node.broker, request, user

    def name(self, parameter: str) -> str:
        """A name in the path. Routes match the raw path, since names may hold slashes."""
        try:
            name = unquote(self.request.path_params[parameter], errors="strict")
        except UnicodeError:
            raise bad_request(f"the {parameter} in the path is not valid UTF-8") from None
        if len(name.encode()) > 255:
            raise bad_request(f"the {parameter} in the path is longer than 255 bytes")
        return name

    def flag(self, parameter: str) -> bool:
        return self.request.query_params.get(parameter) == "true"

    async def body(self, shape: type[T]) -> T:
        data = bytearray()
        async for chunk in self.request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise bad_request(f"the request's body is larger than {MAX_BODY_BYTES} bytes")
        try:
            return msgspec.json.decode(data or b"{}", type=shape, strict=False)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise bad_request(str(error)) from None


Handler = Callable[[Call], Awaitable[Response]]


def endpoint(node: Node, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        try:
            return await handler(Call(node, request, _caller(node, request)))
        except AmqpError as error:
            return error_response(_translate(error))
        except ApiError as error:
            return error_response(error)

    return respond


def error_response(error: ApiError) -> Response:
    response = json_response({"error": error.error, "reason": error.reason}, error.status)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = 'Basic realm="Leveret"'
    return response


def _translate(error: AmqpError) -> ApiError:
    reason = error.detail.encode(errors="replace").decode()
    if error.reply is Reply.NOT_FOUND:
        return not_found(reason)
    if error.reply is Reply.INTERNAL_ERROR:
        return ApiError(503, "service_unavailable", reason)
    return bad_request(reason)


def _caller(node: Node, request: Request) -> UserRecord:
    if not node.broker.services.cluster.has_joined:
        raise ApiError(503, "service_unavailable", "this node is waiting for its cluster")
    _, _, encoded = request.headers.get("authorization", "").partition(" ")
    try:
        name, _, password = b64decode(encoded).partition(b":")
        host = request.client.host if request.client else ""
        return authenticate(node.broker.services.catalog.now, name.decode(), password, host)
    except (binascii.Error, ValueError, LoginError):
        raise ApiError(401, "not_authorized", "Login failed") from None
