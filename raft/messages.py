"""Raft's messages between nodes. A link delivers them in order, and loses none while it is up.

InstallSnapshot uses a connection of its own, and is in `snapshot_protocol.py`.
"""

from msgspec import Struct

from storage.entry import Entry


class GroupMessage(Struct, array_like=True, gc=False):
    """The base of all messages, each of which concerns one group."""

    group: int


class ReplicaMessage(GroupMessage):
    """The base of the messages from one replica to another."""

    incarnation: int  # The sender's.
    term: int


class ClientMessage(GroupMessage):
    """The base of the messages from a leader to any node that uses the group."""


class RequestVote(ReplicaMessage, tag=1):
    """Asks a voter for its vote, or for its pre-vote."""

    last_index: int
    last_term: int
    pre: bool  # A pre-vote only asks whether an election in `term` could be won.
    is_transfer: bool  # The leader asked for this election, in a leadership transfer.


class RequestVoteResponse(ReplicaMessage, tag=2):
    """Grants or refuses a vote or a pre-vote."""

    pre: bool
    granted: bool


class AppendEntries(ReplicaMessage, tag=3):
    """Carries the leader's entries and commit index to a follower."""

    previous_index: int
    previous_term: int
    entries: list[Entry]
    commit_index: int
    read_round: int  # The follower echoes this, which confirms the leader for ReadIndex.
    probe: bool  # Answer at once, not only after the next sync.


class AppendEntriesResponse(ReplicaMessage, tag=4):
    """Tells the leader how far a follower has received and synced its log."""

    received_index: int  # The sender's log equals the leader's up to here,
    synced_index: int  # and is on its disk up to here.
    read_round: int


class AppendEntriesRejection(ReplicaMessage, tag=5):
    """Tells the leader that its term is over, or that the follower's log differs."""

    previous_index: int  # Of the refused append.
    hint_index: int  # The logs cannot agree above this entry.
    hint_term: int


class LeaderSynced(ReplicaMessage, tag=18):
    """Tells a follower how far the leader has synced its log, so that it can infer a commit."""

    synced_index: int


class TimeoutNow(ReplicaMessage, tag=6):
    """Asks an up-to-date voter to start an election now, for a leadership transfer."""


class NoReplica(GroupMessage, tag=7):
    """Tells the leader that the sender has no working replica of the group."""


class LeaderAnnouncement(ClientMessage, tag=8):
    """Tells every node that the sender leads, until it resigns or the link goes down."""

    term: int


class LeaderResignation(ClientMessage, tag=9):
    """Tells every node that the sender no longer leads in this term."""

    term: int


class ForwardedRequest(GroupMessage, tag=10):
    """Carries a client's request to the leader of exactly this term."""

    term: int
    request: bytes


class PushedNotice(ClientMessage, tag=11):
    """Carries a notice to a node that has no current replica to read it from."""

    boot_id: int
    number: int
    notice: bytes


class RequestsApplied(ClientMessage, tag=12):
    """Tells a client that its requests up to `sequence` are applied and answered."""

    boot_id: int
    sequence: int


class ReadIndexRequest(GroupMessage, tag=13):
    """Asks the leader for an index at which a read is linearizable."""

    token: int


class ReadIndexResponse(ClientMessage, tag=14):
    """Gives the read index, once a quorum has confirmed that the sender still leads."""

    token: int
    index: int


class PayloadMessage(Struct, array_like=True, gc=False):
    """The base of the messages about a payload that the requests of several groups share."""

    number: int


class PayloadOffer(PayloadMessage, tag=15):
    """Carries a shared payload, which the receiver keeps until its release or the link's end."""

    data: bytes


class PayloadRelease(PayloadMessage, tag=16):
    """Says that no more requests will name a shared payload."""


class ForwardedSplice(GroupMessage, tag=17):
    """Like `ForwardedRequest`, for a request that has a shared payload between two parts."""

    term: int
    head: bytes
    payload_number: int
    tail: bytes


class LeaderWanted(GroupMessage, tag=19):
    """Asks a new group's first voter to start its election now, because a request is waiting."""


CoreMessage = (
    RequestVote
    | RequestVoteResponse
    | AppendEntries
    | AppendEntriesResponse
    | AppendEntriesRejection
    | LeaderSynced
    | TimeoutNow
)
Message = (
    CoreMessage
    | NoReplica
    | LeaderWanted
    | LeaderAnnouncement
    | LeaderResignation
    | ForwardedRequest
    | PushedNotice
    | RequestsApplied
    | ReadIndexRequest
    | ReadIndexResponse
    | PayloadOffer
    | PayloadRelease
    | ForwardedSplice
)
