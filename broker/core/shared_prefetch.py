"""The prefetch count that a channel's consumers share, which is `basic.qos` with `global`."""

from collections import OrderedDict

from raft.scheduler import BatchScheduler, Job


class SharedPrefetch:
    """Counts a channel's unsettled deliveries, and gives free places to consumers in turn.

    Only a consumer that was refused is woken, so idle consumers cost nothing.
    """

    def __init__(self, scheduler: BatchScheduler) -> None:
        self.limit = 0  # 0 means no limit.
        self.used = 0  # Checked out to consumers and not settled, or reserved for that.
        self._scheduler = scheduler
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        self._woken: Job | None = None  # The consumer just woken, which may go ahead of the others.

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self.free(0)

    def reserve(self, count: int, on_free: Job) -> int:
        """Take up to `count` places. If it gets none, `on_free` is called when its turn comes."""
        if count <= 0:
            return 0
        if self.used >= self.limit or (self._waiting and on_free != self._woken):
            self._waiting[on_free] = None
            self.free(0)
            return 0
        count = min(count, self.limit - self.used)
        self.used += count
        self._woken = None
        return count

    def free(self, count: int) -> None:
        self.used -= count
        if self._waiting and self.used < self.limit:
            self._scheduler.soon(self._wake_next)

    def stop_waiting(self, on_free: Job) -> None:
        self._waiting.pop(on_free, None)

    def _wake_next(self) -> None:
        """Wake the first waiting consumer.

        This is then scheduled again, behind any job of that consumer, in case places are left.
        """
        if self._waiting and self.used < self.limit:
            self._woken, _ = self._waiting.popitem(last=False)
            self._woken()
            self.free(0)
