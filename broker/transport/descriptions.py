"""Channels and consumers as the management API shows them."""

from collections.abc import Iterator
from math import inf

from broker.core.channel import SessionChannel
from broker.core.clients import Json
from broker.transport.connection import ClientConnection


def _identify(connection: ClientConnection, number: int) -> Json:
    name = f"{connection.name} ({number})"
    return {"name": name, "number": number, **connection.describe_identity()}


def describe_channel(
    connection: ClientConnection,
    number: int,
    channel: SessionChannel,
    prefetch: int,
    unconfirmed: int,
) -> Json:
    publisher, deliveries = channel.publisher, channel.deliveries
    return {
        **_identify(connection, number),
        "connection_details": {"name": connection.name, **connection.client.describe_addresses()},
        "confirm": publisher.confirms is not None,
        "transactional": publisher.transaction is not None,
        "consumer_count": len(deliveries.consumers),
        "prefetch_count": prefetch,
        "global_prefetch_count": deliveries.shared_prefetch.limit,
        "messages_unacknowledged": sum(each.count for each in deliveries.unacked),
        "messages_unconfirmed": unconfirmed,
        "acks_uncommitted": deliveries.uncommitted,
        "messages_uncommitted": sum(len(run.messages) for run in publisher.transaction or ()),
    }


def describe_consumers(
    connection: ClientConnection, number: int, channel: SessionChannel, queue: str | None
) -> Iterator[Json]:
    details = {
        **_identify(connection, number),
        "connection_name": connection.name,
        **connection.client.describe_addresses(),
    }
    for consumer in list(channel.deliveries.consumers.values()):
        record, options = consumer.queue.record, consumer.options
        if queue in (None, record.name):
            holder, timeout_s = consumer.single_active_holder, consumer.timeout_s
            yield {
                "consumer_tag": options.tag,
                "queue": {"name": record.name, "vhost": record.vhost},
                "channel_details": details,
                "ack_required": not options.no_ack,
                "exclusive": options.exclusive,
                "prefetch_count": options.prefetch,
                "consumer_timeout": 0 if timeout_s == inf else round(timeout_s * 1000),
                "arguments": options.arguments,
                "active": True,
                "activity_status": "up",
                "holder": None if holder is None else (record.group, holder),
            }
