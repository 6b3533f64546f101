"""A dead letter or due message on its way out of a queue, and how it finds its targets."""

from dataclasses import dataclass, field
from itertools import groupby

from broker.amqp.errors import AmqpError
from broker.amqp.message import Message
from broker.amqp.properties import PERSISTENT, Traits, inspect_properties
from broker.catalog.records import QueueRecord
from broker.queues.base import Services, Target
from broker.queues.deaths import DeadLetter, dead_letter
from broker.queues.operations import Death
from broker.queues.rules import Rules
from broker.queues.waiting_room import WaitingRoom, due_letter
from broker.router import Router


@dataclass(eq=False, slots=True)
class Letter:
    """One message to forward. `LetterRouter` fills in the fields from `outgoing` on."""

    id: int
    death: Death
    stored: Message
    served: list[int]  # The groups that have confirmed their copy.
    outgoing: Message = (b"", b"", b"")
    traits: Traits = PERSISTENT
    targets: list[Target] = field(default_factory=list)
    is_unroutable: bool = False  # A letter that is to be dropped has no targets either.

    @property
    def size_bytes(self) -> int:
        return len(self.stored[1]) + len(self.stored[2])

    def unserved(self) -> list[int]:
        """The groups of the targets that still lack it."""
        groups = (target.record.group for target in self.targets)
        return [group for group in groups if group and group not in self.served]


class LetterRouter:
    """Gives one queue's letters their outgoing form and their targets, by today's bindings."""

    def __init__(self, source: QueueRecord, services: Services, router: Router) -> None:
        self._source, self._services, self._router = source, services, router

    def route(self, letters: list[Letter], rules: Rules) -> None:
        """Neighbours that differ only in their bodies are composed and routed once."""
        for _, group in groupby(letters, key=lambda letter: (letter.death, letter.stored[:2])):
            first, *alike = group
            self._route_one(first, rules)
            for letter in alike:
                letter.outgoing = *first.outgoing[:2], letter.stored[2]
                letter.traits, letter.targets = first.traits, first.targets
                letter.is_unroutable = first.is_unroutable

    def _route_one(self, letter: Letter, rules: Rules) -> None:
        letter.targets, letter.is_unroutable = [], False
        exchange, vhost = rules.dead_letter_exchange, self._source.vhost
        if exchange is None or vhost not in self._services.catalog.now.vhosts:
            return
        try:
            letter.outgoing, keys, barred, bcc = self._compose(letter, exchange, rules)
        except AmqpError as error:
            self._services.log.warning(
                "dead letter dropped", queue=self._source.name, cause=error.detail
            )
            return
        properties = letter.outgoing[1]
        found = self._router.route(vhost, exchange, keys, properties).queues
        letter.is_unroutable = not found
        letter.targets = [
            target
            for target in found
            if isinstance(target, WaitingRoom) or target.record.name not in barred
        ]
        # Only what a queue acts on, so that as many letters as possible share one operation.
        # Those that must arrive are persistent, or a classic target could drop them at a restart.
        own = inspect_properties(properties)
        persistent = own.persistent or rules.dead_letter_at_least_once
        letter.traits = Traits(persistent, own.priority, own.expiration, bcc=bcc)

    def _compose(self, letter: Letter, exchange: str, rules: Rules) -> DeadLetter:
        if letter.death is Death.DUE:
            return due_letter(letter.stored)
        key, now_ms = rules.dead_letter_routing_key, self._services.clock()
        return dead_letter(letter.stored, self._source.name, letter.death, exchange, key, now_ms)
