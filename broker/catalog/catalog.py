"""Users, virtual hosts and their contents, as a deterministic machine."""

from collections.abc import Iterable
from typing import assert_never

from msgspec import Struct, msgpack
from msgspec.structs import replace

from broker.amqp.errors import AmqpError, Reply
from broker.catalog import changes
from broker.catalog.records import Binding, ExchangeRecord, QueueRecord, UserRecord, VHostRecord
from broker.catalog.vhost import VHost
from cluster.registry import Registry
from raft.machine import Context

DEFAULT_VHOST = "/"

_decode_change = msgpack.Decoder(changes.Change).decode


class _Stored(Struct):
    is_bootstrapped: bool
    users: list[UserRecord]
    vhosts: list[VHostRecord]
    exchanges: list[ExchangeRecord]
    queues: list[QueueRecord]
    bindings: list[Binding]
    homes: dict[int, str]


class Catalog:
    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.is_bootstrapped = False
        self.users: dict[str, UserRecord] = {}
        self.vhosts: dict[str, VHost] = {}
        self.queues: dict[int, QueueRecord] = {}  # By group.
        self._homes: dict[int, str] = {}  # Of the queues that end with their node.

    def vhost(self, name: str) -> VHost:
        if name not in self.vhosts:
            raise AmqpError(Reply.NOT_FOUND, f"vhost '{name}' not found")
        return self.vhosts[name]

    def apply(self, context: Context, registry: Registry, change: bytes) -> bytes:
        """A change that is refused leaves everything as it was."""
        try:
            result = changes.Result(self._apply(context, registry, _decode_change(change)))
        except AmqpError as error:
            result = changes.Result(error=(error.reply, error.text.partition(" - ")[2]))
        return msgpack.encode(result)

    def _apply(self, context: Context, registry: Registry, change: changes.Change) -> bool:
        match change:
            case changes.Bootstrap(administrator):
                return self._bootstrap(administrator)
            case changes.DeclareExchange(exchange):
                return self.vhost(exchange.vhost).add_exchange(exchange)
            case changes.DeleteExchange(vhost, name, if_unused):
                return self.vhost(vhost).remove_exchange(name, if_unused)
            case changes.CreateQueue(queue, siting):
                return self._create_queue(context, registry, queue, siting)
            case changes.DeleteQueue(group):
                return self._delete_queue(registry, group)
            case changes.DeleteOwnedQueues(owner):
                owned = [group for group in self._homes if self.queues[group].owner == owner]
                return sum(self._delete_queue(registry, group) for group in owned) > 0
            case changes.Bind(binding):
                return self.vhost(binding.vhost).bind(binding)
            case changes.Unbind(binding):
                return self.vhost(binding.vhost).unbind(binding)
        assert_never(change)

    def _bootstrap(self, administrator: UserRecord) -> bool:
        if self.is_bootstrapped:
            return False
        self.is_bootstrapped = True
        self.users[administrator.name] = administrator
        self.vhosts[DEFAULT_VHOST] = VHost(VHostRecord(DEFAULT_VHOST))
        return True

    def _create_queue(
        self, context: Context, registry: Registry, queue: QueueRecord, siting: changes.Siting
    ) -> bool:
        if queue.name in self.vhost(queue.vhost).queues:
            return False
        group = registry.create_group(
            siting.kind, siting.voters, siting.reachable, siting.first, queue.survives_restart
        )
        self._add_queue(replace(queue, group=group.id))
        if not queue.survives_restart:
            self._homes[group.id] = context.node
        return True

    def _add_queue(self, queue: QueueRecord) -> None:
        self.queues[queue.group] = self.vhosts[queue.vhost].queues[queue.name] = queue

    def _delete_queue(self, registry: Registry, group: int) -> bool:
        queue = self.queues.pop(group, None)
        if queue is None:
            return False
        self._homes.pop(group, None)
        self.vhosts[queue.vhost].remove_queue(queue.name)
        registry.delete_group(group)
        return True

    def dependents(self) -> Iterable[str]:
        return dict.fromkeys(self._homes.values())

    def abandon(self, registry: Registry, node: str) -> None:
        for group in [group for group, home in self._homes.items() if home == node]:
            self._delete_queue(registry, group)

    def snapshot(self) -> bytes:
        vhosts = self.vhosts.values()
        return msgpack.encode(
            _Stored(
                self.is_bootstrapped,
                list(self.users.values()),
                [vhost.record for vhost in vhosts],
                [exchange.record for vhost in vhosts for exchange in vhost.exchanges.values()],
                list(self.queues.values()),
                [binding for vhost in vhosts for binding in vhost.bindings()],
                self._homes,
            )
        )

    def restore(self, state: bytes) -> None:
        stored = msgpack.decode(state, type=_Stored)
        self._clear()
        self.is_bootstrapped, self._homes = stored.is_bootstrapped, stored.homes
        self.users = {user.name: user for user in stored.users}
        self.vhosts = {record.name: VHost(record) for record in stored.vhosts}
        for exchange in stored.exchanges:
            self.vhosts[exchange.vhost].add_exchange(exchange)
        for queue in stored.queues:
            self._add_queue(queue)
        for binding in stored.bindings:
            self.vhosts[binding.vhost].bind(binding)
