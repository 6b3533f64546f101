"""`@story` turns an async function of a simulated cluster into a plain pytest test."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import wraps
from typing import Any

import trio

from chaos.sim.cluster import SimulatedCluster, run_cluster
from chaos.sim.timeline import ERROR_LEVELS

_LONGEST_S = 3600
_LINES_SHOWN = 80

Story = Callable[..., Awaitable[None]]


def story(seed: int = 0, errors: Sequence[str] = ()) -> Callable[[Story], Callable[..., None]]:
    """The first parameter receives the cluster, and pytest fills the others.

    The test fails if a node logs an error that contains none of `errors`.
    """

    def decorate(function: Story) -> Callable[..., None]:
        @wraps(function)
        def test(**fixtures: Any) -> None:
            async def main(cluster: SimulatedCluster) -> None:
                try:
                    with trio.fail_after(_LONGEST_S):
                        await function(cluster, **fixtures)
                    _check_log(cluster, errors)
                finally:
                    print(cluster.timeline.tail(_LINES_SHOWN))  # pytest shows it on failure.

            run_cluster(main, seed)

        fixtures = list(inspect.signature(function).parameters.values())[1:]
        vars(test)["__signature__"] = inspect.Signature(fixtures)
        return test

    return decorate


def _check_log(cluster: SimulatedCluster, expected: Sequence[str]) -> None:
    for line in cluster.timeline.lines:
        if line.level in ERROR_LEVELS:
            assert any(text in str(line) for text in expected), f"unexpected error: {line}"
