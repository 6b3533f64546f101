"""Lets a worker tell its peers of a stall that it can foresee, so that they elect nobody."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cluster.messenger import PeerMessenger, Procedure, Signal

LONGEST_STALL_S = 5.0  # A worker that dies meanwhile without closing its links is missed this late.
NOTICE_TIMEOUT_S = 1.0

STALL_BEGINS = Procedure("stall-begins", str, bool)  # The request is the worker's name.
STALL_ENDED = Signal("stall-ended", bool)


class StallNotices:
    """Announces this worker's stalls, and excuses the silence of peers that announce theirs."""

    def __init__(self, messenger: PeerMessenger) -> None:
        self._messenger = messenger
        messenger.serve(STALL_BEGINS, self._on_begun)
        messenger.listen(STALL_ENDED, lambda name, _: messenger.links.excuse_silence(name, 0))

    @asynccontextmanager
    async def announced(self) -> AsyncIterator[None]:
        """For a block that holds up the event loop.

        It waits for the peers' answers, because a notice behind a backlog would not leave in time.
        """
        messenger = self._messenger
        await messenger.call_all(
            STALL_BEGINS, messenger.name, NOTICE_TIMEOUT_S, [*messenger.linked]
        )
        try:
            yield
        finally:
            messenger.tell_all(STALL_ENDED, True)

    async def _on_begun(self, name: str) -> bool:
        self._messenger.links.excuse_silence(name, LONGEST_STALL_S)
        return True
