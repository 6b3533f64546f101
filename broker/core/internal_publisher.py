"""Publishes the broker's own messages, such as events and traces, without making a client wait."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.fan_out import FanOut, cost_of
from broker.core.flow_control import CONNECTION_UNCONFIRMED_BYTES, FlowControl, PublishWindow
from broker.core.run_splitter import PublishRun
from broker.formats.address import shortened_address
from broker.formats.properties import inspect_properties
from broker.model.errors import NotFoundError
from broker.pacing import pace, paced
from broker.queues.base import PublishReceipt
from broker.queues.router import Router

SHARE_DIVISOR = 8  # What waits may take this part of the `unconfirmed` share, as may what is sent.
WARNING_INTERVAL_S = 60


class InternalMessages(NamedTuple):
    """Messages that differ in their bodies at most."""

    vhost: str
    key: str
    properties: bytes
    bodies: list[bytes]


class InternalPublisher:
    """Sends one exchange's messages in order, and at most once. It drops what it has no room for.

    Its own task builds them, so that a caller in the middle of other work only has to list them.
    """

    def __init__(
        self,
        exchange: str,
        router: Router,
        flow: FlowControl,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        self._exchange, self._router, self._log = exchange, router, log.bind(exchange=exchange)
        self._window, self._share = PublishWindow(flow), flow.memory.unconfirmed
        self._waiting: deque[tuple[Iterator[InternalMessages], int]] = deque()
        self._waiting_bytes = 0
        self._has_work, self._answered = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()
        self._quiet_until_s = 0.0
        nursery.start_soon(self._run)

    @property
    def alarm(self) -> str | None:
        return self._window.alarm

    @property
    def _limit_bytes(self) -> int:
        return self._share.limit_bytes // SHARE_DIVISOR

    def submit(self, messages: Iterator[InternalMessages], held_bytes: int) -> None:
        """`held_bytes` is the memory that the iterator holds until it has been read."""
        if self._waiting_bytes > self._limit_bytes:
            self.note_dropped("its queues do not take them as fast as they come")
            return
        self._waiting.append((messages, held_bytes))
        self._waiting_bytes += held_bytes
        self._window.charge(0, held_bytes)
        self._has_work.unpark()

    def note_dropped(self, cause: str) -> None:
        if (now_s := trio.current_time()) >= self._quiet_until_s:
            self._quiet_until_s = now_s + WARNING_INTERVAL_S
            self._log.warning("the broker's own messages are being dropped", cause=cause)

    async def _run(self) -> None:
        while True:
            while not self._waiting:
                await self._has_work.park()
            messages, held_bytes = self._waiting.popleft()
            try:
                async for each in paced(messages):
                    await self._publish(each)
            except NotFoundError:
                pass  # Their vhost has been deleted.
            except Exception:  # Watching the broker must never end it.
                self._log.exception("the broker's own message was not published")
            self._waiting_bytes -= held_bytes
            self._window.release(0, held_bytes)
            await pace()

    async def _publish(self, messages: InternalMessages) -> None:
        while self._window.unconfirmed_bytes > min(self._limit_bytes, CONNECTION_UNCONFIRMED_BYTES):
            await self._answered.park()
        vhost, key, properties, bodies = messages
        if not (queues := self._router.route(vhost, self._exchange, [key], properties).queues):
            return
        to = shortened_address(self._exchange, key)
        size_bytes = sum(map(len, bodies)) + len(properties) * len(bodies)
        built = [(to, properties, body) for body in bodies]
        run = PublishRun(built, size_bytes, inspect_properties(properties), queues, mandatory=False)
        self._window.charge(work_bytes := cost_of(run) * len(queues), 0)
        receipt = PublishReceipt(len(built), len(queues), partial(self._on_answer, work_bytes))
        if not (fan_out := FanOut([(run, receipt)], self._window)).advance():
            await fan_out.finish()

    def _on_answer(self, work_bytes: int, receipt: PublishReceipt) -> None:
        self._window.release(work_bytes, 0)
        self._answered.unpark()
        if receipt.accepted < receipt.count:
            self.note_dropped("a bound queue is full, down or deleted")
