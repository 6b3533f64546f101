"""Carries out the moves of the queues that this worker leads. `fifo/moves.py` has the rules."""

from itertools import groupby

import trio

from broker.catalog.records import not_found
from broker.catalog.view import CatalogView
from broker.core import move_destinations
from broker.core.fetching import as_new, refusal_by
from broker.core.flow_control import PublishWindow
from broker.core.move_destinations import MOVE_PREFIX, REPLAY_PREFIX, MoveDestination
from broker.core.publisher import publish_and_wait
from broker.core.topology import Topology
from broker.model.errors import BrokerError, NotFoundError
from broker.model.message import Message
from broker.pacing import pace, paced
from broker.queues.base import QueueHandle
from broker.queues.directory import QueueDirectory
from broker.queues.fifo import operations as op
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.move_scan import MoveScan, as_before_death
from broker.queues.fifo.moves import BatchPart, Move
from cluster.interface import RaftGroups
from raft.replica import Replica
from storage.errors import ShortageError, StorageError

RETRY_S = 1.0
BATCHES_IN_MEMORY = 2  # On one worker, for all of its moves together.
CLAIMS_KEPT = 100


class _RetryError(Exception):
    """The step cannot go on, and what it has done so far is unknown."""


class MoveRunners:
    """Keeps a task running for each move that is due in a queue which this worker leads."""

    def __init__(
        self,
        groups: RaftGroups,
        catalog: CatalogView,
        queues: QueueDirectory,
        topology: Topology,
        window: PublishWindow,
        nursery: trio.Nursery,
    ) -> None:
        self._groups, self._catalog, self._queues = groups, catalog, queues
        self._topology, self._window, self._nursery = topology, window, nursery
        self._places = trio.Semaphore(BATCHES_IN_MEMORY)
        self._running: set[tuple[op.Epoch, int]] = set()

    def run_moves_of(self, replica: Replica, machine: QueueMachine) -> None:
        record, epoch = self._catalog.now.queues.get(replica.id), (replica.id, replica.log.term)
        for move in machine.moves.runnable():
            if record and (key := (epoch, move.id)) not in self._running:
                self._running.add(key)
                source = self._queues.open(record)
                runner = MoveRunner(
                    source, replica, machine, move, self._topology, self._window, self._places
                )
                self._nursery.start_soon(self._run, key, runner, replica)

    async def _run(self, key: tuple[op.Epoch, int], runner: "MoveRunner", replica: Replica) -> None:
        try:
            await runner.run()
        except StorageError as error:
            self._groups.fail(replica, error)
        self._running.remove(key)


