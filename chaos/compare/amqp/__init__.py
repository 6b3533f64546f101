"""The requests in AMQP 0-9-1."""

from collections.abc import Iterator
from random import Random

from chaos.compare.amqp import arguments, connections, messages, topology
from chaos.compare.cases import Case, Suite


def _fixed() -> Iterator[Case]:
    for module in (arguments, topology, messages, connections):
        yield from module.fixed()


def _drawn(random: Random) -> Case:
    return random.choice((arguments.drawn, topology.drawn, messages.drawn))(random)


SUITE = Suite("AMQP answers", _fixed, _drawn)
