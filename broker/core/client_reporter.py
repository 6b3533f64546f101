"""Tells the event exchange and the tracer what one client does."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from broker.catalog.records import QueueRecord
from broker.core.event_exchange import EventExchange
from broker.core.run_splitter import PublishRun
from broker.core.tracing import Tracer
from broker.formats.address import split_address
from broker.formats.tables import Int32, Table
from broker.model.message import Message
from broker.queues.base import ConsumerOptions

Description = dict[str, Any]  # Of a connection, as the management API has it.

_LASTING_FIELDS = "name", "node", "vhost", "user", "client_properties", "user_provided_name"
_CHANGING_FIELDS = "state", "channels", "recv_oct", "send_oct", "send_pend"


class ClientReporter(Struct):
    """Describes a connection's or a channel's doings, with the headers that RabbitMQ gives them.

    Where RabbitMQ names an Erlang process, as in `pid`, it names the connection or the channel.
    """

    events: EventExchange
    tracer: Tracer
    vhost: str
    user: str
    connection: str
    channel: int = 0  # Only AMQP 0-9-1 has channels that its clients know of.

    def for_channel(self, number: int) -> "ClientReporter":
        return replace(self, channel=number) if number else self

    @property
    def _name(self) -> str:
        return f"{self.connection} ({self.channel})" if self.channel else self.connection

    # Events

    def connection_opened(self, describe: Callable[[], Description]) -> None:
        if self.events.is_bound:
            details = {k: v for k, v in describe().items() if k not in _CHANGING_FIELDS}
            self._publish("connection.created", **details, pid=self.connection)

    def connection_closed(self, describe: Callable[[], Description]) -> None:
        if self.events.is_bound:
            details = {k: v for k, v in describe().items() if k in _LASTING_FIELDS}
            self._publish("connection.closed", **details, pid=self.connection)

    def channel_opened(self) -> None:
        self._publish_about_channel("channel.created")

    def channel_closed(self, consumers: int) -> None:
        self._publish_about_channel("channel.closed", consumer_count=consumers)

    def _publish_about_channel(self, key: str, **details: object) -> None:
        if self.channel and self.events.is_bound:
            names = {"name": self._name, "pid": self._name, "connection": self.connection}
            self._publish(key, **names, number=self.channel, user=self.user, **details)

    def consumer_started(self, queue: QueueRecord, options: ConsumerOptions) -> None:
        if self.events.is_bound:
            self._publish(
                "consumer.created",
                consumer_tag=options.tag,
                queue=queue.name,
                channel=self._name,
                ack_required=not options.no_ack,
                exclusive=options.exclusive,
                prefetch_count=options.prefetch,
                arguments=dict(options.arguments),
            )

    def consumer_ended(self, queue: QueueRecord, tag: str) -> None:
        if self.events.is_bound:
            self._publish(
                "consumer.deleted", consumer_tag=tag, queue=queue.name, channel=self._name
            )

    def _publish(self, key: str, /, **details: object) -> None:
        self.events.publish(key, {"vhost": self.vhost, **details}, self.user)

    # Traces

    @property
    def is_traced(self) -> bool:
        return self.vhost in self.tracer.vhosts

    def trace_publishes(self, runs: Iterable[PublishRun]) -> None:
        for run in runs if self.is_traced else ():
            routed_queues = [queue.record.name for queue in run.queues]
            self.trace_publish(run.messages, routed_queues, run.metadata.bcc)

    def trace_publish(
        self, messages: list[Message], routed_queues: list[str], bcc: bytes = b""
    ) -> None:
        """The messages have one address, and the caller has found that the vhost is traced."""
        headers = self._trace_headers() | {"routed_queues": routed_queues}
        self.tracer.trace(f"publish.{split_address(messages[0][0])[0]}", headers, messages, bcc)

    def trace_deliveries(self, queue: str, redelivered: bool, messages: list[Message]) -> None:
        if self.is_traced:
            headers = self._trace_headers() | {"redelivered": Int32(redelivered)}
            self.tracer.trace(f"deliver.{queue}", headers, messages)

    def _trace_headers(self) -> Table:
        return {
            "node": self.events.node,
            "vhost": self.vhost,
            "connection": self.connection,
            "channel": Int32(self.channel),
            "user": self.user,
        }
