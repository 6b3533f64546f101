"""Passes messages that other protocols publish to the MQTT exchange on to MQTT's subscribers."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

from broker.catalog.mqtt_routes import UNUSED, FilterUse
from broker.catalog.records import QueueRecord
from broker.formats.address import split_address
from broker.formats.bcc import BCC, keys_in, with_bcc
from broker.formats.convert import as_plain, to_format
from broker.formats.mqtt import Publication
from broker.formats.mqtt_mapping import TopicMapping, publication_of
from broker.formats.properties import read_headers, split_native
from broker.model.message import Message, MessageFormat, MessageMetadata
from broker.queues.base import PublishReceipt
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.direct import DirectDelivery, DirectRun
from broker.queues.mqtt.handle import MqttStoreHandle, weight_of
from broker.routing.mqtt_filters import topic_fault


def is_for_store(qos: int, use: FilterUse) -> bool:
    """Whether any subscriber gets a message of that QoS through a queue."""
    return bool(use.groups or (qos and use.queues))


def is_for_direct_delivery(qos: int, use: FilterUse) -> bool:
    return use.at_qos_0 or (not qos and use.queues > 0)


def stored_count(result: Any, count: int) -> int:
    """How many of a `Publish`'s messages were accepted, by its result."""
    if result is None:
        return count
    return result.accepted if isinstance(result, op.Refused) else 0


class MqttTarget:
    """Stands in a route for all MQTT subscribers of a vhost."""

    def __init__(
        self,
        record: QueueRecord,
        store: MqttStoreHandle,
        direct: DirectDelivery,
        topics: TopicMapping,
    ) -> None:
        self.record = record
        self._store, self._direct, self._topics = store, direct, topics

    def subscribed_topics(self, keys: list[str]) -> Iterator[tuple[str, FilterUse]]:
        """The topics that these routing keys stand for, if they have subscribers."""
        routes = self._store.routes
        for topic in map(self._topics.topic_of, dict.fromkeys(keys)):
            if (
                routes
                and topic
                and not topic_fault(topic)
                and (use := routes.use_of(topic)) != UNUSED
            ):
                yield topic, use

    def publish(
        self,
        messages: list[Message],
        size_bytes: int,
        metadata: MessageMetadata,
        receipt: PublishReceipt,
    ) -> None:
        to_store: list[tuple[op.Publish, FilterUse, int]] = []  # Each with its first position.
        start = 0
        for (address, properties), group in groupby(messages, lambda message: message[:2]):
            alike = list(group)
            for topic, use in self.subscribed_topics(_keys_of(address, properties, metadata)):
                position = start
                for publication in _publications_of(alike, topic):
                    if is_for_direct_delivery(publication.qos, use):
                        self._direct.send(DirectRun(self.record.vhost, None, publication))
                    if is_for_store(publication.qos, use):
                        to_store.append((op.Publish(publication), use, position))
                    position += len(publication.payloads)
            start += len(alike)
        if not to_store or self._store.outage():
            receipt.resolve(to_store[0][2] if to_store else len(messages))
            return
        parts = PublishReceipt(len(messages), len(to_store), lambda r: receipt.resolve(r.accepted))
        for publish, use, position in to_store:
            on_result = partial(_resolve, parts, position, len(publish.publication.payloads))
            self._store.submit(publish, on_result, weight_of(publish, use))


def _publications_of(alike: list[Message], topic: str) -> Iterator[Publication]:
    """Convert messages that have the same properties as they are stored."""
    if split_native(alike[0][1])[1] is not MessageFormat.MQTT:
        alike = to_format(alike, MessageFormat.AMQP_0_9_1)
    for properties, group in groupby(alike, lambda message: message[1]):
        yield publication_of(topic, properties, [body for _, _, body in group])


def _resolve(parts: PublishReceipt, position: int, count: int, result: Any) -> None:
    accepted = stored_count(result, count)
    parts.resolve(parts.count if accepted == count else position + accepted)


def _keys_of(address: bytes, properties: bytes, metadata: MessageMetadata) -> list[str]:
    keys = [split_address(address)[1]]
    if metadata.may_have_cc or metadata.bcc:
        headers = read_headers(with_bcc(as_plain(properties), metadata.bcc))
        keys += [*keys_in(headers, "CC"), *keys_in(headers, BCC)]
    return keys
