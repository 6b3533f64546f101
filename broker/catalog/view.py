"""This node's window on the catalog: read it, catch up with it, change it."""

from collections.abc import Callable
from typing import TypeVar

import trio
from msgspec import msgpack

from broker.amqp.errors import AmqpError, Reply
from broker.catalog.catalog import Catalog
from broker.catalog.changes import Change, Result
from cluster.cluster import Cluster
from cluster.metadata import ChangeCatalog

CATCH_UP_TIMEOUT_S = 5
CHANGE_TIMEOUT_S = 15

T = TypeVar("T")


class CatalogView:
    def __init__(self, cluster: Cluster[Catalog]) -> None:
        self._cluster = cluster

    @property
    def now(self) -> Catalog:
        """Not to be kept across an await."""
        return self._cluster.catalog

    async def catch_up(self) -> bool:
        """False if the metadata leader cannot be reached in time."""
        with trio.move_on_after(CATCH_UP_TIMEOUT_S):
            await self._cluster.catch_up()
            return True
        return False

    async def find(self, look: Callable[[Catalog], T]) -> T:
        """What `look` finds. Before its NOT_FOUND is believed, this node catches up."""
        try:
            return look(self.now)
        except AmqpError as error:
            if error.reply is not Reply.NOT_FOUND:
                raise
        if not await self.catch_up():
            raise _no_majority("a lookup")
        return look(self.now)

    async def change(self, change: Change) -> bool:
        """Whether anything changed. Returns once every reachable node knows."""
        with trio.move_on_after(CHANGE_TIMEOUT_S):
            result = msgpack.decode(await self._cluster.change(wrap(change)), type=Result)
            if result.error:
                raise AmqpError(Reply(result.error[0]), result.error[1])
            return result.changed
        raise _no_majority("a change, which may still take effect,")

    def submit(self, change: Change) -> None:
        """Make a change without waiting for it."""
        self._cluster.submit(wrap(change))


def wrap(change: Change) -> ChangeCatalog:
    return ChangeCatalog(msgpack.encode(change))


def _no_majority(what: str) -> AmqpError:
    detail = f"{what} timed out: this node cannot reach a majority of the cluster"
    return AmqpError(Reply.INTERNAL_ERROR, detail)
