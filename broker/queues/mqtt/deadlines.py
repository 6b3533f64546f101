"""When sessions expire, wills fall due and retained messages expire."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from broker.queues.mqtt.copies import FLAG_BITS
from broker.queues.mqtt.state import StoreState

SESSION, RETAINED = 0, 1


class Deadlines:
    """Orders the deadlines that follow from the state.

    A deadline that no longer holds stays in the heap, and is skipped. So replicas agree on what is
    due, although a restored one has fewer of those.
    """

    def __init__(self, state: StoreState) -> None:
        self._state = state
        self._rebuild()

    def _rebuild(self) -> None:
        keys = (SESSION, self._state.sessions), (RETAINED, self._state.retained)
        self._heap = [
            (at_ms, kind, key)
            for kind, of_kind in keys
            for key in of_kind
            if (at_ms := self._deadline_ms(kind, key)) is not None
        ]
        heapify(self._heap)

    def _deadline_ms(self, kind: int, key: str) -> int | None:
        state = self._state
        if kind == RETAINED:
            return state.expires_ms.get(state.retained.get(key, 0) >> FLAG_BITS)
        return state.sessions[key].deadline_ms if key in state.sessions else None

    @property
    def next_ms(self) -> int | None:
        return self._heap[0][0] if self._heap else None

    def watch(self, kind: int, key: str) -> None:
        """Call it whenever the deadline of a session or a retained topic may have changed."""
        if (at_ms := self._deadline_ms(kind, key)) is not None:
            heappush(self._heap, (at_ms, kind, key))
            if len(self._heap) > 2 * (len(self._state.sessions) + len(self._state.retained)) + 64:
                self._rebuild()

    def take_due(self, now_ms: int) -> Iterator[tuple[int, str]]:
        """The caller must act on each, which changes its deadline, before it takes the next."""
        while self._heap and self._heap[0][0] <= now_ms:
            at_ms, kind, key = heappop(self._heap)
            if self._deadline_ms(kind, key) == at_ms:
                yield kind, key
