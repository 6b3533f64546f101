"""A classic queue whose only copy may be destroyed. The broker must then say so."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from chaos import checkers
from chaos.checkers import Checker, Violation
from chaos.client import Client, ConnectionLost
from chaos.history import Acked, Confirmed, Event, History, Published, select
from chaos.workloads.base import WorkloadContext, declare
from chaos.workloads.labelled import LabelledConsumer, LabelledPublisher, PublishOptions
from chaos.workloads.routing import delete

_LOST = "has lost its only copy"


class ReportedLost(Event, frozen=True):
    """The broker has told a client that the queue's only copy is gone."""

    queue: str
    was_harmed: bool  # Whether a fault had in fact damaged that copy.


def a_loss_is_always_reported(history: History) -> Iterator[Violation]:
    """Every confirmed message is delivered, unless its queue is reported as lost for a reason."""
    lost = {event.queue for event in select(history, ReportedLost) if event.was_harmed}
    queues = {event.digest: event.queue for event in select(history, Published)}
    acked = {event.digest for event in select(history, Acked)}
    for confirm in select(history, Confirmed):
        if confirm.digest not in acked and (queue := queues[confirm.digest]) not in lost:
            what = f"{queue} never gave {confirm.digest}, and no loss of its disk was reported"
            yield Violation(confirm.at_s, what)


def a_lost_queue_confirms_nothing(history: History) -> Iterator[Violation]:
    lost: set[str] = set()
    sent_after_loss: set[str] = set()
    for event in history:
        match event:
            case ReportedLost(queue):
                lost.add(queue)
            case Published(digest, queue) if queue in lost:
                sent_after_loss.add(digest)
            case Confirmed(digest) if digest in sent_after_loss:
                yield Violation(event.at_s, f"{digest} was confirmed by a queue that is lost")


@dataclass(frozen=True)
class SoleCopy:
    """Fills a classic queue and empties it after the faults. If it is lost, a new one follows."""

    name: str
    was_harmed: Callable[[str], bool]  # By the name of a queue.
    checkers: Sequence[Checker] = (
        a_loss_is_always_reported,
        a_lost_queue_confirms_nothing,
        checkers.only_what_was_sent_is_delivered,
        checkers.each_publisher_keeps_its_order,
        checkers.the_broker_keeps_to_the_protocol,
        checkers.work_resumes_after_the_faults,
    )

    async def run(self, context: WorkloadContext) -> None:
        for number in count(1):
            queue = f"{self.name}-{number}"
            await context.retry("declarer", partial(declare, queue=queue, queue_type="classic"))
            context.ready.set()
            clients = _QueueClients(context, queue)
            await context.retry("publisher", partial(clients.unless_lost, clients.fill))
            await context.retry("receiver", partial(clients.unless_lost, clients.empty))
            if not clients.is_lost:
                return
            context.record(ReportedLost(queue, self.was_harmed(queue)))
            for _ in range(3):
                await context.retry("publisher", clients.publish_once)
            await delete(context, queue)


class _QueueClients:
    """Fills and empties one queue, and notices when the broker reports it as lost."""

    def __init__(self, context: WorkloadContext, queue: str) -> None:
        self.is_lost = False
        self._context, self._queue = context, queue
        self._sender = LabelledPublisher(
            context, f"{queue}-publisher", partial(PublishOptions, queue, "", queue)
        )
        self._receiver = LabelledConsumer(context, queue)
        self._confirmed: set[str] = set()
        self._sender.on_confirmed = self._confirmed.add

    async def unless_lost(self, job: Callable[[Client], Awaitable[None]], client: Client) -> None:
        """A passive declaration comes first, since a nack or a cancellation gives no reason."""
        if self.is_lost:
            return
        try:
            await client.call(client.channel.queue_declare, self._queue, passive=True)
            await job(client)
        except ConnectionLost as loss:
            self.is_lost = _LOST in str(loss)
            raise

    async def fill(self, client: Client) -> None:
        await self._sender.attach(client)
        nacks, is_last = self._sender.nacks, False
        while not is_last:
            is_last = self._context.faults_ended.is_set()
            await self._sender.send_burst(client)
            if is_last:
                await self._sender.await_answers(client)
            if self._sender.nacks > nacks:
                raise ConnectionLost("a publish was nacked")

    async def empty(self, client: Client) -> None:
        await self._receiver.consume(lambda: self._confirmed <= self._receiver.labels, client)

    async def publish_once(self, client: Client) -> None:
        await self._sender.attach(client)
        await self._sender.send_burst(client)
        await self._sender.await_answers(client)
