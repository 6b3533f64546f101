"""What every workload is given, and what it must offer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol, Self

import trio

from chaos.checkers import Checker
from chaos.client import GUEST, C, Client, ConnectionLost, Login, connect_as
from chaos.history import Acked, Confirmed, Disconnected, Event, Published
from cluster.network import Address, Network


@dataclass(frozen=True)
class TargetCluster:
    """Tells workloads how to reach the cluster under test, and at what rate to publish."""

    network: Network
    addresses: Sequence[Address]
    login: Login = GUEST
    messages_per_s: float = 200  # From each publisher, on average.
    stall_s: float = 10  # A client that waits this long for an answer tries another node.


class WorkloadContext:
    """Gives one workload its connections, randomness and history, and the trial's signals."""

    def __init__(self, target: TargetCluster, random: Random) -> None:
        self.target = target
        self.random = random
        self.history: list[Event] = []
        self.ready = trio.Event()  # The workload sets this, and then the faults begin.
        self.faults_ended = trio.Event()  # Then send a little more, drain and return.
        self._wanted: set[str] = set()
        self._owed: set[str] = set()

    def on(self, target: TargetCluster) -> Self:
        """A context for the clients of another cluster, with the same history and signals."""
        other = copy(self)
        other.target = target
        return other

    def record(self, event: Event) -> None:
        self.history.append(event)
        match event:
            case Published(digest, is_doomed=False):
                self._wanted.add(digest)
            case Confirmed(digest) if digest in self._wanted:
                self._owed.add(digest)
            case Acked(digest):
                self._wanted.discard(digest)
                self._owed.discard(digest)

    def is_drained(self) -> bool:
        """Whether every confirmed message has been received and acknowledged."""
        return not self._owed

    async def wait_until_drained(self, linger_s: float = 1) -> None:
        """Then wait on, so that consumers get any message that should not come."""
        while not self.is_drained():
            await trio.sleep(0.1)
        await trio.sleep(linger_s)

    async def sleep_during_faults(self, seconds: float) -> bool:
        """Wait this long, or until the faults are over. Returns whether they still go on."""
        with trio.move_on_after(seconds):
            await self.faults_ended.wait()
        return not self.faults_ended.is_set()

    async def request(self, name: str, job: Callable[[Client], Awaitable[object]]) -> bool:
        """As `retry`. Returns False if an attempt got no answer, and so may take effect later."""
        attempts = 0

        async def attempt(client: Client) -> None:
            nonlocal attempts
            attempts += 1
            await job(client)

        await self.retry(name, attempt)
        return attempts == 1

    async def retry(self, name: str, job: Callable[[Client], Awaitable[object]]) -> None:
        """Run `job` on a connection to a random node, and again on another until it returns."""
        await self.retry_as(Client, self.target.addresses, name, job)

    async def retry_as(
        self,
        kind: type[C],
        addresses: Sequence[Address],
        name: str,
        job: Callable[[C], Awaitable[object]],
    ) -> None:
        network, login, stall_s = self.target.network, self.target.login, self.target.stall_s
        while True:
            address = self.random.choice(addresses)
            try:
                async with connect_as(kind, network, address, login, stall_s) as client:
                    await job(client)
                    return
            except ConnectionLost as loss:
                self.record(Disconnected(f"{name} at {address.host}", str(loss), loss.reply_code))
            await trio.sleep(self.random.uniform(0.05, 0.3))


class Workload(Protocol):
    """Clients that use one feature, and the checkers of that feature's promises."""

    @property
    def name(self) -> str: ...

    @property
    def checkers(self) -> Sequence[Checker]: ...

    async def run(self, context: WorkloadContext) -> None:
        """Set `context.ready`, work until the faults end, then finish. May be cancelled."""


class ClusterAdmin(Protocol):
    """Lets a workload set policies and observe commits. Only the simulator implements it."""

    def new_name(self, kind: str) -> str:
        """A name for a client, which no other workload has."""

    async def set_policy(self, name: str, apply_to: str, definition: Mapping[str, Any]) -> None:
        """Give one queue or exchange a policy in place of its last. Returns once it is answered."""

    def queues_that_committed(self, label: str) -> list[str]:
        """The names of the queues that have stored the message with this body, deleted or not."""


async def declare(client: Client, queue: str, queue_type: str) -> None:
    arguments = {"x-queue-type": queue_type}
    await client.call(client.channel.queue_declare, queue, durable=True, arguments=arguments)
