"""Moves messages from a source to a destination in batches. Shovels and links both use it."""

from collections import deque
from collections.abc import Callable
from math import inf

import trio

from broker.bridges.ends import Confirmation, Deliveries, Destination, Source, cost_of
from broker.bridges.errors import background_tasks
from broker.pacing import pace

BATCH_MESSAGES = 500  # Each may need its headers edited.
BATCH_BYTES = 1 << 20
FIRST_RETRY_S, LAST_RETRY_S = 0.05, 2.0

Rewrite = Callable[[list[Deliveries]], list[Deliveries]]


class _Batch:
    """Holds some deliveries, and what the destination has yet to confirm of them."""

    confirmation: Confirmation

    def __init__(self, deliveries: list[Deliveries], unconfirmed: list[Deliveries]) -> None:
        self.deliveries, self.unconfirmed = deliveries, unconfirmed

    def prepare_resend(self, refused: list[int] | None = None) -> None:
        """A message without a confirm may have been stored, so it counts as redelivered."""
        if refused is not None:
            self.unconfirmed = _select(self.unconfirmed, refused)
        for run in self.unconfirmed:
            run.redelivered = True


def _select(runs: list[Deliveries], positions: list[int]) -> list[Deliveries]:
    """The messages at these positions, which ascend and count through all of the runs."""
    selected, wanted, start = [], deque(positions), 0
    for run in runs:
        stop = start + len(run.messages)
        while wanted and wanted[0] < stop:
            first = last = wanted.popleft()
            while wanted and wanted[0] == last + 1 < stop:
                last = wanted.popleft()
            selected.append(run.part(first - start, last + 1 - start))
        start = stop
    return selected


class Transfer:
    """Forwards a source's deliveries in order, and acknowledges each only once it is confirmed.

    It keeps what is unconfirmed and sends it again, instead of returning it to the source. A quorum
    queue may count each return as a failed delivery, and would in the end drop the message.
    """

    def __init__(
        self,
        source: Source,
        on_acknowledged: Callable[[list[Deliveries]], None],
        most_messages: int | None = None,
    ) -> None:
        self.has_refusals = False  # Then nothing new is sent, until all that was sent is stored.
        self._source, self._on_acknowledged = source, on_acknowledged
        # How many more may be taken from the source.
        self._wanted = inf if most_messages is None else most_messages
        self._received: deque[Deliveries] = deque()
        self._sent: deque[_Batch] = deque()
        self._confirmed: list[Deliveries] = []
        self._has_enough = trio.Event()
        self._is_source_drained = False
        self._changed = trio.lowlevel.ParkingLot()

    @property
    def pending(self) -> int:
        """How many messages it holds that the destination has not confirmed."""
        runs = [*self._received, *(run for batch in self._sent for run in batch.deliveries)]
        return sum(len(run.messages) for run in runs)

    async def run(self, destination: Destination, rewrite: Rewrite, stopping: trio.Event) -> None:
        """Return once all is acknowledged, after `stopping` is set or it has moved enough.

        If the destination fails, it raises BrokerError, and can be run again with another.
        """
        for batch in self._sent:
            batch.prepare_resend()
            batch.confirmation = destination.send(batch.unconfirmed)
        async with background_tasks() as tasks:
            tasks.start_soon(destination.watch)
            tasks.start_soon(self._stop_source_after, stopping)
            tasks.start_soon(self._stop_source_after, self._has_enough)
            tasks.start_soon(self._receive)
            tasks.start_soon(self._send, destination, rewrite)
            tasks.start_soon(self._collect_confirms, destination)
            await self._acknowledge()

    def release(self) -> None:
        """Give back the memory of what it still holds. The source will deliver that again."""
        self._source.retain(-cost_of(self._received))
        self._source.retain(-sum(cost_of(batch.deliveries) for batch in self._sent))
        self._received.clear()
        self._sent.clear()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.park()

    async def _stop_source_after(self, event: trio.Event) -> None:
        await event.wait()
        await self._source.stop()

    async def _receive(self) -> None:
        while runs := await self._source.receive():
            for run in runs:
                if (count := int(min(len(run.messages), self._wanted))) < len(run.messages):
                    run = run.part(0, count)
                if count:
                    self._wanted -= count
                    self._received.append(run)
                    self._source.retain(cost_of([run]))
            if not self._wanted:
                self._has_enough.set()
            self._changed.unpark_all()
        self._is_source_drained = True
        self._changed.unpark_all()

    async def _send(self, destination: Destination, rewrite: Rewrite) -> None:
        while True:
            await self._until(lambda: self._received and not self.has_refusals)
            deliveries = self._next_batch()
            try:
                batch = _Batch(deliveries, rewrite(deliveries))
                batch.confirmation = destination.send(batch.unconfirmed)
            except BaseException:
                self._received.extendleft(reversed(deliveries))
                raise
            self._sent.append(batch)
            self._changed.unpark_all()
            await destination.drain()
            await pace()

    def _next_batch(self) -> list[Deliveries]:
        runs, room, room_bytes = [], BATCH_MESSAGES, BATCH_BYTES
        while self._received and room and room_bytes > 0:
            run = self._received.popleft()
            if (count := len(run.messages)) > room:
                self._received.appendleft(run.part(room, count))
                run = run.part(0, room)
            runs.append(run)
            room, room_bytes = room - len(run.messages), room_bytes - run.size_bytes
        return runs

    async def _collect_confirms(self, destination: Destination) -> None:
        while True:
            await self._until(lambda: self._sent)
            batch, pause_s = self._sent[0], FIRST_RETRY_S
            while refused := await batch.confirmation.wait():
                self.has_refusals = True
                is_stuck = len(refused) == batch.confirmation.count
                await trio.sleep(pause_s)
                pause_s = min(2 * pause_s, LAST_RETRY_S) if is_stuck else FIRST_RETRY_S
                batch.prepare_resend(refused)
                batch.confirmation = destination.send(batch.unconfirmed)
            self._sent.popleft()
            # The source may be slow to take acknowledgements, and go on delivering meanwhile.
            self._confirmed += [run.without_content() for run in batch.deliveries]
            self._source.retain(-cost_of(batch.deliveries))
            self.has_refusals &= bool(self._sent)
            self._changed.unpark_all()

    async def _acknowledge(self) -> None:
        def is_finished() -> bool:
            return self._is_source_drained and not (self._received or self._sent)

        while True:
            await self._until(lambda: self._confirmed or is_finished())
            if not self._confirmed:
                return
            runs, self._confirmed = self._confirmed, []
            await self._source.acknowledge(runs)
            self._on_acknowledged(runs)
