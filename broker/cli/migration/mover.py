"""What the movers of queues and of streams share: their counts, and what a failure leads to."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from broker.bridges.errors import RemoteError
from broker.cli.backups.client import ClusterClient
from broker.cli.backups.loading import QueueLoader
from broker.cli.backups.manifest import Named
from broker.cli.migration.connections import Connections
from broker.cli.migration.old_cluster import OldCluster, OldQueue
from broker.formats.backups import MAX_ITEMS
from broker.model.errors import BrokerError, FatalError
from broker.protocols.amqp091.errors import ReplyCode

PREFETCH = 2 * MAX_ITEMS  # One batch arrives while another is being stored.
ATTEMPTS = 3
RETRY_S = 1


class NotStoredError(BrokerError):
    """Leveret has refused some messages, or has been away for too long."""


@contextmanager
def storing() -> Iterator[None]:
    try:
        yield
    except FatalError as error:
        raise NotStoredError(str(error)) from None


@dataclass
class MoverContext:
    """Holds what every mover of one run uses."""

    old: OldCluster
    connections: Connections
    target: ClusterClient
    identity: int  # Of the old cluster.
    stopping: trio.Event


class Mover(ABC):
    """Brings over the messages of one queue or stream, in passes."""

    def __init__(self, queue: OldQueue, context: MoverContext) -> None:
        self.queue, self._context = queue, context
        self.moved = self.redelivered = self.left = 0
        self.problem: str | None = None
        self.is_deleted = False
        # RabbitMQ drops a message that returns to its quorum queue too often. So once Leveret has
        # refused one, this run does not take it again.
        self.has_given_up = False

    def _loader_for(self, source: int) -> QueueLoader:
        queue = self.queue
        named = Named(vhost=queue.vhost, kind=queue.kind, name=queue.name)
        return QueueLoader(self._context.target, named, source, may_merge=True)

    @abstractmethod
    async def _count(self) -> None:
        """Set `left`."""

    @abstractmethod
    async def _check(self) -> None:
        """Raise if Leveret would refuse the messages."""

    @abstractmethod
    async def _move(self) -> None:
        """Move at least what is there now, unless the run is stopping."""

    async def count(self) -> None:
        with self._noting_failure():
            await self._count()

    async def check(self) -> None:
        with self._noting_failure():
            await self._check()

    async def make_pass(self) -> None:
        for attempt in range(ATTEMPTS):
            if self.has_given_up or self._context.stopping.is_set():
                return
            await trio.sleep(attempt * RETRY_S)
            with self._noting_failure():
                await self._move()
                self.problem = None
            if self.problem is None:
                return

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
            self.is_deleted = False
        except RemoteError as error:
            # RabbitMQ gives this code for a queue whose node is down too, but in other words.
            self.is_deleted = error.code == ReplyCode.NOT_FOUND and "- no queue " in error.detail
            self.problem = None if self.is_deleted else error.detail
            if self.is_deleted:
                self.left = 0
        except BrokerError as error:
            self.problem, self.has_given_up = error.detail, True
        except FatalError as error:  # The old cluster's management API has failed.
            self.problem = str(error)
