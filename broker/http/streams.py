"""Routes about streams."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.responses import Response

from broker.catalog.records import QueueRecord
from broker.core.super_streams import MAX_PARTITIONS, Partition
from broker.formats.tables import from_json
from broker.http.calls import (
    ApiError,
    ApiRequest,
    Json,
    Role,
    Routes,
    bad_request,
    json_response,
    no_content,
    not_found,
)
from broker.http.listing import DESCRIPTION_BYTES
from broker.http.queues import find_queue
from broker.pacing import paced_sort
from broker.queues.stream.statistics import StreamExtent, StreamStatistics
from broker.queues.stream.subscriber import ConsumerProgress
from broker.queues.stream.types import StreamType

CONSUMER_BYTES = 500
# Clients require these of every row, also of an AMQP consumer or a position that nobody uses.
_NO_SUBSCRIPTION: Json = {
    "connection_details": {"name": "", "peer_host": "", "peer_port": 0},
    "subscription_id": 0,
    "credits": 0,
    "properties": {},
}


def _describe(record: QueueRecord, progress: ConsumerProgress, extent: StreamExtent) -> Json:
    return {
        "queue": {"name": record.name, "vhost": record.vhost},
        "consumer_tag": progress.tag,
        "node": progress.node,
        "active": progress.node is not None,
        "tracked": progress.is_tracked,
        "offset": max(0, extent.base + (progress.next_offset or 0) - 1),
        "offset_lag": extent.lag_of(progress),
        "consumed": progress.delivered,
        "messages_unacknowledged": progress.unsettled,
        "prefetch_count": progress.prefetch,
        **_NO_SUBSCRIPTION,
        **progress.details,
    }


def _connection_of(progress: ConsumerProgress) -> object:
    return progress.details.get("connection_details", {}).get("name")


async def _find(call: ApiRequest) -> QueueRecord:
    record = await find_queue(call)
    if record.type != StreamType.name:
        raise bad_request(f"{record} is not a stream")
    return record


async def _records(call: ApiRequest) -> list[QueueRecord]:
    if call.has("queue"):
        return [await _find(call)]
    return [record for vhost in call.vhosts() for record in vhost.queues.values()]


class _SuperStreamBody(Struct, rename="kebab"):
    """A super stream to create: its partitions, by number or by key, and their arguments."""

    partitions: Annotated[int, Meta(ge=1, le=MAX_PARTITIONS)] | None = None
    binding_keys: str | list[str] | None = None  # As text, with commas between them.
    arguments: Any = None

    def all_keys(self) -> list[str]:
        if (self.partitions is None) == (self.binding_keys is None):
            raise bad_request("give either partitions or binding-keys")
        if isinstance(self.binding_keys, str):
            return [key.strip() for key in self.binding_keys.split(",") if key.strip()]
        return self.binding_keys or [str(number) for number in range(self.partitions or 0)]


class StreamRoutes:
    """Shows streams' consumers and segments, and creates and deletes super streams."""

    def __init__(self, statistics: StreamStatistics) -> None:
        self._statistics = statistics

    def routes(self) -> Routes:
        return [
            ("PUT", "stream/super-streams/{vhost}/{name}", self.put_super_stream, Role.MANAGEMENT),
            (
                "DELETE",
                "stream/super-streams/{vhost}/{name}",
                self.delete_super_stream,
                Role.MANAGEMENT,
            ),
            ("GET", "stream/consumers", self.list_consumers, Role.MANAGEMENT),
            ("GET", "stream/consumers/{vhost}", self.list_consumers, Role.MANAGEMENT),
            ("GET", "stream/consumers/{vhost}/{queue}", self.list_consumers, Role.MANAGEMENT),
            (
                "GET",
                "stream/connections/{vhost}/{connection}/consumers",
                self.list_consumers,
                Role.MANAGEMENT,
            ),
            ("GET", "stream/segments/{vhost}/{queue}", self.get_segments, Role.MANAGEMENT),
        ]

    async def list_consumers(self, call: ApiRequest) -> Response:
        streams = {
            each.group: each for each in await _records(call) if each.type == StreamType.name
        }
        await call.memory.reserve_answer(len(streams) * DESCRIPTION_BYTES)
        found = await self._statistics.consumers(list(streams))
        call.memory.hold_answer(len(found) * CONSUMER_BYTES)
        if call.has("connection"):
            found = [each for each in found if _connection_of(each[0]) == call.name("connection")]

        def order(each: tuple[ConsumerProgress, StreamExtent]) -> tuple[str, str, str]:
            stream = streams[each[0].group]
            return stream.vhost, stream.name, each[0].tag

        await call.writer.write_array(
            _describe(streams[progress.group], progress, extent)
            for progress, extent in await paced_sort(found, order)
        )
        return call.writer.finish()

    async def get_segments(self, call: ApiRequest) -> Response:
        record = await _find(call)
        return json_response(await self._statistics.segments(record.group))

    async def put_super_stream(self, call: ApiRequest) -> Response:
        name, body = call.name("name"), await call.body(_SuperStreamBody)
        partitions = [Partition(f"{name}-{key}", key) for key in body.all_keys()]
        arguments = from_json(body.arguments)
        if not await call.session.streams.create_super_stream(name, partitions, arguments):
            raise ApiError(
                409, "conflict", f"super stream '{name}' or one of its partitions exists"
            )
        return no_content()

    async def delete_super_stream(self, call: ApiRequest) -> Response:
        if not await call.session.streams.delete_super_stream(call.name("name")):
            raise not_found(f"no super stream '{call.name('name')}'")
        return no_content()
