"""Single active consumer: which member of a named group may read a stream."""

from msgspec import Struct, field

from broker.queues.stream.operations import ActiveConsumerChanged
from raft.machine import ApplyContext

Member = tuple[str, int]  # A node, and its number for the consumer.


class ConsumerGroup(Struct):
    """Chooses the active consumer of a named group.

    A member is activated only after the previous one has stopped, left or lost its node.
    """

    partition: int  # The partitions of a super stream choose different members by this.
    members: list[Member] = []
    active: Member | None = None
    is_stopping: bool = field(default=False, name="is_yielding")

    def join(self, context: ApplyContext, member: Member) -> None:
        self.members.append(member)
        self._choose(context)

    def leave(self, context: ApplyContext, leaving: list[Member]) -> None:
        self.members = [member for member in self.members if member not in leaving]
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
