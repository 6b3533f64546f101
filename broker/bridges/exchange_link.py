"""The link of a federated exchange. It brings from an upstream what the exchange has bindings for.

At the upstream it declares what RabbitMQ's link does:

    upstream exchange --(a copy of each binding)--> internal exchange --> queue --> the link
"""

from functools import partial
from itertools import pairwise

import trio

from broker.bridges.amqp091.connection import ClientConnection
from broker.bridges.amqp091.ends import (
    ChannelDestination,
    QueueSource,
    find_queue,
    has_exchange,
    has_queue,
)
from broker.bridges.bridge import BridgeContext
from broker.bridges.ends import Destination
from broker.bridges.errors import RemoteError, background_tasks
from broker.bridges.link import Link
from broker.bridges.plans import INTERNAL_PURPOSE, LinkPlan
from broker.bridges.rewriting import readable, rewritten, with_hop
from broker.bridges.transfer import Rewrite
from broker.catalog.bridges import SetLinkClusterName
from broker.catalog.records import Binding, ExchangeRecord
from broker.catalog.vhost import Exchange
from broker.formats.address import address, split_address
from broker.formats.tables import Table, canonical, decode_table
from broker.model.queue_options import TYPE_ARGUMENT
from broker.pacing import paced
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.errors import ReplyCode
from broker.routing import federation

BOUND_FROM = "x-bound-from"  # A binding's argument, with a table for each link that it has crossed.
CHECK_EVERY_S = 30
EMPTY_CHECK_S = 0.5
_PURPOSE = {INTERNAL_PURPOSE: "federation"}
# Each connection takes the next of these for its internal exchange. With only RabbitMQ's A and B, a
# deletion that a frozen node carries out late could hit the exchange that is in use by then.
_SUFFIXES = "ABCDE"
_UNKNOWN_TYPE = (ReplyCode.COMMAND_INVALID, ReplyCode.PRECONDITION_FAILED)

_Bindings = dict[tuple[str, bytes], None]  # By routing key and arguments.


def _internal_exchanges_of(queue: str) -> list[str]:
    return [f"{queue} {suffix}" for suffix in _SUFFIXES]


