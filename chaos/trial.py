"""A trial runs workloads under a nemesis, lets them finish, and checks their histories."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import trio

from chaos.checkers import Violation
from chaos.history import FaultsEnded, Finished, History
from chaos.workloads.base import TargetCluster, Workload, WorkloadContext

_VIOLATIONS_SHOWN = 3


class CheckerResult(NamedTuple):
    """The violations that one checker found in one workload's history."""

    workload: str
    guarantee: str
    violations: Sequence[Violation]


@dataclass(frozen=True)
class TrialOutcome:
    """The histories of a trial's workloads, and the results of their checkers."""

    started_at_s: float
    histories: Mapping[str, History]
    checker_results: Sequence[CheckerResult]

    @property
    def passed(self) -> bool:
        return not any(checker_result.violations for checker_result in self.checker_results)

    def failures(self) -> list[str]:
        """Lines that name each broken guarantee, with its first few violations."""
        lines = []
        for workload, guarantee, violations in self.checker_results:
            if violations:
                lines.append(f"{workload}: '{guarantee}' was broken {len(violations)} time(s)")
            for at_s, what in violations[:_VIOLATIONS_SHOWN]:
                lines.append(f"  at {at_s - self.started_at_s:.3f} s, {what}")
        return lines


async def run_trial(
    workloads: Sequence[Workload],
    target: TargetCluster,
    nemesis: Callable[[], Awaitable[object]],
    random: Random,
    timeout_s: float = 60,
) -> TrialOutcome:
    """`nemesis` injects faults and returns once all are healed.

    Workloads have `timeout_s` to get ready before it, and as long to finish after it.
    """
    started_at_s = trio.current_time()
    contexts = [WorkloadContext(target, Random(random.getrandbits(64))) for _ in workloads]
    async with trio.open_nursery() as nursery:
        for workload, context in zip(workloads, contexts, strict=True):
            nursery.start_soon(_run_workload, workload, context)
        with trio.move_on_after(timeout_s):
            for context in contexts:
                await context.ready.wait()
        await nemesis()
        for context in contexts:
            context.record(FaultsEnded())
            context.faults_ended.set()
        nursery.cancel_scope.relative_deadline = timeout_s
    histories = {
        each.name: context.history for each, context in zip(workloads, contexts, strict=True)
    }
    checker_results = [
        CheckerResult(
            each.name, check.__name__.replace("_", " "), list(check(histories[each.name]))
        )
        for each in workloads
        for check in each.checkers
    ]
    return TrialOutcome(started_at_s, histories, checker_results)


async def _run_workload(workload: Workload, context: WorkloadContext) -> None:
    await workload.run(context)
    context.record(Finished())
