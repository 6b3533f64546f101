"""Forwards dead letters, and delayed messages when due, from the queues that this node leads.

It holds them as a consumer would, and settles each once its targets have answered. If this node
dies meanwhile, the queue takes back those that must arrive at least once.
"""

from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import trio

from broker.amqp.errors import AmqpError
from broker.amqp.message import Message
from broker.amqp.properties import Traits, inspect_properties
from broker.queues import operations as op
from broker.queues.base import Receipt, Services, Target
from broker.queues.deaths import DeadLetter, dead_letter
from broker.queues.directory import Queues
from broker.queues.handle import FifoQueue
from broker.queues.machine import QueueMachine
from broker.queues.rules import Rules
from broker.queues.subscription import Hold
from broker.queues.waiting_room import WaitingRoom, due_letter, record_of
from broker.router import Router

MAX_HELD = 2000  # Per queue, while their targets are slow, full or missing.
MAX_HELD_BYTES = 8 << 20
RETRY_S = 1.0
RETRY_BATCH = 200


@dataclass
class _Letter:
    hold: Hold
    delivery: op.Delivery
    position: int
    served: set[int]  # The groups that have their copy.
    waiting: int = 0
    has_failed: bool = False
    is_doubted: bool = False  # It found no queue once, and this node has caught up since.

    @property
    def message(self) -> Message:
        return self.delivery.messages[self.position]

    @property
    def size_bytes(self) -> int:
        return self.delivery.size_bytes // self.delivery.count


def _likeness(letter: _Letter) -> object:
    return letter.delivery.death, letter.message[:2]


class _Routed(NamedTuple):
    address: bytes
    properties: bytes
    traits: Traits
    targets: list[Target]
    has_route: bool  # Even if only into a cycle.


