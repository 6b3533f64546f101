"""Tracks who holds which of a queue's messages, and which consumers receive the next ones."""

from collections.abc import Iterable

from msgspec import Struct

from broker.queues.fifo.runs import MessageRun, entry_of

Key = tuple[str, int]  # A node, and the number that it gave the holder.


class Holder(Struct, array_like=True):
    """Holds the unsettled messages and the credit of one recipient.

    The recipient is a consumer, a cancelled consumer that still owes acks, a `basic.get` or the
    dead-letter forwarder.
    """

    node: str
    number: int
    is_subscribed: bool = False
    priority: int = 0
    exclusive: bool = False
    credit: int = 0
    credit_bytes: int = 0
    count: int = 0
    held: dict[int, list[MessageRun]] = {}  # By entry.

    @property
    def key(self) -> Key:
        return self.node, self.number

    @property
    def has_credit(self) -> bool:
        return self.is_subscribed and self.credit > 0 and self.credit_bytes > 0

    def hold(self, run: MessageRun) -> None:
        self.held.setdefault(entry_of(run.first), []).append(run)
        self.count += run.count

    def remove_messages(self, first: int, count: int) -> MessageRun | None:
        """Remove and return these messages, or return None unless all of them are held."""
        runs = self.held.get(entry_of(first), [])
        for position, run in enumerate(runs):
            if run.first <= first and first + count <= run.first + run.count:
                if first > run.first:
                    runs.append(run.split_off(first - run.first))
                taken = run.split_off(count) if count < run.count else runs.pop(position)
                if not runs:
                    del self.held[entry_of(first)]
                self.count -= count
                return taken
        return None

    def runs(self) -> list[MessageRun]:
        return sorted((run for runs in self.held.values() for run in runs), key=lambda r: r.first)


class HoldersState(Struct, array_like=True):
    """A queue's holders and their order, as they are written to a snapshot."""

    holders: list[Holder] = []
    round_robin: list[Key] = []
    watching: list[Key] = []
    active: Key | None = None


class Holders:
    """Keeps a queue's holders, and the round-robin order of the consumers that have credit."""

    def __init__(self, state: HoldersState) -> None:
        self.by_key = {holder.key: holder for holder in state.holders}
        self.subscribers = {k: holder for k, holder in self.by_key.items() if holder.is_subscribed}
        # These are sent `Available` when a message is ready.
        self.watching = {key: self.by_key[key] for key in state.watching}
        self.active = state.active  # The single active consumer.
        self._round_robins: dict[int, dict[Key, Holder]] = {}  # Those with credit, by priority.
        for key in state.round_robin:
            self.add_to_round_robin(self.by_key[key])

    def state(self) -> HoldersState:
        round_robin = [
            key for priority in sorted(self._round_robins) for key in self._round_robins[priority]
        ]
        return HoldersState([*self.by_key.values()], round_robin, [*self.watching], self.active)

    def ensure(self, node: str, number: int) -> Holder:
        return self.by_key.setdefault((node, number), Holder(node, number))

    def subscribe(self, holder: Holder) -> None:
        self.by_key[holder.key] = self.subscribers[holder.key] = holder

    def unsubscribe(self, holder: Holder) -> None:
        holder.is_subscribed = False
        self.subscribers.pop(holder.key, None)
        self.watching.pop(holder.key, None)
        self.remove_from_round_robin(holder)

    def drop_if_unused(self, holder: Holder) -> None:
        if not holder.is_subscribed and not holder.count:
            del self.by_key[holder.key]

    def add_to_round_robin(self, holder: Holder) -> None:
        if holder.has_credit:
            self._round_robins.setdefault(holder.priority, {}).setdefault(holder.key, holder)

    def remove_from_round_robin(self, holder: Holder) -> None:
        consumers = self._round_robins.get(holder.priority)
        if consumers and consumers.pop(holder.key, None) and not consumers:
            del self._round_robins[holder.priority]

    def highest_priority_consumers(self) -> list[Holder]:
        """Return the consumers that have credit and, among those, the highest priority."""
        return [*self._round_robins[max(self._round_robins)].values()] if self._round_robins else []

    def choose_active_consumer(self) -> Holder | None:
        """Choose and return the single active consumer.

        Returns None while a consumer of higher priority waits for the active one to settle.
        """
        best = max(self.subscribers.values(), key=lambda holder: holder.priority, default=None)
        current = self.subscribers.get(self.active) if self.active else None
        if current and best and current.priority >= best.priority:
            return current
        if current and current.count:
            return None
        self.active = best.key if best else None
        return best

    def nodes(self) -> Iterable[str]:
        return dict.fromkeys(node for node, _ in self.by_key)
