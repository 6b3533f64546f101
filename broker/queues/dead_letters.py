"""Forwards the dead letters of the queues that this node leads.

It holds them as a consumer would, and settles each once its targets have answered. If this node
dies meanwhile, the queue takes back those that must arrive at least once.
"""

from dataclasses import dataclass
from functools import partial

from broker.amqp.errors import AmqpError
from broker.amqp.properties import inspect_properties
from broker.queues import operations as op
from broker.queues.base import Receipt, Services
from broker.queues.deaths import DeadLetter, dead_letter
from broker.queues.directory import Queues
from broker.queues.handle import FifoQueue
from broker.queues.machine import QueueMachine
from broker.queues.rules import Rules
from broker.queues.subscription import Hold
from broker.router import Router

MAX_HELD = 10_000  # Per queue, while their targets are slow, full or missing.
MAX_HELD_BYTES = 8 << 20
RETRY_S = 1.0


@dataclass
class _Letter:
    hold: Hold
    delivery: op.Delivery
    position: int
    served: set[int]  # The groups that have their copy.
    waiting: int = 0
    has_failed: bool = False

    @property
    def size_bytes(self) -> int:
        return self.delivery.size_bytes // self.delivery.count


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
        for delivery in result.deliveries if isinstance(result, op.DeadLetters) else ():
            for position in range(len(delivery.messages)):
                letter = _Letter(hold, delivery, position, set())
                self._held += 1
                self._held_bytes += letter.size_bytes
                self._send(letter)

    def _compose(self, letter: _Letter, exchange: str) -> DeadLetter:
        assert letter.delivery.death is not None
        return dead_letter(
            letter.delivery.messages[letter.position],
            self._queue.record.name,
            letter.delivery.death,
            exchange,
            self._rules.dead_letter_routing_key,
            self._services.clock(),
        )

    def _send(self, letter: _Letter) -> None:
        exchange = self._rules.dead_letter_exchange
        if exchange is None or self._queue.record.group not in self._services.catalog.now.queues:
            self._finish(letter)
            return
        try:
            message, keys, barred = self._compose(letter, exchange)
        except AmqpError as error:
            self._services.log.warning(
                "dead letter dropped", queue=self._queue.record.name, cause=error.detail
            )
            self._finish(letter)
            return
        routed = self._router.route(self._queue.record.vhost, exchange, keys, message[1]).queues
        targets = [
            queue
            for queue in routed
            if queue.record.name not in barred and queue.record.group not in letter.served
        ]
        letter.waiting, letter.has_failed = len(targets), not routed
        traits = inspect_properties(message[1])
        if self._rules.dead_letter_at_least_once:  # Or a classic target could drop it at restart.
            traits = traits._replace(persistent=True)
        for queue in targets:
            receipt = Receipt(1, 1, partial(self._on_answer, letter, queue.record.group))
            queue.publish([message], len(message[1]) + len(message[2]), traits, receipt)
        if not targets:
            self._conclude(letter)

    def _on_answer(self, letter: _Letter, group: int, receipt: Receipt) -> None:
        if receipt.accepted:
            letter.served.add(group)
        letter.has_failed |= not receipt.accepted
        letter.waiting -= 1
        if not letter.waiting:
            self._conclude(letter)

    def _conclude(self, letter: _Letter) -> None:
        if letter.has_failed and self._rules.dead_letter_at_least_once:
            self._to_retry.append(letter)
            self._services.timers.ring_within(self, RETRY_S, self._retry)
        else:
            self._finish(letter)

    def _retry(self) -> None:
        letters, self._to_retry = self._to_retry, []
        for letter in letters:
            self._send(letter)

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
            record = self._services.catalog.now.queues.get(group)
            queue = self._queues.open(record) if record else None
            if not isinstance(queue, FifoQueue):
                return
            self._couriers[group] = _Courier(queue, machine, self._services, self._router)
        courier = self._couriers[group]
        courier.machine = machine
        courier.collect()
