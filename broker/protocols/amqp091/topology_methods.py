"""A channel's methods on exchanges, queues and bindings."""

from broker.catalog.records import Binding, Destination, ExchangeRecord
from broker.core.session import Session
from broker.core.topology import QueueDeclaration, without_line_breaks
from broker.formats.properties import DIRECT_REPLY_TO
from broker.formats.tables import canonical
from broker.model.errors import NotFoundError
from broker.protocols.amqp091 import methods as m
from broker.queues.base import QueueHandle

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


class TopologyMethods:
    """Turns a channel's exchange and queue methods into calls of its session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last_queue: str | None = None  # What an empty queue name stands for.

    async def serve(self, request: Request) -> m.Method:
        """Returns the reply."""
        session = self._session
        match request:
            case m.ExchangeDeclare():
                await self._declare_exchange(request)
                return m.ExchangeDeclareOk()
            case m.ExchangeDelete():
                await session.delete_exchange(
                    without_line_breaks(request.exchange), request.if_unused
                )
                return m.ExchangeDeleteOk()
            case m.ExchangeBind():
                await session.bind(self._exchange_binding(request))
                return m.ExchangeBindOk()
            case m.ExchangeUnbind():
                await session.unbind(self._exchange_binding(request))
                return m.ExchangeUnbindOk()
            case m.QueueDeclare():
                return await self._declare_queue(request)
            case m.QueueBind():
                await session.bind(self._queue_binding(request))
                return m.QueueBindOk()
            case m.QueueUnbind():
                await session.unbind(self._queue_binding(request))
                return m.QueueUnbindOk()
            case m.QueuePurge():
                return m.QueuePurgeOk(await session.purge_queue(self._queue_name(request.queue)))
            case m.QueueDelete():
                return m.QueueDeleteOk(await self._delete_queue(request))

    async def open_for_reading(self, name: str) -> QueueHandle:
        return await self._session.open_for_reading(self._queue_name(name))

    def _queue_name(self, name: str) -> str:
        if name:
            return without_line_breaks(name)
        if self._last_queue is None:
            raise NotFoundError("no previously declared queue")
        return self._last_queue

    async def _declare_exchange(self, request: m.ExchangeDeclare) -> None:
        vhost, name = self._session.vhost, without_line_breaks(request.exchange)
        if request.passive:
            await self._session.find_exchange(name)
            return
        flags = request.durable, request.auto_delete, request.internal
        record = ExchangeRecord(vhost, name, request.type, *flags, canonical(request.arguments))
        await self._session.declare_exchange(record)

    async def _declare_queue(self, request: m.QueueDeclare) -> m.QueueDeclareOk:
        session, name = self._session, without_line_breaks(request.queue)
        if request.queue.startswith(DIRECT_REPLY_TO):
            await session.require_reply_consumer(name)
            return m.QueueDeclareOk(name, 0, 1)
        if request.passive:
            record, _, depth = await session.inspect_queue(self._queue_name(request.queue))
        else:
            declaration = QueueDeclaration(
                session.vhost,
                name or session.generate_name("amq.gen-"),
                request.durable,
                request.auto_delete,
                session.connection if request.exclusive else None,
                request.arguments,
                is_server_named=not name,
            )
            record, _, depth = await session.declare_queue(declaration)
        self._last_queue = record.name
        return m.QueueDeclareOk(record.name, *depth)

    async def _delete_queue(self, request: m.QueueDelete) -> int:
        name = self._queue_name(request.queue)
        try:
            return await self._session.delete_queue(name, request.if_unused, request.if_empty)
        except NotFoundError:  # As in RabbitMQ, deleting is idempotent.
            return 0

    def _exchange_binding(self, request: m.ExchangeBind | m.ExchangeUnbind) -> Binding:
        ends = (
            without_line_breaks(request.source),
            Destination(False, without_line_breaks(request.destination)),
        )
        return Binding(
            self._session.vhost, *ends, request.routing_key, canonical(request.arguments)
        )

    def _queue_binding(self, request: m.QueueBind | m.QueueUnbind) -> Binding:
        queue = self._queue_name(request.queue)
        key = request.routing_key if request.queue or request.routing_key else queue
        ends = without_line_breaks(request.exchange), Destination(True, queue)
        return Binding(self._session.vhost, *ends, key, canonical(request.arguments))
