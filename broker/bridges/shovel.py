"""A shovel: it connects its two ends, agrees with them on what is promised, and moves messages."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from math import inf

import trio

from broker.bridges.amqp091.ends import ChannelDestination, QueueSource
from broker.bridges.bridge import Bridge, BridgeContext
from broker.bridges.ends import Deliveries, Destination, Source
from broker.bridges.plans import ShovelPlan
from broker.bridges.shovel_ends import DESTINATIONS, SOURCES
from broker.bridges.shovel_messages import ShovelRewriter
from broker.bridges.stream_positions import NOT_A_STREAM, GapReporter, OffsetCopier, PositionKeeper
from broker.bridges.transfer import Rewrite, Transfer
from broker.catalog.bridges import (
    SHOVEL,
    DeleteBridgeParameter,
    StoreShovelPosition,
    StreamPosition,
)
from broker.model.errors import BrokerError

# It keeps the ids that a destination must remember far below the most that it does.
EXACTLY_ONCE_PREFETCH = 4000
FORMER_CONNECTION_S = 35  # With the default heartbeat, a source has dropped a dead client by then.


def _is_known_stream(source: Source) -> bool:
    return isinstance(source, QueueSource) and bool(source.facts and source.facts.is_stream)


class Shovel(Bridge):
    """Moves messages as its definition says, and deletes itself if that sets an end."""

    def __init__(self, plan: ShovelPlan, context: BridgeContext) -> None:
        shovel = self._definition = plan.definition
        super().__init__(plan.key, f"Shovel {plan.key.name}", shovel.reconnect_delay, context)
        self._parameter = plan.parameter
        if isinstance(shovel.src_delete_after, int):
            self._remaining = shovel.src_delete_after
        # Each connection to the source sets at most one of these three.
        self._claimed: ChannelDestination | None = None
        self._positions: PositionKeeper | None = None
        self._copier: OffsetCopier | None = None

    async def _run_once(self) -> None:
        shovel, parameter = self._definition, self._parameter
        self._claimed = self._positions = self._copier = None
        if self._remaining != 0:
            opener = partial(SOURCES[shovel.src_protocol], self._client, shovel)
            async with self._first_of(shovel.source_uris, opener) as source:
                if shovel.src_delete_after == "queue-length":
                    await self._wait_for_former_connection(source)
                    self._remaining = await source.count_ready()
                if self._remaining != 0:
                    await self._move_from(source)
        if self._remaining == 0:
            self._log.info("shovel has finished", forwarded=self._forwarded)
            place = parameter.vhost, SHOVEL, parameter.name
            await self._context.catalog.change(DeleteBridgeParameter(*place, only_if=parameter))

    async def _wait_for_former_connection(self, source: Source) -> None:
        """A queue's length leaves out what a dead connection still holds."""
        if self._has_consumed and not _is_known_stream(source):
            self._log.info("shovel waits before it counts again", seconds=FORMER_CONNECTION_S)
            self._note_progress()
            await trio.sleep(FORMER_CONNECTION_S)
            self._note_progress()

    @property
    def _has_consumed(self) -> bool:
        return self._parameter.serial in self._context.catalog.now.bridges.positions

    async def _record_consuming(self) -> None:
        """Store a position that is in no stream, so that any node knows of this connection."""
        shovel, position = self._parameter, StreamPosition("", NOT_A_STREAM)
        change = StoreShovelPosition(shovel.vhost, shovel.name, shovel.serial, position)
        await self._context.catalog.change(change)

    def _open_destination(self) -> AbstractAsyncContextManager[Destination]:
        shovel = self._definition
        opener = partial(DESTINATIONS[shovel.dest_protocol], self._client, shovel)
        return self._first_of(shovel.destination_uris, opener)

    async def _move_from(self, source: Source) -> None:
        """Consume only once there is a destination, and keep the source if that fails later."""
        transfer, is_consuming = Transfer(source, self._on_acknowledged, self._remaining), False
        async with AsyncExitStack() as stack:
            stack.callback(transfer.release)
            while True:
                try:
                    async with self._open_destination() as destination:
                        if not is_consuming:
                            await self._start(source, destination)
                            is_consuming = True
                        await self._move_to(source, destination, transfer)
                    return
                except BrokerError as error:
                    if not (is_consuming and self._should_keep(source, transfer)):
                        raise
                    await self._back_off(error.detail)

    def _should_keep(self, source: Source, transfer: Transfer) -> bool:
        """The queue that listens to a source exchange would end with its connection."""
        if self._claimed or self._copier or self.stopping.is_set() or not source.is_open:
            return False  # A new claim must come before the deliveries that it covers.
        return bool(transfer.pending or self._definition.src_exchange)

    async def _start(self, source: Source, destination: Destination) -> None:
        shovel, context = self._definition, self._context
        prefetch = min(shovel.src_prefetch_count or inf, self._remaining or inf)
        counts_queue = shovel.src_delete_after == "queue-length" and not _is_known_stream(source)
        if counts_queue and not self._has_consumed:
            await self._record_consuming()
        if shovel.dest_keep_offsets:
            self._copier = OffsetCopier.between(source, destination, shovel.dest_queue or "")
        elif isinstance(source, QueueSource) and shovel.src_queue:
            if await self._claim(source, destination):
                prefetch = min(prefetch, EXACTLY_ONCE_PREFETCH)
            elif source.facts is None or source.facts.is_stream:
                self._positions = PositionKeeper(
                    context.catalog, self._parameter, source, shovel.source_uris
                )
        start = self._positions.resume if self._positions else source.start
        await start(0 if prefetch == inf else int(prefetch))

    async def _claim(self, source: QueueSource, destination: Destination) -> bool:
        """Arrange to move each message exactly once, if both ends are queues of Leveret."""
        if self._definition.ack_mode != "on-confirm" or not isinstance(
            destination, ChannelDestination
        ):
            return False
        # A destination keeps each user's ids apart. Local and remote URIs have other default users.
        if len({uri.user or bool(uri.host) for uri in self._definition.destination_uris}) > 1:
            return False
        identity = source.queue_identity
        if not (identity and destination.queue_identity):
            return False
        await source.commit_acknowledgements()
        await destination.claim(f"{identity:x}.{self._parameter.serial}")
        self._claimed = destination
        return True

    async def _move_to(self, source: Source, destination: Destination, transfer: Transfer) -> None:
        context = self._context
        rewriter = ShovelRewriter(self.key, self._definition, source.uri, destination.uri, context)
        rewrite: Rewrite = rewriter.rewrite
        if self._copier:
            rewrite = partial(self._copier.pack, rewriter.rewrite)
        if isinstance(source, QueueSource) and source.facts is None:
            rewrite = partial(GapReporter(self._log).check, rewrite)
        self._note_running(
            src_uri=str(source.uri),
            dest_uri=str(destination.uri),
            exactly_once=bool(self._claimed or self._copier),
        )
        async with AsyncExitStack() as stack:
            if self._positions:
                await stack.enter_async_context(self._positions.storing())
            await self._move(transfer, destination, rewrite, self.stopping)
        if self._claimed:
            self._claimed.send_forgotten()

    def _on_acknowledged(self, deliveries: list[Deliveries]) -> None:
        super()._on_acknowledged(deliveries)
        if self._claimed:
            self._claimed.forget(deliveries)
        if self._positions:
            self._positions.advance(deliveries)
