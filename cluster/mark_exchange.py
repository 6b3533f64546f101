"""Keeps the sync marks current while a node runs."""

from collections.abc import Callable

import trio
from msgspec import msgpack

from cluster import sync_marks
from cluster.links import Hello
from cluster.messenger import PeerMessenger, Signal
from cluster.node_storage import NodeStorage
from cluster.registry import METADATA_GROUP, Registry
from cluster.sync_marks import DiskReport, SyncMark, report_in
from raft.periods import SHORTEST_PERIOD_S, next_period
from storage.errors import ShortageError

EXCHANGE_S = 0.5  # A write is marked on the peers' disks within two of these.

SYNC_MARK = Signal("sync-mark", SyncMark)


class MarkExchange:
    """Sends this node's sync mark to its peers, stores theirs, and compares at each handshake."""

    def __init__(
        self,
        messenger: PeerMessenger,
        storage: NodeStorage,
        registry: Callable[[], Registry],
        on_behind: Callable[[str], None],
    ) -> None:
        self._messenger, self._storage, self._registry = messenger, storage, registry
        self._stored, self._on_behind = storage.marks, on_behind
        self._is_behind = False
        self._has_changed = True
        self._is_boot_stored = False
        self._sent: dict[str, SyncMark] = {}
        messenger.listen(SYNC_MARK, self._on_mark)
        messenger.on_peer_change.append(self._on_peer_change)

    def report(self, takes_links: bool) -> bytes:
        forgotten = self._registry().state.forgotten  # Such a node is refused, not rebuilt.
        report = DiskReport(
            self._stored.history,
            [mark for mark in self._stored.marks.values() if mark.node_id not in forgotten],
            is_starting=not takes_links,
            has_leader=METADATA_GROUP in self._messenger.raft.leader_router.leaders,
            linked_ids=[hello.node_id for hello in self._messenger.peers.values()],
        )
        return msgpack.encode(report)

    def compare(self, hello: Hello) -> None:
        """Stop this node if the peer remembers writes that are missing from this disk.

        The startup check missed this only if that peer was unreachable at the time.
        """
        report = report_in(hello)
        mark = report and report.mark_ahead_of(self._stored.history)
        if mark and not self._is_behind:
            self._is_behind = True
            self._stored.remember(mark)  # The next start may not reach that peer.
            self._has_changed = True
            self._on_behind(
                f"{hello.name} remembers writes by this node that are missing from "
                f"{self._storage.directory.path}, so that is an older copy. Start this node "
                "again to rebuild it from its peers. If most nodes were restored, use "
                "`leveret recover` instead."
            )

    def may_link(self, hello: Hello) -> bool:
        report = report_in(hello)
        return not self._is_behind and not (report and report.is_starting)

    async def run(self) -> None:
        earlier_ticket = 0
        while True:
            ticket = self._storage.store.last_written_ticket
            await self.store()
            # This boot is stored first. If a crash lost it, its mark would look like a restore.
            if self._is_boot_stored:
                self._send_own_mark()
            is_writing, earlier_ticket = ticket != earlier_ticket, ticket
            await (trio.sleep(EXCHANGE_S) if is_writing else next_period(SHORTEST_PERIOD_S))

    async def store(self) -> None:
        if not self._has_changed:
            return
        record, self._has_changed = msgpack.encode(self._stored), False
        try:
            await self._storage.directory.save_record(sync_marks.RECORD_NAME, record)
        except ShortageError:
            self._has_changed = True  # The next round tries again.
        else:
            self._is_boot_stored = True

    def _send_own_mark(self) -> None:
        history = self._stored.history
        boot, ticket = history.boots[-1], self._storage.store.last_written_ticket
        mark = SyncMark(history.node_id, boot.id, max(ticket, boot.first_ticket))
        for node in self._messenger.peers:
            if self._sent.get(node) != mark:
                self._sent[node] = mark
                self._messenger.tell(node, SYNC_MARK, mark)

    def _on_mark(self, sender: str, mark: SyncMark) -> None:
        if self._stored.marks.get(mark.node_id) != mark:
            self._stored.remember(mark)
            self._has_changed = True

    def _on_peer_change(self, node: str) -> None:
        self._sent.pop(node, None)
