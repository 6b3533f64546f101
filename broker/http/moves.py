"""Routes that move messages between queues, replay dead letters and remove single messages."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.responses import Response

from broker.core import fetching
from broker.core.browsing import MAX_QUEUE_OFFSET
from broker.core.moving import QueueMoves
from broker.http.calls import (
    ApiError,
    ApiRequest,
    Count,
    Json,
    Role,
    Routes,
    bad_request,
    checked_name,
    json_response,
    no_content,
)
from broker.http.queues import find_queue
from broker.model.option_values import MAX_INTEGER
from broker.queues.fifo.operations import DeadLetterFilter, MessagePosition, MoveReport

MAX_AWAITED = 10_000

Limit = Annotated[int, Meta(ge=1, le=MAX_INTEGER)]
Text = Annotated[str, Meta(max_length=255)]


class _MoveBody(Struct):
    """Where to move a queue's messages, and perhaps the only one to move."""

    destination: str
    offset: Annotated[int, Meta(ge=0, le=MAX_QUEUE_OFFSET)] | None = None
    id: Count | None = None  # Of the message that is expected at that offset.

    def __post_init__(self) -> None:
        if self.id is not None and self.offset is None:
            raise ValueError("an id needs the offset at which the message was seen")

    @property
    def position(self) -> MessagePosition | None:
        return None if self.offset is None else MessagePosition(self.offset, self.id)


class AwaitedMoveBody(_MoveBody):
    """A move whose end the request waits for."""

    count: Annotated[int, Meta(ge=1, le=MAX_AWAITED)] = MAX_AWAITED


class StartMoveBody(_MoveBody, forbid_unknown_fields=True):
    """A move that goes on after the request."""

    count: Limit | None = None


class ReplayBody(Struct, forbid_unknown_fields=True):
    """Which dead letters to replay. A mistyped filter is refused, or it would replay them all."""

    reason: Literal["rejected", "expired", "maxlen", "delivery_limit"] | None = None
    queue: Text | None = None
    headers: Annotated[dict[Text, Text], Meta(max_length=10)] = {}
    older_than_ms: Count | None = None
    newer_than_ms: Count | None = None
    count: Limit | None = None


def _report_json(report: MoveReport) -> Json:
    ending = "cancelled" if report.is_cancelled else "finished"
    return {
        "id": report.id,
        "kind": "replay" if report.destination is None else "move",
        "destination": report.destination,
        "state": ending if report.is_done else "running",
        "started_at": report.started_ms,
        "ready_at_start": report.ready_at_start,
        "moved": report.moved,
        "under_way": report.under_way,
        "refusals": report.refusals,
    }


async def _moves(call: ApiRequest) -> QueueMoves:
    return await call.session.moves_of((await find_queue(call)).name)


def _number_in_path(call: ApiRequest, parameter: str, highest: int) -> int:
    if not ((text := call.name(parameter)).isdecimal() and int(text) <= highest):
        raise bad_request(f"the {parameter} must be a whole number from 0 to {highest}")
    return int(text)


async def move_and_wait(call: ApiRequest) -> Response:
    body = await call.body(AwaitedMoveBody)
    moves, destination = await _moves(call), checked_name("destination", body.destination)
    if not moves.runs_in_cluster:
        # This node then holds the messages. They are input to the destination, as a publish is.
        await call.memory.reserve_body(fetching.MAX_HELD_BYTES + call.session.max_message_bytes)
    result = await moves.move_and_wait(destination, body.count, body.position)
    return json_response(result._asdict())


async def start_move(call: ApiRequest) -> Response:
    moves, body = await _moves(call), await call.body(StartMoveBody)
    destination = checked_name("destination", body.destination)
    if not moves.runs_in_cluster:
        raise ApiError(409, "conflict", "until every node is upgraded, use the route `move`")
    report = await moves.start_move(destination, body.count, body.position)
    return json_response(_report_json(report), 202)


async def start_replay(call: ApiRequest) -> Response:
    moves, body = await _moves(call), await call.body(ReplayBody)
    ages_ms = body.older_than_ms, body.newer_than_ms
    wanted = DeadLetterFilter(body.reason, body.queue, body.headers, *ages_ms)
    report = await moves.start_replay(wanted, body.count)
    return json_response(_report_json(report), 202)


async def list_moves(call: ApiRequest) -> Response:
    return json_response([*map(_report_json, (await (await _moves(call)).reports()).reports)])


async def get_move(call: ApiRequest) -> Response:
    moves, move = await _moves(call), _number_in_path(call, "move", MAX_INTEGER)
    return json_response(_report_json(moves.report_in(await moves.reports(), move)))


async def cancel_move(call: ApiRequest) -> Response:
    moves, move = await _moves(call), _number_in_path(call, "move", MAX_INTEGER)
    return json_response(_report_json(await moves.cancel(move)))


async def remove_message(call: ApiRequest) -> Response:
    moves = await _moves(call)
    expected = call.number("id", 0, 0, MAX_INTEGER) if "id" in call.request.query_params else None
    position = MessagePosition(_number_in_path(call, "offset", MAX_QUEUE_OFFSET), expected)
    await moves.remove(position)
    return no_content()


_QUEUE = "queues/{vhost}/{queue}/"
ROUTES: Routes = [
    ("POST", _QUEUE + "move", move_and_wait, Role.MANAGEMENT),
    ("POST", _QUEUE + "moves", start_move, Role.MANAGEMENT),
    ("POST", _QUEUE + "replay", start_replay, Role.MANAGEMENT),
    ("GET", _QUEUE + "moves", list_moves, Role.MANAGEMENT),
    ("GET", _QUEUE + "moves/{move}", get_move, Role.MANAGEMENT),
    ("DELETE", _QUEUE + "moves/{move}", cancel_move, Role.MANAGEMENT),
    ("DELETE", _QUEUE + "messages/{offset}", remove_message, Role.MANAGEMENT),
]
