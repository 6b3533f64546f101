"""Declaring, binding and deleting, for AMQP channels and the HTTP API alike."""

from contextlib import suppress
from typing import NamedTuple

import trio

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import Table, canonical, decode_table
from broker.catalog import changes
from broker.catalog.records import (
    ALTERNATE_ARGUMENTS,
    Binding,
    ExchangeRecord,
    Owner,
    QueueRecord,
    describe,
)
from broker.catalog.view import CatalogView
from broker.queues import arguments
from broker.queues.base import Depth, Queue, QueueClosedError
from broker.queues.directory import Queues
from broker.routing import DELAYED_TYPE, matcher_for

RESERVED_PREFIX = "amq."
TYPE_ARGUMENT = "x-queue-type"
DELETE_COUNT_TIMEOUT_S = 3  # A queue that cannot answer can still be deleted.


class QueueDeclaration(NamedTuple):
    vhost: str
    name: str
    durable: bool
    auto_delete: bool
    owner: Owner | None
    arguments: Table
    is_server_named: bool = False

    def type_or(self, default: str) -> object:
        """A default is only for queues that could be replicated."""
        is_lasting = self.durable and not (self.owner or self.auto_delete or self.is_server_named)
        return self.arguments.get(TYPE_ARGUMENT, default if is_lasting else "classic")


class Declared(NamedTuple):
    record: QueueRecord
    is_new: bool
    depth: Depth


def _refuse_reserved(kind: str, name: str) -> None:
    if name.startswith(RESERVED_PREFIX):
        detail = f"{kind} name '{name}' contains reserved prefix '{RESERVED_PREFIX}*'"
        raise AmqpError(Reply.ACCESS_REFUSED, detail)


def _refuse_default_exchange(*names: str) -> None:
    if "" in names:
        raise AmqpError(Reply.ACCESS_REFUSED, "operation not permitted on the default exchange")


class Topology:
    """Every method raises AmqpError with RabbitMQ's code for the same mistake."""

    def __init__(self, catalog: CatalogView, queues: Queues) -> None:
        self._catalog, self._queues = catalog, queues

    # Exchanges

    async def find_exchange(self, vhost: str, name: str) -> ExchangeRecord:
        _refuse_default_exchange(name)
        return await self._catalog.find(lambda now: now.vhost(vhost).exchange(name).record)

    async def declare_exchange(self, wanted: ExchangeRecord) -> bool:
        """Whether it is new."""
        declare = self.plan_exchange(wanted)
        await self._catalog.refresh()
        if existing := self._catalog.now.vhost(wanted.vhost).exchanges.get(wanted.name):
            existing.record.require_equivalent(wanted)
            await self._catalog.wait_for_other_nodes()
            return False
        _refuse_reserved("exchange", wanted.name)
        return await self._catalog.change(declare)

    def plan_exchange(self, wanted: ExchangeRecord) -> changes.DeclareExchange:
        _refuse_default_exchange(wanted.name)
        table = decode_table(wanted.arguments)
        matcher_for(wanted.type, table)
        arguments.check_arguments(table, dict.fromkeys(ALTERNATE_ARGUMENTS, arguments.name), wanted)
        is_delayed = wanted.type == DELAYED_TYPE
        return changes.DeclareExchange(
            wanted, self._queues.site_waiting_room() if is_delayed else None
        )

    async def delete_exchange(self, vhost: str, name: str, if_unused: bool) -> bool:
        _refuse_default_exchange(name)
        if name.startswith(RESERVED_PREFIX):
            detail = f"deletion of system {describe('exchange', name, vhost)} not allowed"
            raise AmqpError(Reply.ACCESS_REFUSED, detail)
        return await self._catalog.change(changes.DeleteExchange(vhost, name, if_unused))

    # Bindings

    async def bind(self, binding: Binding, client: Owner | None) -> bool:
        await self._catalog.refresh()
        self._check_binding(binding, client)
        source = self._catalog.now.vhost(binding.vhost).exchanges.get(binding.source)
        if source and binding in source.bindings:
            await self._catalog.wait_for_other_nodes()
            return False
        return await self._catalog.change(changes.Bind(binding))

    async def unbind(self, binding: Binding, client: Owner | None) -> bool:
        self._check_binding(binding, client)
        return await self._catalog.change(changes.Unbind(binding))

    def _check_binding(self, binding: Binding, client: Owner | None) -> None:
        destination = binding.destination
        _refuse_default_exchange(binding.source)
        if not destination.is_queue:
            _refuse_default_exchange(destination.name)
        elif queue := self._catalog.now.vhost(binding.vhost).queues.get(destination.name):
            queue.require_access(client)

    # Queues

    async def find_queue(self, vhost: str, name: str, client: Owner | None) -> Queue:
        record = await self._catalog.find(lambda now: now.vhost(vhost).queue(name))
        record.require_access(client)
        return self._queues.open(record)

    async def declare_queue(self, declaration: QueueDeclaration) -> Declared:
        vhost, name, is_new = declaration.vhost, declaration.name, False
        await self._catalog.refresh()
        while True:
            record = self._catalog.now.vhost(vhost).queues.get(name)
            default_type = self._catalog.default_queue_type(vhost, name)
            if record is None:
                is_new = await self._catalog.change(self.plan_queue(declaration, default_type))
                continue
            self.require_equivalent(record, declaration, default_type)
            try:
                depth = Depth() if is_new else await self._queues.open(record).depth()
            except QueueClosedError:  # Finish its deletion, and declare its successor.
                await self._catalog.change(changes.DeleteQueue(record.group))
                continue
            if not is_new:
                await self._catalog.wait_for_other_nodes()
            return Declared(record, is_new, depth)

    def plan_queue(self, declaration: QueueDeclaration, default_type: str) -> changes.CreateQueue:
        if not declaration.is_server_named:
            _refuse_reserved("queue", declaration.name)
        wanted = self._record_of(declaration, declaration.type_or(default_type))
        return changes.CreateQueue(wanted, self._queues.type_named(wanted.type).site(wanted))

    def require_equivalent(
        self, record: QueueRecord, declaration: QueueDeclaration, default_type: str
    ) -> None:
        """A client that names no type is not broken by a later change of policy or default."""
        was_chosen = record.type != "classic" and TYPE_ARGUMENT in decode_table(record.arguments)
        kind = declaration.type_or(default_type if was_chosen else record.type)
        significant = self._queues.type_named(record.type).significant_arguments
        record.require_equivalent(self._record_of(declaration, kind), significant)

    def _record_of(self, declaration: QueueDeclaration, kind: object) -> QueueRecord:
        vhost, name, durable, auto_delete, owner, table, _ = declaration
        type_name = self._queues.type_named(kind).name
        return QueueRecord(vhost, name, type_name, durable, auto_delete, owner, canonical(table))

    async def delete_queue(self, queue: Queue, if_unused: bool, if_empty: bool) -> int:
        """How many messages went with it."""
        messages = 0
        if if_unused or if_empty:
            with suppress(QueueClosedError):
                messages = await queue.close(if_unused, if_empty)
        else:
            with suppress(AmqpError), trio.move_on_after(DELETE_COUNT_TIMEOUT_S):
                messages = await queue.close(if_unused, if_empty)
        await self._catalog.change(changes.DeleteQueue(queue.record.group))
        return messages

    async def delete_owned(self, owner: Owner) -> None:
        """Delete a closing connection's exclusive queues, even one that is still being created."""
        with suppress(AmqpError):  # The change stays submitted, and applies when it can.
            await self._catalog.change(changes.DeleteOwnedQueues(owner))
