"""Copies a traced vhost's publishes and deliveries to its `amq.rabbitmq.trace`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from msgspec.structs import asdict

from broker.catalog.records import TRACE_EXCHANGE
from broker.catalog.view import CatalogView
from broker.core.fan_out import MESSAGE_COST_BYTES, OPERATION_COST_BYTES
from broker.core.internal_publisher import InternalMessages, InternalPublisher
from broker.formats.address import split_address
from broker.formats.bcc import BCC, keys_in
from broker.formats.convert import to_format
from broker.formats.properties import NO_PROPERTIES, decode_properties, replace_properties
from broker.formats.tables import Int32, Table, decode_table
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageFormat

BODIES_PER_STEP = 256


class Tracer:
    """Knows which vhosts are traced, and publishes a trace of each message that it is given."""

    def __init__(self, catalog: CatalogView, publisher: InternalPublisher) -> None:
        # Those that are traced and have a binding. Publishers and consumers share this very set.
        self.vhosts: set[str] = set()
        self._catalog, self._publisher = catalog, publisher
        catalog.on_change.append(self.follow_catalog)

    def follow_catalog(self) -> None:
        now = self._catalog.now
        self.vhosts.clear()
        for name in now.traced_vhosts:
            if now.vhosts[name].exchanges[TRACE_EXCHANGE].bindings:
                self.vhosts.add(name)

    def trace(self, key: str, headers: Table, messages: list[Message], bcc: bytes = b"") -> None:
        """`headers` name the vhost and the client. `bcc` has the messages' packed BCC keys."""
        # A trace is not traced, or consuming one would make another for ever.
        messages = [each for each in messages if split_address(each[0])[0] != TRACE_EXCHANGE]
        if not messages:
            return
        if alarm := self._publisher.alarm:  # Consumers must be able to free the disk or the memory.
            self._publisher.note_dropped(f"the cluster is {alarm}")
            return
        size_bytes = sum([MESSAGE_COST_BYTES + len(each[1]) + len(each[2]) for each in messages])
        traces = _traces(key, headers, messages, keys_in(decode_table(bcc), BCC))
        self._publisher.submit(traces, size_bytes + OPERATION_COST_BYTES)


def _traces(
    key: str, headers: Table, messages: list[Message], bcc: list[str]
) -> Iterator[InternalMessages]:
    for start in range(0, len(messages), BODIES_PER_STEP):
        plain = to_format(messages[start : start + BODIES_PER_STEP], MessageFormat.AMQP_0_9_1)
        for (to, properties), alike in groupby(plain, key=lambda message: message[:2]):
            bodies = [body for _, _, body in alike]
            yield InternalMessages(
                headers["vhost"], key, _trace_properties(to, properties, headers, bcc), bodies
            )


def _trace_properties(to: bytes, properties: bytes, headers: Table, bcc: list[str]) -> bytes:
    exchange, key = split_address(to)

    def with_original(original: dict[str, Any]) -> bytes:
        keys = [key, *keys_in(original.get("headers", {}), "CC"), *bcc]
        described = {"exchange_name": exchange, "routing_keys": keys, "properties": original}
        return replace_properties(NO_PROPERTIES, headers=described | headers)

    with suppress(BrokerError):  # Headers are not checked when they are published.
        present = {k: v for k, v in asdict(decode_properties(properties)).items() if v is not None}
        return with_original({k: Int32(v) if isinstance(v, int) else v for k, v in present.items()})
    return with_original({})
