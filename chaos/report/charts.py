"""Time charts as inline SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from chaos.report.figures import Points

_WIDTH, _HEIGHT = 1000, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 985, 36, 235
_MOST_LABELS = 16  # Beyond this, labels would overlap, so only the tooltips name the marks.


@dataclass(frozen=True)
class TimeAxis:
    """The time axis and marks that all charts share, in seconds from the start."""

    length_s: float
    bands: Sequence[tuple[float, float, str]]
    marks: Sequence[tuple[float, str]]

    def x(self, at_s: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * at_s / self.length_s, 1)


def chart(axis: TimeAxis, series: Mapping[str, Points], *, logarithmic: bool = False) -> str:
    """A line for each series. A point whose value is NaN breaks its line."""
    values = [value for points in series.values() for _, value in points if not math.isnan(value)]
    ticks = _decades(values) if logarithmic else _round_steps(max(values, default=0), 4)

    def y(value: float) -> float:
        scale = math.log10 if logarithmic else float
        low, high = scale(ticks[0]), scale(ticks[-1])
        share = (scale(max(value, ticks[0])) - low) / (high - low)
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    parts = list(_time_axis(axis))
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, f"{tick:,g}", "end"))
    for number, points in enumerate(series.values()):
        path, pen = [], "M"
        for at_s, value in points:
            if not math.isnan(value):
                path.append(f"{pen}{axis.x(at_s)} {y(value)}h0")
            pen = "M" if math.isnan(value) else "L"
        parts.append(f'<path class="line s{number % 5}" d="{"".join(path)}"/>')
    legend = "".join(f'<b class="s{i % 5}">{escape(name)}</b>' for i, name in enumerate(series))
    picture = f'<svg role="img" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'
    return f'<p class="legend">{legend}</p>{picture}'


def _time_axis(axis: TimeAxis) -> Iterator[str]:
    for from_s, until_s, name in axis.bands:
        left, right = axis.x(from_s), axis.x(until_s)
        outline = f"M{left} {_TOP}H{right}V{_BOTTOM}H{left}"
        yield f'<path class="fault" d="{outline}"><title>{escape(name)}</title></path>'
        if len(axis.bands) <= _MOST_LABELS:
            yield _text((left + right) / 2, 12, name)
    for at_s, name in axis.marks:
        line = f"M{axis.x(at_s)} {_TOP}V{_BOTTOM}"
        yield f'<path class="mark" d="{line}"><title>{escape(name)}</title></path>'
        if len(axis.marks) <= _MOST_LABELS:
            yield _text(axis.x(at_s), _TOP - 6, name)
    for tick in _round_steps(axis.length_s, 10):
        if tick <= axis.length_s:
            yield _text(axis.x(tick), _BOTTOM + 18, f"{tick:g} s")


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'


def _round_steps(highest: float, about: int) -> list[float]:
    rough = max(highest, 1) / about
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * number for number in range(math.ceil(max(highest, 1) / step) + 1)]


def _decades(values: Sequence[float]) -> list[float]:
    low = math.floor(math.log10(max(min(values, default=1), 0.1)))
    high = math.ceil(math.log10(max([*values, 10])))
    return [10.0**power for power in range(low, max(high, low + 1) + 1)]
