"""Routes about streams."""

from typing import Any

from starlette.responses import Response

from broker.catalog.records import QueueRecord
from broker.http.calls import Call, Handler, json_response
from broker.streams.census import Extent, Reading, take_census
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


async def list_consumers(call: Call) -> Response:
    catalog, cluster = call.broker.services.catalog.now, call.broker.services.cluster
    records = list(catalog.queues.values())
    if "vhost" in call.request.path_params:
        records = list(catalog.vhost(call.name("vhost")).queues.values())
    streams = {record.group: record for record in records if record.type == StreamType.name}
    consumers = [
        _describe(streams[reading.group], reading, extent)
        for reading, extent in await take_census(cluster, list(streams))
    ]
    consumers.sort(key=lambda c: (c["queue"]["vhost"], c["queue"]["name"], c["consumer_tag"]))
    return json_response(consumers)


ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "stream/consumers", list_consumers),
    ("GET", "stream/consumers/{vhost}", list_consumers),
]
