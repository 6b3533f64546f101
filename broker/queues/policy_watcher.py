"""Tells the leaders of queues or streams that the policies have changed."""

from collections.abc import Callable, Collection

from broker.catalog.view import CatalogView
from cluster.interface import RaftGroups
from raft.replica import Replica


class PolicyWatcher:
    """After a change of the policies, calls `configure` for each group that is led here."""

    def __init__(
        self,
        groups: RaftGroups,
        catalog: CatalogView,
        elected: Collection[int],
        configure: Callable[[Replica], None],
    ) -> None:
        """The owner keeps in `elected` the groups that have been led here."""
        self._groups, self._catalog = groups, catalog
        self._elected, self._configure = elected, configure
        self._version: int | None = None
        self._unchecked: list[int] = []
        catalog.on_change.append(self._on_change)

    def _on_change(self) -> None:
        version = self._catalog.now.policy_version
        if version != self._version:
            self._version, self._unchecked = version, list(self._elected)
            self._check_some()

    def _check_some(self) -> None:
        """Check a few at a time, because matching one against the policies may take 1 ms."""
        while self._unchecked:
            replica = self._groups.local_replicas.get(self._unchecked.pop())
            if replica and replica.leadership and replica.id in self._elected:
                self._configure(replica)
            if self._groups.scheduler.turn.is_over():
                self._groups.scheduler.next(self._check_some)
                return
