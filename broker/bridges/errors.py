"""Why a bridge's connection fails."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from broker.model.errors import BrokerError


class RemoteError(BrokerError):
    """Another broker cannot be reached, has refused a request, or has broken the protocol."""

    def __init__(self, detail: str, code: int = 0) -> None:
        """`code` is the AMQP 0-9-1 reply code, if the broker gave one."""
        super().__init__(detail)
        self.code = code


@asynccontextmanager
async def background_tasks() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks end with the block. It raises a BrokerError bare, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        if not all(isinstance(each, BrokerError | trio.Cancelled) for each in group.exceptions):
            raise
        # A cancellation wins. A group with both would pass every handler up to the cancel scope.
        first = min(group.exceptions, key=lambda each: isinstance(each, BrokerError))
    raise first
