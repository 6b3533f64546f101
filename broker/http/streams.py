"""Routes about streams."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.responses import Response

from broker.amqp.fields import from_json
from broker.catalog.records import QueueRecord
from broker.http.calls import (
    ApiError,
    Call,
    Json,
    Role,
    Routes,
    bad_request,
    json_response,
    no_content,
    not_found,
)
from broker.http.queues import find_queue
from broker.streams import super_streams
from broker.streams.census import Extent, list_segments, take_census
from broker.streams.handle import StreamType
from broker.streams.subscriber import Reading
from broker.streams.super_streams import MAX_PARTITIONS, Partition


def _describe(record: QueueRecord, reading: Reading, extent: Extent) -> Json:
    return {
        "queue": {"name": record.name, "vhost": record.vhost},
        "consumer_tag": reading.tag,
        "node": reading.node,
        "active": reading.node is not None,
        "tracked": reading.is_tracked,
        "offset": max(0, extent.base + (reading.next_offset or 0) - 1),
        "offset_lag": extent.lag_of(reading),
        "consumed": reading.delivered,
        "messages_unacknowledged": reading.unsettled,
        "prefetch_count": reading.prefetch,
        **reading.details,
    }


async def _find(call: Call) -> QueueRecord:
    record = await find_queue(call)
    if record.type != StreamType.name:
        raise bad_request(f"{record} is not a stream")
    return record


async def _records(call: Call) -> list[QueueRecord]:
    if call.has("queue"):
        return [await _find(call)]
    return [record for vhost in call.vhosts() for record in vhost.queues.values()]


async def list_consumers(call: Call) -> Response:
    streams = {each.group: each for each in await _records(call) if each.type == StreamType.name}
    consumers = [
        _describe(streams[reading.group], reading, extent)
        for reading, extent in await take_census(call.broker.services.cluster, list(streams))
    ]
    consumers.sort(key=lambda c: (c["queue"]["vhost"], c["queue"]["name"], c["consumer_tag"]))
    return json_response(consumers)


async def get_segments(call: Call) -> Response:
    record = await _find(call)
    return json_response(await list_segments(call.broker.services.cluster, record.group))


class _SuperStreamBody(Struct, rename="kebab"):
    partitions: Annotated[int, Meta(ge=1, le=MAX_PARTITIONS)] | None = None
    binding_keys: str | list[str] | None = None  # As text, with commas between them.
    arguments: Any = None

    def all_keys(self) -> list[str]:
        if (self.partitions is None) == (self.binding_keys is None):
            raise bad_request("give either partitions or binding-keys")
        if isinstance(self.binding_keys, str):
            return [key.strip() for key in self.binding_keys.split(",") if key.strip()]
        return self.binding_keys or [str(number) for number in range(self.partitions or 0)]


async def put_super_stream(call: Call) -> Response:
    name, body = call.name("name"), await call.body(_SuperStreamBody)
    partitions = [Partition(f"{name}-{key}", key) for key in body.all_keys()]
    arguments = from_json(body.arguments)
    if not await super_streams.create(call.broker, call.access, name, partitions, arguments):
        raise ApiError(409, "conflict", f"super stream '{name}' or one of its partitions exists")
    return no_content()


async def delete_super_stream(call: Call) -> Response:
    if not await super_streams.delete(call.broker, call.access, call.name("name")):
        raise not_found()
    return no_content()


ROUTES: Routes = [
    ("PUT", "stream/super-streams/{vhost}/{name}", put_super_stream, Role.MANAGEMENT),
    ("DELETE", "stream/super-streams/{vhost}/{name}", delete_super_stream, Role.MANAGEMENT),
    ("GET", "stream/consumers", list_consumers, Role.MANAGEMENT),
    ("GET", "stream/consumers/{vhost}", list_consumers, Role.MANAGEMENT),
    ("GET", "stream/consumers/{vhost}/{queue}", list_consumers, Role.MANAGEMENT),
    ("GET", "stream/segments/{vhost}/{queue}", get_segments, Role.MANAGEMENT),
]
