"""Who belongs to a group, and whose votes count."""

from collections.abc import Iterable

from msgspec import Struct


class Configuration(Struct, frozen=True):
    """Lists a group's voters and non-voters, by node name.

    A vote belongs to one incarnation of a replica. A replica that lost its data returns with a new
    incarnation, and does not count as the voter whose votes and entries it has forgotten. The order
    of the voters is the order in which they stand for election.
    """

    voters: dict[str, int] = {}  # By node, the incarnation that may vote.
    non_voters: tuple[str, ...] = ()
    revision: int = 0  # The revision of the registry's record that this follows. Raft ignores it.

    @property
    def members(self) -> tuple[str, ...]:
        return (*self.voters, *self.non_voters)

    @property
    def quorum(self) -> int:
        return len(self.voters) // 2 + 1

    def counts(self, node: str, incarnation: int) -> bool:
        """Whether this incarnation of the node's replica is a voter."""
        return self.voters.get(node) == incarnation

    def reached_by_quorum(self, values: Iterable[int]) -> int:
        """The highest value that a quorum has reached, given one value per counted voter."""
        ranked, quorum = sorted(values), self.quorum
        return ranked[-quorum] if len(ranked) >= quorum else 0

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
        """Whether the two differ by at most one voter, so that their quorums always intersect."""
        return len(self.voters.items() ^ other.voters.items()) <= 1
