"""The checkers. Each is a pure function that finds violations of one guarantee in a history."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from chaos.history import (
    Acked,
    Confirmed,
    Deleted,
    Deleting,
    Delivered,
    Disconnected,
    FaultsEnded,
    Finished,
    History,
    Misbehaved,
    Published,
    select,
)


class Violation(NamedTuple):
    """One breach of a guarantee: when it happened, and a description."""

    at_s: float
    what: str


Checker = Callable[[History], Iterator[Violation]]

# A fault may close a connection (320), hide a queue (404), or use up time or space (506, 541).
_FAULT_REPLY_CODES = (0, 320, 404, 506, 541)


def nothing_confirmed_is_lost(history: History) -> Iterator[Violation]:
    """A confirmed message is delivered until a consumer acknowledges it."""
    published = _by_digest(history)
    delivered = {event.digest for event in select(history, Delivered)}
    acked = {event.digest for event in select(history, Acked)}
    for confirm in select(history, Confirmed):
        message = published[confirm.digest]
        if confirm.digest not in acked and not message.is_doomed:
            fate = "not delivered again" if confirm.digest in delivered else "never delivered"
            yield Violation(confirm.at_s, f"{_name(message)} was confirmed but {fate}")


def only_what_was_sent_is_delivered(history: History) -> Iterator[Violation]:
    """Each delivery is a message that was published to that queue, with every byte intact."""
    published = _by_digest(history)
    for delivery in select(history, Delivered):
        message = published.get(delivery.digest)
        if message is None:
            yield Violation(delivery.at_s, f"{delivery.consumer} got a message that nobody sent")
        elif message.queue != delivery.queue:
            yield Violation(delivery.at_s, f"{_name(message)} came out of {delivery.queue}")


def each_publisher_keeps_its_order(history: History) -> Iterator[Violation]:
    """A consumer gets a channel's messages in order. Redeliveries may come at any time."""
    published = _by_digest(history)
    newest: dict[tuple[str, str, str], int] = {}
    for delivery in select(history, Delivered):
        if delivery.redelivered or (message := published.get(delivery.digest)) is None:
            continue
        path = (message.channel, message.queue, delivery.consumer)
        if message.tag < newest.get(path, 0):
            what = f"{delivery.consumer} got {_name(message)} after number {newest[path]}"
            yield Violation(delivery.at_s, what)
        else:
            newest[path] = message.tag


def duplicates_are_flagged(history: History) -> Iterator[Violation]:
    """At most one delivery of a publish lacks the redelivered flag.

    It need not be the first to be seen: a slow link can hold it until after the redelivery.
    """
    published = _by_digest(history)
    unflagged: set[str] = set()
    for delivery in select(history, Delivered):
        if delivery.redelivered or (message := published.get(delivery.digest)) is None:
            continue
        if delivery.digest in unflagged:
            yield Violation(delivery.at_s, f"{_name(message)} came twice without the flag")
        unflagged.add(delivery.digest)


def deleted_messages_stay_deleted(history: History) -> Iterator[Violation]:
    """What a queue held before it was deleted never comes out of a new queue of that name.

    A publish that was still in doubt is exempt: it may arrive late, in the new queue.
    """
    published = _by_digest(history)
    held: dict[str, set[str]] = {}
    being_deleted: dict[str, set[str]] = {}
    gone: set[str] = set()
    for event in history:
        match event:
            case Delivered(digest) if digest in gone:
                yield Violation(event.at_s, f"{_name(published[digest])} outlived its queue")
            case Confirmed(digest) | Delivered(digest) if digest in published:
                held.setdefault(published[digest].queue, set()).add(digest)
            case Deleting(queue):
                being_deleted.setdefault(queue, set()).update(held.pop(queue, ()))
            case Deleted(queue):
                gone.update(being_deleted.pop(queue, ()))


def the_broker_keeps_to_the_protocol(history: History) -> Iterator[Violation]:
    """No stray confirm, and no error that blames a client which did nothing wrong."""
    for event in history:
        match event:
            case Misbehaved(client, what):
                yield Violation(event.at_s, f"{client}: {what}")
            case Disconnected(client, reason, code) if code not in _FAULT_REPLY_CODES:
                yield Violation(event.at_s, f"{client} was refused: {reason}")


def work_resumes_after_the_faults(history: History) -> Iterator[Violation]:
    """Once the faults stop, new messages are confirmed and all work gets finished."""
    faults_ended = next(select(history, FaultsEnded), None)
    if faults_ended is None:
        yield Violation(history[-1].at_s if history else 0, "the faults never stopped")
        return
    afterwards = history[history.index(faults_ended) :]
    fresh = _by_digest(afterwards)
    if not any(confirm.digest in fresh for confirm in select(afterwards, Confirmed)):
        yield Violation(faults_ended.at_s, "nothing that was sent after the faults was confirmed")
    elif next(select(afterwards, Finished), None) is None:
        yield Violation(history[-1].at_s, "clients were still waiting when time ran out")


QUEUE_CHECKERS: tuple[Checker, ...] = (
    nothing_confirmed_is_lost,
    only_what_was_sent_is_delivered,
    each_publisher_keeps_its_order,
    duplicates_are_flagged,
    the_broker_keeps_to_the_protocol,
    work_resumes_after_the_faults,
)


def _by_digest(history: History) -> dict[str, Published]:
    return {event.digest: event for event in select(history, Published)}


def _name(message: Published) -> str:
    return f"number {message.tag} of {message.channel} to {message.queue}"
