"""Sends numbered parts to one queue, which stores each exactly once."""

from collections.abc import Sequence
from functools import partial
from types import NoneType

from broker.cli.backups.client import ClusterClient
from broker.cli.backups.manifest import Named
from broker.formats.backups import BeginRestore, Item, Load, Piece, Progress


class QueueLoader:
    """Loads one source into one queue, stream or delayed exchange, through any failover."""

    def __init__(self, client: ClusterClient, queue: Named, source: int, may_merge: bool) -> None:
        self.position = 0  # So many parts are stored.
        self._client, self._queue, self._source, self._may_merge = client, queue, source, may_merge

    async def begin(self, is_trial: bool = False) -> Progress:
        request = BeginRestore(self._queue.subject, self._source, self._may_merge, is_trial)
        post = partial(self._client.post, "restore/{}/begin", self._queue.vhost, request, Progress)
        progress = await self._client.persist(post)
        self.position = progress.position
        return progress

    async def load(self, parts: Sequence[tuple[Item, int | None]], pieces: list[Piece]) -> None:
        """Returns once the parts are as safe as a confirmed message."""
        load = Load(self._queue.subject, self._source, self.position, list(parts), pieces)
        await self._client.persist(
            partial(self._client.post, "restore/{}/load", self._queue.vhost, load, NoneType)
        )
        self.position += len(parts)
