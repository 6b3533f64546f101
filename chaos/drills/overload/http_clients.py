"""The kinds of client that overload a node through its HTTP port."""

import json
from contextlib import suppress
from functools import partial
from itertools import cycle

import trio

from chaos.clusters.base import HTTP_PORT
from chaos.drills.overload.load import Clients, Load, kind
from chaos.drills.overload.raw_clients import VHOST, ask, http_request, open_socket
from storage.limits import MIB

LISTINGS = ("queues", "bindings", "connections", "channels", "consumers", "overview", "definitions")


@kind(queues=(100, 1000), listing=(1, 8), scraping=(1, 8))
async def http_listings(load: Load, queues: int, listing: int, scraping: int) -> Clients:
    """They list everything and scrape the metrics, without a pause."""
    await load.declare_fan_out("classic", queues)

    async def fetch(*paths: str) -> None:
        for request in cycle(http_request(load.other, "GET", path) for path in paths):
            await ask(load.other, request)

    lister = partial(fetch, *(f"/api/{name}" for name in LISTINGS))
    return [lister] * listing + [partial(fetch, "/metrics")] * scraping


@kind(clients=(2, 8), mib=(1, 12, 30), route=("publish", "definitions"))
async def http_bodies(load: Load, clients: int, mib: int, route: str) -> Clients:
    """Large requests side by side: messages, or trials of an import."""
    queue, text = await load.declare("quorum"), "x" * (mib * MIB)
    body: dict[str, object]
    if route == "publish":
        path = f"/api/exchanges/{VHOST}/amq.default/publish"
        body = {"routing_key": queue, "payload": text, "payload_encoding": "string"}
        body["properties"] = {"delivery_mode": 2}
    else:
        path, body = f"/api/definitions/{VHOST}?dry_run=true", {"description": text, "queues": []}
    request = http_request(load.node, "POST", path, json.dumps(body).encode())

    async def post() -> None:
        while load.may_store(len(request)):
            await ask(load.node, request)
            load.confirmed += route == "publish"

    return [post] * clients


@kind(clients=(4, 30), route=("get", "messages"))
async def http_unread(load: Load, clients: int, route: str) -> Clients:
    """They ask for as many messages as one answer may hold, and never read it."""
    path = f"/api/queues/{VHOST}/{await load.declare('quorum')}/{route}"
    await load.fill(1000, 50_000)
    if route == "get":
        body = json.dumps({"count": 1000, "ackmode": "ack_requeue_true", "encoding": "base64"})
        request = http_request(load.other, "POST", path, body.encode())
    else:
        request = http_request(load.other, "GET", f"{path}?count=500")

    async def ask_and_wait() -> None:
        async with open_socket(load.other, HTTP_PORT) as stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(request)
                await trio.sleep_forever()

    return [ask_and_wait] * clients


KINDS = (http_listings, http_bodies, http_unread)
