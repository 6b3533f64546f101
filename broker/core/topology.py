"""Declares, binds and deletes exchanges and queues. A `Session` checks the rights first."""

from contextlib import suppress
from typing import NamedTuple

import trio
from msgspec.structs import replace

from broker.catalog import changes
from broker.catalog.records import (
    ALTERNATE_ARGUMENTS,
    Binding,
    ConnectionId,
    ExchangeRecord,
    QueueRecord,
    describe,
)
from broker.catalog.view import CatalogView
from broker.core.ignored_input import IgnoredInputLog
from broker.formats.tables import Table, canonical, decode_table
from broker.model.errors import AccessRefusedError, BrokerError
from broker.model.option_values import NAME
from broker.model.queue_options import TYPE_ARGUMENT, ignored_arguments
from broker.queues import arguments
from broker.queues.base import QueueClosedError, QueueDepth, QueueHandle
from broker.queues.delays import delay_queue_record
from broker.queues.directory import QueueDirectory
from broker.routing import DELAYED_TYPE, matcher_for, require_exchange_type

RESERVED_PREFIX = "amq."
DELETE_COUNT_TIMEOUT_S = 3  # A queue that cannot answer can still be deleted.
DELETIONS_PER_ENTRY = 100


class QueueDeclaration(NamedTuple):
    """A queue as a client asks for it, before its type is chosen and its arguments checked."""

    vhost: str
    name: str
    durable: bool
    auto_delete: bool
    owner: ConnectionId | None
    arguments: Table
    is_server_named: bool = False
    node: str | None = None  # Where a durable queue is to have its first leader.

    def type_or(self, default: str) -> object:
        """The type that it names. The default applies only if the queue could be replicated."""
        is_lasting = self.durable and not (self.owner or self.auto_delete or self.is_server_named)
        return self.arguments.get(TYPE_ARGUMENT, default if is_lasting else "classic")


class DeclaredQueue(NamedTuple):
    """The answer to a declaration."""

    record: QueueRecord
    is_new: bool
    depth: QueueDepth


def without_line_breaks(name: str) -> str:
    """RabbitMQ drops line breaks from names, and its clients may rely on that."""
    return name.replace("\n", "").replace("\r", "")


def _refuse_reserved(kind: str, name: str) -> None:
    if name.startswith(RESERVED_PREFIX):
        detail = f"{kind} name '{name}' contains reserved prefix '{RESERVED_PREFIX}*'"
        raise AccessRefusedError(detail)


def _refuse_default_exchange(*names: str) -> None:
    if "" in names:
        raise AccessRefusedError("operation not permitted on the default exchange")


