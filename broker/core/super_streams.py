"""Super streams: a direct exchange whose bindings name its partitions in order, as in RabbitMQ."""

from collections.abc import Sequence
from typing import NamedTuple

from broker.auth.access import AccessControl
from broker.catalog import changes
from broker.catalog.records import Binding, Destination, ExchangeRecord
from broker.catalog.vhost import Exchange, VHost
from broker.catalog.view import CatalogView
from broker.core.topology import RESERVED_PREFIX, QueueDeclaration, Topology
from broker.formats.primitives import short_string
from broker.formats.tables import Table, canonical
from broker.model.errors import InvalidRequestError
from broker.model.queue_options import TYPE_ARGUMENT
from broker.pacing import paced
from broker.queues.stream.types import StreamType

MAX_PARTITIONS = 1000
MARKER_ARGUMENT = "x-super-stream"
ORDER_ARGUMENT = "x-stream-partition-order"


class Partition(NamedTuple):
    """One stream of a super stream, and the routing key that leads to it."""

    stream: str
    binding_key: str


def stream_declaration(vhost: str, name: str, arguments: Table) -> QueueDeclaration:
    _check_name(name)
    table = {**arguments, TYPE_ARGUMENT: StreamType.name}
    return QueueDeclaration(vhost, name, True, False, None, table)


def _check_name(name: str) -> None:
    short_string(name)
    if not name or name.startswith(RESERVED_PREFIX) or "\n" in name or "\r" in name:
        raise InvalidRequestError(
            f"{name!r} is empty, has a line break or starts with '{RESERVED_PREFIX}'"
        )


def is_stream(vhost: VHost, destination: Destination) -> bool:
    return destination.is_queue and vhost.queue(destination.name).type == StreamType.name


def _stream_bindings(vhost: VHost, exchange: Exchange) -> list[Binding]:
    return [binding for binding in exchange.bindings if is_stream(vhost, binding.destination)]


def partitions_of(vhost: VHost, exchange: Exchange) -> list[str]:
    """The streams that are bound to the exchange. Those whose binding has no order come last."""

    def place(binding: Binding) -> tuple[int, str]:
        order = binding.table.get(ORDER_ARGUMENT)
        if isinstance(order, str) and order.isdecimal() and len(order) < 10:
            order = int(order)
        return order if isinstance(order, int) else 2**63, binding.destination.name

    bindings = sorted(_stream_bindings(vhost, exchange), key=place)
    return list(dict.fromkeys(binding.destination.name for binding in bindings))


def _is_super_stream(vhost: VHost, exchange: Exchange) -> bool:
    """Some clients that declare one over AMQP leave out the marker, but number its partitions."""
    if exchange.arguments.get(MARKER_ARGUMENT) in (True, "true"):
        return True
    bindings = _stream_bindings(vhost, exchange)
    is_numbered = bool(bindings) and all(ORDER_ARGUMENT in each.table for each in bindings)
    return exchange.record.type == "direct" and is_numbered


async def find(catalog: CatalogView, vhost: str, name: str) -> Exchange | None:
    if name not in catalog.now.vhost(vhost).exchanges:
        await catalog.require_current()
    return catalog.now.vhost(vhost).exchanges.get(name) if name else None


async def create(
    catalog: CatalogView,
    topology: Topology,
    access: AccessControl,
    name: str,
    partitions: Sequence[Partition],
    arguments: Table,
) -> bool:
    """Create it in one change. Returns False if its name or a partition's is taken."""
    _check_name(name)
    streams = {partition.stream for partition in partitions}
    if not 0 < len(partitions) == len(streams) <= MAX_PARTITIONS:
        raise InvalidRequestError(
            f"a super stream needs 1 to {MAX_PARTITIONS} partitions, all different"
        )
    await access.check("configure", "exchange", name)
    async for stream, key in paced(partitions):
        short_string(key)
        await access.check("configure", "queue", stream)
        await access.check_binding(name, "queue", stream, key)
    await catalog.require_current()
    vhost = catalog.now.vhost(access.vhost)
    if name in vhost.exchanges or not streams.isdisjoint(vhost.queues):
        return False
    vhost.require_within_queue_limit(name, len(partitions))
    exchange = ExchangeRecord(
        vhost.name, name, "direct", arguments=canonical({MARKER_ARGUMENT: True})
    )
    steps: list[changes.SingleChange] = [topology.plan_exchange(exchange)]
    async for order, (stream, key) in paced(enumerate(partitions)):
        declaration = stream_declaration(vhost.name, stream, arguments)
        destination, table = Destination(True, stream), canonical({ORDER_ARGUMENT: order})
        steps.append(topology.plan_queue(declaration, StreamType.name))
        steps.append(changes.Bind(Binding(vhost.name, name, destination, key, table)))
    return await catalog.change(changes.Batch(steps))


async def delete(catalog: CatalogView, access: AccessControl, name: str) -> bool:
    """Delete it with its partitions. Returns False if there is no such exchange.

    An ordinary exchange is refused, and an ordinary queue that is bound to it stays.
    """
    _check_name(name)
    await access.check("configure", "exchange", name)
    await catalog.require_current()  # An old view may list a stream that has since been unbound.
    vhost = catalog.now.vhost(access.vhost)
    if (exchange := vhost.exchanges.get(name)) is None:
        return False
    if not _is_super_stream(vhost, exchange):
        raise InvalidRequestError(
            f"{exchange.record} is not a super stream, so nothing was deleted; "
            "delete it as an exchange, and its streams one by one"
        )
    steps: list[changes.SingleChange] = [changes.DeleteExchange(vhost.name, name, if_unused=False)]
    for stream in [vhost.queue(each) for each in partitions_of(vhost, exchange)]:
        await access.check("configure", "queue", stream.name)
        steps.append(changes.DeleteQueue(stream.group))
    return await catalog.change(changes.Batch(steps))
