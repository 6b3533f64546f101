"""Takes ready messages out of the middle of a queue, and puts them back in their places."""

from bisect import bisect_left
from operator import attrgetter

from broker.queues.fifo.backlog import Backlog, ReturnedMessages
from broker.queues.fifo.operations import IdSpan
from broker.queues.fifo.runs import MessageRun, PriorityLane

_first_id = attrgetter("first")


def extract(ready: Backlog, priority: int | None, spans: list[IdSpan]) -> list[list[MessageRun]]:
    """Remove and return, for each span of ids, those of its messages that are there.

    They are in a lane of that priority, or with None among the requeued messages.
    """
    found: dict[IdSpan, list[MessageRun]] = {span: [] for span in spans}
    ordered = sorted(found)
    if priority is None:
        _extract_returned(ready, ordered, found)
    for lane in ready.lanes:
        if lane.priority == priority:
            runs = lane.cut(ordered[0][0], sum(ordered[-1]))
            lane.paste([rest for run in runs for rest in _split(run, ordered, found)])
    ready.lanes = [lane for lane in ready.lanes if lane.head]
    for run in (run for runs in found.values() for run in runs):
        ready.count_in(run, -1)
    return [*found.values()]


def _extract_returned(
    ready: Backlog, spans: list[IdSpan], found: dict[IdSpan, list[MessageRun]]
) -> None:
    blocks, wanted = ready.returned.blocks, sum(count for _, count in spans)
    for block in blocks:
        wanted -= sum(run.count for run in block)
        block[:] = [rest for run in block for rest in _split(run, spans, found)]
        wanted += sum(run.count for run in block)
        if not wanted:
            break
    blocks[:] = filter(None, blocks)


def _split(
    run: MessageRun, spans: list[IdSpan], found: dict[IdSpan, list[MessageRun]]
) -> list[MessageRun]:
    """Add to `found` the parts of the run that the sorted spans cover, and return the others."""
    others = []
    for at in range(max(0, bisect_left(spans, (run.first, 0)) - 1), len(spans)):
        first, stop = max(spans[at][0], run.first), min(sum(spans[at]), run.first + run.count)
        if first >= run.first + run.count:
            break
        if first < stop:
            others.append(run.split_off(first - run.first))
            found[spans[at]].append(run.split_off(stop - first))
    return [each for each in (*others, run) if each.count]


def restore(ready: Backlog, runs: list[MessageRun], in_original_order: bool) -> None:
    """Undo `extract` for these runs, which are all from one lane or all requeued."""
    if not runs:
        return
    if runs[0].returns and in_original_order:
        for run in runs:
            ready.give_back(run, in_original_order)
        return
    for run in runs:
        ready.count_in(run, 1)
    if runs[0].returns:  # Their places are not known, so they go first.
        ready.returned.blocks[:0] = ReturnedMessages(runs).blocks
        return
    lane = next((each for each in ready.lanes if each.priority == runs[0].priority), None)
    if lane is None:
        ready.lanes.append(lane := PriorityLane(runs[0].priority))
        ready.lanes.sort(key=lambda each: -each.priority)
    between = lane.cut(min(map(_first_id, runs)), max(map(_first_id, runs)))
    lane.paste(sorted([*between, *runs], key=_first_id))
