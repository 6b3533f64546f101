"""Direct reply-to: replies go to the requesting channel at most once, without a queue."""

from collections.abc import Callable
from contextlib import suppress
from random import Random

import trio
from xxhash import xxh3_64_hexdigest

from broker.catalog.records import QueueRecord
from broker.formats.properties import DIRECT_REPLY_TO
from broker.model.message import Message, MessageMetadata
from broker.queues.base import PublishReceipt
from cluster.interface import Peers, Procedure, Signal

PREFIX = f"{DIRECT_REPLY_TO}."
MAX_LINK_BACKLOG_BYTES = 16 << 20  # Replies to a worker this far behind are dropped.
ASK_TIMEOUT_S = 5

REPLIES = Signal("replies", tuple[str, str, list[Message]])  # Vhost, name, messages.
IS_AWAITED = Procedure("is-reply-awaited", tuple[str, str], bool)


def _prefix_of(worker: str) -> str:
    return f"{PREFIX}{xxh3_64_hexdigest(worker.encode())}."


class DirectReplyTo:
    """Gives each requesting channel a reply name, and sends replies to its worker."""

    def __init__(self, peers: Peers, random: Random) -> None:
        self._peers, self._random = peers, random
        self._callers: dict[tuple[str, str], Callable[[list[Message]], None]] = {}
        self._peers.listen(REPLIES, lambda _, sent: self._deliver(*sent))
        self._peers.serve(IS_AWAITED, self._is_awaited_here)

    def open(self, vhost: str, deliver: Callable[[list[Message]], None]) -> str:
        """The name to reply to. It says which worker the caller is on, and cannot be guessed."""
        name = _prefix_of(self._peers.name) + self._random.randbytes(16).hex()
        self._callers[vhost, name] = deliver
        return name

    def close(self, vhost: str, name: str) -> None:
        del self._callers[vhost, name]

    def _worker_of(self, name: str) -> str | None:
        workers = self._peers.workers()
        return next((worker for worker in workers if name.startswith(_prefix_of(worker))), None)

    def send(self, vhost: str, name: str, messages: list[Message]) -> None:
        worker = self._worker_of(name)
        if worker == self._peers.name:
            self._deliver(vhost, name, messages)
        elif worker and self._peers.backlog_bytes(worker) < MAX_LINK_BACKLOG_BYTES:
            self._peers.tell(worker, REPLIES, (vhost, name, messages))

    def _deliver(self, vhost: str, name: str, messages: list[Message]) -> None:
        if deliver := self._callers.get((vhost, name)):
            deliver(messages)

    async def is_awaited(self, vhost: str, name: str) -> bool:
        worker = self._worker_of(name)
        if worker is None:
            return False
        with suppress(ConnectionError), trio.move_on_after(ASK_TIMEOUT_S):
            return await self._peers.call(worker, IS_AWAITED, (vhost, name))
        return False

    async def _is_awaited_here(self, caller: tuple[str, str]) -> bool:
        return caller in self._callers


class ReplyTarget:
    """Passes a routed reply to `DirectReplyTo`.

    The reply is confirmed whether or not its caller is still there.
    """

    def __init__(self, replies: DirectReplyTo, vhost: str, name: str) -> None:
        self.record = QueueRecord(vhost, name, "reply", durable=False)
        self._replies = replies

    def publish(
        self,
        messages: list[Message],
        size_bytes: int,
        metadata: MessageMetadata,
        receipt: PublishReceipt,
    ) -> None:
        self._replies.send(self.record.vhost, self.record.name, messages)
        receipt.resolve(len(messages))
