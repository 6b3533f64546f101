"""This node's client of a classic or quorum queue."""

from typing import Any

import trio
from msgspec.structs import astuple

from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.tables import Table
from broker.model.errors import InvalidRequestError
from broker.model.message import Message, MessageFormat, MessageMetadata
from broker.model.option_values import MAX_MILLISECONDS
from broker.queues.base import (
    ConsumerOptions,
    ConsumerOutput,
    FetchedMessage,
    OutputRoom,
    QueueDepth,
    QueueHandle,
)
from broker.queues.fifo import operations as op
from broker.queues.fifo.deduplication import key_of
from broker.queues.fifo.delivery_bodies import DeliveryBodies
from broker.queues.fifo.precedence import rules_now
from broker.queues.fifo.rules import QueueRules
from broker.queues.fifo.runs import pack_sizes
from broker.queues.fifo.single_get import SingleGet
from broker.queues.fifo.subscription import (
    FifoSubscription,
    LocalHolders,
)
from broker.queues.shared_messages import payload_of
from cluster.interface import RaftGroups

DEAD_LETTER_WAIT_S = 1.0
DEAD_LETTER_POLL_S = 0.02


class FifoQueueHandle(QueueHandle):
    """Sends this node's operations to a queue machine, and passes its notices to consumers."""

    codec = op.CODEC
    closed_result = op.Closed

    def __init__(
        self,
        record: QueueRecord,
        groups: RaftGroups,
        catalog: CatalogView,
        bodies: DeliveryBodies,
        consumer_timeout_s: float,
    ) -> None:
        super().__init__(record, groups)
        self.holders = LocalHolders(self, self._client, bodies)
        self._catalog, self._default_consumer_timeout_s = catalog, consumer_timeout_s
        self._known_rules: tuple[int, QueueRules] | None = None  # With the version of the policies.

    @property
    def rules(self) -> QueueRules:
        """The queue's rules by this node's catalog. The machine may be a moment ahead or behind."""
        catalog = self._catalog
        if self._known_rules is None or self._known_rules[0] != catalog.now.policy_version:
            record = catalog.now.queues.get(self.record.group, self.record)
            self._known_rules = catalog.now.policy_version, rules_now(catalog, record)
        return self._known_rules[1]

    @property
    def cluster_version(self) -> int:
        """The machine version that every node can apply."""
        return self._groups.machine_version

    def consumer_timeout_s(self, arguments: Table) -> float:
        timeout_ms = arguments.get("x-consumer-timeout") or self.rules.consumer_timeout_ms
        return timeout_ms / 1000 if timeout_ms else self._default_consumer_timeout_s

    def on_notice(self, notice: Any) -> None:
        self.holders.on_notice(notice)

    def enqueue_operation(
        self, messages: list[Message], metadata: MessageMetadata
    ) -> tuple[Any, int]:
        encoded = payload_of(messages)
        sizes = [len(body) for _, _, body in messages]
        enqueue = op.Enqueue(
            MessageFormat.AMQP_0_9_1,
            encoded,
            pack_sizes(sizes),
            (len(encoded) - sum(sizes)) // len(sizes),
            metadata.persistent,
            metadata.priority,
            min(int(metadata.expiration), MAX_MILLISECONDS) if metadata.expiration else None,
        )
        if rule := self.rules.deduplication:
            enqueue.keys = b"".join([key_of(message[1], rule.header) for message in messages])
        if ids := metadata.transfer:
            once = op.EnqueueOnce(*astuple(enqueue))
            once.bcc, once.sender, once.claim, once.ids = metadata.bcc, *astuple(ids)
            return once, len(encoded) + len(metadata.bcc)
        if metadata.bcc and self.cluster_version >= op.BCC_VERSION:
            with_bcc = op.EnqueueWithBcc(*astuple(enqueue))
            with_bcc.bcc = metadata.bcc
            return with_bcc, len(encoded) + len(metadata.bcc)
        return enqueue, len(encoded)

    def accepted_count(self, result: Any, count: int) -> int:
        if result is None:
            return count
        return result.accepted if isinstance(result, op.Overflowed) else 0

    async def identity(self, proposed: int) -> int:
        """A number that no other queue has, or 0 until the cluster has been upgraded."""
        if self.cluster_version < op.TRANSFERS_VERSION:
            return 0
        result: op.NumberResult = await self.call(op.Identify(proposed))
        # A queue that is forced online keeps its state in a new group, and may use ids again.
        return result.value ^ self.record.group

    async def depth(self) -> QueueDepth:
        counts: op.Counts = await self.call(op.Count())
        return QueueDepth(counts.messages, counts.consumers)

    async def _let_dead_letters_leave(self) -> None:
        """Wait briefly for at-most-once dead letters, which a purge or deletion would discard.

        RabbitMQ forwards these as they die, so clients expect them to have left.
        """
        rules = self.rules
        if rules.dead_letter_exchange is None or rules.dead_letter_at_least_once:
            return
        if self.cluster_version >= op.DEAD_LETTER_COUNT_VERSION:
            with trio.move_on_after(DEAD_LETTER_WAIT_S):
                while (await self.call(op.CountDeadLetters())).value:
                    await trio.sleep(DEAD_LETTER_POLL_S)

    async def purge(self) -> int:
        await self._let_dead_letters_leave()
        counts: op.Counts = await self.call(op.Purge())
        return counts.messages

    async def close(self, if_unused: bool, if_empty: bool, is_strict: bool = False) -> int:
        await self._let_dead_letters_leave()
        result: op.Counts | op.Denied = await self.call(
            op.Close(if_unused, if_empty, self._actor, is_strict)
        )
        if isinstance(result, op.Denied):
            raise InvalidRequestError(f"{self.record} {result.reason}")
        return result.messages

    async def get(self, room: OutputRoom) -> FetchedMessage | None:
        return await self._fetch(room, with_bcc=False)

    async def get_to_move(self, room: OutputRoom) -> FetchedMessage | None:
        return await self._fetch(room, with_bcc=self.cluster_version >= op.BCC_VERSION)

    async def _fetch(self, room: OutputRoom, with_bcc: bool) -> FetchedMessage | None:
        while True:
            fetched = await (get := SingleGet(self.holders, room, with_bcc)).run()
            if not get.was_given_up:
                return fetched

    async def subscribe(self, options: ConsumerOptions, output: ConsumerOutput) -> FifoSubscription:
        subscription = FifoSubscription(self.holders, options, output)
        await subscription.start()
        return subscription