class Topology:
    """Turns declarations into changes of the catalog, and refuses what RabbitMQ refuses."""

    def __init__(
        self, catalog: CatalogView, queues: QueueDirectory, ignored: IgnoredInputLog
    ) -> None:
        self._catalog, self._queues, self.ignored = catalog, queues, ignored

    def _note_other_arguments(self, record: QueueRecord | ExchangeRecord, wanted: bytes) -> None:
        if wanted == record.arguments:
            return
        current = decode_table(record.arguments)
        keys = [key for key, value in decode_table(wanted).items() if current.get(key) != value]
        if keys := [key for key in keys if key != TYPE_ARGUMENT]:
            self.ignored.note(record, f"a redeclare does not change {', '.join(map(repr, keys))}")

    # Exchanges

    async def find_exchange(self, vhost: str, name: str) -> ExchangeRecord:
        _refuse_default_exchange(name)
        return await self._catalog.find(lambda now: now.vhost(vhost).exchange(name).record)

    async def declare_exchange(self, wanted: ExchangeRecord) -> bool:
        """Returns whether it is new."""
        require_exchange_type(wanted.type)
        _refuse_default_exchange(wanted.name)
        await self._catalog.refresh()
        if existing := self._catalog.now.vhost(wanted.vhost).exchanges.get(wanted.name):
            self.require_equivalent_exchange(existing.record, wanted)
            await self._catalog.wait_for_other_nodes()
            return False
        _refuse_reserved("exchange", wanted.name)
        return await self._catalog.change(self.plan_exchange(wanted))

    def require_equivalent_exchange(self, record: ExchangeRecord, wanted: ExchangeRecord) -> None:
        record.require_equivalent(wanted)
        self._note_other_arguments(record, wanted.arguments)

    def plan_exchange(self, wanted: ExchangeRecord) -> changes.DeclareExchange:
        _refuse_default_exchange(wanted.name)
        table = decode_table(wanted.arguments)
        matcher_for(wanted.type, table)
        arguments.check_arguments(table, dict.fromkeys(ALTERNATE_ARGUMENTS, NAME), wanted)
        if wanted.type != DELAYED_TYPE:
            return changes.DeclareExchange(wanted, None)
        queue = delay_queue_record(wanted)
        return changes.DeclareExchange(wanted, self._queues.type_of(queue).placement_for(queue))

    async def delete_exchange(self, vhost: str, name: str, if_unused: bool) -> bool:
        _refuse_default_exchange(name)
        if name.startswith(RESERVED_PREFIX):
            detail = f"deletion of system {describe('exchange', name, vhost)} not allowed"
            raise AccessRefusedError(detail)
        return await self._catalog.change(changes.DeleteExchange(vhost, name, if_unused))

    # Bindings

    async def bind(self, binding: Binding, client: ConnectionId | None) -> bool:
        if not self._catalog.is_current:
            # An old table may list a binding that the majority has removed, and a bind-ok
            # promises that confirmed messages reach the queue.
            await self._catalog.require_current()
        self._check_binding(binding, client)
        source = self._catalog.now.vhost(binding.vhost).exchanges.get(binding.source)
        if source and binding in source.bindings:
            await self._catalog.wait_for_other_nodes()
            return False
        return await self._catalog.change(changes.Bind(binding))

    async def unbind(self, binding: Binding, client: ConnectionId | None) -> bool:
        self._check_binding(binding, client)
        return await self._catalog.change(changes.Unbind(binding))

    def _check_binding(self, binding: Binding, client: ConnectionId | None) -> None:
        destination = binding.destination
        _refuse_default_exchange(binding.source)
        if not destination.is_queue:
            _refuse_default_exchange(destination.name)
        elif queue := self._catalog.now.vhost(binding.vhost).queues.get(destination.name):
            queue.require_access(client)

    # Queues

    async def find_queue(self, vhost: str, name: str) -> QueueHandle:
        return self._queues.open(await self._catalog.find(lambda now: now.vhost(vhost).queue(name)))

    async def declare_queue(self, declaration: QueueDeclaration) -> DeclaredQueue:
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
                depth = QueueDepth() if is_new else await self._queues.open(record).depth()
            except QueueClosedError:  # Finish its deletion, and declare its successor.
                await self._catalog.change(changes.DeleteQueue(record.group))
                continue
            if not is_new:
                await self._catalog.wait_for_other_nodes()
            return DeclaredQueue(record, is_new, depth)

    def plan_queue(self, declaration: QueueDeclaration, default_type: str) -> changes.CreateQueue:
        if not declaration.is_server_named:
            _refuse_reserved("queue", declaration.name)
        wanted = self._record_of(declaration, declaration.type_or(default_type))
        placement = self._queues.type_named(wanted.type).placement_for(wanted)
        for key, values in ignored_arguments(wanted.type, declaration.arguments).items():
            self.ignored.note(wanted, f"'{key}' is not {values.expected}")
        if declaration.node and wanted.survives_restart:
            placement = replace(placement, first=declaration.node)
        elif declaration.node not in (None, placement.first):
            self.ignored.note(wanted, "it is not durable, so it stays on the node that declares it")
        return changes.CreateQueue(wanted, placement)

    def require_equivalent(
        self, record: QueueRecord, declaration: QueueDeclaration, default_type: str
    ) -> None:
        """A client that names no type is not broken by a later change of policy or default."""
        was_chosen = record.type != "classic" and TYPE_ARGUMENT in decode_table(record.arguments)
        kind = declaration.type_or(default_type if was_chosen else record.type)
        significant = self._queues.type_named(record.type).significant_arguments
        record.require_equivalent(wanted := self._record_of(declaration, kind), significant)
        self._note_other_arguments(record, wanted.arguments)

    def _record_of(self, declaration: QueueDeclaration, kind: object) -> QueueRecord:
        vhost, name, durable, auto_delete, owner, table, *_ = declaration
        type_name = self._queues.type_named(kind).name
        return QueueRecord(vhost, name, type_name, durable, auto_delete, owner, canonical(table))

    async def delete_queue(self, queue: QueueHandle, if_unused: bool, if_empty: bool) -> int:
        """Returns how many messages were deleted with it."""
        messages = 0
        if if_unused or if_empty:
            with suppress(QueueClosedError):
                messages = await queue.close(if_unused, if_empty)
        else:
            with suppress(BrokerError), trio.move_on_after(DELETE_COUNT_TIMEOUT_S):
                messages = await queue.close(if_unused, if_empty)
        await self._catalog.change(changes.DeleteQueue(queue.record.group))
        return messages

    async def delete_owned(self, owner: ConnectionId) -> None:
        """Delete a closing connection's exclusive queues, even one that is still being created."""
        groups = self._catalog.now.groups_owned_by(owner)
        for start in range(DELETIONS_PER_ENTRY, len(groups), DELETIONS_PER_ENTRY):
            batch = groups[start : start + DELETIONS_PER_ENTRY]
            self._catalog.submit(changes.Batch([changes.DeleteQueue(group) for group in batch]))
        with suppress(BrokerError):  # The change stays submitted, and applies when it can.
            await self._catalog.change(changes.DeleteOwnedQueues(owner))
