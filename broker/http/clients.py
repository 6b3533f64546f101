"""Routes about connections, channels and consumers."""

from starlette.responses import Response

from broker.core.clients import STREAM_PROTOCOL, ClientFilter, ClusterClients
from broker.http.calls import ApiRequest, Role, Routes, no_content, not_authorized, not_found
from broker.http.listing import listing, single

DEFAULT_REASON = "Closed via management plugin"


def _filter(call: ApiRequest, for_others: Role = Role.MONITORING) -> ClientFilter:
    """Without the role, callers reach only their own connections."""
    user = call.name("user") if call.has("user") else None
    if not call.holds(for_others):
        if user not in (None, call.user.name):
            raise not_authorized(f"this needs a user with the tag {' or '.join(for_others.value)}")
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

    async def list_connections(self, call: ApiRequest) -> Response:
        return await listing(call, await self._clients.connections(_filter(call)))

    async def list_stream_connections(self, call: ApiRequest) -> Response:
        found = await self._clients.connections(_filter(call))
        return await listing(call, [each for each in found if each["protocol"] == STREAM_PROTOCOL])

    async def list_stream_publishers(self, call: ApiRequest) -> Response:
        wanted = _filter(call)
        wanted.queue = call.name("queue") if call.has("queue") else None
        return await listing(call, await self._clients.publishers(wanted))

    async def get_connection(self, call: ApiRequest) -> Response:
        if not (found := await self._clients.connections(_filter(call))):
            raise not_found()
        return single(call, found[0])

    async def close_connections(self, call: ApiRequest) -> Response:
        reason = call.request.headers.get("x-reason", DEFAULT_REASON)
        closed = await self._clients.close(_filter(call, Role.ADMINISTRATOR), reason)
        if not closed and call.has("connection"):
            raise not_found()
        return no_content()

    async def list_channels(self, call: ApiRequest) -> Response:
        return await listing(call, await self._clients.channels(_filter(call)))

    async def get_channel(self, call: ApiRequest) -> Response:
        name, wanted = call.name("channel"), _filter(call)
        wanted.connection = name.rpartition(" (")[0]
        found = [c for c in await self._clients.channels(wanted) if c["name"] == name]
        if not found:
            raise not_found()
        consumers = await self._clients.consumers(wanted) if found[0]["consumer_count"] else []
        own = [consumer for consumer in consumers if consumer["channel_details"]["name"] == name]
        return single(call, found[0] | {"consumer_details": own})

    async def list_consumers(self, call: ApiRequest) -> Response:
        wanted = ClientFilter([vhost.name for vhost in call.vhosts()])
        return await listing(call, await self._clients.consumers(wanted))
