"""Opens a shovel's source and destination, by their protocols."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from broker.bridges.amqp091.connection import ClientConnection
from broker.bridges.amqp091.ends import ChannelDestination, QueueSource, ensure_queue, find_queue
from broker.bridges.bridge import BridgeClient
from broker.bridges.ends import Destination, Source
from broker.bridges.shovel_definition import EndProtocol, ShovelDefinition
from broker.bridges.uri import BrokerUri
from broker.formats.tables import Table, from_json
from broker.model.queue_options import TYPE_ARGUMENT
from broker.protocols.amqp091 import methods as m


@asynccontextmanager
async def _amqp091_source(
    client: BridgeClient, shovel: ShovelDefinition, uri: BrokerUri
) -> AsyncIterator[Source]:
    async with client.connect(uri) as connection:
        if queue := shovel.src_queue:
            arguments = _arguments_for(shovel, shovel.src_queue_args)
            await _prepare_queue(connection, queue, arguments, shovel.src_predeclared)
        else:
            queue = (await connection.call(m.QueueDeclare(exclusive=True), m.QueueDeclareOk)).queue
            binding = m.QueueBind(queue, shovel.src_exchange or "", shovel.src_exchange_key)
            await connection.call(binding, m.QueueBindOk)
        # A shovel that stops after some messages must be able to leave the others in the queue.
        ack_mode = shovel.ack_mode if shovel.src_delete_after == "never" else "on-confirm"
        tag, arguments = shovel.src_consumer_name, from_json(shovel.src_consumer_args)
        yield await QueueSource.open(connection, queue, ack_mode, tag, arguments)


@asynccontextmanager
async def _amqp091_destination(
    client: BridgeClient, shovel: ShovelDefinition, uri: BrokerUri
) -> AsyncIterator[Destination]:
    async with client.connect(uri) as connection:
        if queue := shovel.dest_queue:
            arguments = _arguments_for(shovel, shovel.dest_queue_args)
            await _prepare_queue(connection, queue, arguments, shovel.dest_predeclared)
        elif shovel.dest_exchange:  # Otherwise a publish would be the first to notice its absence.
            lookup = m.ExchangeDeclare(shovel.dest_exchange, passive=True)
            await connection.call(lookup, m.ExchangeDeclareOk)
        yield await ChannelDestination.open(connection, queue, shovel.ack_mode)


@asynccontextmanager
async def _amqp10_source(
    client: BridgeClient, shovel: ShovelDefinition, uri: BrokerUri
) -> AsyncIterator[Source]:
    from broker.bridges.amqp10 import connection, ends  # Most nodes never need AMQP 1.0.

    async with connection.connect(client, uri) as opened:
        source = ends.LinkSource(opened, keeps_format=shovel.dest_protocol == "amqp10")
        await source.attach(shovel.src_consumer_name or client.name, shovel.src_address or "")
        yield source


@asynccontextmanager
async def _amqp10_destination(
    client: BridgeClient, shovel: ShovelDefinition, uri: BrokerUri
) -> AsyncIterator[Destination]:
    from broker.bridges.amqp10 import connection, ends

    async with connection.connect(client, uri) as opened:
        is_settled = shovel.ack_mode != "on-confirm"
        destination = ends.LinkDestination(opened, is_settled, shovel.overrides)
        await destination.attach(f"{client.name} (sender)", shovel.dest_address or "")
        yield destination


def _arguments_for(shovel: ShovelDefinition, given: object) -> Table:
    return ({TYPE_ARGUMENT: "stream"} if shovel.dest_keep_offsets else {}) | from_json(given)


async def _prepare_queue(
    connection: ClientConnection, name: str, arguments: Table, is_predeclared: bool
) -> None:
    if is_predeclared:
        await find_queue(connection, name)
    else:
        await ensure_queue(connection, m.QueueDeclare(name, durable=True, arguments=arguments))


OpenSource = Callable[
    [BridgeClient, ShovelDefinition, BrokerUri], AbstractAsyncContextManager[Source]
]
OpenDestination = Callable[
    [BridgeClient, ShovelDefinition, BrokerUri], AbstractAsyncContextManager[Destination]
]

SOURCES: dict[EndProtocol, OpenSource] = {
    "amqp091": _amqp091_source,
    "local": _amqp091_source,
    "amqp10": _amqp10_source,
}
DESTINATIONS: dict[EndProtocol, OpenDestination] = {
    "amqp091": _amqp091_destination,
    "local": _amqp091_destination,
    "amqp10": _amqp10_destination,
}
