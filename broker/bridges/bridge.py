"""What every shovel and link does: connect, report its state, and try again after a failure."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from math import inf
from random import Random
from typing import NamedTuple, TypeVar

import trio
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from broker.bridges.amqp091.connection import ClientConnection, Dials, connect
from broker.bridges.demand import DemandMonitor
from broker.bridges.ends import Deliveries, Destination
from broker.bridges.errors import RemoteError
from broker.bridges.input import InputLimits
from broker.bridges.reports import BridgeReport, BridgeState, event_of
from broker.bridges.transfer import Rewrite, Transfer
from broker.bridges.uri import BrokerUri
from broker.catalog.bridges import BridgeKey
from broker.catalog.view import CatalogView
from broker.core.event_exchange import EventExchange
from broker.model.errors import BrokerError
from raft.replica import WallClock

STOP_TIMEOUT_S = 5  # For the confirms of what a stopping bridge has taken.
SETUP_TIMEOUT_S = 60  # Without any progress, before it moves messages.
SHORTEST_BACKOFF_S = 0.1
LONGEST_BACKOFF_S = 30  # Unless the reconnect delay itself is longer.

T = TypeVar("T")


class BridgeContext(NamedTuple):
    """What a bridge uses of its node."""

    dialer: Dials
    limits: InputLimits
    catalog: CatalogView
    demand: DemandMonitor
    events: EventExchange
    cluster_name: Callable[[], str]
    clock: WallClock
    random: Random
    log: FilteringBoundLogger


class BridgeClient(NamedTuple):
    """Opens one bridge's connections, under the name by which operators see them."""

    dialer: Dials
    name: str
    limits: InputLimits

    def connect(self, uri: BrokerUri) -> AbstractAsyncContextManager[ClientConnection]:
        return connect(uri, *self)


class Bridge(ABC):
    """Runs one shovel or link on this node until it is stopped, whatever goes wrong."""

    def __init__(
        self, key: BridgeKey, name: str, reconnect_delay_s: float, context: BridgeContext
    ) -> None:
        """A delay of 0 means that it does not connect again after a failure."""
        self.key, self._context = key, context
        self.stopping = trio.Event()
        self._is_removed = False
        self._client = BridgeClient(context.dialer, name, context.limits)
        self._log = context.log.bind(bridge=str(key))
        self._delay_s = self._backoff_s = max(SHORTEST_BACKOFF_S, reconnect_delay_s or inf)
        self._report = BridgeReport(key, "starting", context.clock())
        self._forwarded = 0
        self._remaining: int | None = None
        self._moving: tuple[Transfer, Destination] | None = None
        self._scope, self._setup = trio.CancelScope(), trio.CancelScope()

    @abstractmethod
    async def _run_once(self) -> None:
        """Connect and move messages. Return once stopped or finished, or raise BrokerError."""

    def review(self) -> None:  # noqa: B027
        """Called after the catalog has changed. Only some bridges follow more than their plan."""

    def report(self) -> BridgeReport:
        report = replace(self._report, forwarded=self._forwarded, remaining=self._remaining)
        if self._moving is None:
            return report
        transfer, destination = self._moving
        state: BridgeState = "refused" if transfer.has_refusals else report.state
        return replace(
            report, state="blocked" if destination.is_blocked else state, pending=transfer.pending
        )

    def stop(self, is_removed: bool) -> None:
        """Let it finish what it has taken. `is_removed` means that no node will run it again."""
        if not self.stopping.is_set():
            self._is_removed = is_removed
            self.stopping.set()
            is_connected = self._report.state == "running"
            self._scope.relative_deadline = STOP_TIMEOUT_S if is_connected else 0

    async def run(self) -> None:
        self._context.events.publish(*event_of(self._report))
        try:
            with self._scope:
                await self._run_until_stopped()
        except Exception:  # One that comes together with the cancellation surfaces only here.
            self._log.exception("bridge failed")
        self._context.events.publish(*event_of(replace(self._report, state="stopped")))

    async def _run_until_stopped(self) -> None:
        while not self.stopping.is_set():
            try:
                with trio.CancelScope(relative_deadline=SETUP_TIMEOUT_S) as self._setup:
                    await self._run_once()
                if not self._setup.cancelled_caught:
                    break
                cause = f"a broker has not answered a request for {SETUP_TIMEOUT_S} s"
            except BrokerError as error:
                cause = error.detail
            except Exception:
                self._log.exception("bridge failed")
                cause = "an internal error, of which the node's log has the cause"
            await self._back_off(cause)
        await self.stopping.wait()  # A shovel that has finished must not be started again.

    # For subclasses

    @asynccontextmanager
    async def _first_of(
        self, uris: list[BrokerUri], opener: Callable[[BrokerUri], AbstractAsyncContextManager[T]]
    ) -> AsyncIterator[T]:
        """Try the URIs in a random order, which spreads bridges over a cluster's nodes."""
        causes = []
        async with AsyncExitStack() as stack:
            for uri in self._context.random.sample(uris, len(uris)):
                self._note_progress()
                try:
                    opened = await stack.enter_async_context(opener(uri))
                except BrokerError as error:
                    causes.append(error.detail)
                else:
                    yield opened
                    return
        raise RemoteError("; ".join(sorted(causes)))

    def _note_progress(self) -> None:
        if self._report.state != "running":
            self._setup.deadline = trio.current_time() + SETUP_TIMEOUT_S

    def _note_running(self, **details: str | bool) -> None:
        self._setup.deadline, self._backoff_s = inf, self._delay_s
        self._log.info("bridge connected", **details)
        self._report = BridgeReport(self.key, "running", self._context.clock(), details=details)
        self._context.events.publish(*event_of(self._report))

    async def _move(
        self, transfer: Transfer, destination: Destination, rewrite: Rewrite, until: trio.Event
    ) -> None:
        self._moving = transfer, destination
        try:
            await transfer.run(destination, rewrite, until)
        finally:
            self._moving = None

    def _on_acknowledged(self, deliveries: list[Deliveries]) -> None:
        self._forwarded += (count := sum([len(run.messages) for run in deliveries]))
        if self._remaining is not None:
            self._remaining -= count

    async def _back_off(self, cause: str) -> None:
        """Report a failure, and wait before the next attempt: twice as long after each in a row."""
        self._setup.deadline, report = inf, self._report
        if report.state != "failed":
            report = replace(report, state="failed", since_ms=self._context.clock())
        self._report = replace(report, reason=cause)
        if report.reason != cause:
            self._log.warning("bridge is down", cause=cause)
            self._context.events.publish(*event_of(self._report))
        with trio.move_on_after(self._backoff_s):
            await self.stopping.wait()
        self._backoff_s = min(2 * self._backoff_s, max(self._delay_s, LONGEST_BACKOFF_S))
