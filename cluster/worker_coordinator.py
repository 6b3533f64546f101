"""The primary worker's side of running a node as several processes."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio
from structlog.typing import FilteringBoundLogger

from cluster.messenger import PeerMessenger, Procedure
from cluster.metadata_label import update_label
from cluster.node_storage import NodeStorage
from cluster.workers import messages
from cluster.workers.messages import NodeState, Update, WorkerReport, WorkerUpdate
from cluster.workers.mirror import MetadataFeed
from cluster.workers.siblings import RestartNeeded
from raft.periods import next_period
from raft.workers import number_of

STEP_TIMEOUT_S = 6.0  # A little more than a worker gives itself for each step of stopping.


class WorkerCoordinator:
    """Sends the node's state to the secondaries, and watches their health and their WALs.

    The workers fail together. While one is silent, the node gives up its links, so that the other
    nodes take over. If it stays silent, all workers are restarted.
    """

    def __init__(
        self,
        messenger: PeerMessenger,
        storage: NodeStorage,
        node_state: Callable[[int], NodeState],
        silence_s: float,
        log: FilteringBoundLogger,
    ) -> None:
        self.feed = MetadataFeed(self._send_to_all)
        self._messenger, self._storage, self._node_state = messenger, storage, node_state
        self._silence_s, self._log = silence_s, log
        self._reports: dict[str, WorkerReport] = {}
        self._silent_s: dict[str, float] = {}
        self._checked_at = 0.0
        self._have_started = trio.Event()
        messenger.listen(messages.REPORT, self._on_report)

    @property
    def are_all_responsive(self) -> bool:
        has_all = len(self._reports) == len(self._messenger.siblings)
        return has_all and max(self._silent_s.values(), default=0) < self._silence_s

    async def wait_until_started(self) -> None:
        if self._messenger.siblings:
            await self._have_started.wait()

    @asynccontextmanager
    async def taking_step(self, step: Procedure[bool, bool]) -> AsyncIterator[None]:
        """Have the secondaries take a step while the block runs, and then wait for them."""
        messenger = self._messenger
        async with trio.open_nursery() as nursery:
            nursery.start_soon(messenger.call_all, step, True, STEP_TIMEOUT_S, messenger.siblings)
            yield

    def send_state(self) -> None:
        for name in self._messenger.siblings:
            others = (each.promised_bytes for other, each in self._reports.items() if other != name)
            state = self._node_state(sum(others, self._storage.directory.promised_bytes()))
            self._messenger.tell(name, messages.UPDATE, WorkerUpdate(state))

    def _send_to_all(self, update: Update) -> None:
        for name in self._messenger.siblings:
            self._messenger.tell(name, messages.UPDATE, WorkerUpdate(update))

    async def run(self) -> None:
        """Raises RestartNeeded. A stall of this process counts as one period."""
        while self._messenger.siblings:
            await next_period(messages.EXCHANGE_S)
            self._check_silence()
            promised_bytes = sum(report.promised_bytes for report in self._reports.values())
            self._storage.directory.leave_free(promised_bytes)
            self.send_state()

    def _on_report(self, name: str, report: WorkerReport) -> None:
        self._reports[name] = report
        self._silent_s[name] = -messages.EXCHANGE_S  # It owes no report until the next state.
        if self.are_all_responsive:
            self._have_started.set()
        if self._have_started.is_set():
            self._record_tickets()

    def _check_silence(self) -> None:
        last_check_at, self._checked_at = self._checked_at, trio.current_time()
        for name in self._silent_s:
            # Its report, or the state that it answers, may be behind a large message.
            if self._messenger.links.heard_at(name) > last_check_at:
                self._silent_s[name] = -messages.EXCHANGE_S
            silent_s = self._silent_s[name] = self._silent_s[name] + messages.EXCHANGE_S
            if silent_s >= messages.RESTART_AFTER_S + self._silence_s:
                raise RestartNeeded(f"worker {number_of(name)} does not answer")
            if silent_s >= self._silence_s and self._messenger.peers:
                number = number_of(name)
                self._log.warning("dropping all links while a worker is silent", silent=number)
                for node in self._messenger.peers:
                    self._messenger.links.disconnect(node)

    def _record_tickets(self) -> None:
        """Write into the primary's WAL how far the other WALs have got.

        That advances the node's sync mark, so its peers notice if any of the WALs is set back.
        """
        store_ids = self._storage.identity.worker_stores
        tickets = {store_ids[number_of(n) - 1]: each.ticket for n, each in self._reports.items()}
        update_label(self._storage.store, worker_tickets=dict(sorted(tickets.items())))
