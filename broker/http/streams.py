"""Routes about streams."""

from typing import Any

from starlette.responses import Response

from broker.catalog.records import QueueRecord
from broker.http.calls import Call, Role, Routes, bad_request, json_response
from broker.streams.census import Extent, list_segments, take_census
from broker.streams.handle import StreamType
from broker.streams.subscriber import Reading


def _describe(record: QueueRecord, reading: Reading, extent: Extent) -> dict[str, Any]:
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
    vhost, name = call.name("vhost"), call.name("queue")
    record = await call.broker.services.catalog.find(lambda now: now.vhost(vhost).queue(name))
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


ROUTES: Routes = [
    ("GET", "stream/consumers", list_consumers, Role.MANAGEMENT),
    ("GET", "stream/consumers/{vhost}", list_consumers, Role.MANAGEMENT),
    ("GET", "stream/consumers/{vhost}/{queue}", list_consumers, Role.MANAGEMENT),
    ("GET", "stream/segments/{vhost}/{queue}", get_segments, Role.MANAGEMENT),
]
