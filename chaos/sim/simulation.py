"""One seed: a scenario's workloads under faults, and every check."""

import traceback
from dataclasses import dataclass, field
from random import Random

import trio
from xxhash import xxh3_64_hexdigest

from broker.node.worker_wiring import WorkerWiring
from chaos.history import Confirmed, select
from chaos.sim.cluster import SimulatedCluster, run_cluster
from chaos.sim.faults import DISK_LOSSES, FAULTS, LONG_FAULTS
from chaos.sim.health import convergence_problems
from chaos.sim.invariants import InvariantError, RaftInvariantChecker
from chaos.sim.nemesis import Fault, Nemesis
from chaos.sim.node import WITHOUT_TLS
from chaos.sim.scenario import Action, Scenario, discover
from chaos.sim.timeline import Timeline
from chaos.sim.worker_faults import WORKER_FAULTS
from chaos.trial import run_trial
from raft.turns import STEPS_PER_SLICE, current_turn, step_clock
from storage.inspection import inspect
from storage.limits import KIB, StorageLimits

RECOVERY_TIMEOUT_S = 60  # For each thing that must happen once the faults have stopped.
_LONGEST_S = 600


@dataclass
class SeedResult:
    """The result of one seed: its failures, its timeline and the digest of its trace."""

    seed: int
    scenario: str
    workers: int = 1
    failures: list[str] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)
    confirmed: int = 0
    trace: str = ""  # A digest of all that nodes logged, replicas held and clients saw.

    @property
    def command(self) -> str:
        command = f"python -m chaos simulate --seed {self.seed} --scenario {self.scenario}"
        return command if self.workers == 1 else f"{command} --workers {self.workers}"

    def report(self, timeline_lines: int = 30) -> str:
        title = f"Seed {self.seed} {'FAILED' if self.failures else 'passed'}: {self.command}"
        return "\n".join([title, self.timeline.tail(timeline_lines), *self.failures])


def simulate(seed: int, scenario_name: str | None = None, workers: int = 1) -> SeedResult:
    """The seed chooses the scenario too, unless one is named."""
    scenarios = discover()
    weights = [scenario.weight for scenario in scenarios.values()]
    name = scenario_name or Random(f"scenario {seed}").choices(list(scenarios), weights)[0]
    return run_scenario(seed, name, scenarios[name], workers)


def run_scenario(seed: int, name: str, scenario: Scenario, workers: int = 1) -> SeedResult:
    result = SeedResult(seed, name, workers)
    try:
        run_cluster(lambda cluster: _run(cluster, scenario, result), seed)
    except InvariantError as error:
        result.failures.append(str(error))
    except (Exception, BaseExceptionGroup) as error:
        if isinstance(error, BaseExceptionGroup) and error.subgroup(KeyboardInterrupt):
            raise KeyboardInterrupt from None
        result.failures.append("".join(traceback.format_exception(error, limit=-8)))
    return result


async def _run(cluster: SimulatedCluster, scenario: Scenario, result: SeedResult) -> None:
    result.timeline = cluster.timeline
    clusters = [cluster, cluster.add_peer()] if scenario.has_peer else [cluster]
    nemeses = [_nemesis_for(each, result.workers) for each in clusters]
    try:
        with trio.fail_after(_LONGEST_S):
            for nemesis in nemeses:
                await _form_cluster(nemesis.cluster, scenario, nemesis)
            seen = await _run_workloads(cluster, scenario, nemeses, result)
            for each in clusters:
                _restart_nodes_that_ask_for_it(each)
                result.failures += await _await_healing(each)
            if scenario.check and not result.failures:
                await scenario.check(cluster)
            for nemesis in nemeses:
                result.failures += _inspect_disks(nemesis.cluster, nemesis)
    finally:
        for nemesis in nemeses:
            result.failures += nemesis.violations
            result.failures += [f"unexplained: {line}" for line in nemesis.unexplained_errors()[:3]]
    ledgers = [nemesis.invariants.ledgers for nemesis in nemeses]
    result.trace = xxh3_64_hexdigest(repr((cluster.timeline.lines, ledgers, seen)).encode())


