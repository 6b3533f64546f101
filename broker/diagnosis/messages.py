"""Finds the classic and quorum queues whose messages do not get through."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from broker.catalog.records import QueueRecord
from broker.core.statistics import GroupStatus
from broker.diagnosis.queue_facts import QueueFacts
from broker.diagnosis.wording import capitalized, command, count, duration, names, size, subject
from broker.model.findings import Finding, Severity
from broker.queues.fifo.rules import QueueRules

# A consumer that restarts, or one that polls, may be away for this long.
CONSUMER_AWAY_S = 30
LOOP_RETURNS = 10


class ExaminedQueue(NamedTuple):
    """A running classic or quorum queue, with all that is known of it."""

    record: QueueRecord
    rules: QueueRules
    status: GroupStatus
    facts: QueueFacts

    def finding(self, kind: str, severity: Severity, what: str, why: str, advice: str) -> Finding:
        return Finding(kind, severity, what, why, advice, self.record.vhost, self.record.name)


def counted_load(rules: QueueRules, figures: Mapping[str, int]) -> tuple[int, int]:
    """The messages, and their bytes, that count against the queue's length limits."""
    waiting = figures["messages_ready"] + figures["messages_delayed"]
    waiting_bytes = figures["message_bytes"] - figures["message_bytes_unacknowledged"]
    if rules.dead_letter_at_least_once and rules.overflow != "drop-head":
        waiting += figures["messages_dlx"]
        waiting_bytes += figures.get("message_bytes_dlx", 0)
    return waiting, waiting_bytes


def reached_limit(rules: QueueRules, figures: dict[str, int]) -> str | None:
    """The length limit that leaves no room for one more message of the average size."""
    waiting, waiting_bytes = counted_load(rules, figures)
    if rules.max_length is not None and waiting >= rules.max_length:
        return f"max-length of {rules.max_length:,}"
    most_bytes = rules.max_length_bytes
    if most_bytes is not None and waiting and waiting_bytes + waiting_bytes // waiting > most_bytes:
        return f"max-length-bytes of {size(most_bytes)}"
    return None


def without_consumer(queue: ExaminedQueue, dead_letter_sources: list[str]) -> Finding:
    it, name, vhost = capitalized(subject(queue.record)), queue.record.name, queue.record.vhost
    waiting = count(queue.status.figures["messages_ready"], "message")
    waited = f"The next has waited for {duration(queue.facts.next_waited_s)}."
    if not dead_letter_sources:
        return queue.finding(
            "no_consumer",
            Severity.PROBLEM,
            f"{it} has no consumer for its {waiting}. {waited}",
            "The application that reads it is not running, cannot connect or uses another name.",
            "Start a consumer. If nobody needs the messages, delete the queue or limit its length.",
        )
    return queue.finding(
        "dead_letters_waiting",
        Severity.RISK,
        f"{it} gets the dead letters of {names(dead_letter_sources)}, and holds {waiting}. "
        + waited,
        "Such a queue needs no consumer, but its messages have not been processed, and use disk.",
        f"Look at them with {command('peek', name, vhost=vhost)}. Send them back with "
        f"{command('replay_dead_letters', name, vhost=vhost)}, or purge the queue.",
    )


def findings(queue: ExaminedQueue) -> Iterator[Finding]:
    figures, facts, it = queue.status.figures, queue.facts, subject(queue.record)
    is_consumed = figures["consumers"] or facts.unused_s < CONSUMER_AWAY_S
    if facts.most_returns >= LOOP_RETURNS and is_consumed:
        peek = command("peek", queue.record.name, vhost=queue.record.vhost)
        yield queue.finding(
            "redelivery_loop",
            Severity.PROBLEM,
            f"{capitalized(it)} has a redelivery loop: "
            f"one message has come back {facts.most_returns:,} times.",
            "Its consumers requeue that message, or fail while they hold it.",
            f"Read the consumers' logs, or stop them and look at the message with {peek}. Have "
            "them reject it without requeueing, or use a quorum queue with a delivery limit. "
            "A dead-letter exchange keeps such messages.",
        )
    limit = reached_limit(queue.rules, figures)
    if limit and queue.rules.overflow != "drop-head" and figures["messages"]:
        yield queue.finding(
            "queue_full",
            Severity.PROBLEM,
            f"{capitalized(it)} is full, at its {limit}.",
            "It refuses new messages, and their publishers get nacks.",
            "Add consumers, or raise the limit.",
        )


def lacks_consumer(queue: ExaminedQueue, is_asked_about: bool) -> bool:
    figures, facts = queue.status.figures, queue.facts
    if figures["consumers"] or not figures["messages_ready"]:
        return False
    if facts.next_expires and queue.rules.dead_letter_exchange is not None:
        return False  # Such a queue delays messages, and is meant to have no consumer.
    if queue.status.rates.get("total_delivered") and not is_asked_about:
        return False  # Somebody polls it.
    was_never_read = not figures["total_delivered"]
    return is_asked_about or was_never_read or facts.next_waited_s >= CONSUMER_AWAY_S
