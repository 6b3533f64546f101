"""The queue machine's rules for a restore, which loads each part of its source exactly once."""

from broker.model.restore_mark import ANOTHER_SOURCE, RestoreMark
from broker.queues.fifo import operations as op
from broker.queues.fifo.runs import MessageRun
from broker.queues.fifo.state import QueueState


class RestoreProgress:
    """Remembers how far a queue's latest restore has come, and refuses parts that do not follow."""

    def __init__(self, mark: RestoreMark | None = None) -> None:
        self.mark = mark

    def begin(self, begin: op.BeginRestore, messages: int) -> op.NumberResult | op.Denied:
        if self.mark and self.mark.source == begin.source:
            return op.NumberResult(self.mark.position)
        if messages and not begin.may_merge:
            return op.Denied(f"already holds {messages} messages")
        if not begin.is_trial:
            self.mark = RestoreMark(begin.source)
        return op.NumberResult(0)

    def take(self, part: RestoreMark) -> bool:
        """Return whether this is the next part, and if so count it as loaded."""
        if part != self.mark:
            return False
        self.mark = RestoreMark(part.source, part.position + 1)
        return True

    def check(self, source: int) -> op.NumberResult | op.Denied:
        if self.mark is None or self.mark.source != source:
            return op.Denied(ANOTHER_SOURCE)
        return op.NumberResult(self.mark.position)


def put_back(state: QueueState, run: MessageRun, restore: op.RestoreMessages) -> None:
    """Put messages where they were. They were admitted once, so no length limit refuses them."""
    state.totals.published += run.count
    if restore.stored_ms is not None:
        run.enqueued_ms = min(restore.stored_ms, run.enqueued_ms)
    run.returns, run.failures = restore.returns, restore.failures
    if restore.death is not None:
        state.dead.push_dead_letters(run, restore.death)
    elif restore.due_ms is not None and restore.delays:
        state.delay_index.add(run, [restore.due_ms - run.enqueued_ms] * run.count)
    elif restore.due_ms is not None:
        state.retries.push(run, restore.due_ms)
    elif run.returns:
        state.ready.give_back(run, in_original_order=state.rules.is_classic)
    else:
        state.ready.push(run)
