"""Who has which of a queue's messages, and whose turn it is to get more."""

from collections.abc import Iterable

from msgspec import Struct

from broker.queues.fifo.runs import MessageRun, entry_of

Key = tuple[str, int]  # A node, and the number that it gave the holder.


class Holder(Struct, array_like=True):
    """A consumer, a cancelled one that still owes acks, a channel's gets, or dead-lettering."""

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

    def let_go(self, first: int, count: int) -> MessageRun | None:
        """None unless it holds all of these."""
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
    holders: list[Holder] = []
    in_line: list[Key] = []
    watching: list[Key] = []
    active: Key | None = None


class Holders:
    def __init__(self, state: HoldersState) -> None:
        self.by_key = {holder.key: holder for holder in state.holders}
        self.subscribers = {k: holder for k, holder in self.by_key.items() if holder.is_subscribed}
        self.watching = {key: self.by_key[key] for key in state.watching}  # For `Available`.
        self.active = state.active  # The single active consumer.
        self._lines: dict[int, dict[Key, Holder]] = {}  # Those with credit, by priority.
        for key in state.in_line:
            self.line_up(self.by_key[key])

    def state(self) -> HoldersState:
        in_line = [key for priority in sorted(self._lines) for key in self._lines[priority]]
        return HoldersState([*self.by_key.values()], in_line, [*self.watching], self.active)

    def ensure(self, node: str, number: int) -> Holder:
        return self.by_key.setdefault((node, number), Holder(node, number))

    def subscribe(self, holder: Holder) -> None:
        self.by_key[holder.key] = self.subscribers[holder.key] = holder

    def unsubscribe(self, holder: Holder) -> None:
        holder.is_subscribed = False
        self.subscribers.pop(holder.key, None)
        self.watching.pop(holder.key, None)
        self.leave_line(holder)

    def drop_if_spent(self, holder: Holder) -> None:
        if not holder.is_subscribed and not holder.count:
            del self.by_key[holder.key]

    def line_up(self, holder: Holder) -> None:
        if holder.has_credit:
            self._lines.setdefault(holder.priority, {}).setdefault(holder.key, holder)

    def leave_line(self, holder: Holder) -> None:
        line = self._lines.get(holder.priority)
        if line and line.pop(holder.key, None) and not line:
            del self._lines[holder.priority]

    def first_line(self) -> list[Holder]:
        """Those that share the next messages: the highest priority that has credit."""
        return [*self._lines[max(self._lines)].values()] if self._lines else []

    def sole_consumer(self) -> Holder | None:
        """The single active consumer, or None while it settles up to make way for a better one."""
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
