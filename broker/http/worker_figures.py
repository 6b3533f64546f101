"""What each worker process counts for itself, and the totals of its node."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import astuple

from broker.auth.logins import Authenticator
from broker.core.connection_limits import ConnectionLimits
from broker.core.counters import ClientCounters
from broker.core.flow_control import FlowControl
from broker.transport.descriptors import SocketBudget
from cluster.interface import NodeHealth, Peers, Procedure, RaftGroups
from raft.turns import TurnStatistics
from storage.latency import LatencyHistogram

TIMEOUT_S = 0.25


class Durations(Struct):
    """The buckets of a `LatencyHistogram`, and the sum of what it has counted."""

    counts: list[int]
    total_s: float

    @classmethod
    def of(cls, histograms: Iterable["LatencyHistogram | Durations"]) -> "Durations":
        all_of = list(histograms)
        buckets = zip(*(each.counts for each in all_of), strict=True)
        return cls([*map(sum, buckets)], sum(each.total_s for each in all_of))


class WorkerFigures(Struct):
    """The resources and counts of one worker, or of all workers of a node together."""

    memory_used_bytes: int
    memory_limit_bytes: int
    replicas: int
    leaders: int
    elections_won: int
    unconfirmed_bytes: int
    login_failures: int
    connections: dict[str, int]  # These two are by vhost.
    channels: dict[str, int]
    share_used_bytes: dict[str, int]  # These two are by the share's name.
    share_limit_bytes: dict[str, int]
    confirms: Durations
    syncs: Durations
    turns: Durations
    longest_turn_s: float
    longest_turn_cpu_s: float
    latest_confirm_s: float = 0.0
    counters: ClientCounters = field(default_factory=ClientCounters)
    descriptors_used: int = 0
    descriptor_limit: int = 0
    workers_out_of_descriptors: int = 0


FIGURES = Procedure("worker-figures", bool, WorkerFigures)


class NodeFigures:
    """Reports this worker's figures to its primary, which adds up those of all."""

    def __init__(
        self,
        peers: Peers,
        groups: RaftGroups,
        health: NodeHealth,
        flow: FlowControl,
        limits: ConnectionLimits,
        authenticator: Authenticator,
        turns: TurnStatistics,
        counters: ClientCounters,
        sockets: SocketBudget,
    ) -> None:
        self._peers, self._groups, self._health, self._flow = peers, groups, health, flow
        self._limits, self._authenticator, self._turns = limits, authenticator, turns
        self._counters, self._sockets = counters, sockets
        # A busy worker's last figures stand in for it, or the node's counters would seem to fall.
        self._latest: dict[str, WorkerFigures] = {}
        peers.serve(FIGURES, self._own)

    async def total(self) -> WorkerFigures:
        self._latest |= await self._peers.call_all(FIGURES, True, TIMEOUT_S, self._peers.siblings)
        total: WorkerFigures = _combine([await self._own(), *self._latest.values()])
        return total

    async def _own(self, _: bool = True) -> WorkerFigures:
        flow, memory, replicas = self._flow, self._flow.memory, self._groups.local_replicas
        return WorkerFigures(
            memory.measure_used_bytes(),
            memory.limit_bytes,
            len(replicas),
            sum(replica.leadership is not None for replica in replicas.values()),
            self._health.elections_won,
            flow.unconfirmed_bytes,
            self._authenticator.failures,
            dict(self._limits.connections_by_vhost),
            dict(self._limits.channels_by_vhost),
            {share.name: share.used_bytes for share in memory.shares},
            {share.name: share.limit_bytes for share in memory.shares},
            Durations.of([flow.confirm_latencies]),
            Durations.of([self._health.sync_latencies]),
            Durations.of([self._turns.durations]),
            float(self._turns.longest_s),
            float(self._turns.longest_cpu_s),
            float(flow.latest_confirm_s),
            self._counters,
            self._sockets.used_descriptors,
            self._sockets.descriptor_limit,
            int(self._sockets.lacks_descriptors),
        )


def _combine(values: Sequence[Any]) -> Any:
    """Add up one field of all workers. The floats are longest times, so their maximum counts."""
    match values[0]:
        case float():
            return max(values)
        case Durations():
            return Durations.of(values)
        case Struct():
            return type(values[0])(*map(_combine, zip(*map(astuple, values), strict=True)))
        case list():
            return [*map(_combine, zip(*values, strict=True))]
        case dict():
            by_key: dict[str, list[Any]] = {}
            for each in values:
                for key, value in each.items():
                    by_key.setdefault(key, []).append(value)
            return {key: _combine(found) for key, found in by_key.items()}
    return sum(values)
