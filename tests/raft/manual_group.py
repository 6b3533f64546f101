"""Bare Raft cores for tests. Every message, sync and tick happens when a test says so."""

from collections import deque
from itertools import combinations, count
from random import Random

from raft.config import Configuration
from raft.core import RaftCore
from raft.messages import LeaderResignation
from raft.progress import PeerWindow


class MemoryLog:
    """Keeps writes apart from what is durable, until `sync`."""

    group = 7
    base_index = snapshot_index = 0

    def __init__(self, incarnation):
        self.incarnation = incarnation
        self.term = self.voted_for = self.synced_index = 0
        self.items = []
        self.durable = 0, 0, []

    vote_is_synced = property(lambda self: self.durable[:2] == (self.term, self.voted_for))
    last_index = property(lambda self: len(self.items))
    last_term = property(lambda self: self.term_at(self.last_index))
    marked_indexes = property(lambda self: [entry.index for entry in self.items if entry.marked])

    def save_vote(self, term, voted_for):
        self.term, self.voted_for = term, voted_for

    def term_at(self, index):
        return self.items[index - 1].term if index else 0

    def entry(self, index):
        return self.items[index - 1]

    def entries(self, first, max_bytes):
        return self.items[first - 1 : first]  # One at a time, so that tests can stop between them.

    def append(self, entries):
        assert entries[0].index == self.last_index + 1
        self.items += entries

    def truncate(self, first_dropped_index):
        del self.items[first_dropped_index - 1 :]
        self.synced_index = min(self.synced_index, self.last_index)

    def sync(self):
        self.durable = self.term, self.voted_for, list(self.items)
        self.synced_index = self.last_index

    def lose_unsynced(self):
        self.term, self.voted_for, self.items = *self.durable[:2], list(self.durable[2])
        self.synced_index = self.last_index


class ManualReplica:
    """One Raft core with an in-memory log, which also acts as the core's links."""

    def __init__(self, group, name, founders):
        self.group, self.name = group, name
        self.syncs = True
        self.founders = founders
        self.log = MemoryLog(founders.voters.get(name) or next(group.incarnations))
        self.boot()

    def boot(self):
        self.core = RaftCore(self.name, self.log, self.founders, self, self.group.random)
        self.leadership = None

    def is_reachable(self, node):
        return (self.name, node) in self.group.links

    def is_congested(self, node):
        return False

    def has_room_for_bulk(self, node):
        return True

    def window_of(self, node):
        return PeerWindow()

    def charge_copy(self, size_bytes):
        return 0

    def post(self, node, message, size_bytes=0):
        if self.is_reachable(node):
            self.group.links[self.name, node].append(message)

    def advance(self):
        self.core.advance()
        if self.leadership and self.core.leadership is not self.leadership[0]:
            for node in self.group.replicas:
                self.post(node, LeaderResignation(self.log.group, self.leadership[1]))
        self.leadership = self.core.leadership and (self.core.leadership, self.log.term)
        self.core.replicate(self.group.replicas)
        self.group.check(self)

    @property
    def leads(self):
        return self.core.leadership is not None

    @property
    def committed(self):
        return [e.data for e in self.log.items[: self.core.commit_index] if not e.marked]

    def propose(self, *values):
        assert self.leads
        for value in values:
            self.core.propose(value, 0)
        self.advance()


class ManualGroup:
    """Connects the replicas of one group, and delivers their messages on request.

    Checks after every step that a term has one leader, and an index one committed entry.
    """

    def __init__(self, voters, non_voters="", seed=0):
        self.random, self.incarnations = Random(seed), count(100)
        self.links, self.leaders, self.committed = {}, {}, {}
        config = Configuration({name: i for i, name in enumerate(voters, 1)}, tuple(non_voters))
        self.replicas = {name: ManualReplica(self, name, config) for name in voters + non_voters}
        self.heal()

    def __iter__(self):
        return iter(self.replicas.values())

    def check(self, replica):
        if replica.leads:
            assert self.leaders.setdefault(replica.log.term, replica.name) == replica.name
        for entry in replica.log.items[: replica.core.commit_index]:
            assert self.committed.setdefault(entry.index, entry) == entry

    def leader(self):
        return max((r for r in self if r.leads), key=lambda r: r.log.term, default=None)

    def connect(self, one, other):
        if not one.is_reachable(other.name):
            self.links[one.name, other.name], self.links[other.name, one.name] = deque(), deque()
            one.core.on_link_up(other.name)
            other.core.on_link_up(one.name)

    def cut(self, one, other, unnoticed_by=None):
        if one.is_reachable(other.name):
            del self.links[one.name, other.name], self.links[other.name, one.name]
            for this, that in ((one, other), (other, one)):
                if this is not unnoticed_by:
                    this.core.on_link_down(that.name)
                    this.advance()

    def isolate(self, replica, unnoticed=False):
        for other in self:
            self.cut(replica, other, replica if unnoticed else None)

    def heal(self):
        for one, other in combinations(self, 2):
            self.connect(one, other)

    def restart(self, replica, wipe=False):
        """It comes back without what it had not synced, and without links."""
        self.isolate(replica, unnoticed=True)
        replica.log.lose_unsynced()
        if wipe:
            replica.log, replica.founders = MemoryLog(next(self.incarnations)), Configuration()
        replica.boot()

    def deliver(self, sender, receiver):
        message, replica = self.links[sender, receiver].popleft(), self.replicas[receiver]
        if isinstance(message, LeaderResignation):
            replica.core.on_resigned(sender, message.term)
        else:
            replica.core.receive(sender, message)
        replica.advance()

    def settle(self, until=lambda: False):
        """Sync and deliver until nothing moves. No time passes."""
        while not until():
            for replica in self:
                if replica.syncs:
                    replica.log.sync()
                replica.advance()
            busy = [pair for pair, messages in self.links.items() if messages]
            unsynced = [r for r in self if r.syncs and r.log.durable != _state(r.log)]
            if not busy and not unsynced:
                return
            for pair in busy:
                if not until():
                    self.deliver(*pair)

    def run(self, ticks=200):
        for _ in range(ticks):
            self.settle()
            for replica in self:
                if replica.core.needs_ticks:
                    replica.core.tick()
        self.settle()

    def elect(self, replica):
        replica.core.campaign()
        self.settle()
        assert replica.leads


def _state(log):
    return log.term, log.voted_for, log.items
