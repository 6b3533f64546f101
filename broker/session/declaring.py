"""A channel's methods on exchanges, queues and bindings."""

from contextlib import suppress

from broker.amqp import methods as m
from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import canonical
from broker.amqp.properties import DIRECT_REPLY_TO
from broker.catalog.access import Kind
from broker.catalog.records import Binding, Destination, ExchangeRecord, not_found
from broker.queues.base import Queue
from broker.session.link import ClientLink
from broker.topology import QueueDeclaration

Request = (
    m.ExchangeDeclare
    | m.ExchangeDelete
    | m.ExchangeBind
    | m.ExchangeUnbind
    | m.QueueDeclare
    | m.QueueBind
    | m.QueueUnbind
    | m.QueuePurge
    | m.QueueDelete
)


def _plain(name: str) -> str:
    """RabbitMQ drops line breaks from names, and its clients may rely on that."""
    return name.replace("\n", "").replace("\r", "")


class Declaring:
    def __init__(self, link: ClientLink) -> None:
        self._link, self._topology = link, link.broker.topology
        self._last_queue: str | None = None

    async def serve(self, request: Request) -> m.Method:
        """Returns the reply."""
        link, topology = self._link, self._topology
        match request:
            case m.ExchangeDeclare():
                await self._declare_exchange(request)
                return m.ExchangeDeclareOk()
            case m.ExchangeDelete():
                name = _plain(request.exchange)
                link.access.require("configure", "exchange", name)
                await topology.delete_exchange(link.vhost, name, request.if_unused)
                return m.ExchangeDeleteOk()
            case m.ExchangeBind():
                await topology.bind(self._exchange_binding(request), link.owner)
                return m.ExchangeBindOk()
            case m.ExchangeUnbind():
                await topology.unbind(self._exchange_binding(request), link.owner)
                return m.ExchangeUnbindOk()
            case m.QueueDeclare():
                return await self._declare_queue(request)
            case m.QueueBind():
                await topology.bind(self._queue_binding(request), link.owner)
                return m.QueueBindOk()
            case m.QueueUnbind():
                await topology.unbind(self._queue_binding(request), link.owner)
                return m.QueueUnbindOk()
            case m.QueuePurge():
                return m.QueuePurgeOk(await (await self.find_readable(request.queue)).purge())
            case m.QueueDelete():
                return m.QueueDeleteOk(await self._delete_queue(request))

    async def find_readable(self, name: str) -> Queue:
        self._link.access.require("read", "queue", self._queue_name(name))
        return await self._find_queue(name)

    def _require_any_right(self, kind: Kind, name: str) -> None:
        """For a passive declare."""
        access = self._link.access
        for right in ("read", "write"):
            with suppress(AmqpError):
                return access.require(right, kind, name)
        return access.require("configure", kind, name)

    async def _find_queue(self, name: str) -> Queue:
        link = self._link
        return await self._topology.find_queue(link.vhost, self._queue_name(name), link.owner)

    def _queue_name(self, name: str) -> str:
        if name:
            return _plain(name)
        if self._last_queue is None:
            raise AmqpError(Reply.NOT_FOUND, "no previously declared queue")
        return self._last_queue

    async def _declare_exchange(self, request: m.ExchangeDeclare) -> None:
        vhost, name = self._link.vhost, _plain(request.exchange)
        if request.passive:
            self._require_any_right("exchange", name)
            await self._topology.find_exchange(vhost, name)
            return
        self._link.access.require_declare("exchange", name, request.arguments)
        flags = request.durable, request.auto_delete, request.internal
        record = ExchangeRecord(vhost, name, request.type, *flags, canonical(request.arguments))
        await self._topology.declare_exchange(record)

    async def _declare_queue(self, request: m.QueueDeclare) -> m.QueueDeclareOk:
        link = self._link
        if request.queue.startswith(DIRECT_REPLY_TO):
            return await self._find_caller(_plain(request.queue))
        if request.passive:
            self._require_any_right("queue", self._queue_name(request.queue))
            queue = await self._find_queue(request.queue)
            record, depth = queue.record, await queue.depth()
        else:
            name = _plain(request.queue)
            declaration = QueueDeclaration(
                link.vhost,
                name or link.generate_name("amq.gen-"),
                request.durable,
                request.auto_delete,
                link.owner if request.exclusive else None,
                request.arguments,
                is_server_named=not name,
            )
            link.access.require_declare("queue", declaration.name, request.arguments)
            link.has_exclusive_queues |= request.exclusive
            record, _, depth = await self._topology.declare_queue(declaration)
        self._last_queue = record.name
        return m.QueueDeclareOk(record.name, *depth)

    async def _find_caller(self, name: str) -> m.QueueDeclareOk:
        """A responder may ask whether its caller still waits. Nothing is created."""
        vhost, replies = self._link.vhost, self._link.broker.router.replies
        if name != DIRECT_REPLY_TO and not await replies.is_awaited(vhost, name):
            raise not_found("queue", name, vhost)
        return m.QueueDeclareOk(name, 0, 1)

    async def _delete_queue(self, request: m.QueueDelete) -> int:
        name = self._queue_name(request.queue)
        self._link.access.require("configure", "queue", name)
        try:
            queue = await self._find_queue(name)
        except AmqpError as error:
            if error.reply is Reply.NOT_FOUND:
                return 0
            raise
        return await self._topology.delete_queue(queue, request.if_unused, request.if_empty)

    def _exchange_binding(self, request: m.ExchangeBind | m.ExchangeUnbind) -> Binding:
        ends = _plain(request.source), Destination(False, _plain(request.destination))
        self._link.access.require_binding(ends[0], "exchange", ends[1].name, request.routing_key)
        return Binding(self._link.vhost, *ends, request.routing_key, canonical(request.arguments))

    def _queue_binding(self, request: m.QueueBind | m.QueueUnbind) -> Binding:
        queue = self._queue_name(request.queue)
        key = request.routing_key if request.queue or request.routing_key else queue
        ends = _plain(request.exchange), Destination(True, queue)
        self._link.access.require_binding(ends[0], "queue", queue, key)
        return Binding(self._link.vhost, *ends, key, canonical(request.arguments))
