"""Sending and receiving in AMQP 1.0, where the outcome `accepted` is the confirm."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import trio
import xxhash

from broker.protocols.amqp10 import performatives as p
from chaos.amqp10_client import Amqp10Client, ClientLink, durable
from chaos.checkers import QUEUE_CHECKERS, Checker
from chaos.client import ConnectionLost
from chaos.history import Acked, Confirmed, Delivered, Misbehaved, Published
from chaos.workloads.base import WorkloadContext, declare

_BODY_BYTES = (*[300] * 19, 10_000)  # The largest takes several frames.
_RETURNS = p.Released(), p.Modified(True, False, {"x-opt-tried": True})


@dataclass(frozen=True)
class Amqp10Traffic:
    """Runs senders and receivers on one quorum queue.

    Receivers raise and lower their credit, drain, give messages back and detach with some held.
    """

    name: str  # Also the name of the queue.
    checkers: Sequence[Checker] = QUEUE_CHECKERS

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("declarer", partial(declare, queue=self.name, queue_type="quorum"))
        context.ready.set()
        send = partial(self._send_until_faults_end, context, count(1))
        async with trio.open_nursery() as receivers:
            for name in ("receiver1", "receiver2"):
                receivers.start_soon(self._receive_for_ever, context, name)
            async with trio.open_nursery() as senders:
                for name in ("sender1", "sender2"):
                    senders.start_soon(_retry, context, name, send)
            await context.wait_until_drained()
            receivers.cancel_scope.cancel()

    async def _send_until_faults_end(
        self, context: WorkloadContext, connections: Iterator[int], client: Amqp10Client
    ) -> None:
        link, random = await client.sender(f"/queues/{self.name}"), context.random
        channel, tags, is_last = f"connection{next(connections)}", count(1), False
        while not is_last:
            await client.until(lambda: link.credit, "credit")
            is_last, digests = context.faults_ended.is_set(), {}
            for _ in range(min(random.randint(1, 15), link.credit)):
                tag = next(tags)
                body = f"{channel}/{tag}".encode() + random.randbytes(random.choice(_BODY_BYTES))
                digest = digests[client.publish(link, durable(body))] = _digest_of(body)
                context.record(Published(digest, self.name, channel, tag))
            await _await_outcomes(context, client, digests)
            await client.pause(len(digests) / context.target.messages_per_s)

    async def _receive_for_ever(self, context: WorkloadContext, name: str) -> None:
        while True:
            await _retry(context, name, partial(self._receive_a_while, context, name))

    async def _receive_a_while(
        self, context: WorkloadContext, name: str, client: Amqp10Client
    ) -> None:
        random = context.random
        client.window = random.choice((8, client.window))
        link, most_allowed = await client.receiver(f"/queues/{self.name}", 0), 0
        leave_at_s = trio.current_time() + random.uniform(0.5, 5)
        while (left_s := leave_at_s - trio.current_time()) > 0:
            credit = 200 if context.faults_ended.is_set() else random.choice((0, 5, 200, 200))
            most_allowed = max(most_allowed, link.delivery_count + credit)
            if client.window > credit * 3 and random.random() < 0.1:
                await client.drain(link, credit)
            else:
                client.grant(link, credit)
                await client.pause(min(left_s, 0.3), unless=lambda: link.messages)
            if link.delivery_count > most_allowed:
                context.record(Misbehaved(name, "it got more messages than its credit allowed"))
            self._settle(context, name, client, link)
            # Pausing builds a backlog, so that faults find messages that only the broker has.
            if not context.faults_ended.is_set() and random.random() < 0.05:
                await client.pause(random.uniform(0.1, 1))
        await client.detach(link)

    def _settle(
        self, context: WorkloadContext, name: str, client: Amqp10Client, link: ClientLink
    ) -> None:
        first_id, is_in_ranges = None, context.random.random() < 0.5
        while link.messages:
            received = link.messages.popleft()
            digest, is_first = _digest_of(received.body), received.is_first
            context.record(Delivered(digest, self.name, name, not is_first))
            if is_first and not is_in_ranges and context.random.random() < 0.1:
                client.settle(received.id, received.id, context.random.choice(_RETURNS))
                continue
            context.record(Acked(digest))
            first_id = received.id if first_id is None else first_id
            if not (is_in_ranges and link.messages):
                client.settle(first_id, received.id, p.Accepted())
                first_id = None


def _digest_of(body: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(body)


async def _await_outcomes(
    context: WorkloadContext, client: Amqp10Client, digests: dict[int, str]
) -> None:
    try:
        await client.until(lambda: len(client.outcomes) == len(digests), "outcomes")
    finally:
        outcomes, client.outcomes = client.outcomes, {}
        accepted = [each for each, state in outcomes.items() if isinstance(state, p.Accepted)]
        for delivery_id in accepted:
            context.record(Confirmed(digests[delivery_id]))
    if len(accepted) < len(digests):
        raise ConnectionLost("a message was not accepted")


async def _retry(
    context: WorkloadContext, name: str, job: Callable[[Amqp10Client], Awaitable[None]]
) -> None:
    await context.retry_as(Amqp10Client, context.target.addresses, name, job)
