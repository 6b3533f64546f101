"""Draws each round's mix of clients from the seed."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import NamedTuple

from chaos.clusters.base import Node
from chaos.drills.overload import consumers, http_clients, publishers
from chaos.drills.overload.load import Kind, Load

KINDS: Mapping[str, Kind] = {
    kind.name: kind for kind in (*publishers.KINDS, *consumers.KINDS, *http_clients.KINDS)
}


class Part(NamedTuple):
    """One kind of client in a round, with its parameters and its accounts."""

    kind: Kind
    parameters: Mapping[str, object]
    load: Load

    def __str__(self) -> str:
        values = " ".join(f"{name}={value}" for name, value in self.parameters.items())
        return f"{self.kind.name}({self.load.node.name},{self.load.other.name} {values})"


class Round(NamedTuple):
    """The kinds of client that run side by side, and for how long."""

    seconds: int
    parts: Sequence[Part]


def draw_round(seed: int, number: int, kinds: Sequence[str], nodes: Sequence[Node]) -> Round:
    """A round does not depend on those before it, so it can be repeated alone."""
    random, parts = Random(f"{seed}/{number}"), []
    names = sorted(set(kinds))
    for name in random.sample(names, min(len(names), random.randint(2, 4))):
        parameters = {key: random.choice(values) for key, values in KINDS[name].choices.items()}
        node, other = random.sample(nodes, 2)
        parts.append(Part(KINDS[name], parameters, Load(name, node, other)))
    return Round(random.randint(8, 15), parts)
