"""Sync marks: how far each node's disk had got, as its peers remember it.

A node whose disk does not reach its mark was restored from a backup or a VM snapshot. It has
forgotten votes and entries that others rely on, so it must not take part with those files.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from msgspec import DecodeError, Struct, msgpack
from structlog.typing import FilteringBoundLogger

from cluster.links import Hello
from storage.directory import DataDirectory
from storage.errors import DamageError

RECORD_NAME = "sync-marks"
# Both lists travel in the links' handshake, which is limited to 4 KiB.
REMEMBERED_BOOTS = 16
REMEMBERED_MARKS = 32


class SyncMark(NamedTuple):
    """Says how far a node had synced its WAL in one boot."""

    node_id: int
    boot_id: int
    ticket: int


class Boot(NamedTuple):
    """One run of the node's process, and the last WAL ticket that it found on disk."""

    id: int
    first_ticket: int


class BootHistory(Struct, frozen=True):
    """Lists the latest boots of one node id, oldest first.

    Tickets alone are not enough, because a restored node reuses them and soon passes its old mark.
    """

    node_id: int = 0
    boots: tuple[Boot, ...] = ()
    forgotten_through: int = -1  # Boots that ended by this ticket are no longer listed.

    def with_boot(self, boot: Boot) -> "BootHistory":
        boots = (*self.boots, boot)
        if len(boots) <= REMEMBERED_BOOTS:
            return BootHistory(self.node_id, boots, self.forgotten_through)
        return BootHistory(self.node_id, boots[1:], boots[1].first_ticket)

    def is_behind(self, mark: SyncMark) -> bool:
        """Whether `mark` tells of writes by this node that its disk does not have."""
        if mark.node_id != self.node_id or mark.boot_id == self.boots[-1].id:
            return False
        last_tickets = {boot.id: following.first_ticket for boot, following in pairwise(self.boots)}
        return mark.ticket > last_tickets.get(mark.boot_id, self.forgotten_through)


class StoredMarks(Struct):
    """Holds this node's boot history and its peers' marks, as stored in the data directory.

    The record is outside the WAL, so that storing it does not advance this node's own mark.
    """

    history: BootHistory = BootHistory()
    marks: dict[int, SyncMark] = {}  # By node id. The most recently updated comes last.

    def remember(self, mark: SyncMark) -> None:
        self.marks.pop(mark.node_id, None)
        self.marks[mark.node_id] = mark
        if len(self.marks) > REMEMBERED_MARKS:
            del self.marks[next(iter(self.marks))]


class DiskReport(Struct):
    """Carries a node's boots and marks in each handshake, so that both ends can compare."""

    history: BootHistory
    marks: list[SyncMark]
    is_starting: bool = False  # It takes no links yet: it is comparing, or a worker is missing.
    has_leader: bool = False  # Of the metadata group.
    linked_ids: list[int] = []  # Of the nodes to which it has a link.

    def mark_ahead_of(self, history: BootHistory) -> SyncMark | None:
        return next(filter(history.is_behind, self.marks), None)


def report_in(hello: Hello) -> DiskReport | None:
    """Decode the peer's disk report. Returns None if its release sends none."""
    try:
        report = msgpack.decode(hello.disk_report, type=DiskReport)
    except DecodeError:
        return None
    return report if report.history.boots else None


def nodes_behind(reports: Mapping[str, DiskReport]) -> list[str]:
    """The nodes whose disk is behind a mark in any of the reports."""

    def is_behind(history: BootHistory, witnesses: Iterable[DiskReport]) -> bool:
        return any(witness.mark_ahead_of(history) for witness in witnesses)

    return sorted(n for n, report in reports.items() if is_behind(report.history, reports.values()))


def load_marks(
    directory: DataDirectory, node_id: int, boot: Boot, log: FilteringBoundLogger
) -> StoredMarks:
    """The stored marks, with `boot` added to the history. Nothing is written."""
    try:
        record = directory.read_record(RECORD_NAME)
        stored = msgpack.decode(record, type=StoredMarks) if record else StoredMarks()
    except DamageError as damage:
        log.warning("the sync marks are damaged, and will be collected anew", cause=str(damage))
        stored = StoredMarks(BootHistory(node_id, forgotten_through=boot.first_ticket))
    if stored.history.node_id != node_id:
        stored.history = BootHistory(node_id)
    stored.history = stored.history.with_boot(boot)
    return stored


def save_marks(directory: DataDirectory, stored: StoredMarks) -> None:
    directory.write_record(RECORD_NAME, msgpack.encode(stored))
