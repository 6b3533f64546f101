"""Tracks who holds which of a queue's messages, and which consumers receive the next ones."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter

from msgspec import Struct

from broker.queues.fifo.runs import MessageRun, entry_of
from raft.machine import LEADER

Key = tuple[str, int]  # A node, and the number that it gave the holder.

_first_id = attrgetter("first")


def _position_of_run(runs: list[MessageRun], first: int, count: int) -> int | None:
    """Find the run that has all of these messages."""
    position = bisect_right(runs, first, key=_first_id) - 1
    if position < 0 or first + count > runs[position].first + runs[position].count:
        return None
    return position


class Holder(Struct, array_like=True):
    """Holds the unsettled messages and the credit of one recipient.

    The recipient is a consumer, a cancelled consumer that still owes acks, a `basic.get`, the
    dead-letter forwarder or a move.
    """

    node: str
    number: int
    is_subscribed: bool = False
    priority: int = 0
    exclusive: bool = False
    credit: int = 0
    credit_bytes: int = 0
    count: int = 0
    held: dict[int, list[MessageRun]] = {}  # By entry, and then in order of id.

    @property
    def key(self) -> Key:
        return self.node, self.number

    @property
    def has_credit(self) -> bool:
        return self.is_subscribed and self.credit > 0 and self.credit_bytes > 0

    def hold(self, run: MessageRun) -> None:
        if runs := self.held.get(entry := entry_of(run.first)):
            insort(runs, run, key=_first_id)
        else:
            self.held[entry] = [run]
        self.count += run.count

    def has(self, first: int, count: int) -> bool:
        return _position_of_run(self.held.get(entry_of(first), []), first, count) is not None

    def remove_messages(self, first: int, count: int) -> MessageRun | None:
        """Remove and return these messages, or return None unless one run has them all."""
        runs = self.held.get(entry := entry_of(first), [])
        if (position := _position_of_run(runs, first, count)) is None:
            return None
        run = runs[position]
        if first > run.first:
            runs.insert(position, run.split_off(first - run.first))
            position += 1
        taken = run.split_off(count) if count < run.count else runs.pop(position)
        if not runs:
            del self.held[entry]
        self.count -= count
        return taken

    def runs(self) -> list[MessageRun]:
        return [run for entry in sorted(self.held) for run in self.held[entry]]


class HoldersState(Struct, array_like=True):
    """A queue's holders and their order, as they are written to a snapshot."""

    holders: list[Holder] = []
    round_robin: list[Key] = []
    watching: list[Key] = []
    active: Key | None = None


