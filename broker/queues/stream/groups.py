"""Single active consumer: which member of a named group may read a stream."""

from msgspec import Struct

from broker.queues.stream.operations import ActiveConsumerChanged
from raft.machine import ApplyContext

Member = tuple[str, int]  # A node, and its number for the consumer.


class ConsumerGroup(Struct):
    """A member is activated only when the last one has yielded, left or been given up on."""

    partition: int  # The partitions of a super stream choose different members by this.
    members: list[Member] = []
    active: Member | None = None
    is_yielding: bool = False

    def join(self, context: ApplyContext, member: Member) -> None:
        self.members.append(member)
        self._choose(context)

    def leave(self, context: ApplyContext, leavers: list[Member]) -> None:
        self.members = [member for member in self.members if member not in leavers]
        if self.active in leavers:
            self.active = None
        self._choose(context)

    def on_yielded(self, context: ApplyContext, member: Member) -> None:
        if member == self.active and self.is_yielding:
            self.active = None
            self._choose(context)

    def _choose(self, context: ApplyContext) -> None:
        if not self.members:
            return
        chosen = self.members[self.partition % len(self.members)]
        if self.active is None:
            self.active, self.is_yielding = chosen, False
            context.tell(chosen[0], ActiveConsumerChanged(chosen[1], is_active=True))
        elif self.active != chosen and not self.is_yielding:
            self.is_yielding = True
            context.tell(self.active[0], ActiveConsumerChanged(self.active[1], is_active=False))
