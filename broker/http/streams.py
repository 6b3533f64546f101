"""Routes about streams."""

from typing import Any

from starlette.responses import Response

from broker.catalog.records import QueueRecord
from broker.http.calls import Call, Handler, bad_request, json_response
from broker.streams.census import Extent, Reading, list_segments, take_census
from broker.streams.handle import StreamType


def _describe(record: QueueRecord, reading: Reading, extent: Extent) -> dict[str, Any]:
    next_offset = max(reading.next_offset, extent.first_offset)  # It will skip what is gone.
    return {
        "queue": {"name": record.name, "vhost": record.vhost},
        "consumer_tag": reading.tag,
        "node": reading.node,
        "active": reading.node is not None,
        "tracked": reading.is_tracked,
        "offset": max(0, extent.base + reading.next_offset - 1),
        "offset_lag": max(0, extent.next_offset - next_offset),
        "consumed": reading.delivered,
        "messages_unacknowledged": reading.unsettled,
        "prefetch_count": reading.prefetch,
    }


async def _find(call: Call) -> QueueRecord:
    vhost, name = call.name("vhost"), call.name("queue")
    record = await call.broker.services.catalog.find(lambda now: now.vhost(vhost).queue(name))
    if record.type != StreamType.name:
        raise bad_request(f"{record} is not a stream")
    return record


async def _records(call: Call) -> list[QueueRecord]:
    catalog, named = call.broker.services.catalog.now, call.request.path_params
    if "queue" in named:
        return [await _find(call)]
    if "vhost" in named:
        return list(catalog.vhost(call.name("vhost")).queues.values())
    return list(catalog.queues.values())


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


ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "stream/consumers", list_consumers),
    ("GET", "stream/consumers/{vhost}", list_consumers),
    ("GET", "stream/consumers/{vhost}/{queue}", list_consumers),
    ("GET", "stream/segments/{vhost}/{queue}", get_segments),
]
