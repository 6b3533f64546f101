"""What hosts say to each other. Links deliver these in order, and lose none while they are up."""

from msgspec import Struct

from storage.entry import Entry


class GroupMessage(Struct, array_like=True, gc=False):
    group: int


class ReplicaMessage(GroupMessage):
    """From one replica to another."""

    incarnation: int  # The sender's.
    term: int


class ClientMessage(GroupMessage):
    """From a leader to a node that uses the group, whether or not it has a replica."""


class RequestVote(ReplicaMessage, tag=1):
    last_index: int
    last_term: int
    pre: bool  # Only asks whether an election in `term` could be won.
    invited: bool  # The leader itself asked for this election.


class RequestVoteResponse(ReplicaMessage, tag=2):
    pre: bool
    granted: bool


class AppendEntries(ReplicaMessage, tag=3):
    previous_index: int
    previous_term: int
    entries: list[Entry]
    commit_index: int
    read_round: int
    probe: bool  # Answer at once, not only after the next sync.


class AppendEntriesResponse(ReplicaMessage, tag=4):
    received_index: int  # The sender's log equals the leader's up to here,
    synced_index: int  # and is on its disk up to here.
    read_round: int


class AppendEntriesRejection(ReplicaMessage, tag=5):
    previous_index: int  # Of the refused append.
    hint_index: int  # The logs cannot agree above this entry.
    hint_term: int


class TimeoutNow(ReplicaMessage, tag=6):
    """The leader asks a voter that has its whole log to stand for election now."""


class NoReplica(GroupMessage, tag=7):
    """The sender has no working replica of the group."""


class LeaderAnnouncement(ClientMessage, tag=8):
    """To every node. It holds until `LeaderResignation`, or until the link goes down."""

    term: int


class LeaderResignation(ClientMessage, tag=9):
    term: int


class ForwardedRequest(GroupMessage, tag=10):
    """A client's request, for the leader of exactly this term."""

    term: int
    request: bytes


class PushedNotice(ClientMessage, tag=11):
    """A notice for a client whose node cannot take it from a replica of its own."""

    boot_id: int
    number: int
    notice: bytes


class RequestsApplied(ClientMessage, tag=12):
    """The client's requests up to `sequence` are applied, and their notices have been pushed."""

    boot_id: int
    sequence: int


class ReadIndexRequest(GroupMessage, tag=13):
    token: int


class ReadIndexResponse(ClientMessage, tag=14):
    token: int
    index: int


CoreMessage = (
    RequestVote
    | RequestVoteResponse
    | AppendEntries
    | AppendEntriesResponse
    | AppendEntriesRejection
    | TimeoutNow
)
Message = (
    CoreMessage
    | NoReplica
    | LeaderAnnouncement
    | LeaderResignation
    | ForwardedRequest
    | PushedNotice
    | RequestsApplied
    | ReadIndexRequest
    | ReadIndexResponse
)
