"""Routes about connections, channels and consumers."""

from collections.abc import Callable

from msgspec import Raw, json
from starlette.responses import Response

from broker.core.clients import STREAM_PROTOCOL
from broker.core.cluster_clients import (
    CHANNELS,
    CONNECTIONS,
    CONSUMERS,
    PUBLISHERS,
    ClientFilter,
    ClusterClients,
    Subject,
)
from broker.http.calls import ApiRequest, Json, Role, Routes, no_content, not_found
from broker.http.listing import ListAnswer, single

DEFAULT_REASON = "Closed via management plugin"
PAGES_BYTES = 1 << 20  # For a page of descriptions from each node.

Condition = Callable[[Json], bool]


def _always(_: Json) -> bool:
    return True


async def with_consumers(
    call: ApiRequest,
    description: Json,
    clients: ClusterClients,
    wanted: ClientFilter | None,
    condition: Condition = _always,
) -> Response:
    """Answer with a queue or a channel, and with its consumers, which are kept encoded."""
    consumers = bytearray()

    async def keep(rows: list[Json]) -> None:
        for row in filter(condition, rows):
            consumers.extend(json.encode(row) + b",")
        await call.memory.reserve_answer(2 * len(consumers))

    if wanted:
        await clients.list_in_pages(CONSUMERS, wanted, keep)
    details = Raw(b"[" + consumers.removesuffix(b",") + b"]")
    return single(call, description | {"consumer_details": details})


def _filter(call: ApiRequest, for_others: Role = Role.MONITORING) -> ClientFilter:
    """Without the role, callers reach only their own connections."""
    user = call.name("user") if call.has("user") else None
    if not call.holds(for_others):
        if user not in (None, call.user.name):
            raise for_others.refusal(call.user)
        user = call.user.name
    vhosts = [call.name("vhost")] if call.has("vhost") else None
    return ClientFilter(vhosts, user, call.name("connection") if call.has("connection") else None)


class ClientRoutes:
    """Lists and closes the connections, channels and consumers of all nodes."""

    def __init__(self, clients: ClusterClients) -> None:
        self._clients = clients

    def routes(self) -> Routes:
        return [
            ("GET", "connections", self.list_connections, Role.MANAGEMENT),
            ("GET", "vhosts/{vhost}/connections", self.list_connections, Role.MANAGEMENT),
            ("GET", "connections/username/{user}", self.list_connections, Role.MANAGEMENT),
            ("DELETE", "connections/username/{user}", self.close_connections, Role.MANAGEMENT),
            ("GET", "connections/{connection}", self.get_connection, Role.MANAGEMENT),
            ("DELETE", "connections/{connection}", self.close_connections, Role.MANAGEMENT),
            ("GET", "stream/connections", self.list_stream_connections, Role.MANAGEMENT),
            ("GET", "stream/connections/{vhost}", self.list_stream_connections, Role.MANAGEMENT),
            (
                "GET",
                "stream/connections/{vhost}/{connection}",
                self.get_connection,
                Role.MANAGEMENT,
            ),
            (
                "DELETE",
                "stream/connections/{vhost}/{connection}",
                self.close_connections,
                Role.MANAGEMENT,
            ),
            ("GET", "stream/publishers", self.list_stream_publishers, Role.MANAGEMENT),
            ("GET", "stream/publishers/{vhost}", self.list_stream_publishers, Role.MANAGEMENT),
            (
                "GET",
                "stream/publishers/{vhost}/{queue}",
                self.list_stream_publishers,
                Role.MANAGEMENT,
            ),
            ("GET", "channels", self.list_channels, Role.MANAGEMENT),
            ("GET", "vhosts/{vhost}/channels", self.list_channels, Role.MANAGEMENT),
            ("GET", "connections/{connection}/channels", self.list_channels, Role.MANAGEMENT),
            ("GET", "channels/{channel}", self.get_channel, Role.MANAGEMENT),
            ("GET", "consumers", self.list_consumers, Role.MANAGEMENT),
            ("GET", "consumers/{vhost}", self.list_consumers, Role.MANAGEMENT),
        ]

    async def _list(
        self,
        call: ApiRequest,
        subject: Subject,
        wanted: ClientFilter,
        condition: Condition = _always,
    ) -> Response:
        answer = ListAnswer(call)
        await answer.reserve(PAGES_BYTES)
        await self._clients.list_in_pages(
            subject, wanted, lambda rows: answer.add(filter(condition, rows))
        )
        return await answer.finish()

    async def _find(self, subject: Subject, wanted: ClientFilter, name: str) -> Json:
        found: list[Json] = []

        async def keep(rows: list[Json]) -> None:
            found.extend(row for row in rows if row["name"] == name)

        await self._clients.list_in_pages(subject, wanted, keep)
        if not found:
            raise not_found()
        return found[0]

    async def list_connections(self, call: ApiRequest) -> Response:
        return await self._list(call, CONNECTIONS, _filter(call))

    async def list_stream_connections(self, call: ApiRequest) -> Response:
        return await self._list(
            call, CONNECTIONS, _filter(call), lambda row: row["protocol"] == STREAM_PROTOCOL
        )

    async def list_stream_publishers(self, call: ApiRequest) -> Response:
        wanted = _filter(call)
        wanted.queue = call.name("queue") if call.has("queue") else None
        return await self._list(call, PUBLISHERS, wanted)

    async def get_connection(self, call: ApiRequest) -> Response:
        return single(call, await self._find(CONNECTIONS, _filter(call), call.name("connection")))

    async def close_connections(self, call: ApiRequest) -> Response:
        reason = call.request.headers.get("x-reason", DEFAULT_REASON)
        closed = await self._clients.close(_filter(call, Role.ADMINISTRATOR), reason)
        if not closed and call.has("connection"):
            raise not_found()
        return no_content()

    async def list_channels(self, call: ApiRequest) -> Response:
        return await self._list(call, CHANNELS, _filter(call))

    async def get_channel(self, call: ApiRequest) -> Response:
        name, wanted = call.name("channel"), _filter(call)
        wanted.connection = name.rpartition(" (")[0]
        channel = await self._find(CHANNELS, wanted, name)
        return await with_consumers(
            call,
            channel,
            self._clients,
            wanted if channel["consumer_count"] else None,
            lambda consumer: consumer["channel_details"]["name"] == name,
        )

    async def list_consumers(self, call: ApiRequest) -> Response:
        wanted = ClientFilter([vhost.name for vhost in call.vhosts()])
        return await self._list(call, CONSUMERS, wanted)