class MoveRunner:
    """Carries out one move, for one term of leadership."""

    def __init__(
        self,
        source: QueueHandle,
        replica: Replica,
        machine: QueueMachine,
        move: Move,
        topology: Topology,
        window: PublishWindow,
        places: trio.Semaphore,
    ) -> None:
        self._source, self._replica, self._machine, self._move = source, replica, machine, move
        self._topology, self._window, self._places = topology, window, places
        self._leadership, self._epoch = replica.leadership, (replica.id, replica.log.term)
        self._scan = MoveScan(self._read)
        self._claims: dict[tuple[str, str], MoveDestination] = {}  # By queue and sender.
        self._refusals: dict[str, str] = {}  # The queue records only the first of them.

    @property
    def _is_active(self) -> bool:
        """While this holds, the local machine is current and its messages can be read."""
        is_leader = self._replica.leadership is self._leadership and not self._source.is_gone
        return is_leader and not (self._move.is_done or self._machine.state.is_closed)

    async def run(self) -> None:
        """Raises StorageError if this replica is damaged."""
        while self._is_active:
            try:
                await self._tell_source(op.LeadMove(self._move.id, self._epoch))
                while self._is_active:
                    await (self._deliver_batch() if self._move.batch else self._take_batch())
                    await pace()
            except (_RetryError, BrokerError, ShortageError):
                self._scan, self._claims = MoveScan(self._read), {}
                await trio.sleep(RETRY_S)

    async def _tell_source(self, step: op.LeadMove) -> None:
        if await self._source.call(step) is not None:
            raise _RetryError

    def _read(self, first: int, count: int) -> list[Message]:
        return self._machine.reader.messages(self._replica.operations_at, first, count, True)

    async def _find(self, name: str) -> QueueHandle | None:
        try:
            return await self._topology.find_queue(self._source.record.vhost, name)
        except NotFoundError:
            return None

    # Taking a batch

    async def _take_batch(self) -> None:
        move = self._move
        selection = self._scan.next_batch(move, self._machine.state)
        if selection is None:
            await self._tell_source(op.FinishMoveBatch(move.id, self._epoch, {}, {}, is_last=True))
            return
        refusals = {}
        for name in selection.parts:
            if name not in self._refusals and (obstacle := await self._obstacle(name)):
                refusals[name] = obstacle
        if refusals:
            await self._tell_source(op.FinishMoveBatch(move.id, self._epoch, {}, refusals))
            self._refusals |= refusals
        parts = {name: ids for name, ids in selection.parts.items() if name not in self._refusals}
        if parts:
            await self._tell_source(op.TakeMoveBatch(move.id, self._epoch, selection.lane, parts))

    async def _obstacle(self, name: str) -> str | None:
        """Why a queue is not worth trying. Once a batch is set aside, it must await the answer."""
        if (queue := await self._find(name)) is None:
            return self._missing(name)
        if queue is self._source:
            return f"they died in {queue.record} itself"
        if alarm := self._window.alarm:
            return f"publishers are blocked: {alarm}"
        return queue.outage()

    def _missing(self, name: str) -> str:
        return not_found("queue", name, self._source.record.vhost).detail

    # Delivering a batch

    async def _deliver_batch(self) -> None:
        move, stored, refusals = self._move, {}, {}
        prefix = REPLAY_PREFIX if move.request.destination is None else MOVE_PREFIX
        sender = f"{prefix}{move.batch_group}.{self._machine.moves.stored.since_ms}"
        parts = list(move.batch)
        claims = [await self._claim(part.queue, sender) for part in parts]
        for part, destination in zip(parts, claims, strict=True):
            count, refusal = 0, self._missing(part.queue)
            if destination:
                count, refusal = await self._deliver(part, destination)
            stored[part.first_number] = count
            if count < part.count and not move.is_cancelled:
                refusals[part.queue] = refusal
        await self._tell_source(op.FinishMoveBatch(move.id, self._epoch, stored, refusals))
        for part, destination in zip(parts, claims, strict=True):
            if destination:
                destination.forget_below(part.first_number + part.count)
        if refusals or len(self._claims) > CLAIMS_KEPT:
            self._claims.clear()

    async def _claim(self, name: str, sender: str) -> MoveDestination | None:
        """Fence what earlier leaders still have under way to that queue. None if it is deleted."""
        if (name, sender) not in self._claims:
            if (queue := await self._find(name)) is None:
                return None
            self._claims[name, sender] = await move_destinations.claim(queue, sender)
            # A former leader can claim too. It learns here that it must send nothing.
            await self._tell_source(op.LeadMove(self._move.id, self._epoch))
        return self._claims[name, sender]

    async def _deliver(self, part: BatchPart, destination: MoveDestination) -> tuple[int, str]:
        """Returns how many of the messages the destination will ever have, and why not more."""
        stored, refusal = await destination.count_stored(part.first_number, part.count), ""
        if stored < part.count and not self._move.is_cancelled:
            async with self._places:
                refusal = await self._publish(part, stored, destination)
            if not refusal:
                return part.count, ""
            # A nack does not say that a message was not stored.
            stored = await destination.count_stored(part.first_number, part.count)
        if destination.is_fenced:
            raise _RetryError
        return stored, refusal

    async def _publish(self, part: BatchPart, start: int, destination: MoveDestination) -> str:
        """Publish from that position on. Returns why not all were confirmed, if so."""
        if not self._is_active:
            raise _RetryError
        messages = [message for span in part.ranges for message in self._read(*span)][start:]
        is_replay, number = self._move.request.destination is None, part.first_number + start
        prepared = [as_new(as_before_death(m) if is_replay else m) async for m in paced(messages)]
        for metadata, alike in groupby(prepared, key=lambda each: each[1]):
            run = [message for message, _ in alike]
            target = destination.target_for(number, len(run))
            try:
                if await publish_and_wait(self._window, [target], run, metadata) < len(run):
                    return refusal_by(target.record)
            except BrokerError as error:
                if not self._window.alarm:  # The destination was too slow, and may be back soon.
                    raise
                return error.detail
            number += len(run)
        return ""
