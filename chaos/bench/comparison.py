"""Two brokers' results side by side: medians and ratios, as a table and as a chart."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from typing import NamedTuple

from chaos.bench.cluster import Metrics

Round = Mapping[str, Mapping[str, Metrics]]  # By broker, then by scenario.

_ROW, _LABELS, _WIDTH, _PER_DOUBLING = 19, 330, 800, 52
_EVEN_X, _DOUBLINGS = _LABELS + 2.5 * _PER_DOUBLING, range(-2, 6)


class ComparisonRow(NamedTuple):
    """One metric of one scenario, as measured on both brokers."""

    scenario: str
    metric: str
    leveret: float | None
    rabbitmq: float | None
    ratio: float | None  # How many times better Leveret is.


def compare(rounds: list[Round]) -> list[ComparisonRow]:
    """Each figure is a median over the rounds. A ratio compares only within one round."""
    found = [each for results in rounds for broker in results.values() for each in broker.items()]
    rows = []
    for scenario, metric in dict.fromkeys(
        (name, key) for name, metrics in found for key in metrics
    ):
        ours, theirs = (
            [results.get(broker, {}).get(scenario, {}).get(metric) for results in rounds]
            for broker in ("leveret", "rabbitmq")
        )
        pairs = zip(ours, theirs, strict=True)
        ratios = [a / b if metric.endswith("_per_s") else b / a for a, b in pairs if a and b]
        rows.append(
            ComparisonRow(scenario, metric, _median(ours), _median(theirs), _median(ratios))
        )
    return rows


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: list[ComparisonRow]) -> str:
    cells = [ComparisonRow._fields, *([*row[:2], *map(_figure, row[2:])] for row in rows)]
    return "\n".join("{:17}{:26}{:>11}{:>11}{:>8}".format(*line) for line in cells)


def chart(rows: list[ComparisonRow]) -> str:
    """An SVG picture of the ratios, on a logarithmic axis."""
    ratios = {
        f"{row.scenario}: {row.metric}": row.ratio
        for row in rows
        if row.ratio and not row.metric.endswith("cpu_us_per_msg")  # It mirrors the rate.
    }
    height = _ROW * (len(ratios) + 3)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
            f'width="{_WIDTH}" font-family="sans-serif" font-size="12" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            _text(_EVEN_X, 15, "Times better than RabbitMQ, in the same run", "start"),
            *_axis(height),
            *(part for line, bar in enumerate(ratios.items()) for part in _bar(line, *bar)),
            "</svg>\n",
        ]
    )


def _axis(height: int) -> Iterator[str]:
    for doublings in _DOUBLINGS:
        x, colour = _EVEN_X + doublings * _PER_DOUBLING, "#ddd" if doublings else "#222"
        yield f'<path d="M{x:g} {2 * _ROW}V{height - 8}" stroke="{colour}"/>'
        yield _text(x, 2 * _ROW - 4, f"{2**doublings:g}", "middle")


def _bar(line: int, label: str, ratio: float) -> Iterator[str]:
    y = _ROW * (line + 3)
    length = _PER_DOUBLING * min(max(math.log2(ratio), _DOUBLINGS[0] - 0.4), _DOUBLINGS[-1] + 0.4)
    colour = "#1a8f4c" if ratio >= 1 else "#d83a3a"
    yield _text(_LABELS - 8, y, label, "end")
    yield f'<path d="M{_EVEN_X:g} {y - 4}h{length:.0f}" stroke="{colour}" stroke-width="12"/>'
    yield _text(_EVEN_X + max(length, 0) + 6, y, _figure(ratio), "start")


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'
