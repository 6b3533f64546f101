"""One trial: workloads run while a nemesis does harm, finish in peace, and are judged."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import trio

from chaos.checkers import Violation
from chaos.history import Calm, Finished, History
from chaos.workloads.base import Stage, Target, Workload

_VIOLATIONS_SHOWN = 3


class Finding(NamedTuple):
    """What one checker made of one workload's history."""

    workload: str
    guarantee: str
    violations: Sequence[Violation]


@dataclass(frozen=True)
class Outcome:
    started_at_s: float
    histories: Mapping[str, History]
    findings: Sequence[Finding]

    @property
    def passed(self) -> bool:
        return not any(finding.violations for finding in self.findings)

    def failures(self) -> list[str]:
        """Lines that name each broken guarantee, with its first few violations."""
        lines = []
        for workload, guarantee, violations in self.findings:
            if violations:
                lines.append(f"{workload}: '{guarantee}' was broken {len(violations)} time(s)")
            for at_s, what in violations[:_VIOLATIONS_SHOWN]:
                lines.append(f"  at {at_s - self.started_at_s:.3f} s, {what}")
        return lines


async def run_trial(
    workloads: Sequence[Workload],
    target: Target,
    nemesis: Callable[[], Awaitable[object]],
    random: Random,
    patience_s: float = 60,
) -> Outcome:
    """`nemesis` injects faults and returns once all are healed.

    Workloads have `patience_s` to get ready before it, and as long to finish after it.
    """
    started_at_s = trio.current_time()
    stages = [Stage(target, Random(random.getrandbits(64))) for _ in workloads]
    async with trio.open_nursery() as nursery:
        for workload, stage in zip(workloads, stages, strict=True):
            nursery.start_soon(_perform, workload, stage)
        with trio.move_on_after(patience_s):
            for stage in stages:
                await stage.ready.wait()
        await nemesis()
        for stage in stages:
            stage.record(Calm())
            stage.calm.set()
        nursery.cancel_scope.relative_deadline = patience_s
    histories = {each.name: stage.history for each, stage in zip(workloads, stages, strict=True)}
    findings = [
        Finding(each.name, check.__name__.replace("_", " "), list(check(histories[each.name])))
        for each in workloads
        for check in each.checkers
    ]
    return Outcome(started_at_s, histories, findings)


async def _perform(workload: Workload, stage: Stage) -> None:
    await workload.run(stage)
    stage.record(Finished())