class ExchangeLink(Link):
    """Copies an exchange's bindings to its upstream, and publishes here what they match there."""

    def __init__(self, plan: LinkPlan, context: BridgeContext) -> None:
        super().__init__(plan, context)
        assert isinstance(plan.downstream, ExchangeRecord)
        self._record = plan.downstream
        self._revision: object = None  # Of the exchange, when its bindings were last read.
        self._bindings_changed = trio.Event()
        self._cluster_name = context.cluster_name()  # The link starts anew if this changes.

    @property
    def _exchange(self) -> Exchange | None:
        vhost = self._context.catalog.now.vhosts.get(self.key.vhost)
        return vhost.exchanges.get(self.key.name) if vhost else None

    def review(self) -> None:
        if self._context.cluster_name() != self._cluster_name:
            self.stop(is_removed=False)
        if (exchange := self._exchange) and exchange.revision is not self._revision:
            self._bindings_changed.set()

    async def _federate(self, upstream: ClientConnection, local: ClientConnection) -> None:
        destination = await ChannelDestination.open(local, None, self._upstream.ack_mode)
        queue = self._queue_name(upstream, self._cluster_name)
        await self._ensure_exchange(upstream)
        await self._record_queue(self._cluster_name, True)
        await self._ensure_queue(upstream, queue)
        bound = await self._wanted_bindings(upstream)
        internal = await self._replace_internal_exchange(upstream, queue, bound)
        source = await QueueSource.open(upstream, queue, self._upstream.ack_mode, "", {})
        self._note_running(uri=str(upstream.uri))
        rewrite = partial(rewritten, readdress=self._readdress, edit=partial(self._edit, upstream))
        async with background_tasks() as tasks:
            tasks.start_soon(self._follow_bindings, upstream, internal, bound)
            await self._retire_former_queues(upstream, destination, rewrite)
            await self._pull(source, destination, rewrite, self.stopping)
        if self._is_removed and self._upstream.resource_cleanup_mode != "never":
            await upstream.call(m.ExchangeDelete(internal), m.ExchangeDeleteOk)
            await upstream.call(m.QueueDelete(queue), m.QueueDeleteOk)
            await self._record_queue(self._cluster_name, False)

    # What it declares at the upstream

    def _queue_name(self, upstream: ClientConnection, cluster_name: str) -> str:
        key = self.key
        parts = [cluster_name, key.vhost, key.name]
        if upstream.uri.vhost == key.vhost:
            parts = parts[:1] if key.name == key.upstream_name else parts[::2]
        return f"federation: {key.upstream_name} -> {':'.join(parts)}"

    async def _ensure_exchange(self, upstream: ClientConnection) -> None:
        if not await has_exchange(upstream, name := self.key.upstream_name):
            record = self._record
            request = m.ExchangeDeclare(
                name, record.type, False, record.durable, record.auto_delete
            )
            request.arguments = decode_table(record.arguments)
            await upstream.call(request, m.ExchangeDeclareOk)

    async def _ensure_queue(self, upstream: ClientConnection, name: str) -> None:
        keys = self._upstream
        limits = {"x-expires": keys.expires or None, "x-message-ttl": keys.message_ttl}
        arguments: Table = {key: value for key, value in limits.items() if value is not None}
        arguments |= {**_PURPOSE, TYPE_ARGUMENT: keys.queue_type}
        try:
            request = m.QueueDeclare(name, durable=True, arguments=arguments)
            await upstream.call(request, m.QueueDeclareOk)
        except RemoteError as error:
            if error.code != ReplyCode.PRECONDITION_FAILED or "inequivalent" not in error.detail:
                raise
            await find_queue(upstream, name)  # Declaring it anew would lose its messages.
            self._log.warning("the link's queue keeps its former arguments", cause=error.detail)

    async def _replace_internal_exchange(
        self, upstream: ClientConnection, queue: str, bindings: _Bindings
    ) -> str:
        """Bind a new internal exchange, and only then delete the old ones.

        A client cannot list an exchange's bindings, so this is how those of the past are removed
        without a moment in which a message finds no route.
        """
        names = _internal_exchanges_of(queue)
        old = [name for name in names if await has_exchange(upstream, name)]
        successors = (after for name, after in pairwise([*names, names[0]]) if name in old)
        new = next((name for name in successors if name not in old), names[0])
        if new not in old:
            await self._declare_internal_exchange(upstream, new)
        await upstream.call(m.QueueBind(queue, new), m.QueueBindOk)
        await self._change_bindings(upstream, new, {}, bindings)
        for name in old:
            if name != new:
                await upstream.call(m.ExchangeDelete(name), m.ExchangeDeleteOk)
        return new

    async def _declare_internal_exchange(self, upstream: ClientConnection, name: str) -> None:
        """An upstream without federation gets a fanout exchange, and the link drops what loops."""
        request = m.ExchangeDeclare(name, federation.UPSTREAM_TYPE, False, True, True, True)
        request.arguments = {
            federation.MAX_HOPS: self._upstream.max_hops,
            federation.DOWNSTREAM_NAME: self._cluster_name,
            federation.DOWNSTREAM_VHOST: self.key.vhost,
            **_PURPOSE,
        }
        try:
            # Some brokers close the whole connection for a type that they lack.
            async with self._client.connect(upstream.uri) as trial:
                await trial.call(request, m.ExchangeDeclareOk)
        except RemoteError as error:
            if error.code not in _UNKNOWN_TYPE:
                raise
            request.type, request.arguments = "fanout", dict(_PURPOSE)
            await upstream.call(request, m.ExchangeDeclareOk)

    # The queues that it declared under the cluster's former names

    @property
    def _recorded_names(self) -> list[str]:
        return self._context.catalog.now.bridges.link_cluster_names.get(self.key, [])

    async def _record_queue(self, cluster_name: str, exists: bool) -> None:
        if (cluster_name in self._recorded_names) != exists:
            await self._context.catalog.change(SetLinkClusterName(self.key, cluster_name, exists))

    async def _retire_former_queues(
        self, upstream: ClientConnection, destination: Destination, rewrite: Rewrite
    ) -> None:
        """The present queue must be bound already, so that every message finds a route."""
        for name in self._recorded_names:
            if name == self._cluster_name or self.stopping.is_set():
                continue
            queue = self._queue_name(upstream, name)
            if await self._retire(upstream, queue, destination, rewrite):
                await self._record_queue(name, False)
            else:
                self._log.warning("the link's former queue stays for now", queue=queue)

    async def _retire(
        self, upstream: ClientConnection, queue: str, destination: Destination, rewrite: Rewrite
    ) -> bool:
        """Returns whether it is gone. Another cluster that had the same name may still use it."""
        if not await has_queue(upstream, queue):
            return True
        if (await find_queue(upstream, queue)).consumer_count:
            return False
        for exchange in _internal_exchanges_of(queue):
            if await has_exchange(upstream, exchange):
                await upstream.call(m.ExchangeDelete(exchange), m.ExchangeDeleteOk)
        await self._empty(upstream, queue, destination, rewrite)
        # RabbitMQ's quorum queues cannot be deleted on the condition that they are empty.
        left = await find_queue(upstream, queue)
        if left.message_count or left.consumer_count:
            return False
        await upstream.call(m.QueueDelete(queue), m.QueueDeleteOk)
        return True

    async def _empty(
        self, upstream: ClientConnection, queue: str, destination: Destination, rewrite: Rewrite
    ) -> None:
        async def end_once_empty() -> None:
            while not self.stopping.is_set() and (await find_queue(upstream, queue)).message_count:
                await trio.sleep(EMPTY_CHECK_S)
            ending.set()

        source = await QueueSource.open(upstream, queue, self._upstream.ack_mode, "", {})
        ending = trio.Event()
        async with background_tasks() as tasks:
            tasks.start_soon(end_once_empty)
            await self._pull(source, destination, rewrite, ending)
        await source.close()

    # Bindings

    async def _follow_bindings(
        self, upstream: ClientConnection, internal: str, bound: _Bindings
    ) -> None:
        while True:
            with trio.move_on_after(CHECK_EVERY_S):
                await self._bindings_changed.wait()
            if self._bindings_changed.is_set():
                wanted = await self._wanted_bindings(upstream)
                await self._change_bindings(upstream, internal, bound, wanted)
                bound = wanted
            elif not await has_exchange(upstream, internal):
                raise upstream.failure(f"the link's exchange '{internal}' has been deleted")

    async def _change_bindings(
        self, upstream: ClientConnection, internal: str, bound: _Bindings, wanted: _Bindings
    ) -> None:
        ends = internal, self.key.upstream_name
        async for key, table in paced(wanted):
            if (key, table) not in bound:
                bind = m.ExchangeBind(*ends, key, arguments=decode_table(table))
                await upstream.call(bind, m.ExchangeBindOk)
                self._note_progress()
        async for key, table in paced(bound):
            if (key, table) not in wanted:
                unbind = m.ExchangeUnbind(*ends, key, arguments=decode_table(table))
                await upstream.call(unbind, m.ExchangeUnbindOk)

    async def _wanted_bindings(self, upstream: ClientConnection) -> _Bindings:
        exchange, self._bindings_changed = self._exchange, trio.Event()
        if exchange is None:
            raise RemoteError(f"{self._record} has been deleted")
        self._revision, wanted = exchange.revision, _Bindings()
        async for binding in paced(list(exchange.bindings)):
            if (arguments := self._arguments_upstream(upstream, binding)) is not None:
                wanted[binding.key, canonical(arguments)] = None
        return wanted

    def _arguments_upstream(self, upstream: ClientConnection, binding: Binding) -> Table | None:
        """A binding travels upstream as far as a message could come from. None if it ends here."""
        arguments, hops, key = binding.table, self._upstream.max_hops, self.key
        earlier = arguments.get(BOUND_FROM)
        earlier = earlier if isinstance(earlier, list) else []
        if earlier and isinstance(earlier[0], dict) and isinstance(earlier[0].get("hops"), int):
            hops = min(hops, earlier[0]["hops"] - 1)
        if hops <= 0 or federation.has_visited(earlier, upstream.cluster_name, upstream.uri.vhost):
            return None
        here = {"cluster-name": self._cluster_name, "vhost": key.vhost}
        hop = {**here, "exchange": f"{key.vhost}:{key.name}", "hops": hops}
        return {**arguments, BOUND_FROM: [hop, *earlier]}

    # Messages

    def _readdress(self, former: bytes) -> bytes:
        return address(self.key.name, split_address(former)[1])

    def _edit(
        self, upstream: ClientConnection, properties: bytes, _address: bytes, redelivered: bool
    ) -> bytes | None:
        properties, headers = readable(self._as_trusted(properties))
        here = self._cluster_name, self.key.vhost
        if not federation.may_travel_on(headers, self._upstream.max_hops, *here):
            return None
        hop: Table = {"uri": str(upstream.uri), "exchange": self.key.name}
        hop |= {"redelivered": redelivered, "vhost": upstream.uri.vhost}
        if upstream.cluster_name is not None:
            hop["cluster-name"] = upstream.cluster_name
        return with_hop(properties, headers, federation.RECEIVED_FROM, hop)
