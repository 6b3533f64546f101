"""What every route has in common: who calls, with what, and how answers and errors look."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import islice
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import unquote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from broker.auth.access import rights_of
from broker.auth.credentials import Principal
from broker.auth.rights import VHostQuestion
from broker.catalog.changes import Change
from broker.catalog.vhost import VHost
from broker.catalog.view import CatalogView
from broker.core.broker import Broker
from broker.core.session import Session
from broker.http import forms
from broker.http.memory import BodyTooLargeError, RequestMemory
from broker.http.reading import BodyTimeoutError, as_utf8, receive_body, reserve_values
from broker.http.writing import AnswerWriter
from broker.model import errors
from broker.model.errors import BrokerError, FatalError
from broker.model.option_values import MAX_INTEGER
from broker.pacing import pace

MAX_BODY_BYTES = 1 << 20
MAX_LARGE_BODY_BYTES = 32 << 20  # Definitions, and a message to publish.
MAX_NAME_BYTES = 255
MAX_LOGGED_FIELDS = 20
MAX_REDIRECT_CHARACTERS = 2000

T = TypeVar("T")
Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_INTEGER)]


class Role(Enum):
    """What a route asks of its caller, as the tags of which one is needed."""

    MANAGEMENT = ("management", "policymaker", "monitoring", "administrator")
    POLICYMAKER = ("policymaker", "administrator")
    MONITORING = ("monitoring", "administrator")
    ADMINISTRATOR = ("administrator",)

    def is_held_by(self, user: Principal) -> bool:
        return any(tag in user.tags for tag in self.value)

    def refusal(self, user: Principal) -> "ApiError":
        lacking = self if Role.MANAGEMENT.is_held_by(user) else Role.MANAGEMENT
        cause = f"this needs a user with the tag {' or '.join(self.value)}"
        return not_authorized(cause, _REFUSALS[lacking])


NOT_OWN_OBJECT = "User not authorised to access object"
NOT_OWN_VHOST = "User not authorised to access virtual host"
_REFUSALS = {
    Role.MANAGEMENT: "Not management user",
    Role.POLICYMAKER: NOT_OWN_OBJECT,
    Role.MONITORING: "Not monitor user",
    Role.ADMINISTRATOR: "Not administrator user",
}


class ApiError(Exception):
    """An answer that is an error: its status, and the fields of its body.

    Tools compare some of RabbitMQ's reasons as text. Such a `fixed_reason` is sent as the reason,
    and the one that names the cause is then sent as `detail`.
    """

    def __init__(self, status: int, error: str, reason: str, fixed_reason: str = "") -> None:
        super().__init__(reason)
        self.status, self.error, self.reason = status, error, reason
        self.fixed_reason = fixed_reason or reason


def not_found(reason: str = "Not Found") -> ApiError:
    return ApiError(404, "Object Not Found", reason, "Not Found")


@contextmanager
def if_missing(status: int, error: str, fixed_reason: str = "") -> Iterator[None]:
    """For the requests to which RabbitMQ does not give its usual 404."""
    try:
        yield
    except errors.NotFoundError as missing:
        raise ApiError(status, error, api_error_of(missing).reason, fixed_reason) from None


def bad_request(reason: str) -> ApiError:
    return ApiError(400, "bad_request", reason)


def not_authorized(reason: str, fixed_reason: str = "") -> ApiError:
    return ApiError(401, "not_authorised", reason, fixed_reason)


def unavailable(reason: str) -> ApiError:
    return ApiError(503, "service_unavailable", reason)


def api_error_of(error: BrokerError) -> ApiError:
    reason = error.detail.encode(errors="replace").decode()
    match error:
        case errors.NotFoundError() | errors.QueueUnavailableError():  # The latter as in RabbitMQ.
            return not_found(reason)
        case errors.AccessRefusedError():
            return not_authorized(reason, "Access refused.")
        case errors.NotAllowedError():
            return not_authorized(reason)
        case errors.UnavailableError():
            return unavailable(reason)
        case BodyTooLargeError():
            return ApiError(413, "payload_too_large", reason)
        case BodyTimeoutError():
            return ApiError(408, "request_timeout", reason)
    return bad_request(reason)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    detail = {"detail": error.reason} if error.reason != error.fixed_reason else {}
    body = {"error": error.error, "reason": error.fixed_reason, **detail}
    return json_response(body, error.status)


def stored(is_new: bool) -> Response:
    return Response(status_code=201 if is_new else 204)


def no_content() -> Response:
    return Response(status_code=204)


def checked_name(what: str, name: str, max_bytes: int = MAX_NAME_BYTES) -> str:
    if len(name.encode()) > max_bytes:
        raise bad_request(f"the {what} is longer than {max_bytes} bytes")
    return name


def decode_json(data: bytes | bytearray | msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise bad_request(str(error)) from None


def describe_unknown_fields(
    given: Iterable[str], shape: type[msgspec.Struct], *also_known: str
) -> str | None:
    known = {*shape.__struct_encode_fields__, *also_known}
    unknown = list(islice((key for key in given if key not in known), MAX_LOGGED_FIELDS))
    return f"fields without effect: {', '.join(map(repr, unknown))}" if unknown else None


def is_member(user: Principal, catalog: CatalogView, vhost: str) -> bool:
    """False if a backend would have to be asked first, which `with_known_vhosts` does."""
    return bool(rights_of(user, catalog).decide(VHostQuestion(vhost)))


class ApiRequest:
    """Gives a route what it needs of one request: its parameters, body, user and session."""

    def __init__(
        self, request: Request, user: Principal, broker: Broker, catalog: CatalogView
    ) -> None:
        self.request, self.user, self.catalog, self._broker = request, user, catalog, broker
        self.memory: RequestMemory = request.state.memory
        self.writer: AnswerWriter = request.state.writer

    # The request

    def has(self, parameter: str) -> bool:
        return parameter in self.request.path_params

    def name(self, parameter: str, max_bytes: int = MAX_NAME_BYTES) -> str:
        """A name in the path. Routes match the raw path, since names may hold slashes."""
        try:
            name = unquote(self.request.path_params[parameter], errors="strict")
        except UnicodeError:
            raise bad_request(f"the {parameter} in the path is not valid UTF-8") from None
        return checked_name(f"{parameter} in the path", name, max_bytes)

    def flag(self, parameter: str) -> bool:
        return self.request.query_params.get(parameter, "").lower() == "true"

    def number(self, parameter: str, default: int, lowest: int, highest: int) -> int:
        text = self.request.query_params.get(parameter, str(default))
        if not (
            text.removeprefix("-").isdecimal()
            and len(text) <= 20
            and lowest <= int(text) <= highest
        ):
            raise bad_request(f"{parameter} must be a whole number from {lowest} to {highest}")
        return int(text)

    async def body(self, shape: type[T], max_bytes: int = MAX_BODY_BYTES) -> T:
        body = await self.parse(data := await self.unparsed_body(max_bytes), shape)
        if isinstance(body, msgspec.Struct):
            self.note_unknown_fields(decode_json(data, dict[str, msgspec.Raw]), type(body))
        return body

    def note_unknown_fields(self, given: Iterable[str], shape: type[msgspec.Struct]) -> None:
        """RabbitMQ ignores them too. Tools repeat the names from the path, which loses nothing."""
        if cause := describe_unknown_fields(given, shape, "name", "vhost", "user"):
            self.note_ignored(cause)

    def note_ignored(self, cause: str) -> None:
        things = self.request.scope["path"].removeprefix("/api/").partition("/")[0]
        self._broker.ignored.note(f"{self.request.method} {things}", cause)

    async def unparsed_body(self, max_bytes: int) -> bytearray:
        return await self._as_utf8(await receive_body(self.request, self.memory, max_bytes))

    async def upload(self, shape: type[T], max_bytes: int) -> tuple[T, str]:
        """The body, or a form's field `file`, and where that form wants to be redirected."""
        content_type = self.request.headers.get("content-type", "")
        if not content_type.lower().startswith(forms.MEDIA_TYPE):
            return await self.body(shape, max_bytes), ""
        fields = await forms.form_fields(
            content_type,
            await receive_body(self.request, self.memory, max_bytes),
            ("file", "redirect"),
        )
        if "file" not in fields:
            raise bad_request("the form has no field 'file'")
        redirect = fields.get("redirect", b"").decode(errors="replace")
        if len(redirect) > MAX_REDIRECT_CHARACTERS:
            raise bad_request(f"the form's redirect has over {MAX_REDIRECT_CHARACTERS} characters")
        return await self.parse(await self._as_utf8(fields.pop("file")), shape), redirect

    async def _as_utf8(self, data: bytearray) -> bytearray:
        try:
            return await as_utf8(data, self.memory)
        except FatalError as error:
            raise bad_request(str(error)) from None

    async def parse(self, data: bytes | bytearray, shape: type[T]) -> T:
        """Parse the body or a part of it, once there is memory for its values."""
        await reserve_values(self.memory, data)
        await pace()
        return decode_json(data, shape)

    # The caller

    def holds(self, role: Role) -> bool:
        return role.is_held_by(self.user)

    def sees(self, vhost: str) -> bool:
        return self.holds(Role.MONITORING) or self.is_member_of(vhost)

    def is_member_of(self, vhost: str) -> bool:
        return is_member(self.user, self.catalog, vhost)

    @cached_property
    def session(self) -> Session:
        """In the vhost of the path. It checks the same rights as for any other protocol."""
        return self._broker.open_for_request(self.user, self.name("vhost"))

    # The catalog

    @property
    def vhost(self) -> VHost:
        return self.catalog.now.vhost(self.name("vhost"))

    def vhosts(self) -> list[VHost]:
        """The one in the path, or else all that the caller sees."""
        if self.has("vhost"):
            return [self.vhost]
        vhosts = self.catalog.now.vhosts
        return [vhosts[name] for name in sorted(vhosts) if self.sees(name)]

    async def put(self, change: Change) -> Response:
        return stored(await self.catalog.change(change))

    async def delete(self, change: Change) -> Response:
        if not await self.catalog.change(change):
            raise not_found("it does not exist, or has been deleted meanwhile")
        return no_content()


Handler = Callable[[ApiRequest], Awaitable[Response]]


@dataclass(frozen=True)
class EvenWithoutVHost:
    """Marks a handler that is also called if the vhost in the path does not exist."""

    handler: Handler

    async def __call__(self, call: ApiRequest) -> Response:
        return await self.handler(call)


class Route(NamedTuple):
    """A method and a path, the function that answers them, and the role that a caller needs."""

    method: str
    path: str  # Below /api/.
    handler: Handler
    role: Role = Role.ADMINISTRATOR


Routes = list[tuple[str, str, Handler] | tuple[str, str, Handler, Role]]
