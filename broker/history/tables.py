"""The series that make up a node's history, and how a new figure enters them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from broker.catalog.catalog import Catalog
from broker.history.sampler import QUEUE_COUNTERS, QUEUE_FIGURES, QUEUE_LEVELS
from broker.history.series import SeriesTable
from broker.pacing import paced
from cluster.interface import Registry

MOST_BYTES = 16 << 20
_NO_TRAFFIC = (0,) * len(QUEUE_FIGURES)
_LEVELS = len(QUEUE_LEVELS)


class NodeFigureNames(NamedTuple):
    """Names a node's figures that rise and fall, and those that only grow while it runs."""

    levels: Sequence[str]
    counters: Sequence[str]


class HistoryStart(NamedTuple):
    """Says when a history began. Queues from `next_group` on were declared since."""

    time_s: int
    next_group: int


class HistoryTables:
    """Keeps the series of every queue, vhost and node.

    The counters of a vhost or a node add up increases. They do not fall when a queue is deleted or
    a node restarts, which would read as a negative rate.
    """

    def __init__(self, node_figures: NodeFigureNames, memory_budget_bytes: int) -> None:
        budget_bytes = min(MOST_BYTES, memory_budget_bytes // 32)
        self.queues = SeriesTable[int](QUEUE_FIGURES, budget_bytes * 3 // 4)
        self.vhosts = SeriesTable[str](QUEUE_FIGURES, budget_bytes // 8)
        self.nodes = SeriesTable[str](
            [*node_figures.levels, *node_figures.counters], budget_bytes // 8
        )
        self.start = HistoryStart(0, 0)
        self._node_figures = node_figures
        self._vhost_of: dict[int, str] = {}
        self._totals: dict[str, list[int]] = {}  # By vhost.
        self._changed_vhosts: dict[str, None] = {}
        self._last_reports: dict[str, Mapping[str, int]] = {}  # By node.

    def zeros(self, times_s: Sequence[int]) -> dict[int, int]:
        """A zero for each of these times that the history covers."""
        return {at: 0 for at in times_s if at >= self.start.time_s}

    def read_queue(self, group: int, figure: str, times_s: Sequence[int]) -> dict[int, int]:
        """A figure by time. Before a queue was declared, it is 0."""
        before = self.zeros(times_s) if group >= self.start.next_group else {}
        return before | self.queues.read(group, figure, times_s)

    # Recording

    def record_queue(self, group: int, vhost: str, time_s: int, values: list[int]) -> None:
        if (before := self.queues.latest(group)) is None:
            before = [*_NO_TRAFFIC]
            if group < self.start.next_group:  # What it has counted so far did not happen now.
                before[_LEVELS:] = values[_LEVELS:]
        self.queues.record(group, time_s, values)
        self._vhost_of[group] = vhost
        self._add_to_totals(vhost, before, values)

    def remove_queue(self, group: int) -> None:
        if (vhost := self._vhost_of.pop(group, None)) is not None:
            self._add_to_totals(vhost, self.queues.latest(group) or _NO_TRAFFIC, _NO_TRAFFIC)
        self.queues.remove(group)

    def move_queue(self, old_group: int, new_group: int) -> None:
        if old_group in self._vhost_of:
            self._vhost_of[new_group] = self._vhost_of.pop(old_group)
            self.queues.replace(new_group, self.queues.rows(old_group))
            self.queues.remove(old_group)

    def _add_to_totals(self, vhost: str, before: Sequence[int], after: Sequence[int]) -> None:
        totals = self._totals.setdefault(vhost, [*_NO_TRAFFIC])
        for position, (old, new) in enumerate(zip(before, after, strict=True)):
            if position < _LEVELS or new > old:
                totals[position] += new - old
        self._changed_vhosts[vhost] = None

    def record_node(self, node: str, time_s: int, report: Mapping[str, int]) -> None:
        before, self._last_reports[node] = self._last_reports.get(node, report), report
        values = {name: report.get(name, 0) for name in self.nodes.figures}
        if latest := self.nodes.latest(node):
            for name, total in zip(self.nodes.figures, latest, strict=True):
                if name in self._node_figures.counters:
                    values[name] = total + max(0, values[name] - before.get(name, 0))
        self.nodes.record(node, time_s, list(values.values()))

    async def finish_round(self, time_s: int) -> None:
        changed, self._changed_vhosts = self._changed_vhosts, {}
        async for vhost in paced(changed):
            if totals := self._totals.get(vhost):
                self.vhosts.record(vhost, time_s, totals)
        for table in (self.queues, self.vhosts, self.nodes):
            await table.keep_within_budget(time_s)

    async def forget_deleted(self, catalog: Catalog, registry: Registry) -> None:
        async for vhost in paced(list(self._totals)):
            if vhost not in catalog.vhosts:
                del self._totals[vhost]
                self.vhosts.remove(vhost)
        for node in list(self.nodes):
            if node not in registry.nodes:
                self._last_reports.pop(node, None)
                self.nodes.remove(node)

    # Taking over another node's history

    def adopt_queue(self, group: int, vhost: str, rows: list[int]) -> None:
        self.queues.replace(group, rows)
        self._vhost_of[group] = vhost
        depths = rows[-len(QUEUE_FIGURES) : -len(QUEUE_COUNTERS)]
        self._add_to_totals(vhost, _NO_TRAFFIC, [*depths, *_NO_TRAFFIC[_LEVELS:]])

    def adopt_vhost(self, vhost: str, rows: list[int]) -> None:
        """Its counters go on from there. Its depths are always the sums over its queues."""
        self.vhosts.replace(vhost, rows)
        self._totals.setdefault(vhost, [*_NO_TRAFFIC])[_LEVELS:] = rows[-len(QUEUE_COUNTERS) :]
