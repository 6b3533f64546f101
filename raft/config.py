"""Who belongs to a group, and whose votes count."""

from collections.abc import Iterable

from msgspec import Struct


class Configuration(Struct, frozen=True):
    """A group's members, by node name.

    A vote belongs to one incarnation of a replica. A replica that lost its data comes back as
    another incarnation, so it cannot stand in for the promises of the one before it. The order
    of the voters is the order in which they stand for election.
    """

    voters: dict[str, int] = {}
    non_voters: tuple[str, ...] = ()
    revision: int = 0  # Of the wishes that it follows. It means nothing to Raft.

    @property
    def members(self) -> tuple[str, ...]:
        return (*self.voters, *self.non_voters)

    @property
    def quorum(self) -> int:
        return len(self.voters) // 2 + 1

    def counts(self, node: str, incarnation: int) -> bool:
        return self.voters.get(node) == incarnation

    def reached_by_quorum(self, values: Iterable[int]) -> int:
        """The highest value that a quorum has reached, given one value per counted voter."""
        ranked = sorted(values, reverse=True)
        return ranked[self.quorum - 1] if len(ranked) >= self.quorum else 0

    def with_voter(self, node: str, incarnation: int) -> "Configuration":
        rest = self.without(node)
        return Configuration({**rest.voters, node: incarnation}, rest.non_voters)

    def with_non_voter(self, node: str) -> "Configuration":
        rest = self.without(node)
        return Configuration(rest.voters, (*rest.non_voters, node))

    def without(self, node: str) -> "Configuration":
        return Configuration(
            {name: incarnation for name, incarnation in self.voters.items() if name != node},
            tuple(name for name in self.non_voters if name != node),
        )

    def overlaps(self, other: "Configuration") -> bool:
        """Whether every quorum of one meets every quorum of the other: one voter's difference."""
        return len(self.voters.items() ^ other.voters.items()) <= 1
