"""What MQTT promises, checked against what its clients saw."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from broker.protocols.mqtt.codes import Reason
from chaos.checkers import Checker, Violation, work_resumes_after_the_faults
from chaos.history import Confirmed, Disconnected, Event, History, Nacked, select

# The codes with which a fault may end a connection. 3 is "server unavailable" before MQTT 5.
_FAULT_CODES = (
    0,
    3,
    Reason.SERVER_UNAVAILABLE,
    Reason.SERVER_BUSY,
    Reason.SESSION_TAKEN_OVER,
    Reason.QUOTA_EXCEEDED,
    Reason.ADMINISTRATIVE_ACTION,
)


class Sent(Event, frozen=True):
    """A publisher has sent a message, or has sent it again under the same packet id."""

    digest: str
    publisher: str
    number: int
    qos: int


class Subscribed(Event, frozen=True):
    """A lasting subscription has been granted. Members of a shared one have the same name."""

    subscriber: str


class Received(Event, frozen=True):
    """A subscriber has passed a message on to its application."""

    digest: str
    subscriber: str
    qos: int
    dup: bool


class SessionLost(Event, frozen=True):
    """A client that had a lasting session was told that it has none."""

    client: str


class RetainedRead(Event, frozen=True):
    """A new subscription has got a topic's retained message, whose number is 0 if there is none."""

    topic: str
    number: int
    least: int  # The number that had been acknowledged before it subscribed.


class WillOwed(Event, frozen=True):
    """A client with a will has been connected, and has gone without a DISCONNECT."""

    digest: str


def _received_by(history: History) -> dict[str, list[Received]]:
    found: dict[str, list[Received]] = {each.subscriber: [] for each in select(history, Subscribed)}
    for each in select(history, Received):
        found[each.subscriber].append(each)
    return found


def every_subscriber_gets_what_was_acknowledged(history: History) -> Iterator[Violation]:
    owed = [event for event in history if isinstance(event, Confirmed | WillOwed)]
    for subscriber, received in _received_by(history).items():
        digests = {each.digest for each in received}
        for each in owed:
            if each.digest not in digests:
                yield Violation(each.at_s, f"{subscriber} never got {each.digest}")


def qos_2_is_exactly_once(history: History) -> Iterator[Violation]:
    """At a lower QoS such a message may come again, but only marked as a duplicate."""
    stored_once = {each.digest for each in select(history, Sent) if each.qos == 2}
    stored_once.update(each.digest for each in select(history, WillOwed))
    for subscriber, received in _received_by(history).items():
        firsts = Counter[str]()
        for each in received:
            firsts[each.digest] += each.qos == 2 or not each.dup
            if each.digest in stored_once and firsts[each.digest] > 1:
                yield Violation(each.at_s, f"{subscriber} got {each.digest} twice")


def a_refused_message_is_not_delivered(history: History) -> Iterator[Violation]:
    sends = Counter(each.digest for each in select(history, Sent) if each.qos == 2)
    refused = {each.digest for each in select(history, Nacked) if sends[each.digest]}
    for each in select(history, Received):
        if each.digest in refused:
            yield Violation(each.at_s, f"{each.subscriber} got {each.digest}, which was refused")


def each_publisher_keeps_its_order(history: History) -> Iterator[Violation]:
    """A message that was sent again is left out, since it may have been refused the first time."""
    sends = defaultdict[str, list[Sent]](list)
    for each in select(history, Sent):
        sends[each.digest].append(each)
    for subscriber, received in _received_by(history).items():
        latest: dict[str, int] = {}
        for digest in dict.fromkeys(each.digest for each in received):
            if len(sends[digest]) == 1 and not subscriber.startswith("$share/"):
                [sent] = sends[digest]
                if sent.number < latest.get(sent.publisher, 0):
                    yield Violation(sent.at_s, f"{subscriber} got {digest} after a later message")
                latest[sent.publisher] = sent.number


def sessions_last(history: History) -> Iterator[Violation]:
    for each in select(history, SessionLost):
        yield Violation(each.at_s, f"{each.client} lost its session")


def a_new_subscription_gets_the_latest_retained_message(history: History) -> Iterator[Violation]:
    for each in select(history, RetainedRead):
        if each.number < each.least:
            what = f"{each.topic} retained {each.number} after {each.least} was acknowledged"
            yield Violation(each.at_s, what)


def no_client_is_blamed(history: History) -> Iterator[Violation]:
    for each in select(history, Disconnected):
        if each.client.startswith("mqtt") and each.reply_code not in _FAULT_CODES:
            yield Violation(each.at_s, f"{each.client} got 0x{each.reply_code:02X}: {each.reason}")


MQTT_CHECKERS: tuple[Checker, ...] = (
    every_subscriber_gets_what_was_acknowledged,
    qos_2_is_exactly_once,
    a_refused_message_is_not_delivered,
    each_publisher_keeps_its_order,
    sessions_last,
    a_new_subscription_gets_the_latest_retained_message,
    no_client_is_blamed,
    work_resumes_after_the_faults,
)