class _Courier:
    """Serves one queue."""

    def __init__(
        self, queue: FifoQueue, machine: QueueMachine, services: Services, router: Router
    ) -> None:
        self.machine = machine
        self._queue, self._services, self._router = queue, services, router
        self._is_taking = False
        self._held = self._held_bytes = 0
        self._to_retry: list[_Letter] = []
        self._unrouted: list[_Letter] = []
        self._done: dict[Hold, list[tuple[int, int]]] = {}

    @property
    def _rules(self) -> Rules:
        return self.machine.state.rules

    def collect(self) -> None:
        if not self._is_taking and self._held < MAX_HELD and self._held_bytes < MAX_HELD_BYTES:
            self._is_taking = True
            hold = Hold(self._queue, next(self._queue.holder_numbers))
            self._queue.submit(op.TakeDeadLetters(hold.number), partial(self._on_taken, hold))

    def _on_taken(self, hold: Hold, result: object) -> None:
        self._is_taking = False
        letters = [
            _Letter(hold, delivery, position, set())
            for delivery in (result.deliveries if isinstance(result, op.DeadLetters) else ())
            for position in range(len(delivery.messages))
        ]
        self._held += len(letters)
        self._held_bytes += sum(letter.size_bytes for letter in letters)
        self._send_all(letters)

    def _send_all(self, letters: list[_Letter]) -> None:
        """Neighbours that differ only in their bodies are composed and routed once."""
        exchange, catalog = self._rules.dead_letter_exchange, self._services.catalog.now
        if record_of(catalog, self._queue.record.group) is None:
            exchange = None
        for _, alike in groupby(letters, key=_likeness):
            batch = list(alike)
            routed = None if exchange is None else self._route(batch[0], exchange)
            for letter in batch:
                if routed:
                    self._send(letter, routed)
                else:
                    self._finish(letter)

    def _compose(self, letter: _Letter, exchange: str) -> DeadLetter:
        death, key = letter.delivery.death, self._rules.dead_letter_routing_key
        assert death is not None
        if death is op.Death.DUE:
            return due_letter(letter.message)
        queue, now_ms = self._queue.record.name, self._services.clock()
        return dead_letter(letter.message, queue, death, exchange, key, now_ms)

    def _route(self, letter: _Letter, exchange: str) -> _Routed | None:
        try:
            (address, properties, _), keys, barred = self._compose(letter, exchange)
        except AmqpError as error:
            self._services.log.warning(
                "dead letter dropped", queue=self._queue.record.name, cause=error.detail
            )
            return None
        found = self._router.route(self._queue.record.vhost, exchange, keys, properties).queues
        targets = [t for t in found if isinstance(t, WaitingRoom) or t.record.name not in barred]
        traits = inspect_properties(properties)
        if self._rules.dead_letter_at_least_once:  # Or a classic target could drop it at restart.
            traits = traits._replace(persistent=True)
        return _Routed(address, properties, traits, targets, bool(found))

    def _send(self, letter: _Letter, routed: _Routed) -> None:
        if not routed.has_route:
            self._on_unrouted(letter)
            return
        message = routed.address, routed.properties, letter.message[2]
        targets = [target for target in routed.targets if target.record.group not in letter.served]
        letter.waiting, letter.has_failed = len(targets), False
        for target in targets:
            receipt = Receipt(1, 1, partial(self._on_answer, letter, target.record.group))
            target.publish([message], len(message[1]) + len(message[2]), routed.traits, receipt)
        if not targets:
            self._finish(letter)

    def _on_unrouted(self, letter: _Letter) -> None:
        """Only a dead letter that must arrive waits for a target to appear."""
        if self._rules.dead_letter_at_least_once and letter.delivery.death is not op.Death.DUE:
            self._retry_later(letter)
        elif letter.is_doubted:
            self._finish(letter)
        else:
            if not self._unrouted:
                self._services.nursery.start_soon(self._look_again)
            self._unrouted.append(letter)

    async def _look_again(self) -> None:
        """A leader that has just returned may not know of every binding yet."""
        letters, self._unrouted = self._unrouted, []
        is_current = await self._services.catalog.catch_up()
        for letter in letters:
            letter.is_doubted = is_current or not self._rules.dead_letter_at_least_once
        self._send_all(letters)

    def _on_answer(self, letter: _Letter, group: int, receipt: Receipt) -> None:
        if receipt.accepted:
            letter.served.add(group)
        letter.has_failed |= not receipt.accepted
        letter.waiting -= 1
        if not letter.waiting:
            self._conclude(letter)

    def _conclude(self, letter: _Letter) -> None:
        if letter.has_failed and self._rules.dead_letter_at_least_once:
            self._retry_later(letter)
        else:
            self._finish(letter)

    def _retry_later(self, letter: _Letter) -> None:
        self._to_retry.append(letter)
        self._services.timers.ring_within(self, RETRY_S, self._retry)

    def _retry(self) -> None:
        letters, self._to_retry = self._to_retry, []
        self._services.nursery.start_soon(self._send_in_pieces, letters)

    async def _send_in_pieces(self, letters: list[_Letter]) -> None:
        for start in range(0, len(letters), RETRY_BATCH):
            self._send_all(letters[start : start + RETRY_BATCH])
            await trio.lowlevel.checkpoint()

    def _finish(self, letter: _Letter) -> None:
        self._held -= 1
        self._held_bytes -= letter.size_bytes
        ranges = self._done.setdefault(letter.hold, [])
        if (
            ranges
            and letter.position
            and sum(ranges[-1]) == letter.delivery.first + letter.position
        ):
            ranges[-1] = ranges[-1][0], ranges[-1][1] + 1
        else:
            ranges.append((letter.delivery.first + letter.position, 1))
        self._services.cluster.host.turn.soon(self._settle)

    def _settle(self) -> None:
        done, self._done = self._done, {}
        for hold, ranges in done.items():
            hold.settle(op.Outcome.DONE, ranges)


class DeadLetterOffice:
    def __init__(self, services: Services, queues: Queues, router: Router) -> None:
        self._services, self._queues, self._router = services, queues, router
        self._couriers: dict[int, _Courier] = {}
        services.cluster.on_group_deleted.append(self._forget)

    def _forget(self, group: int) -> None:
        self._couriers.pop(group, None)

    def collect(self, group: int, machine: QueueMachine) -> None:
        """The queue has dead letters that nobody holds."""
        if group not in self._couriers:
            record = record_of(self._services.catalog.now, group)
            queue = self._queues.open(record) if record else None
            if not isinstance(queue, FifoQueue):
                return
            self._couriers[group] = _Courier(queue, machine, self._services, self._router)
        courier = self._couriers[group]
        courier.machine = machine
        courier.collect()
