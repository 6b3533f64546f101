"""Routes about connections, channels and consumers."""

from collections.abc import Callable, Iterable

from msgspec import Raw, json
from starlette.responses import Response

from broker.catalog.audit_log import Event, Section
from broker.core.clients import STREAM_PROTOCOL
from broker.core.cluster_clients import (
    CHANNELS,
    CONNECTIONS,
    CONSUMERS,
    PUBLISHERS,
    SESSIONS,
    ClientFilter,
    ClusterClients,
    Subject,
)
from broker.http import neutral
from broker.http.calls import (
    MAX_NAME_BYTES,
    ApiError,
    ApiRequest,
    Json,
    Role,
    Routes,
    no_content,
    not_found,
)
from broker.http.listing import ListAnswer, single

DEFAULT_REASON = "Closed via management plugin"
PAGES_BYTES = 1 << 20  # For a page of descriptions from each node.

# What a node's rows leave out, because it is always the same or the node runs the first release.
_DEFAULTS: dict[str, Json] = {
    CONNECTIONS.name: {
        **neutral.PROCESS,
        **dict.fromkeys(("ssl_protocol", "ssl_cipher", "ssl_key_exchange", "ssl_hash")),
        **dict.fromkeys(("peer_cert_subject", "peer_cert_issuer", "peer_cert_validity")),
    },
    CHANNELS.name: {**neutral.CHANNEL, "messages_unconfirmed": 0, "acks_uncommitted": 0},
    SESSIONS.name: {},
    CONSUMERS.name: {"consumer_timeout": 0},
    PUBLISHERS.name: {"errored": 0},  # A stream's publisher ends at its first error.
}

Condition = Callable[[Json], bool]


def _always(_: Json) -> bool:
    return True


class EncodedConsumers:
    """Collects the consumers of one queue or channel. Encoded, they take much less memory."""

    def __init__(self, call: ApiRequest) -> None:
        self._memory, self._encoded = call.memory, bytearray()

    async def add(self, rows: Iterable[Json]) -> None:
        for row in rows:
            self._encoded += json.encode(_completed(CONSUMERS, row)) + b","
        await self._memory.reserve_answer(2 * len(self._encoded))

    def field(self) -> Json:
        return {"consumer_details": Raw(b"[" + self._encoded.removesuffix(b",") + b"]")}


def _completed(subject: Subject, row: Json) -> Json:
    actor = {"user_who_performed_action": row["user"]} if "user" in row else {}
    return _DEFAULTS[subject.name] | actor | row


def _not_open(name: str) -> ApiError:
    return not_found(f"'{name}' is closed, or is on a node that does not answer")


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
            (
                "GET",
                "stream/connections/{vhost}/{connection}/publishers",
                self.list_stream_publishers,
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
            ("GET", "sessions", self.list_sessions, Role.MANAGEMENT),
            ("GET", "connections/{connection}/sessions", self.list_sessions, Role.MANAGEMENT),
            ("GET", "connections/{connection}/consumers", self.list_its_consumers, Role.MANAGEMENT),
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

        async def add(rows: list[Json]) -> None:
            await answer.add(_completed(subject, row) for row in rows if condition(row))

        await self._clients.list_in_pages(subject, wanted, add)
        return await answer.finish()

    async def _find(self, subject: Subject, wanted: ClientFilter, name: str) -> Json:
        found: list[Json] = []

        async def keep(rows: list[Json]) -> None:
            found.extend(row for row in rows if row["name"] == name)

        await self._clients.list_in_pages(subject, wanted, keep)
        if not found:
            raise _not_open(name)
        return _completed(subject, found[0])

    async def list_connections(self, call: ApiRequest) -> Response:
        return await self._list(call, CONNECTIONS, _filter(call))

    async def list_stream_connections(self, call: ApiRequest) -> Response:
        return await self._list(
            call, CONNECTIONS, _filter(call), lambda row: row["protocol"] == STREAM_PROTOCOL
        )

    async def list_stream_publishers(self, call: ApiRequest) -> Response:
        wanted = _filter(call)
        wanted.queue = call.name("queue") if call.has("queue") else None
        if wanted.connection:
            await self._find(CONNECTIONS, wanted, wanted.connection)
        return await self._list(call, PUBLISHERS, wanted)

    async def get_connection(self, call: ApiRequest) -> Response:
        return single(call, await self._find(CONNECTIONS, _filter(call), call.name("connection")))

    async def close_connections(self, call: ApiRequest) -> Response:
        reason = call.request.headers.get("x-reason", DEFAULT_REASON)
        closed = await self._clients.close(_filter(call, Role.ADMINISTRATOR), reason)
        if not closed and call.has("connection"):
            raise _not_open(call.name("connection"))
        if closed:
            whose = {key: call.name(key) for key in ("connection", "user") if call.has(key)}
            details = {**whose, "reason": reason[:MAX_NAME_BYTES], "connections": closed}
            # Any user may close their own, so this must not push out what administrators did.
            await call.catalog.record_event(Event("connection.forced", details, Section.TOPOLOGY))
        return no_content()

    async def list_channels(self, call: ApiRequest) -> Response:
        return await self._list(call, CHANNELS, _filter(call))

    async def list_sessions(self, call: ApiRequest) -> Response:
        wanted = _filter(call)
        if wanted.connection:
            await self._find(CONNECTIONS, wanted, wanted.connection)
        return await self._list(call, SESSIONS, wanted)

    async def get_channel(self, call: ApiRequest) -> Response:
        name, wanted = call.name("channel"), _filter(call)
        wanted.connection = name.rpartition(" (")[0]
        channel = await self._find(CHANNELS, wanted, name)
        consumers = EncodedConsumers(call)

        async def keep(rows: list[Json]) -> None:
            await consumers.add(row for row in rows if row["channel_details"]["name"] == name)

        if channel["consumer_count"]:
            await self._clients.list_in_pages(CONSUMERS, wanted, keep)
        flows: Json = {"publishes": [], "deliveries": []}  # They are not counted.
        return single(call, channel | flows | consumers.field())

    async def list_its_consumers(self, call: ApiRequest) -> Response:
        return await self._list(call, CONSUMERS, _filter(call))

    async def list_consumers(self, call: ApiRequest) -> Response:
        wanted = ClientFilter([vhost.name for vhost in call.vhosts()])
        return await self._list(call, CONSUMERS, wanted)