class RankedConsumers:
    """Keeps consumers by priority, and those of one priority in the order in which they came."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._by_priority: dict[int, OrderedDict[Key, Holder]] = {}
        self.priorities: list[int] = []  # Ascending.
        for holder in holders:
            self.add(holder)

    def add(self, holder: Holder) -> None:
        """Add the consumer as the last of its priority, unless it is already here."""
        if holder.priority not in self._by_priority:
            self._by_priority[holder.priority] = OrderedDict()
            insort(self.priorities, holder.priority)
        self._by_priority[holder.priority][holder.key] = holder

    def remove(self, holder: Holder) -> None:
        consumers = self._by_priority.get(holder.priority)
        if consumers and consumers.pop(holder.key, None) and not consumers:
            del self._by_priority[holder.priority]
            del self.priorities[bisect_left(self.priorities, holder.priority)]

    def move_to_end(self, holder: Holder) -> None:
        consumers, key = self._by_priority.get(holder.priority, ()), (holder.node, holder.number)
        if key not in consumers:
            self.add(holder)
        elif len(consumers) > 1:
            self._by_priority[holder.priority].move_to_end(key)

    def highest(self, count: int) -> list[Holder]:
        """Return the first `count` consumers of the highest priority."""
        if not self.priorities:
            return []
        return [*islice(self._by_priority[self.priorities[-1]].values(), count)]

    def keys(self) -> Iterator[Key]:
        return chain.from_iterable(self._by_priority[each] for each in self.priorities)


class Watchers:
    """Keeps, for each node, the consumers that wait to be sent `Available`, the oldest first."""

    def __init__(self, keys: Iterable[Key]) -> None:
        self.by_node: dict[str, OrderedDict[int, None]] = {}  # None of these is empty.
        for key in keys:
            self.add(key)

    def add(self, key: Key) -> None:
        self.by_node.setdefault(key[0], OrderedDict())[key[1]] = None

    def remove(self, key: Key) -> bool:
        """Returns whether it was watching."""
        node, number = key
        if number not in self.by_node.get(node, ()):
            return False
        del self.by_node[node][number]
        if not self.by_node[node]:
            del self.by_node[node]
        return True

    def keys(self, most_per_node: int | None = None) -> list[Key]:
        return [
            (node, number)
            for node, numbers in self.by_node.items()
            for number in islice(numbers, most_per_node)
        ]


class Holders:
    """Keeps a queue's holders, and the round-robin order of the consumers that have credit."""

    def __init__(self, state: HoldersState) -> None:
        self.by_key = {holder.key: holder for holder in state.holders}
        self.subscribers = {k: holder for k, holder in self.by_key.items() if holder.is_subscribed}
        self.ranking = RankedConsumers(self.subscribers.values())
        self.round_robin = RankedConsumers(self.by_key[key] for key in state.round_robin)
        self.watchers = Watchers(state.watching)
        self.active = state.active  # The single active consumer.
        self.unacked_count = self.unacked_bytes = 0  # Without dead letters.
        self.transient_count = self.transient_bytes = 0  # Of those.
        self._count_by_node = Counter(node for node, _ in self.by_key)
        for runs in (runs for holder in state.holders for runs in holder.held.values()):
            runs.sort(key=_first_id)  # The first release stored them in any order.
            for run in runs:
                self.count_unacked(run, 1)

    def state(self) -> HoldersState:
        return HoldersState(
            [*self.by_key.values()], [*self.round_robin.keys()], self.watchers.keys(), self.active
        )

    def count_unacked(self, run: MessageRun, step: int) -> None:
        if run.death is None:
            self.unacked_count += (count := step * run.count)
            self.unacked_bytes += (body_bytes := step * run.body_bytes)
            if not run.persistent:
                self.transient_count += count
                self.transient_bytes += body_bytes

    def oldest_runs(self) -> Iterator[MessageRun]:
        """Yield each holder's oldest run, unless it is of dead letters."""
        runs = (each.held[min(each.held)][0] for each in self.by_key.values() if each.held)
        return (run for run in runs if run.death is None)

    def ensure(self, node: str, number: int) -> Holder:
        return self.by_key.get((node, number)) or self._add(Holder(node, number))

    def _add(self, holder: Holder) -> Holder:
        self.by_key[holder.key] = holder
        self._count_by_node[holder.node] += 1
        return holder

    def remove(self, holder: Holder) -> None:
        del self.by_key[holder.key]
        self._count_by_node[holder.node] -= 1

    def drop_if_unused(self, holder: Holder) -> None:
        if not holder.is_subscribed and not holder.count:
            self.remove(holder)

    def nodes(self) -> list[str]:
        """The nodes that hold something. The batch of a move belongs to none."""
        return sorted(node for node in +self._count_by_node if node != LEADER)

    def subscribe(self, holder: Holder) -> None:
        self.subscribers[holder.key] = self._add(holder)
        self.ranking.add(holder)

    def unsubscribe(self, holder: Holder) -> None:
        holder.is_subscribed = False
        self.subscribers.pop(holder.key, None)
        self.ranking.remove(holder)
        self.round_robin.remove(holder)
        self.watchers.remove(holder.key)

    def rightful_active_consumer(self) -> Holder | None:
        """Return who should be the single active consumer now. It changes nothing.

        Returns None while a consumer of higher priority waits for the active one to settle.
        """
        if not self.subscribers:
            return None
        current = self.subscribers.get(self.active) if self.active else None
        if current and current.priority >= self.ranking.priorities[-1]:
            return current
        return None if current and current.count else self.ranking.highest(1)[0]

    def choose_active_consumer(self) -> Holder | None:
        """As `rightful_active_consumer`, and record the choice."""
        chosen = self.rightful_active_consumer()
        if chosen or not self.subscribers:
            self.active = chosen.key if chosen else None
        return chosen
