"""The Raft algorithm for one replica, without I/O. Pre-vote and check-quorum are always on.

MultiRaft passes in messages, ticks and link events, and then calls `advance`, which sends whatever
has become safe to send. Votes and acknowledgements wait until the log has synced them.
"""

from collections.abc import Container
from random import Random

from msgspec import msgpack

from raft import inference
from raft.config import Configuration
from raft.election import Campaign, ElectionTimer
from raft.leadership import Leadership, PeerLinks
from raft.log import Log, last_possible_match
from raft.messages import (
    AppendEntries,
    AppendEntriesRejection,
    AppendEntriesResponse,
    CoreMessage,
    LeaderSynced,
    RequestVote,
    RequestVoteResponse,
    TimeoutNow,
)
from storage.entry import Entry

NOBODY = 0


class SafetyError(Exception):
    """A peer asked for something that Raft rules out. The replica must stop."""


class ConflictError(SafetyError):
    """The leader's log contradicts an entry that this replica knows to be committed."""


class RaftCore:
    """Holds one replica's Raft state, and runs its elections and its role as a follower.

    While the replica is the leader, `leadership` does the replication.
    """

    def __init__(
        self, node: str, log: Log, snapshot_config: Configuration, peers: PeerLinks, random: Random
    ) -> None:
        self.node, self.log = node, log
        self.commit_index = log.snapshot_index
        self.leader: str | None = None
        self.leadership: Leadership | None = None
        self.may_campaign = True  # False on a node that is starting or stopping.
        self.is_suspended = False  # Its disk does not answer, so it must not lead.
        self._peers = peers
        self._timer = ElectionTimer(random)
        self._campaign: Campaign | None = None
        self._vote_owed_to: str | None = None
        self._leader_synced: LeaderSynced | None = None  # The leader's last report in this term.
        self._reset_follower_state()
        self.rebase(snapshot_config)
        self._reset_election_timer()

    def restore_commit_index(self, index: int) -> None:
        """Restore the commit index that this node saved before it restarted."""
        self.commit_index = max(self.commit_index, min(index, self.log.last_index))

    # Membership

    def rebase(self, snapshot_config: Configuration) -> None:
        """Adopt the configuration and the commit index of the log's new snapshot."""
        self._snapshot_config = snapshot_config
        self.commit_index = max(self.commit_index, self.log.snapshot_index)
        self._derive_config()

    def _derive_config(self) -> None:
        self.config = self.config_at(self.log.last_index)

    def config_at(self, index: int) -> Configuration:
        """The configuration at `index`. Each takes effect when appended, not when committed."""
        for marked in reversed(self.log.marked_indexes):
            if marked <= index:
                return msgpack.decode(self.log.entry(marked).data, type=Configuration)
        return self._snapshot_config

    @property
    def is_voter(self) -> bool:
        return self.config.counts(self.node, self.log.incarnation)

    @property
    def may_reconfigure(self) -> bool:
        """Whether this replica leads and has no uncommitted configuration.

        Each term opens with a configuration entry, so a new leader must commit in its term first.
        """
        if self.leadership is None or self.leadership.successor is not None:
            return False
        return inference.has_committed_config(self.log, self.commit_index)

    def reconfigure(self, config: Configuration) -> None:
        if self.leadership is None or not self.may_reconfigure:
            raise ValueError("only a leader with no change in flight may change the members")
        if not config.overlaps(self.config):
            raise ValueError("a change may add or remove only one voter")
        if not config.counts(self.node, self.log.incarnation):
            raise ValueError("a leader must hand over before it gives up its vote")
        self.leadership.reconfigure(config)
        self._append_config(config)

    def _append_config(self, config: Configuration) -> None:
        log = self.log
        log.append([Entry(log.last_index + 1, log.term, 0, msgpack.encode(config), marked=True)])
        self.config = config

    # Called by MultiRaft and Replica

    def propose(self, data: bytes, time_ms: int) -> None:
        """Append as leader. Only applying the entry tells whether it took effect."""
        log = self.log
        log.append([Entry(log.last_index + 1, log.term, time_ms, data)])

    def receive(self, sender: str, message: CoreMessage) -> None:
        match message:
            case AppendEntries():
                self._on_append(sender, message)
            case AppendEntriesResponse():
                if self._is_current(message.term) and self.leadership:
                    self.leadership.on_append_response(sender, message)
            case RequestVote():
                self._on_vote_request(sender, message)
            case RequestVoteResponse():
                self._on_vote(sender, message)
            case _ if not self._is_current(message.term):
                pass
            case LeaderSynced():
                self._leader_synced = message
            case AppendEntriesRejection() if self.leadership:
                self.leadership.on_append_rejection(sender, message)
            case TimeoutNow() if self._could_win():
                self._start_election(is_transfer=True)

    def on_link_up(self, node: str) -> None:
        if self.leadership:
            self.leadership.probe(node, self.log.last_index + 1)
        elif self.leader is None and self._campaign is None:
            self._reset_election_timer()

    def on_link_down(self, node: str) -> None:
        if self.leader == node or (self.leadership and not self.leadership.has_quorum()):
            self._lose_leader()

    def on_resigned(self, node: str, term: int) -> None:
        if self.leader == node and term >= self.log.term:
            self._lose_leader()

    def suspend(self, is_suspended: bool) -> None:
        self.is_suspended = is_suspended
        if is_suspended:
            self._campaign = None
            if self.leadership:
                self._lose_leader()

    @property
    def needs_ticks(self) -> bool:
        if self.leadership:
            return not self.leadership.is_idle(self.commit_index)
        return self.leader is None and self._could_win()

    def tick(self) -> None:
        if self.leadership:
            self.leadership.tick(self.commit_index)
            if not self.leadership.has_quorum():  # This is check-quorum.
                self._lose_leader()
        elif self.leader is None and self.log.vote_is_synced and self._timer.tick():
            # The timer waits for the vote's sync, or on a slow disk every election would time out.
            self.campaign()

    def advance(self) -> None:
        """Act on what the log has synced: send votes and acknowledgements, lead, and commit."""
        log = self.log
        if self._vote_owed_to is not None and log.vote_is_synced:
            self._peers.post(
                self._vote_owed_to, RequestVoteResponse(*self._header(), pre=False, granted=True)
            )
            self._vote_owed_to = None
        if self._campaign:
            self._count_votes(self._campaign)
        if self.leadership:
            if self.commit_index < log.last_index:
                self.commit_index = max(self.commit_index, self.leadership.committable_index())
        elif self.leader is not None:
            self._acknowledge(self.leader)
            if self._leader_synced:
                self._infer_commit(self.leader, self._leader_synced)

    def replicate(self, awaiting_commit: Container[str], deferred: str = "") -> None:
        if self.leadership:
            self.leadership.replicate(self.commit_index, awaiting_commit, deferred)

    # Terms

    def _header(self) -> tuple[int, int, int]:
        return self.log.group, self.log.incarnation, self.log.term

    def _is_current(self, term: int) -> bool:
        """Whether `term` is ours, after moving up to it if it is newer."""
        if term > self.log.term:
            self._enter_term(term, NOBODY)
            self._timer.wait_for_votes()
        return term == self.log.term

    def _enter_term(self, term: int, voted_for: int) -> None:
        self.log.save_vote(term, voted_for)
        self.leader = self.leadership = self._campaign = self._vote_owed_to = None
        self._reset_follower_state()

    def _reset_follower_state(self) -> None:
        self._received_index = self._acknowledged_index = self._read_round = 0
        self._is_ack_due = False
        self._leader_synced = None

    def _lose_leader(self) -> None:
        self.leader = self.leadership = None
        self._reset_election_timer()

    # Elections

    def _reachable_voters(self) -> list[str]:
        return [n for n in self.config.voters if n == self.node or self._peers.is_reachable(n)]

    def _could_win(self) -> bool:
        is_eligible = self.is_voter and self.may_campaign and not self.is_suspended
        return is_eligible and len(self._reachable_voters()) >= self.config.quorum

    def _reset_election_timer(self) -> None:
        self._timer.stagger(self._reachable_voters().index(self.node) if self.is_voter else 0)

    def campaign(self) -> None:
        """Start a pre-vote, so that a replica which cannot win never raises the term."""
        if self._could_win():
            self._timer.back_off()
            self._request_votes(Campaign(self.log.term + 1, pre=True), is_transfer=False)

    def open_first_term(self) -> None:
        """Start a new group's first election. It skips the pre-vote, as no leader exists."""
        if self._could_win():
            self._start_election(is_transfer=False)

    def _start_election(self, is_transfer: bool) -> None:
        self._enter_term(self.log.term + 1, self.log.incarnation)
        self._timer.wait_for_votes()
        self._request_votes(Campaign(self.log.term, pre=False), is_transfer)

    def _request_votes(self, campaign: Campaign, is_transfer: bool) -> None:
        log = self.log
        self._campaign = campaign
        campaign.votes[self.node] = log.incarnation
        header = log.group, log.incarnation, campaign.term
        request = RequestVote(*header, log.last_index, log.last_term, campaign.pre, is_transfer)
        for node in self.config.voters:
            if node != self.node:
                self._peers.post(node, request)

    def _on_vote_request(self, sender: str, request: RequestVote) -> None:
        """Answer even as a non-voter, since we may have been promoted without knowing it."""
        log = self.log
        keeps_leader = self.leader is not None and not request.is_transfer
        is_up_to_date = (request.last_term, request.last_index) >= (log.last_term, log.last_index)
        if request.pre:
            if not keeps_leader and is_up_to_date and request.term > log.term:
                grant = RequestVoteResponse(
                    log.group, log.incarnation, request.term, pre=True, granted=True
                )
                self._peers.post(sender, grant)
                return
        elif (
            not keeps_leader
            and self._is_current(request.term)
            and is_up_to_date
            and self._may_vote_for(request)
        ):
            log.save_vote(log.term, request.incarnation)
            self._vote_owed_to, self._campaign = sender, None
            self._timer.wait_for_votes()
            return
        self._peers.post(sender, RequestVoteResponse(*self._header(), request.pre, granted=False))

    def _may_vote_for(self, request: RequestVote) -> bool:
        return self.log.voted_for in (NOBODY, request.incarnation)

    def _on_vote(self, sender: str, vote: RequestVoteResponse) -> None:
        campaign = self._campaign
        if not vote.granted:
            self._is_current(vote.term)
        elif campaign and (campaign.term, campaign.pre) == (vote.term, vote.pre):
            campaign.votes[sender] = vote.incarnation

    def _count_votes(self, campaign: Campaign) -> None:
        if not campaign.is_won(self.config):
            return
        if campaign.pre:
            self._start_election(is_transfer=False)
        elif self.log.vote_is_synced:
            self._campaign, self.leader = None, self.node
            self.leadership = Leadership(self.node, self.log, self.config, self._peers)
            self._append_config(self.config)  # Committing it also commits the earlier terms.
            if not self.leadership.has_quorum():
                self._lose_leader()

    # Following

    def follow(self, leader: str, term: int) -> bool:
        """Accept `leader` unless its term is over."""
        if not self._is_current(term):
            return False
        if self.leadership:
            raise SafetyError(f"{leader} and {self.node} both lead term {term}")
        self.leader, self._campaign = leader, None
        return True

    def holds(self, index: int, term: int) -> bool:
        """Whether our log agrees with the leader's up to this entry.

        Raises ConflictError if a committed entry differs, which means that voters have lost data.
        """
        log = self.log
        if index < log.base_index:  # Terms never fall, so a term above the base's cannot match.
            agrees = term <= log.term_at(log.base_index)
        else:
            agrees = index <= log.last_index and log.term_at(index) == term
        if not agrees and index <= self.commit_index:
            raise ConflictError(
                f"the leader's entry {index} differs from the one that was committed here, so "
                "other replicas have lost data"
            )
        return agrees

    def _on_append(self, sender: str, append: AppendEntries) -> None:
        previous, log = append.previous_index, self.log
        if not self.follow(sender, append.term) or not self.holds(previous, append.previous_term):
            hint = last_possible_match(log, previous, append.previous_term)
            hint = max(hint, self.commit_index)
            self._peers.post(
                sender, AppendEntriesRejection(*self._header(), previous, hint, log.term_at(hint))
            )
            return
        self._store_entries(append.entries)
        last_index = previous + len(append.entries)
        self._received_index = max(self._received_index, self.commit_index, last_index)
        self.commit_index = max(self.commit_index, min(append.commit_index, self._received_index))
        self._read_round = append.read_round
        self._is_ack_due |= append.probe

    def _store_entries(self, entries: list[Entry]) -> None:
        log = self.log
        for position, entry in enumerate(entries):
            if not self.holds(entry.index, entry.term):
                conflict = entry.index <= log.last_index
                if conflict:
                    log.truncate(entry.index)
                log.append(entries[position:])
                if conflict or any(entry.marked for entry in entries):
                    self._derive_config()
                return

    def _infer_commit(self, leader: str, report: LeaderSynced) -> None:
        log = self.log
        index = inference.synced_by_both(log, report)
        if (
            index > self.commit_index
            and inference.is_of_current_term(log, index)
            and inference.has_committed_config(log, self.commit_index)
            and inference.are_two_of_three_voters(
                self.config, (self.node, log.incarnation), (leader, report.incarnation)
            )
        ):
            self.commit_index = index
        if self.commit_index >= report.synced_index:
            self._leader_synced = None

    def _acknowledge(self, leader: str) -> None:
        synced_index = min(self._received_index, self.log.synced_index)
        if self._is_ack_due or synced_index > self._acknowledged_index:
            answer = AppendEntriesResponse(
                *self._header(), self._received_index, synced_index, self._read_round
            )
            self._peers.post(leader, answer)
            self._acknowledged_index, self._is_ack_due = synced_index, False
