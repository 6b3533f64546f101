"""Writes Prometheus's text format in pieces, so that a long answer is never whole in memory."""

from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from typing import NamedTuple

from prometheus_client import Metric, generate_latest

from broker.pacing import pace

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LINES_AT_ONCE = 200
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

Labels = str  # Already as text: the library would escape a queue's again for each of its series.
Sample = tuple[Labels, float]
Write = Callable[[bytes], Awaitable[None]]


class _OneMetric(NamedTuple):
    """Lets the Prometheus library format a single metric."""

    metric: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.metric]


def text_of(metric: Metric) -> bytes:
    return generate_latest(_OneMetric(metric))


def labels(**values: str) -> Labels:
    return ",".join(f'{key}="{value.translate(_ESCAPES)}"' for key, value in values.items())


async def write_metric(write: Write, name: str, help_text: str, samples: Iterable[Sample]) -> None:
    """It is a counter if its name ends in _total, and otherwise a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    await write(text_of(Metric(name.removesuffix("_total"), help_text, kind)))
    lines = (
        f"{name}{{{its_labels}}} {float(value)}\n" if its_labels else f"{name} {float(value)}\n"
        for its_labels, value in samples
    )
    while text := "".join(islice(lines, LINES_AT_ONCE)):
        await write(text.encode(errors="replace"))
        await pace()
