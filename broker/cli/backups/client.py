"""Calls the routes of backups and restores, and repeats what fails while a node is away."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
import trio
from msgspec import msgpack

from broker.cli.api import ManagementClient, RefusalError, UnreachableError, path
from broker.formats.backups import MEDIA_TYPE
from broker.model.errors import FatalError

PATIENCE_S = 120
RETRY_S = 0.5
TRANSIENT_STATUSES = (408, 502, 503, 504)  # A proxy gives the last ones for a node that is away.

T = TypeVar("T")
# Takes what `ManagementClient.exchange` takes.
Exchange = Callable[
    [str, str, bytes | None, Mapping[str, str], Mapping[str, str]], Awaitable[tuple[int, bytes]]
]


class ClusterClient:
    """Makes a long command's requests to one node's API, as coroutines."""

    def __init__(
        self,
        api: ManagementClient,
        warn: Callable[[str], None],
        patience_s: float | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        """`exchange` replaces the socket, for the simulator."""
        self.address, self._api, self._warn = api.address, api, warn
        self._patience_s = patience_s or PATIENCE_S
        self._exchange = exchange or self._exchange_on_a_thread
        self._failing_since: float | None = None

    async def _exchange_on_a_thread(self, *request: Any) -> tuple[int, bytes]:
        exchange = partial(self._api.exchange, *request)
        return await trio.to_thread.run_sync(exchange, abandon_on_cancel=True)

    async def json(self, method: str, route: str, body: object = None, **query: str) -> Any:
        """Make a request that may be repeated, until it is answered."""
        content = None if body is None else msgspec.json.encode(body)

        async def attempt() -> Any:
            status, data = await self._exchange(method, route, content, query, {})
            return self._api.decode(method, route, status, data)

        return await self.persist(attempt)

    async def post(self, route: str, vhost: str, request: object, answer_type: type[T]) -> T:
        """Send a record to a route that has {} for the vhost, once."""
        route, headers = path(route, vhost), {"Content-Type": MEDIA_TYPE}
        status, data = await self._exchange("POST", route, msgpack.encode(request), {}, headers)
        if status >= 300:
            self._api.decode("POST", route, status, data)
        try:
            return msgpack.decode(data or msgpack.encode(None), type=answer_type)
        except msgspec.DecodeError as error:
            raise FatalError(f"{self.address} gave an unknown answer to {route}: {error}") from None

    async def describe(self) -> Any:
        """The cluster's id and abilities. A wrong address fails at once."""
        status, data = await self._exchange("GET", "backup", None, {}, {})
        if status == 404:
            raise FatalError(f"{self.address} is not Leveret, or runs a release without backups")
        return (
            await self.json("GET", "backup")
            if status == 503
            else self._api.decode("GET", "backup", status, data)
        )

    async def persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` until it succeeds, or until nothing has for too long."""
        while True:
            try:
                result = await attempt()
            except (UnreachableError, RefusalError) as error:
                if isinstance(error, RefusalError) and error.status not in TRANSIENT_STATUSES:
                    raise
                self._note_failure(error)
                await trio.sleep(RETRY_S)
            else:
                self.note_progress()
                return result

    def note_progress(self) -> None:
        self._failing_since = None

    def _note_failure(self, error: FatalError) -> None:
        now = trio.current_time()
        if self._failing_since is None:
            self._failing_since = now
            self._warn(f"Trying again for up to {self._patience_s:g} s: {error}")
        elif now - self._failing_since >= self._patience_s:
            raise error
