"""Gives the wills that an MQTT store has published to the queues that are bound to its exchange."""

import trio
from structlog.typing import FilteringBoundLogger

from broker.catalog.mqtt_routes import MqttStoreRecord
from broker.core.flow_control import FlowControl, PublishWindow
from broker.core.mqtt_publisher import MqttRouting
from broker.core.publisher import publish_and_wait
from broker.formats.address import address
from broker.formats.mqtt import Publication
from broker.formats.mqtt_mapping import stored_properties
from broker.formats.properties import inspect_properties
from broker.model.errors import BrokerError, UnavailableError
from broker.queues.base import RouteTarget

ATTEMPTS = 5  # A queue that stays full or down must not hold up the other wills for long.
RETRY_S = 1.0


class WillForwarder:
    """Routes one will at a time, and retries for the queues that have not confirmed it."""

    def __init__(self, routing: MqttRouting, flow: FlowControl, log: FilteringBoundLogger) -> None:
        self._routing, self._window, self._log = routing, PublishWindow(flow), log

    async def forward(self, store: MqttStoreRecord, will: Publication) -> None:
        routing, properties = self._routing, stored_properties(will)
        key = routing.topics.key_of(will.topic)
        await routing.catalog.refresh()
        try:
            queues = routing.router.route(store.vhost, store.exchange, [key], properties).queues
            to = address(store.exchange, key) if queues else b""
        except BrokerError as error:
            self._log.warning("will not forwarded", topic=will.topic, cause=error.detail)
            return
        async with trio.open_nursery() as nursery:
            for queue in queues:
                nursery.start_soon(self._give, queue, to, properties, will)

    async def _give(
        self, queue: RouteTarget, to: bytes, properties: bytes, will: Publication
    ) -> None:
        messages, metadata = [(to, properties, will.payloads[0])], inspect_properties(properties)
        for _ in range(ATTEMPTS):
            try:
                if await publish_and_wait(self._window, [queue], messages, metadata):
                    return
                cause = f"{queue.record} has refused it"
            except UnavailableError as error:
                cause = error.detail
            await trio.sleep(RETRY_S)
        self._log.warning("will not forwarded", topic=will.topic, cause=cause)
