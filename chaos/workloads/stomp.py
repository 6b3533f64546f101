"""Sending and subscribing in STOMP, where a receipt is the confirm."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import trio
import xxhash

from chaos.checkers import QUEUE_CHECKERS, Checker
from chaos.history import Acked, Confirmed, Delivered, Published
from chaos.stomp_client import StompClient
from chaos.workloads.base import WorkloadContext, declare
from cluster.network import Address

PORT = 61613


@dataclass(frozen=True)
class StompTraffic:
    """Runs senders and subscribers on one quorum queue.

    Senders ask for a receipt for each message, or for a COMMIT. Subscribers use both modes of ACK.
    """

    name: str  # Also the name of the queue.
    checkers: Sequence[Checker] = QUEUE_CHECKERS

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("declarer", partial(declare, queue=self.name, queue_type="quorum"))
        context.ready.set()
        connections = count(1)
        async with trio.open_nursery() as subscribers:
            for name in ("subscriber1", "subscriber2"):
                subscribers.start_soon(self._subscribe_for_ever, context, name)
            async with trio.open_nursery() as senders:
                for name in ("sender1", "sender2"):
                    send = partial(self._send_until_faults_end, context, connections)
                    senders.start_soon(_retry, context, name, send)
            await context.wait_until_drained()
            subscribers.cancel_scope.cancel()

    async def _send_until_faults_end(
        self, context: WorkloadContext, connections: Iterator[int], client: StompClient
    ) -> None:
        channel, tags, is_last = f"connection{next(connections)}", count(1), False
        while not is_last:
            is_last, burst = context.faults_ended.is_set(), context.random.randint(1, 15)
            bodies = {}
            for _ in range(burst):
                tag = next(tags)
                body = f"{channel}/{tag}".encode() + context.random.randbytes(300)
                bodies[digest := xxhash.xxh3_128_hexdigest(body)] = body
                context.record(Published(digest, self.name, channel, tag))
            send = self._commit if context.random.random() < 0.3 else self._send_each
            await send(context, client, bodies)
            await client.pause(burst / context.target.messages_per_s)

    async def _send_each(
        self, context: WorkloadContext, client: StompClient, bodies: dict[str, bytes]
    ) -> None:
        for digest, body in bodies.items():
            client.send("SEND", {**self._headers, "receipt": digest}, body)
        try:
            await client.until(lambda: len(client.receipts) == len(bodies), "receipts")
        finally:
            while client.receipts:
                context.record(Confirmed(client.receipts.pop()))

    async def _commit(
        self, context: WorkloadContext, client: StompClient, bodies: dict[str, bytes]
    ) -> None:
        kept, dropped = {"transaction": "kept"}, {"transaction": "dropped"}
        client.send("BEGIN", kept)
        client.send("BEGIN", dropped)
        for body in bodies.values():
            client.send("SEND", self._headers | kept, body)
        client.send("SEND", self._headers | dropped, b"nobody may receive this")
        client.send("ABORT", dropped)
        await client.call("COMMIT", kept)
        for digest in bodies:
            context.record(Confirmed(digest))

    @property
    def _headers(self) -> dict[str, str]:
        return {"destination": f"/amq/queue/{self.name}", "persistent": "true"}

    async def _subscribe_for_ever(self, context: WorkloadContext, name: str) -> None:
        while True:
            await _retry(context, name, partial(self._subscribe_a_while, context, name))

    async def _subscribe_a_while(
        self, context: WorkloadContext, name: str, client: StompClient
    ) -> None:
        random = context.random
        mode, prefetch = random.choice(("client", "client-individual")), random.choice(("5", "200"))
        terms = {"id": "s", "ack": mode, "prefetch-count": prefetch}
        await client.call("SUBSCRIBE", {"destination": self._headers["destination"], **terms})
        leave_at_s = trio.current_time() + random.uniform(0.5, 5)
        while (left_s := leave_at_s - trio.current_time()) > 0:
            await client.pause(left_s, unless=lambda: client.messages)
            self._settle(context, name, client, is_cumulative=mode == "client")
            # Pausing builds a backlog, so that faults find messages that only the broker has.
            if not context.faults_ended.is_set() and random.random() < 0.1:
                await client.pause(random.uniform(0.1, 1))
        await client.pause(0)

    def _settle(
        self, context: WorkloadContext, name: str, client: StompClient, is_cumulative: bool
    ) -> None:
        while client.messages:
            _, headers, body = client.messages.popleft()
            digest, is_again = xxhash.xxh3_128_hexdigest(body), headers["redelivered"] == "true"
            context.record(Delivered(digest, self.name, name, is_again))
            if not (is_cumulative or is_again) and context.random.random() < 0.1:
                client.send("NACK", {"id": headers["ack"]})
                continue
            context.record(Acked(digest))
            if not (is_cumulative and client.messages):
                client.send("ACK", {"id": headers["ack"]})


async def _retry(
    context: WorkloadContext, name: str, job: Callable[[StompClient], Awaitable[None]]
) -> None:
    addresses = [Address(host, PORT) for host, _ in context.target.addresses]
    await context.retry_as(StompClient, addresses, name, job)
