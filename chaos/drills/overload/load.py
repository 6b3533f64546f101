"""What every kind of client uses: its queues, its allowance of disk, and its accounts."""

import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import trio

from chaos.client import ConnectionLost
from chaos.clusters.base import Node
from chaos.drills.overload import frames
from chaos.drills.overload.raw_clients import VHOST, RawClient, ask, connect, http_request
from storage.limits import MIB

STORED_BYTES = 200 * MIB  # By one load on each node.
NAMES_A_LIMIT = re.compile(r"limit|memory|at most|max[-_ ]|too large", re.IGNORECASE)

Client = Callable[[], Awaitable[None]]
Clients = Sequence[Client]


@dataclass
class Load:
    """Declares the queues of one kind of client for a round, and counts what its clients did.

    They use `node`, which also leads their queue if they have only one. `other` is another node.
    """

    name: str
    node: Node
    other: Node
    storable_bytes: int = STORED_BYTES
    queues: list[str] = field(default_factory=list)  # Each gets every confirmed message.
    confirmed: int = 0
    nacked: int = 0
    consumed: int = 0
    refusals: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)  # Endings that name no limit.

    async def declare(self, kind: str, **arguments: object) -> str:
        """Declare the queue for the confirmed messages. It has the name of the load."""
        self.queues = [self.name]
        await self.define(queues=[queue_record(self.name, kind, **arguments)])
        return self.name

    async def declare_fan_out(self, kind: str, count: int) -> str:
        """Declare an exchange with that many queues, and return its name."""
        self.queues = [f"{self.name}-{number}" for number in range(count)]
        await self.define(
            exchanges=[{"name": self.name, "type": "fanout"}],
            queues=[queue_record(q, kind, queue_leader_locator="balanced") for q in self.queues],
            bindings=[binding_record(self.name, name) for name in self.queues],
        )
        return self.name

    async def define(self, **sections: Sequence[Mapping[str, Any]]) -> None:
        body = json.dumps(sections).encode()
        await ask(self.node, http_request(self.node, "POST", f"/api/definitions/{VHOST}", body))

    def may_store(self, size_bytes: int) -> bool:
        """Take that much from the allowance of disk, if any is left."""
        has_room = self.storable_bytes > 0
        self.storable_bytes -= size_bytes
        return has_room

    async def publish(
        self, client: RawClient, messages: Sequence[bytes], stall_s: float = 0
    ) -> None:
        await client.publish(messages, self._count_answers, stall_s)

    def publisher(self, messages: Sequence[bytes], stall_s: float = 0) -> Client:
        """A client that sends those and waits for their confirms, again and again."""
        stored_bytes = sum(map(len, messages)) * len(self.queues)

        async def publish() -> None:
            async with connect(self.node) as client:
                while self.may_store(stored_bytes):
                    await self.publish(client, messages, stall_s)

        return publish

    async def fill(self, count: int, size_bytes: int) -> None:
        """Put a backlog into the queue."""
        message, step = frames.publish(size_bytes, self.name), min(5000, 4 * MIB // size_bytes)
        async with connect(self.node) as client:
            for sent in range(0, count, step):
                await self.publish(client, [message] * min(step, count - sent))

    @contextmanager
    def counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except ConnectionLost as ending:
            counts = self.refusals if NAMES_A_LIMIT.search(str(ending)) else self.errors
            counts[re.sub(r"\d{5,}", "N", str(ending))] += 1

    async def run(self, clients: Clients) -> None:
        """Run them side by side, until each has finished or has been refused."""

        async def run_one(client: Client) -> None:
            with self.counting_refusals():
                await client()

        async with trio.open_nursery() as nursery:
            for client in clients:
                nursery.start_soon(run_one, client)

    def count_missing(self, depths: Mapping[str, int]) -> int:
        """How many copies of confirmed messages were neither consumed nor are in their queues."""
        owed = self.confirmed - self.consumed
        return sum(max(0, owed - depths.get(queue, 0)) for queue in self.queues)

    def _count_answers(self, is_confirm: bool, count: int) -> None:
        if is_confirm:
            self.confirmed += count
        else:
            self.nacked += count


def queue_record(name: str, kind: str, **arguments: object) -> dict[str, Any]:
    """`max_priority=2` means `x-max-priority: 2`."""
    arguments = {"queue_type": kind, "queue_leader_locator": "client-local", **arguments}
    table = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
    if kind == "quorum":
        table["x-delivery-limit"] = -1  # A message that is requeued often must stay.
    return {"name": name, "durable": True, "arguments": table}


def binding_record(exchange: str, queue: str, **arguments: str) -> dict[str, Any]:
    route = {"source": exchange, "destination": queue, "destination_type": "queue"}
    return route | {"routing_key": "", "arguments": arguments}


@dataclass(frozen=True)
class Kind:
    """A kind of client, with the values from which each of its parameters is drawn.

    `prepare` takes a load and the parameters, makes what the clients need, and returns them.
    """

    prepare: Callable[..., Awaitable[Clients]]
    choices: Mapping[str, Sequence[object]]

    @property
    def name(self) -> str:
        return self.prepare.__name__.replace("_", "-")


def kind(**choices: Sequence[object]) -> Callable[..., Kind]:
    return partial(Kind, choices=choices)
