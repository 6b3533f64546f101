"""Raft's invariants, checked across all replicas each time that any of them acts.

The checker reads only memory, so it never exposes disk damage that a node would have missed.
"""

from dataclasses import dataclass, field

import trio
from xxhash import xxh3_64_intdigest

from broker.node.worker_wiring import WorkerWiring
from broker.queues.fifo.machine import QueueMachine
from raft.config import Configuration
from raft.replica import Replica
from raft.sessions import ReplicatedState
from storage.entry import Entry, Snapshot

DIGEST_EVERY = 4  # In entries. Replicas that diverge stay different, so sampling is enough.
RESTORE_EVERY = 16


class InvariantError(BaseException):
    """Reports a broken Raft invariant. It is a `BaseException`, so no node can catch it."""


@dataclass
class _GroupHistory:
    """Records the leaders, votes, commits and states seen so far in one group.

    Replicas are identified by their incarnation.
    """

    leaders: dict[int, str] = field(default_factory=dict)  # By term.
    votes: dict[tuple[int, int], int] = field(default_factory=dict)  # By replica and term.
    synced: dict[int, int] = field(default_factory=dict)  # The highest index, by replica.
    committed: dict[int, int] = field(default_factory=dict)  # The term, by index.
    commit_index: int = 0
    commit_term: int = 0  # Of the leader that committed it.
    digests: dict[int, tuple[int, str]] = field(default_factory=dict)  # With its node, by index.


class RaftInvariantChecker:
    """Watches every replica, and raises `InvariantError` when one breaks a rule of Raft.

    It also lets the nemesis wait for an election or a proposal.
    """

    def __init__(self) -> None:
        self.ledgers: dict[int, _GroupHistory] = {}
        self.comparisons = 0
        self._checked_index: dict[Replica, int] = {}
        self._last_elected = ""
        self._awaiting_election = trio.lowlevel.ParkingLot()
        self._awaiting_proposal = trio.lowlevel.ParkingLot()

    def watch(self, worker: WorkerWiring) -> None:
        """Start checking the replicas of a worker that has just booted."""
        cluster = worker.cluster
        on_advanced = cluster.on_advanced

        def audit_first(group: Replica) -> None:
            if cluster.raft.replicas.get(group.id) is group:
                self._audit(group)
            on_advanced(group)

        vars(cluster)["on_advanced"] = audit_first

    async def next_elected(self) -> str:
        """Wait for the next election, and return the winner's name."""
        await self._awaiting_election.park()
        return self._last_elected

    async def next_proposal(self) -> None:
        """Wait until some leader has an entry that is not yet committed."""
        await self._awaiting_proposal.park()

    def _audit(self, group: Replica) -> None:
        ledger = self.ledgers.get(group.id) or self.ledgers.setdefault(group.id, _GroupHistory())
        if group not in self._checked_index:
            self._checked_index[group] = 0
            self._sample_states(ledger, group)
        self._check_promises(ledger, group)
        if group.core.leadership and group.log.term not in ledger.leaders:
            self._last_elected = group.core.node
            self._awaiting_election.unpark_all()
        if group.core.leadership:
            self._check_leader(ledger, group)
            if self._awaiting_proposal and group.log.last_index > group.core.commit_index:
                self._awaiting_proposal.unpark_all()
        if group.core.commit_index > self._checked_index[group]:
            self._check_commit(ledger, group)

    def _check_promises(self, ledger: _GroupHistory, group: Replica) -> None:
        log = group.log
        if log.synced_index > ledger.synced.get(log.incarnation, 0):
            ledger.synced[log.incarnation] = log.synced_index
        if log.vote_is_synced:
            key = log.incarnation, log.term
            if ledger.votes.get(key, log.voted_for) != log.voted_for:
                raise _broken(group, f"forgot or changed its vote in term {log.term}")
            if log.voted_for:
                ledger.votes[key] = log.voted_for

    def _check_leader(self, ledger: _GroupHistory, group: Replica) -> None:
        log, node = group.log, group.core.node
        if (leader := ledger.leaders.setdefault(log.term, node)) != node:
            raise _broken(group, f"leads term {log.term}, as {leader} does")
        index = ledger.commit_index
        is_bound = log.term >= ledger.commit_term and index > log.base_index
        if is_bound and (index > log.last_index or log.term_at(index) != ledger.committed[index]):
            raise _broken(group, f"leads term {log.term} without committed entry {index}")

    def _check_commit(self, ledger: _GroupHistory, group: Replica) -> None:
        log, commit_index = group.log, group.core.commit_index
        for index in range(max(self._checked_index[group] + 1, log.base_index), commit_index + 1):
            if ledger.committed.setdefault(index, term := log.term_at(index)) != term:
                raise _broken(group, f"committed another entry {index} than its peers did")
        self._checked_index[group] = commit_index
        if not ledger.commit_index and commit_index == log.snapshot_index:
            # A forced group begins with a snapshot, which none of its leaders has committed.
            ledger.commit_index, ledger.commit_term = commit_index, log.term_at(commit_index)
        elif commit_index > ledger.commit_index:
            ledger.commit_index, ledger.commit_term = commit_index, log.term
            config = group.core.config
            copies = sum(ledger.synced.get(v, 0) >= commit_index for v in config.voters.values())
            if copies < config.quorum:
                raise _broken(
                    group, f"committed {commit_index} before a quorum of voters synced it"
                )
            if log.term_at(commit_index) != log.term:
                raise _broken(group, f"committed {commit_index}, of an older term, by its copies")

    def _sample_states(self, ledger: _GroupHistory, group: Replica) -> None:
        state, apply = group.state, group.state.apply

        def apply_and_compare(entry: Entry) -> None:
            apply(entry)
            if entry.index % DIGEST_EVERY == 0:
                snapshot = state.snapshot(0, Configuration())
                self._compare(ledger, group, snapshot)

        vars(state)["apply"] = apply_and_compare

    def _compare(self, ledger: _GroupHistory, group: Replica, snapshot: Snapshot) -> None:
        index, own = snapshot.index, xxh3_64_intdigest(snapshot.state)
        if index not in ledger.digests:
            ledger.digests[index] = own, group.core.node
            if index % RESTORE_EVERY == 0:
                _check_restore(group, snapshot)
            return
        self.comparisons += 1
        digest, observer = ledger.digests[index]
        if digest != own:
            raise _broken(group, f"has another state at index {index} than {observer} had")


def _check_restore(group: Replica, snapshot: Snapshot) -> None:
    kind = group._machine_type
    copy = ReplicatedState(kind.create(), kind.codec)
    again = copy.snapshot(snapshot.term, copy.restore(snapshot))
    if again.state != snapshot.state or list(again.live) != list(snapshot.live):
        raise _broken(group, f"has a state at index {snapshot.index} that restoring changes")
    live, restored = group.machine, copy.machine
    if isinstance(live, QueueMachine) and isinstance(restored, QueueMachine):
        _check_figures(group, live, restored)


def _check_figures(group: Replica, live: QueueMachine, restored: QueueMachine) -> None:
    """A snapshot leaves out the counts that follow from it, so its bytes cannot show a drift."""
    if drifted := sorted(dict(live.figures().items() - restored.figures().items())):
        raise _broken(group, f"has figures that restoring changes: {', '.join(drifted)}")


def _broken(group: Replica, what: str) -> InvariantError:
    return InvariantError(f"{group.core.node}'s replica of group {group.id} {what}")
