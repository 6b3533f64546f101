"""A workload that replays, moves and removes messages through random nodes, and counts them."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import trio

from broker.auth.credentials import LOCAL_OPERATOR
from broker.core.moving import QueueMoves
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.operations import DeadLetterFilter, MessagePosition, MoveReport
from chaos.checkers import Checker, Violation
from chaos.client import Client
from chaos.history import Confirmed, Event, History, Published, select
from chaos.sim import clients
from chaos.sim.admin import SimulatedAdmin
from chaos.sim.catalog_changes import ask_node
from chaos.sim.cluster import SimulatedCluster
from chaos.workloads.base import WorkloadContext
from chaos.workloads.labelled import LabelledPublisher, PublishOptions
from storage.errors import StorageError

DEAD, PARKED = "dead", "parked"  # The sources.
HOME, FULL_HOME, MOVED, PICKED = "home", "full-home", "moved", "picked"

Request = Callable[[QueueMoves], Awaitable[object]]


class Found(Event, frozen=True):
    """The messages that a queue held in the end, in their order."""

    queue: str
    labels: list[str]


class Removing(Event, frozen=True):
    """An operator has asked for one message to be removed."""

    label: str


class Picking(Event, frozen=True):
    """An operator has asked for one message to be moved alone."""

    label: str


def each_message_ends_in_its_queue_once(history: History) -> Iterator[Violation]:
    """A publish names the queue where it belongs in the end. A parked one may also be picked."""
    published = {event.digest: event for event in select(history, Published)}
    removed = {event.label for event in select(history, Removing)}
    picked = {event.label for event in select(history, Picking)}
    confirmed = {event.digest for event in select(history, Confirmed)}
    copies: Counter[str] = Counter()
    for found in select(history, Found):
        for label in found.labels:
            copies[label] += 1
            if copies[label] == 2:
                yield Violation(found.at_s, f"{label} was doubled")
            meant = published[label].queue
            # A publish that was never answered may have arrived after the last move.
            is_late = label not in confirmed and found.queue in (DEAD, PARKED)
            is_picked = label in picked and found.queue == PICKED
            if meant != found.queue and not (is_picked or is_late):
                yield Violation(found.at_s, f"{label} ended in {found.queue}")
    for confirm in select(history, Confirmed) if any(select(history, Found)) else ():
        if not copies[confirm.digest] and confirm.digest not in removed:
            yield Violation(confirm.at_s, f"{confirm.digest} was confirmed and is in no queue")


def moves_keep_the_order(history: History) -> Iterator[Violation]:
    """Another move passes a message that is set aside for a pick, as it passes an unacked one."""
    published = {event.digest: event for event in select(history, Published)}
    picked = {event.label for event in select(history, Picking)}
    for found in select(history, Found):
        labels = [label for label in found.labels if label not in picked]
        by_channel = sorted((published[label] for label in labels), key=lambda p: p.channel)
        for one, other in pairwise(by_channel if found.queue != PICKED else ()):
            if one.channel == other.channel and one.tag > other.tag:
                yield Violation(
                    found.at_s, f"{one.digest} overtook {other.digest} in {found.queue}"
                )


def _dead_letter(queue: str) -> PublishOptions:
    """A message for `DEAD` has no history, so a replay must leave it where it is."""
    headers = {"x-death": [{"queue": queue, "reason": "rejected", "count": 1}]}
    return PublishOptions(queue, "", DEAD, {"headers": headers if queue != DEAD else None})


@dataclass(frozen=True)
class MovedMessages:
    """Fills two sources during the faults, while an operator keeps emptying them."""

    cluster: SimulatedCluster
    admin: SimulatedAdmin
    moved_type: str = "quorum"
    name: str = "moves"
    checkers: Sequence[Checker] = (each_message_ends_in_its_queue_once, moves_keep_the_order)

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("declarer", self._declare)
        limit = {"max-length": context.random.choice((3, 30)), "overflow": "reject-publish"}
        await self.admin.set_policy(FULL_HOME, "queues", limit)
        context.ready.set()
        choices = [*map(_dead_letter, (HOME, FULL_HOME, DEAD)), PublishOptions(MOVED, "", PARKED)]
        sender = LabelledPublisher(context, "sender", partial(context.random.choice, choices))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(context.retry, "sender", sender.send_until_faults_end)
            while await context.sleep_during_faults(context.random.uniform(0.05, 0.9)):
                await self._ask(context, *self._some_request(context))
        await self.admin.set_policy(FULL_HOME, "queues", {"max-length": 100_000})
        await self._empty_the_sources(context)
        for queue in (DEAD, PARKED, HOME, FULL_HOME, MOVED, PICKED):
            await context.retry("reader", partial(self._read, context, queue))

    async def _declare(self, client: Client) -> None:
        for queue in (DEAD, PARKED, HOME, FULL_HOME, MOVED, PICKED):
            await clients.declare(
                client, queue, self.moved_type if queue == MOVED else "quorum", {}
            )

    async def _ask(self, context: WorkloadContext, source: str, request: Request) -> bool:
        async def run(_: object) -> None:
            session = node.parts.broker.open_for_request(LOCAL_OPERATOR, "/")
            await request(await session.moves_of(source))

        return await ask_node(node := context.random.choice(self.cluster.nodes), run)

    def _some_request(self, context: WorkloadContext) -> tuple[str, Request]:
        random = context.random
        count, offset = random.choice((None, None, 2)), random.randrange(3)
        wanted = DeadLetterFilter(queue=random.choice((None, None, HOME)))

        async def cancel_the_oldest(moves: QueueMoves) -> None:
            for report in [each for each in (await moves.reports()).reports if not each.is_done][
                :1
            ]:
                await moves.cancel(report.id)

        requests: list[tuple[str, Request]] = [
            *[(DEAD, lambda moves: moves.start_replay(wanted, count))] * 3,
            *[(PARKED, lambda moves: moves.start_move(MOVED, count, None))] * 2,
            (PARKED, partial(self._pick, context, offset)),
            (PARKED, partial(self._remove, context, offset)),
            (random.choice((DEAD, PARKED)), cancel_the_oldest),
        ]
        return random.choice(requests)

    async def _remove(self, context: WorkloadContext, offset: int, moves: QueueMoves) -> None:
        for label, position in self._parked_at(offset):
            context.record(Removing(label))
            await moves.remove(position)

    async def _pick(self, context: WorkloadContext, offset: int, moves: QueueMoves) -> None:
        for label, position in self._parked_at(offset):
            context.record(Picking(label))
            await moves.start_move(PICKED, 1, position)

    def _parked_at(self, offset: int) -> Iterator[tuple[str, MessagePosition]]:
        """The id makes sure that a request hits no other message, however late it applies."""
        if leader := self.cluster.leader_of(PARKED):
            replica = self.cluster.replicas(PARKED)[leader]
            machine = replica.machine
            assert isinstance(machine, QueueMachine)
            with suppress(StorageError):  # A fault may have damaged the entry.
                for message, _ in machine.peek(offset, 1, 0, replica.operations_at):
                    position = MessagePosition(offset, next(machine.ready_ids(offset)))
                    yield message[2].decode(), position

    async def _empty_the_sources(self, context: WorkloadContext) -> None:
        """Go on until a replay and a move have each ended without a refusal, and found nothing."""
        starts: dict[str, Callable[[QueueMoves], Awaitable[MoveReport]]] = {
            DEAD: lambda moves: moves.start_replay(DeadLetterFilter(), None),
            PARKED: lambda moves: moves.start_move(MOVED, None, None),
        }
        emptied: set[str] = set()

        async def empty(source: str, moves: QueueMoves) -> None:
            started = await starts[source](moves)
            await trio.sleep(0.5)
            own = moves.report_in(now := await moves.reports(), started.id)
            is_idle = not (own.moved or own.refusals or own.is_cancelled)
            if is_idle and all(each.is_done for each in now.reports):
                emptied.add(source)

        for source in starts:
            while source not in emptied:
                await self._ask(context, source, partial(empty, source))
                await trio.sleep(0.2)

    async def _read(self, context: WorkloadContext, queue: str, client: Client) -> None:
        leader = await self.cluster.leader(queue)
        count = self.cluster.replicas(queue)[leader].machine.figures()["messages"]
        is_stream = queue == MOVED and self.moved_type == "stream"
        arguments = {"x-stream-offset": "first"} if is_stream else {}
        consumer = await clients.Consumer.on(client, queue, 60_000, arguments=arguments)
        await consumer.received(count)
        context.record(Found(queue, [body.decode() for body in consumer.bodies]))
