"""Declares, binds and deletes exchanges and queues. A `Session` checks the rights first."""

from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from typing import NamedTuple

import trio
from msgspec.structs import astuple, replace

from broker.catalog import changes
from broker.catalog.policy_keys import Definition
from broker.catalog.records import (
    ALTERNATE_ARGUMENTS,
    Binding,
    ConnectionId,
    ExchangeRecord,
    QueueRecord,
    describe,
)
from broker.catalog.view import CatalogView
from broker.core.alterations import QueueAlteration
from broker.core.ignored_input import IgnoredInputLog
from broker.formats.primitives import to_text
from broker.formats.tables import Table, canonical, decode_table
from broker.model.actor import CLUSTER, acting_as
from broker.model.errors import (
    BrokerError,
    InvalidRequestError,
    ReservedNameError,
)
from broker.model.option_values import NAME
from broker.model.queue_options import TYPE_ARGUMENT, ignored_arguments
from broker.queues import arguments
from broker.queues.base import QueueClosedError, QueueDepth, QueueHandle
from broker.queues.delays import delay_queue_record
from broker.queues.directory import QueueDirectory
from broker.routing import DELAYED_TYPE, matcher_for, require_exchange_type
from cluster.interface import ReplicaCounts

RESERVED_PREFIX = "amq."
UNDEFINED_TYPE = "undefined"  # Tools copy it from RabbitMQ's answers.
DELETE_COUNT_TIMEOUT_S = 3  # A queue that cannot answer can still be deleted.
DELETIONS_PER_ENTRY = 100

Check = Callable[[], Awaitable[None]]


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
        named = self.arguments.get(TYPE_ARGUMENT, UNDEFINED_TYPE)
        return (default if is_lasting else "classic") if named == UNDEFINED_TYPE else named

    def record(self, kind: object) -> QueueRecord:
        flags, table = (self.durable, self.auto_delete), dict(self.arguments)
        if table.get(TYPE_ARGUMENT) == UNDEFINED_TYPE:
            del table[TYPE_ARGUMENT]
        kind = to_text(kind) if isinstance(kind, bytes) else str(kind)
        return QueueRecord(self.vhost, self.name, kind, *flags, self.owner, canonical(table))


class DeclaredQueue(NamedTuple):
    """The answer to a declaration."""

    record: QueueRecord
    is_new: bool
    depth: QueueDepth


def without_line_breaks(name: str) -> str:
    """RabbitMQ drops line breaks from names, and its clients may rely on that."""
    return name.replace("\n", "").replace("\r", "")


def name_to_declare(name: str, existing: Container[str]) -> str:
    """An import or the first release may have made a name with line breaks. It gets no twin."""
    return name if name in existing else without_line_breaks(name)


def _refuse_reserved(kind: str, name: str) -> None:
    if name.startswith(RESERVED_PREFIX):
        detail = f"{kind} name '{name}' contains reserved prefix '{RESERVED_PREFIX}*'"
        raise ReservedNameError(detail)


def _refuse_default_exchange(*names: str) -> None:
    if "" in names:
        raise ReservedNameError("operation not permitted on the default exchange")


def _refuse_default_ends(binding: Binding) -> None:
    _refuse_default_exchange(binding.source)
    if not binding.destination.is_queue:
        _refuse_default_exchange(binding.destination.name)


