"""Work that is due for thousands of groups at once, done in slices."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from raft.scheduler import BatchScheduler


class GroupBacklog:
    """Calls a handler for each group that is added: at once, or later if the turn is over.

    Groups keep their order, and one that is added again while it waits is handled only once.
    """

    def __init__(self, scheduler: BatchScheduler, handle: Callable[[int], None]) -> None:
        self._scheduler, self._handle = scheduler, handle
        self._due: OrderedDict[int, None] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._due)

    def add(self, groups: Iterable[int]) -> None:
        is_under_way = bool(self._due)
        self._due.update(dict.fromkeys(groups))
        if not is_under_way:
            self._work()

    def schedule(self, groups: Iterable[int]) -> None:
        """As `add`, but the handler is only ever called by the scheduler."""
        if not self._due:
            self._scheduler.soon(self._work)
        self._due.update(dict.fromkeys(groups))

    def move_to_front(self, group: int) -> None:
        if group in self._due:
            self._due.move_to_end(group, last=False)

    def _work(self) -> None:
        while self._due:
            self._handle(self._due.popitem(last=False)[0])
            if self._due and self._scheduler.turn.is_over():
                self._scheduler.next(self._work)
                return
