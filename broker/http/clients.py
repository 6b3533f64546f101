"""Routes about connections, channels and consumers."""

from starlette.responses import Response

from broker.http.calls import Call, Role, Routes, no_content, not_authorized, not_found
from broker.http.listing import listing, single
from broker.monitoring import clients
from broker.monitoring.clients import (
    CHANNELS,
    CONNECTIONS,
    PUBLISHERS,
    STREAM_PROTOCOL,
    Scope,
    list_clients,
)

DEFAULT_REASON = "Closed via management plugin"


def _scope(call: Call, for_others: Role = Role.MONITORING) -> Scope:
    """Without the role, callers reach only their own connections."""
    user = call.name("user") if call.has("user") else None
    if not call.holds(for_others):
        if user not in (None, call.user.name):
            raise not_authorized(f"this needs a user with the tag {' or '.join(for_others.value)}")
        user = call.user.name
    vhosts = [call.name("vhost")] if call.has("vhost") else None
    return Scope(vhosts, user, call.name("connection") if call.has("connection") else None)


async def list_connections(call: Call) -> Response:
    return await listing(call, await list_clients(call.broker, CONNECTIONS, _scope(call)))


async def list_stream_connections(call: Call) -> Response:
    found = await list_clients(call.broker, CONNECTIONS, _scope(call))
    return await listing(call, [each for each in found if each["protocol"] == STREAM_PROTOCOL])


async def list_stream_publishers(call: Call) -> Response:
    scope = _scope(call)
    scope.queue = call.name("queue") if call.has("queue") else None
    return await listing(call, await list_clients(call.broker, PUBLISHERS, scope))


async def get_connection(call: Call) -> Response:
    if not (found := await list_clients(call.broker, CONNECTIONS, _scope(call))):
        raise not_found()
    return single(call, found[0])


async def close_connections(call: Call) -> Response:
    reason = call.request.headers.get("x-reason", DEFAULT_REASON)
    closed = await clients.close_connections(call.broker, _scope(call, Role.ADMINISTRATOR), reason)
    if not closed and call.has("connection"):
        raise not_found()
    return no_content()


async def list_channels(call: Call) -> Response:
    return await listing(call, await list_clients(call.broker, CHANNELS, _scope(call)))


async def get_channel(call: Call) -> Response:
    name, scope = call.name("channel"), _scope(call)
    scope.connection = name.rpartition(" (")[0]
    found = [c for c in await list_clients(call.broker, CHANNELS, scope) if c["name"] == name]
    if not found:
        raise not_found()
    consumers = (
        await clients.list_consumers(call.broker, scope) if found[0]["consumer_count"] else []
    )
    own = [consumer for consumer in consumers if consumer["channel_details"]["name"] == name]
    return single(call, found[0] | {"consumer_details": own})


async def list_consumers(call: Call) -> Response:
    scope = Scope([vhost.name for vhost in call.vhosts()])
    return await listing(call, await clients.list_consumers(call.broker, scope))


ROUTES: Routes = [
    ("GET", "connections", list_connections, Role.MANAGEMENT),
    ("GET", "vhosts/{vhost}/connections", list_connections, Role.MANAGEMENT),
    ("GET", "connections/username/{user}", list_connections, Role.MANAGEMENT),
    ("DELETE", "connections/username/{user}", close_connections, Role.MANAGEMENT),
    ("GET", "connections/{connection}", get_connection, Role.MANAGEMENT),
    ("DELETE", "connections/{connection}", close_connections, Role.MANAGEMENT),
    ("GET", "stream/connections", list_stream_connections, Role.MANAGEMENT),
    ("GET", "stream/connections/{vhost}", list_stream_connections, Role.MANAGEMENT),
    ("GET", "stream/connections/{vhost}/{connection}", get_connection, Role.MANAGEMENT),
    ("DELETE", "stream/connections/{vhost}/{connection}", close_connections, Role.MANAGEMENT),
    ("GET", "stream/publishers", list_stream_publishers, Role.MANAGEMENT),
    ("GET", "stream/publishers/{vhost}", list_stream_publishers, Role.MANAGEMENT),
    ("GET", "stream/publishers/{vhost}/{queue}", list_stream_publishers, Role.MANAGEMENT),
    ("GET", "channels", list_channels, Role.MANAGEMENT),
    ("GET", "vhosts/{vhost}/channels", list_channels, Role.MANAGEMENT),
    ("GET", "connections/{connection}/channels", list_channels, Role.MANAGEMENT),
    ("GET", "channels/{channel}", get_channel, Role.MANAGEMENT),
    ("GET", "consumers", list_consumers, Role.MANAGEMENT),
    ("GET", "consumers/{vhost}", list_consumers, Role.MANAGEMENT),
]
