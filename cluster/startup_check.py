"""Compares a starting node's disk with what its peers remember, before it writes or votes."""

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto

import trio
from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from cluster.identity import NodeIdentity
from cluster.links import Credentials, Hello
from cluster.links.connector import LinkConnector
from cluster.network import Address, Listener, Network, Socket
from cluster.sync_marks import DiskReport, StoredMarks, nodes_behind, report_in
from storage.errors import StorageError

START_ALONE_AFTER_S = 5.0
ASK_EVERY_S = 0.25
ASK_TIMEOUT_S = 1.0
REPORT_LIFETIME_S = 10.0  # A peer that stops at once after its own check still counts.
REMINDER_S = 10.0


class StartupVerdict(Enum):
    """What the peers' reports say about this node's data directory."""

    CURRENT = auto()  # Or no peer that knows better can be reached.
    BEHIND = auto()  # It is an older copy, and the cluster can rebuild it.
    DUPLICATE = auto()  # Another process is running with the same node id.


class StartupCheck:
    """Exchanges disk reports with the peers, by handshakes alone, until it reaches a verdict."""

    def __init__(
        self,
        identity: NodeIdentity,
        stored: StoredMarks,
        network: Network,
        credentials: Credentials,
        silence_s: float,
        log: FilteringBoundLogger,
    ) -> None:
        self._identity, self._log = identity, log
        self._own = DiskReport(stored.history, list(stored.marks.values()), is_starting=True)
        self._reports: dict[str, tuple[float, DiskReport | None]] = {}
        self._since: dict[StartupVerdict, float] = {}
        # A peer's report is believed once it has lasted longer than a dead link would.
        self._certain_after_s = 3 * max(silence_s, 1)
        self._remind_at = 0.0
        cluster_id = identity.founding.cluster_id if identity.founding else 0
        ids = identity.node_id, stored.history.boots[-1].id, cluster_id
        hello = Hello(identity.name, *ids, msgpack.encode(self._own))
        self._connector = LinkConnector(network, credentials, lambda: hello, log, silence_s)

    async def run(self, listener: Listener, addresses: list[Address]) -> StartupVerdict:
        """Raises StorageError if a majority of the nodes is behind."""
        self._connector.port = listener.local_address.port
        start_alone_at = trio.current_time() + START_ALONE_AFTER_S
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._answer_forever, listener, nursery)
            while True:
                await self._ask_all(addresses, nursery)
                if verdict := self._decide(may_start_alone=trio.current_time() >= start_alone_at):
                    break
                await trio.sleep(ASK_EVERY_S)
            nursery.cancel_scope.cancel()
        return verdict

    # Deciding

    def _decide(self, may_start_alone: bool) -> StartupVerdict | None:
        """Return the verdict, or None if the peers must be asked again."""
        name, node_count = self._identity.name, 1 + len(self._identity.others)
        reports = self._reports_within(REPORT_LIFETIME_S)
        behind = nodes_behind({n: r for n, r in {**reports, name: self._own}.items() if r})
        fresh = list(filter(None, self._reports_within(ASK_EVERY_S + ASK_TIMEOUT_S).values()))

        is_linked = any(self._identity.node_id in report.linked_ids for report in fresh)
        if self._has_lasted(StartupVerdict.DUPLICATE, is_linked):
            return StartupVerdict.DUPLICATE
        if is_linked:  # Usually by the link of the previous boot, which is about to time out.
            return None
        if 2 * len(behind) > node_count:
            raise _majority_is_behind(behind)
        if name in behind:
            # Until the others have a majority without it, these files may be the best there are.
            if self._has_lasted(StartupVerdict.BEHIND, any(report.has_leader for report in fresh)):
                return StartupVerdict.BEHIND
            self._remind()
            return None
        current_count = 1 + sum(node not in behind for node in reports)
        return StartupVerdict.CURRENT if 2 * current_count > node_count or may_start_alone else None

    def _reports_within(self, age_s: float) -> dict[str, DiskReport | None]:
        oldest = trio.current_time() - age_s
        return {node: report for node, (at, report) in self._reports.items() if at >= oldest}

    def _has_lasted(self, verdict: StartupVerdict, is_indicated: bool) -> bool:
        if not is_indicated:
            self._since.pop(verdict, None)
            return False
        now = trio.current_time()
        return now - self._since.setdefault(verdict, now) >= self._certain_after_s

    def _remind(self) -> None:
        if trio.current_time() >= self._remind_at:
            self._remind_at = trio.current_time() + REMINDER_S
            self._log.warning(
                "this data directory is an older copy; it will be rebuilt once the other nodes "
                "have a majority. If they never will, use `leveret recover`"
            )

    # Asking and answering

    async def _ask_all(self, addresses: Iterable[Address], writers: trio.Nursery) -> None:
        with trio.move_on_after(ASK_TIMEOUT_S):
            async with trio.open_nursery() as nursery:
                for address in addresses:
                    nursery.start_soon(self._ask, address, writers)

    async def _ask(self, address: Address, writers: trio.Nursery) -> None:
        with suppress(ConnectionError):
            socket = await self._connector.connect(address)
            with self._connector.wrap(socket, writers, is_dialler=True) as connection:
                self._note((await self._connector.greet(connection, None, is_bulk=False)).hello)

    async def _answer_forever(self, listener: Listener, nursery: trio.Nursery) -> None:
        while True:
            nursery.start_soon(self._answer, await listener.accept(), nursery)

    async def _answer(self, socket: Socket, writers: trio.Nursery) -> None:
        with (
            suppress(ConnectionError),
            self._connector.wrap(socket, writers, is_dialler=False) as connection,
        ):
            self._note((await self._connector.answer(connection)).hello)

    def _note(self, hello: Hello) -> None:
        self._reports[hello.name] = trio.current_time(), report_in(hello)


def _majority_is_behind(behind: list[str]) -> StorageError:
    return StorageError(
        f"the data directories of {', '.join(behind)} are older than their peers remember, as "
        "after a restore from backups. They are a majority, so going on could erase confirmed "
        "messages. Nothing was changed. Put the newer directories back, or stop all nodes and "
        "run `leveret recover` on the one with the most data."
    )
