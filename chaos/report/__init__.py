"""A run's report: one HTML file that loads nothing from elsewhere."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from chaos.experiment import WATCHED_QUEUE, ExperimentResult
from chaos.report import figures
from chaos.report.charts import TimeAxis, chart

_SHORTEST_STEP_S, _MOST_STEPS = 0.25, 600
_LOG_TAIL_CHARACTERS = 200_000


def render(title: str, result: ExperimentResult) -> str:
    failures = "\n".join(result.failures())
    verdict = '<h1 class="bad">Failed</h1>' if failures else '<h1 class="good">Passed</h1>'
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f"<title>{escape(title)}</title>",
            f"<style>{Path(__file__).with_name('style.css').read_text()}</style>",
            f"{verdict}<p>{escape(title)}</p><pre>{escape(failures)}</pre>",
            *_charts(result),
            f"<h2>Guarantees</h2>{_guarantees(result)}",
            f"<h2>Messages</h2>{_messages(result)}",
            f"<h2>Faults</h2>{_faults(result)}",
            "<h2>The nodes' logs</h2>",
            *(
                f"<details><summary>{escape(name)}</summary>"
                f"<pre>{escape(log[-_LOG_TAIL_CHARACTERS:])}</pre></details>"
                for name, log in result.logs.items()
            ),
        ]
    )


def _charts(result: ExperimentResult) -> Iterator[str]:
    histories, start_s = result.outcome.histories, result.outcome.started_at_s
    axis = TimeAxis(
        max(1, *(history[-1].at_s - start_s for history in histories.values())),
        [(f.began_at_s - start_s, f.healed_at_s - start_s, f.kind) for f in result.faults],
        [(change.at_s - start_s, change.leader) for change in result.leaders],
    )
    steps = min(int(axis.length_s / _SHORTEST_STEP_S), _MOST_STEPS)
    step_s = axis.length_s / steps
    times = [(step + 0.5) * step_s for step in range(steps)]
    buckets = {
        name: list(zip(times, figures.latencies_ms(history, start_s, step_s, steps), strict=True))
        for name, history in histories.items()
    }
    yield "<h2>Confirms per second</h2>"
    yield f"<p>Faults are shaded. A dashed line is a new leader of the {WATCHED_QUEUE} queue.</p>"
    rates = {name: [(t, len(ms) / step_s) for t, ms in each] for name, each in buckets.items()}
    yield chart(axis, rates)
    yield f"<h2>Milliseconds until a confirm, on the {WATCHED_QUEUE} queue</h2>"
    latencies = {
        name: [
            (t, ms[int(share * len(ms))] if ms else math.nan) for t, ms in buckets[WATCHED_QUEUE]
        ]
        for name, share in (("median", 0.5), ("99th percentile", 0.99))
    }
    yield chart(axis, latencies, logarithmic=True)


def _guarantees(result: ExperimentResult) -> str:
    workloads = list(result.outcome.histories)
    verdicts: dict[str, dict[str, str]] = {}
    for workload, guarantee, violations in result.outcome.checker_results:
        verdict = f"BROKEN ({len(violations):,})" if violations else "held"
        verdicts.setdefault(guarantee, {})[workload] = verdict
    rows = ([name, *(row.get(each, "") for each in workloads)] for name, row in verdicts.items())
    return _table(["", *workloads], rows)


def _messages(result: ExperimentResult) -> str:
    totals = {name: figures.totals(history) for name, history in result.outcome.histories.items()}
    rows = ([name, *(f"{count:,}" for count in row.values())] for name, row in totals.items())
    return _table(["", *totals[WATCHED_QUEUE]], rows)


def _faults(result: ExperimentResult) -> str:
    history = result.outcome.histories[WATCHED_QUEUE]
    rows = (
        [
            kind,
            victim,
            f"{began_at_s - result.outcome.started_at_s:.1f} s",
            f"{healed_at_s - began_at_s:.1f} s",
            f"{figures.longest_pause_s(history, began_at_s, healed_at_s):.2f} s",
        ]
        for kind, victim, began_at_s, healed_at_s in result.faults
    )
    return _table(["", "node", "began", "lasted", "longest time without a confirm"], rows)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', cells) for cells in rows)}</table>"
