"""One seed: a scenario's workloads under faults, and every check."""

import traceback
from dataclasses import dataclass, field
from random import Random

import trio
from xxhash import xxh3_64_hexdigest

from chaos.history import Confirmed, select
from chaos.sim.auditor import Auditor, InvariantError
from chaos.sim.cluster import SimulatedCluster, run_cluster
from chaos.sim.faults import DISK_LOSSES, FAULTS, LONG_FAULTS
from chaos.sim.health import loose_ends
from chaos.sim.nemesis import Fault, Nemesis
from chaos.sim.scenario import Action, Scenario, discover
from chaos.sim.timeline import Timeline
from chaos.trial import run_trial
from storage.inspection import inspect
from storage.limits import KIB, StorageLimits

PATIENCE_S = 60  # For each thing that must happen once the faults have stopped.
_LONGEST_S = 600


@dataclass
class Verdict:
    seed: int
    scenario: str
    failures: list[str] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)
    confirmed: int = 0
    trace: str = ""  # A digest of all that nodes logged, replicas held and clients saw.

    @property
    def command(self) -> str:
        return f"python -m chaos simulate --seed {self.seed} --scenario {self.scenario}"

    def report(self, timeline_lines: int = 30) -> str:
        title = f"Seed {self.seed} {'FAILED' if self.failures else 'passed'}: {self.command}"
        return "\n".join([title, self.timeline.tail(timeline_lines), *self.failures])


def simulate(seed: int, scenario_name: str | None = None) -> Verdict:
    """The seed chooses the scenario too, unless one is named."""
    scenarios = discover()
    weights = [scenario.weight for scenario in scenarios.values()]
    name = scenario_name or Random(f"scenario {seed}").choices(list(scenarios), weights)[0]
    return run_scenario(seed, name, scenarios[name])


def run_scenario(seed: int, name: str, scenario: Scenario) -> Verdict:
    verdict = Verdict(seed, name)
    try:
        run_cluster(lambda cluster: _run(cluster, scenario, verdict), seed)
    except InvariantError as error:
        verdict.failures.append(str(error))
    except (Exception, BaseExceptionGroup) as error:
        if isinstance(error, BaseExceptionGroup) and error.subgroup(KeyboardInterrupt):
            raise KeyboardInterrupt from None
        verdict.failures.append("".join(traceback.format_exception(error, limit=-8)))
    return verdict


async def _run(cluster: SimulatedCluster, scenario: Scenario, verdict: Verdict) -> None:
    verdict.timeline = cluster.timeline
    auditor = Auditor()
    cluster.on_boot.append(auditor.watch)
    nemesis = Nemesis(cluster, auditor)
    try:
        with trio.fail_after(_LONGEST_S):
            await _found(cluster, scenario, nemesis)
            seen = await _put_through_trial(cluster, scenario, nemesis, verdict)
            verdict.failures += await _await_healing(cluster)
            if scenario.check and not verdict.failures:
                await scenario.check(cluster)
            verdict.failures += _inspect_disks(cluster, nemesis)
    finally:
        verdict.failures += nemesis.violations
        verdict.failures += [f"unexplained: {line}" for line in nemesis.unexplained_errors()[:3]]
    verdict.trace = xxh3_64_hexdigest(
        repr((cluster.timeline.lines, auditor.ledgers, seen)).encode()
    )


async def _found(cluster: SimulatedCluster, scenario: Scenario, nemesis: Nemesis) -> None:
    """One cluster in five is founded under faults."""
    cluster.limits = _small_limits(cluster.random)
    each = scenario.nodes(cluster.random)
    for node in cluster.plan(len(each), each, disk_free_limit_bytes=8 * KIB):
        node.start()
    if cluster.random.random() < 0.2:
        left_out = (*scenario.without, *DISK_LOSSES, *LONG_FAULTS)
        names = [name for name in FAULTS if name not in left_out]
        for name in cluster.random.sample(names, min(2, len(names))):
            await trio.sleep(cluster.random.uniform(0, 0.02))
            await nemesis.run({name: FAULTS[name]}, 1, at_once=True)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(nemesis.supervise, True)
        await cluster.ready(*cluster.nodes)
        nursery.cancel_scope.cancel()


async def _put_through_trial(
    cluster: SimulatedCluster, scenario: Scenario, nemesis: Nemesis, verdict: Verdict
) -> object:
    """Returns what the clients saw."""
    faults = _choose_faults(cluster.random, scenario)
    nemesis.loses_disks = any(name in faults for name in DISK_LOSSES)

    async def do_harm() -> None:
        await nemesis.run(faults, cluster.random.randint(4, 14), only_once=LONG_FAULTS)
        cluster.nursery.start_soon(nemesis.supervise, True)

    workloads, target = scenario.workloads(cluster), cluster.target(scenario.messages_per_s)
    outcome = await run_trial(workloads, target, do_harm, cluster.random, PATIENCE_S)
    verdict.failures += outcome.failures()
    verdict.confirmed = sum(1 for h in outcome.histories.values() for _ in select(h, Confirmed))
    return outcome.histories


async def _await_healing(cluster: SimulatedCluster) -> list[str]:
    deadline = trio.current_time() + PATIENCE_S
    while any(loose_ends(cluster)) and trio.current_time() < deadline:
        await trio.sleep(0.25)
    return [f"long after the faults, {what}" for what in loose_ends(cluster)]


def _inspect_disks(cluster: SimulatedCluster, nemesis: Nemesis) -> list[str]:
    """After one last power cut, `leveret inspect` finds no damage but what was planted."""
    nodes = [node for node in cluster.nodes if node.is_ready]
    for node in nodes:
        node.discard()
        node.disk.power_cut()
    return [
        f"inspecting {node}: {problem.message}"
        for node in nodes
        for problem in inspect(node.disk, node.settings.data_dir).problems
        if not nemesis.explains(node.label, problem.message)
    ]


def _choose_faults(random: Random, scenario: Scenario) -> dict[str, Fault]:
    """Each seed has only some kinds, since a kind that comes often reaches deeper states."""
    names = [name for name in FAULTS if name not in scenario.without]
    chosen = random.sample(names, min(len(names), random.choice((3, 5, 8, len(names)))))
    faults = {name: FAULTS[name] for name in chosen}
    faults |= {fault.__name__: fault for fault in scenario.faults}
    for number, action in enumerate(scenario.actions):
        faults[f"action {number}"] = _as_fault(action)
    return faults


def _as_fault(action: Action) -> Fault:
    return lambda nemesis: action(nemesis.cluster)


def _small_limits(random: Random) -> StorageLimits:
    """So that checkpoints, snapshots, compaction and reads from disk happen all the time."""
    return StorageLimits(
        wal_file_bytes=random.choice((4, 16, 64)) * KIB,
        wal_file_records=random.choice((30, 100, 1000)),
        wal_padding_bytes=random.choice((0, 4 * KIB)),
        segment_bytes=random.choice((1, 8, 64)) * KIB,
        segment_entries=random.choice((4, 64)),
        inline_snapshot_bytes=random.choice((64, 4 * KIB)),
        reclaim_bytes=random.choice((2, 16)) * KIB,
        compaction_bytes=random.choice((4, 64)) * KIB,
        reserve_bytes=random.choice((4, 64)) * KIB,
        entry_cache_bytes=random.choice((2, 64)) * KIB,
        index_cache_bytes=random.choice((1, 64)) * KIB,
        open_files=random.choice((2, 64)),
        maintenance_period_s=random.choice((0.5, 2.0)),
    )
