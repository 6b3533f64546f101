"""Single active consumer: which member of a named group may read a stream."""

from bisect import bisect_left
from functools import cached_property
from itertools import filterfalse

from msgspec import Struct, field

from broker.queues.stream.operations import ActiveConsumerChanged
from raft.machine import ApplyContext

Member = tuple[str, int]  # A node, and its number for the consumer.


class ConsumerGroup(Struct, dict=True):
    """Chooses the active consumer of a named group.

    A member is activated only after the previous one has stopped, left or lost its node.
    """

    partition: int  # The partitions of a super stream choose different members by this.
    members: list[Member] = []
    active: Member | None = None
    is_stopping: bool = field(default=False, name="is_yielding")

    @cached_property
    def _ranks(self) -> dict[Member, int]:
        """Numbers that rise along `members`, to find one quickly. They are not stored."""
        return {member: rank for rank, member in enumerate(self.members)}

    def join(self, context: ApplyContext, member: Member) -> None:
        self._ranks[member] = self._ranks[self.members[-1]] + 1 if self.members else 0
        self.members.append(member)
        self._choose(context)

    def leave(self, context: ApplyContext, leaving: list[Member]) -> None:
        members, ranks = self.members, self._ranks
        if len(leaving) == 1 and leaving[0] in ranks and len(ranks) == len(members):  # No repeats.
            del members[bisect_left(members, ranks[leaving[0]], key=ranks.__getitem__)]
            del ranks[leaving[0]]
        elif leaving:
            self.members = list(filterfalse(set(leaving).__contains__, members))
            del self._ranks
        if self.active in leaving:
            self.active = None
        self._choose(context)

    def on_stopped(self, context: ApplyContext, member: Member) -> None:
        if member == self.active and self.is_stopping:
            self.active = None
            self._choose(context)

    def _choose(self, context: ApplyContext) -> None:
        if not self.members:
            return
        chosen = self.members[self.partition % len(self.members)]
        if self.active is None:
            self.active, self.is_stopping = chosen, False
            context.tell(chosen[0], ActiveConsumerChanged(chosen[1], is_active=True))
        elif self.active != chosen and not self.is_stopping:
            self.is_stopping = True
            context.tell(self.active[0], ActiveConsumerChanged(self.active[1], is_active=False))
