"""Runs one case on both brokers in step, and finds the differences between their answers."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from chaos.client import GUEST
from chaos.clusters.base import AMQP_PORT, HTTP_PORT, STREAM_PORT
from cluster.network import Address

ABSENT = "absent"
# After a difference in one of these, the brokers hold different things and the case ends.
OUTCOMES = ("status", "reply")


@dataclass(frozen=True)
class Target:
    """The addresses of a broker that listens on the standard ports and admits `guest`."""

    host: str

    @property
    def amqp_address(self) -> Address:
        return Address(self.host, AMQP_PORT)

    @property
    def stream_address(self) -> Address:
        return Address(self.host, STREAM_PORT)

    @property
    def amqp_url(self) -> str:
        return f"amqp://{GUEST.user}:{GUEST.password}@{self.amqp_address}/%2F"

    @property
    def http_url(self) -> str:
        return f"http://{Address(self.host, HTTP_PORT)}"


class Answer(NamedTuple):
    """What one broker said to one request."""

    request: str  # Its kind, by which the list of differences names it: "PUT queues, no body".
    sent: str  # The request in full, so that a reader can repeat it.
    aspects: Mapping[str, object]  # Such as "status", "reply", "reason" and "field durable".


class Difference(NamedTuple):
    """One aspect in which Leveret's answer is not RabbitMQ's."""

    request: str
    aspect: str
    leveret: str
    rabbitmq: str
    sent: str


Answers = Generator[Answer, None, None]
# A case is called once for each broker. It must send the same requests both times, so it draws
# nothing itself, and it removes what it made in a `finally` block, since it may be ended early.
Case = Callable[[Target], Answers]


class Suite(NamedTuple):
    """The requests of one protocol."""

    heading: str  # Of its table in docs/migrating.md.
    fixed: Callable[[], Iterator[Case]]  # Always run. They show every listed difference.
    drawn: Callable[[Random], Case]  # Called until enough requests have been sent.


def differences(leveret: Answer, rabbitmq: Answer) -> list[Difference]:
    """An aspect that only Leveret's answer has is an addition, which no client depends on."""
    found = [
        Difference(rabbitmq.request, aspect, str(ours), str(theirs), rabbitmq.sent)
        for aspect, theirs in rabbitmq.aspects.items()
        if (ours := leveret.aspects.get(aspect, ABSENT)) != theirs
    ]
    # The rest of a success and of a refusal have nothing in common.
    return [each for each in found if each.aspect in OUTCOMES] or found


def run_case(case: Case, leveret: Target, rabbitmq: Target) -> Iterator[list[Difference]]:
    """Yield the differences of each request."""
    with closing(case(leveret)) as ours, closing(case(rabbitmq)) as theirs:
        for our_answer, their_answer in zip(ours, theirs, strict=True):
            yield (found := differences(our_answer, their_answer))
            if any(each.aspect in OUTCOMES for each in found):
                return
