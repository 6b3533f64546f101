"""What a queue remembers of the messages that were moved into it, so that it stores each once.

A *sender*, such as a shovel, names each message by its id in the source queue. The destination
keeps those ids until the sender says that the source can no longer deliver them. It keeps a set and
not the highest id, because priorities and requeues change the order of ids.

A sender may have moved to another node while its old node still has messages on their way. Such a
message could arrive after its id is forgotten. So a sender first makes a *claim*, which refuses all
that is sent under earlier claims, and only then takes messages from the source.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from msgspec import Struct

from broker.model.message import IdRange

# A sender that crashes leaves behind the ids that it was about to forget. So beyond these limits,
# a sender's lowest ids are dropped, and the oldest sender: if possible, one that has no ids.
MAX_SENDERS = 64
MAX_RANGES = 20_000


class SenderState(Struct, array_like=True):
    """Holds one sender's latest claim, and the ids of the messages that it has stored."""

    claim: int = 0
    bounds: list[int] = []  # Ascending: the first id of each range, and the id after its last.

    def remember(self, first: int, count: int) -> None:
        self._set(first, first + count, is_stored=True)

    def forget(self, first: int, count: int) -> None:
        self._set(first, first + count, is_stored=False)

    def _set(self, first: int, stop: int, is_stored: bool) -> None:
        """An odd position in `bounds` is inside a range."""
        bounds = self.bounds
        low, high = bisect_left(bounds, first), bisect_right(bounds, stop)
        bounds[low:high] = [at for at, i in ((first, low), (stop, high)) if i % 2 != is_stored]
        if len(bounds) > 2 * MAX_RANGES:
            del bounds[:2]

    def sort_out(self, ids: list[IdRange]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Yield, in order, a number of repeats and the ranges of new messages that follow them.

        The caller must remember each result before it takes the next, since an id can come twice.
        """
        new: list[tuple[int, int]] = []
        for first, count, may_repeat in ids:
            if not may_repeat:
                new.append((first, count))
                continue
            if new:
                yield 0, new
                new = []
            stop = first + count
            while first < stop:
                at = bisect_right(self.bounds, first)
                end = min(stop, self.bounds[at]) if at < len(self.bounds) else stop
                yield (end - first, []) if at % 2 else (0, [(first, end - first)])
                first = end
        if new:
            yield 0, new

    def remember_first(self, ranges: list[tuple[int, int]], count: int) -> None:
        for first, size in ranges:
            if count > 0:
                self.remember(first, min(size, count))
            count -= size


class Transfers(Struct):
    """Holds a queue's identity as a source, and its senders as a destination."""

    identity: int = 0  # Random, so that no other queue of any cluster has it.
    claims: int = 0
    senders: dict[str, SenderState] = {}

    def identify(self, proposed: int) -> int:
        self.identity = self.identity or proposed
        return self.identity

    def claim(self, name: str) -> int:
        sender = self.senders[name] = self.senders.pop(name, SenderState())
        sender.claim = self.claims = self.claims + 1
        if len(self.senders) > MAX_SENDERS:
            others = [*self.senders][:-1]
            del self.senders[min(others, key=lambda other: bool(self.senders[other].bounds))]
        return sender.claim

    def holder_of(self, name: str, claim: int) -> SenderState | None:
        """The sender's state, unless a later claim has replaced this one."""
        sender = self.senders.get(name)
        return sender if sender and sender.claim == claim else None