def _nemesis_for(cluster: SimulatedCluster, workers: int) -> Nemesis:
    cluster.workers = workers
    if workers > 1 or cluster.peer:  # The handshakes of so many links take a third of the time.
        cluster.secret = WITHOUT_TLS
    invariants = RaftInvariantChecker()
    cluster.on_boot.append(invariants.watch)
    return Nemesis(cluster, invariants)


async def _form_cluster(cluster: SimulatedCluster, scenario: Scenario, nemesis: Nemesis) -> None:
    """One cluster in five is founded under faults."""
    cluster.limits = _small_limits(cluster.random)
    # Short slices interrupt work at the points where only a heavy load would.
    current_turn().clock = step_clock(cluster.random.choice((4, 20, STEPS_PER_SLICE)))
    if cluster.random.random() < 0.25:
        cluster.on_boot.append(_shrink_memory_budget)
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


def _shrink_memory_budget(worker: WorkerWiring) -> None:
    """Shrink the budget so that even an ordinary workload has to wait for memory."""
    worker.memory.budget_bytes = 256 * KIB
    worker.memory.small_input.limit_bytes = 64 * KIB


async def _run_workloads(
    cluster: SimulatedCluster, scenario: Scenario, nemeses: list[Nemesis], result: SeedResult
) -> object:
    """Returns what the clients saw."""
    chosen = {nemesis: _choose_faults(nemesis.cluster, scenario) for nemesis in nemeses}

    async def inject(nemesis: Nemesis, faults: dict[str, Fault]) -> None:
        nemesis.loses_disks = any(name in faults for name in DISK_LOSSES)
        count = cluster.random.randint(4, 14) // len(nemeses)
        await nemesis.run(faults, count, only_once=LONG_FAULTS)
        cluster.nursery.start_soon(nemesis.supervise, True)

    async def inject_faults() -> None:
        async with trio.open_nursery() as nursery:
            for nemesis, faults in chosen.items():
                nursery.start_soon(inject, nemesis, faults)

    workloads, target = scenario.workloads(cluster), cluster.target(scenario.messages_per_s)
    outcome = await run_trial(workloads, target, inject_faults, cluster.random, RECOVERY_TIMEOUT_S)
    result.failures += outcome.failures()
    result.confirmed = sum(1 for h in outcome.histories.values() for _ in select(h, Confirmed))
    return outcome.histories


def _restart_nodes_that_ask_for_it(cluster: SimulatedCluster) -> None:
    """A node that joined with a full disk runs one worker until its operator restarts it."""
    for node in cluster.nodes:
        has_asked = cluster.timeline.find("one worker until this node is restarted", node.label)
        if has_asked and node.is_ready and node.worker_count != node.settings.workers:
            node.restart()


async def _await_healing(cluster: SimulatedCluster) -> list[str]:
    deadline = trio.current_time() + RECOVERY_TIMEOUT_S
    while any(convergence_problems(cluster)) and trio.current_time() < deadline:
        await trio.sleep(0.25)
    return [f"long after the faults, {what}" for what in convergence_problems(cluster)]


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


def _choose_faults(cluster: SimulatedCluster, scenario: Scenario) -> dict[str, Fault]:
    """Each seed has only some kinds, since a kind that comes often reaches deeper states."""
    random, usual = cluster.random, dict(FAULTS)
    if cluster.workers > 1 and "crash" not in scenario.without:
        usual |= WORKER_FAULTS
    names = [name for name in usual if name not in scenario.without]
    chosen = random.sample(names, min(len(names), random.choice((3, 5, 8, len(names)))))
    faults = {name: usual[name] for name in chosen}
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
        link_waste_fraction=0.45,  # The headers around small entries would rule out any link.
        inline_snapshot_bytes=random.choice((64, 4 * KIB)),
        reclaim_bytes=random.choice((2, 16)) * KIB,
        compaction_bytes=random.choice((4, 64)) * KIB,
        reserve_bytes=random.choice((4, 64)) * KIB,
        block_bytes=16,
        entry_cache_bytes=random.choice((2, 64)) * KIB,
        index_cache_bytes=random.choice((1, 64)) * KIB,
        open_files=random.choice((2, 64)),
        maintenance_period_s=random.choice((0.5, 2.0)),
    )