class Topology:
    """Turns declarations into changes of the catalog, and refuses what RabbitMQ refuses."""

    def __init__(
        self, catalog: CatalogView, queues: QueueDirectory, ignored: IgnoredInputLog
    ) -> None:
        self._catalog, self._queues, self.ignored = catalog, queues, ignored
        self.vhost_defaults = catalog.vhost_defaults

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

    async def declare_exchange(self, wanted: ExchangeRecord, before_creating: Check) -> bool:
        """Returns whether it is new. `before_creating` may refuse that by raising."""
        require_exchange_type(wanted.type)
        _refuse_default_exchange(wanted.name)
        await self._catalog.refresh()
        if existing := self._catalog.now.vhost(wanted.vhost).exchanges.get(wanted.name):
            self.require_equivalent_exchange(existing.record, wanted)
            await self._catalog.wait_for_other_nodes()
            return False
        _refuse_reserved("exchange", wanted.name)
        await before_creating()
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
            raise ReservedNameError(detail)
        return await self._catalog.change(changes.DeleteExchange(vhost, name, if_unused))

    # Bindings

    async def bind(self, binding: Binding, client: ConnectionId | None) -> bool:
        if not self._catalog.is_current:
            # An old table may list a binding that the majority has removed, and a bind-ok
            # promises that confirmed messages reach the queue.
            await self._catalog.require_current()
        _refuse_default_ends(binding)
        self._require_unlocked(binding, client)
        if self._has(binding):
            await self._catalog.wait_for_other_nodes()
            return False
        return await self._catalog.change(changes.Bind(binding))

    async def unbind(self, binding: Binding, client: ConnectionId | None) -> bool:
        _refuse_default_ends(binding)
        if self._has(binding) or not self._catalog.is_current:
            self._require_unlocked(binding, client)
        return await self._catalog.change(changes.Unbind(binding))

    def _has(self, binding: Binding) -> bool:
        source = self._catalog.now.vhost(binding.vhost).exchanges.get(binding.source)
        return source is not None and binding in source.bindings

    def _require_unlocked(self, binding: Binding, client: ConnectionId | None) -> None:
        queues, destination = self._catalog.now.vhost(binding.vhost).queues, binding.destination
        if destination.is_queue and (queue := queues.get(destination.name)):
            queue.require_access(client)

    # Queues

    async def find_queue(self, vhost: str, name: str) -> QueueHandle:
        return self._queues.open(await self._catalog.find(lambda now: now.vhost(vhost).queue(name)))

    async def declare_queue(
        self, declaration: QueueDeclaration, before_creating: Check | None = None
    ) -> DeclaredQueue:
        """`before_creating` may refuse a new queue by raising."""
        vhost, name, is_new = declaration.vhost, declaration.name, False
        is_current = await self._catalog.refresh()
        while True:
            record = self._catalog.now.vhost(vhost).queues.get(name)
            default_type = self._catalog.default_queue_type(vhost, name)
            if record is None:
                if before_creating:
                    await before_creating()
                is_new = await self._catalog.change(self.plan_queue(declaration, default_type))
                continue
            try:
                self.require_equivalent(record, declaration, default_type)
            except InvalidRequestError:
                if is_current:
                    raise
                await self._catalog.require_current()  # It may have been changed in place.
                is_current = True
                continue
            try:
                depth = QueueDepth() if is_new else await self._queues.open(record).depth()
            except QueueClosedError:  # Finish its deletion, and declare its successor.
                with acting_as(CLUSTER):
                    await self._catalog.change(changes.DeleteQueue(record.group))
                continue
            if not is_new:
                await self._catalog.wait_for_other_nodes()
            return DeclaredQueue(record, is_new, depth)

    def plan_queue(self, declaration: QueueDeclaration, default_type: str) -> changes.CreateQueue:
        if not declaration.is_server_named:
            _refuse_reserved("queue", declaration.name)
        wanted = declaration.record(kind := declaration.type_or(default_type))
        placement = self._queues.type_named(kind, wanted).placement_for(wanted)
        for key, values in ignored_arguments(wanted.type, declaration.arguments).items():
            self.ignored.note(wanted, f"'{key}' is not {values.expected}")
        if declaration.node and wanted.survives_restart:
            placement = replace(placement, first=declaration.node)
        elif declaration.node not in (None, placement.first):
            self.ignored.note(wanted, "it is not durable, so it stays on the node that declares it")
        return changes.CreateQueue(wanted, placement)

    def replica_counts_for(self, record: QueueRecord, policy: Definition) -> ReplicaCounts:
        return self._queues.type_of(record).replica_counts_for(record, policy)

    def require_equivalent(
        self, record: QueueRecord, declaration: QueueDeclaration, default_type: str
    ) -> None:
        """A queue that was changed in place still accepts its former declarations."""
        for kind, table in map(astuple, record.former):
            with suppress(InvalidRequestError):
                self._require_same(
                    replace(record, type=kind, arguments=table), declaration, default_type
                )
                return
        wanted = self._require_same(record, declaration, default_type)
        self._note_other_arguments(record, wanted.arguments)

    def _require_same(
        self, record: QueueRecord, declaration: QueueDeclaration, default_type: str
    ) -> QueueRecord:
        """A client that names no type is not broken by a later change of policy or default."""
        was_chosen = record.type != "classic" and TYPE_ARGUMENT in decode_table(record.arguments)
        kind = declaration.type_or(default_type if was_chosen else record.type)
        significant = self._queues.type_of(record).significant_arguments
        record.require_equivalent(wanted := declaration.record(kind), significant)
        return wanted

    def plan_alteration(
        self, record: QueueRecord, alteration: QueueAlteration
    ) -> changes.AlterQueue:
        return changes.AlterQueue(record, alteration.applied_to(record, self._queues))

    async def delete_queue(
        self, queue: QueueHandle, if_unused: bool, if_empty: bool, is_strict: bool = False
    ) -> int:
        """Returns how many messages were deleted with it."""
        messages = 0
        if if_unused or if_empty:
            with suppress(QueueClosedError):
                messages = await queue.close(if_unused, if_empty, is_strict)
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
