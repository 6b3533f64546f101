"""Finds the targets of dead letters, and of delayed messages that are due."""

from dataclasses import dataclass, field
from itertools import groupby

from structlog.typing import FilteringBoundLogger

from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.properties import PERSISTENT, inspect_properties
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageMetadata
from broker.pacing import paced
from broker.queues.base import RouteTarget
from broker.queues.fifo.delayed_messages import DelayedMessages, due_message
from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.rules import QueueRules
from broker.queues.fifo.x_death import RepublishedMessage, dead_letter
from broker.queues.router import Router
from raft.replica import WallClock


@dataclass(eq=False, slots=True)
class OutgoingDeadLetter:
    """One message to forward. `DeadLetterRouter` fills in the fields from `outgoing` on."""

    id: int
    death: DeadLetterReason
    stored: Message
    confirmed_by: list[int]  # The groups that have confirmed their copy.
    outgoing: Message = (b"", b"", b"")
    metadata: MessageMetadata = PERSISTENT
    targets: list[RouteTarget] = field(default_factory=list)
    is_unroutable: bool = False  # A message that is to be dropped also has no targets.

    @property
    def size_bytes(self) -> int:
        return len(self.stored[1]) + len(self.stored[2])

    def unconfirmed_targets(self) -> list[int]:
        """Return the groups of the targets that have not confirmed this message."""
        groups, confirmed = (target.record.group for target in self.targets), {*self.confirmed_by}
        return [group for group in groups if group and group not in confirmed]


class DeadLetterRouter:
    """Builds each dead letter's outgoing message, and routes it by the current bindings."""

    def __init__(
        self, catalog: CatalogView, router: Router, clock: WallClock, log: FilteringBoundLogger
    ) -> None:
        self._catalog, self._router, self._clock, self._log = catalog, router, clock, log

    async def route(
        self, source: QueueRecord, dead_letters: list[OutgoingDeadLetter], rules: QueueRules
    ) -> None:
        """Fill in each one's targets.

        Neighbours that differ only in their bodies are routed once.
        """
        groups = groupby(dead_letters, key=lambda letter: (letter.death, letter.stored[:2]))
        async for _, group in paced(groups):
            first, *alike = group
            self._route_one(source, first, rules)
            for letter in alike:
                letter.outgoing = *first.outgoing[:2], letter.stored[2]
                letter.metadata, letter.targets = first.metadata, first.targets
                letter.is_unroutable = first.is_unroutable

    def _route_one(
        self, source: QueueRecord, letter: OutgoingDeadLetter, rules: QueueRules
    ) -> None:
        letter.targets, letter.is_unroutable = [], False
        exchange, vhost = rules.dead_letter_exchange, source.vhost
        if exchange is None or vhost not in self._catalog.now.vhosts:
            return
        try:
            letter.outgoing, keys, cycle_queues, bcc = self._compose(
                source, letter, exchange, rules
            )
        except BrokerError as error:
            self._log.warning("dead letter dropped", queue=source.name, cause=error.detail)
            return
        properties = letter.outgoing[1]
        found = self._router.route(vhost, exchange, keys, properties).queues
        letter.is_unroutable = not found
        letter.targets = [
            target
            for target in found
            if isinstance(target, DelayedMessages) or target.record.name not in cycle_queues
        ]
        # Keep only the metadata that a queue acts on, so that many messages share one operation.
        # At-least-once dead letters are persistent, or a classic target could drop them at a
        # restart.
        own = inspect_properties(properties)
        persistent = own.persistent or rules.dead_letter_at_least_once
        letter.metadata = MessageMetadata(persistent, own.priority, own.expiration, bcc=bcc)

    def _compose(
        self, source: QueueRecord, letter: OutgoingDeadLetter, exchange: str, rules: QueueRules
    ) -> RepublishedMessage:
        if letter.death is DeadLetterReason.DUE:
            return due_message(letter.stored)
        key, now_ms = rules.dead_letter_routing_key, self._clock()
        return dead_letter(letter.stored, source.name, letter.death, exchange, key, now_ms)
