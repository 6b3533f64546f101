"""The methods on exchanges, queues and bindings."""

from msgspec import field

from broker.formats.tables import Table
from broker.protocols.amqp091.layout import (
    TICKET,
    Long,
    Method,
    method,
)


@method(40, 10, before=TICKET)
class ExchangeDeclare(Method):
    """Creates an exchange or, if passive, checks that it exists."""

    exchange: str = ""
    type: str = "direct"
    passive: bool = False
    durable: bool = False
    auto_delete: bool = False
    internal: bool = False
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(40, 11)
class ExchangeDeclareOk(Method):
    """Confirms that the exchange exists."""


@method(40, 20, before=TICKET)
class ExchangeDelete(Method):
    """Deletes an exchange and its bindings."""

    exchange: str = ""
    if_unused: bool = False
    no_wait: bool = False


@method(40, 21)
class ExchangeDeleteOk(Method):
    """Confirms that the exchange is gone."""


@method(40, 30, before=TICKET)
class ExchangeBind(Method):
    """Binds one exchange to another."""

    destination: str = ""
    source: str = ""
    routing_key: str = ""
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(40, 31)
class ExchangeBindOk(Method):
    """Confirms that the two exchanges are bound."""


@method(40, 40, before=TICKET)
class ExchangeUnbind(Method):
    """Removes a binding between two exchanges."""

    destination: str = ""
    source: str = ""
    routing_key: str = ""
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(40, 51)
class ExchangeUnbindOk(Method):
    """Confirms that the binding between the exchanges is gone."""


@method(50, 10, before=TICKET)
class QueueDeclare(Method):
    """Creates a queue or, if passive, checks that it exists."""

    queue: str = ""
    passive: bool = False
    durable: bool = False
    exclusive: bool = False
    auto_delete: bool = False
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(50, 11)
class QueueDeclareOk(Method):
    """Gives the queue's name, and its numbers of ready messages and consumers."""

    queue: str = ""
    message_count: Long = 0
    consumer_count: Long = 0


@method(50, 20, before=TICKET)
class QueueBind(Method):
    """Binds a queue to an exchange."""

    queue: str = ""
    exchange: str = ""
    routing_key: str = ""
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(50, 21)
class QueueBindOk(Method):
    """Confirms that the queue is bound."""


@method(50, 30, before=TICKET)
class QueuePurge(Method):
    """Discards a queue's messages, except those that consumers hold."""

    queue: str = ""
    no_wait: bool = False


@method(50, 31)
class QueuePurgeOk(Method):
    """Reports how many messages were purged."""

    message_count: Long = 0


@method(50, 40, before=TICKET)
class QueueDelete(Method):
    """Deletes a queue with its messages."""

    queue: str = ""
    if_unused: bool = False
    if_empty: bool = False
    no_wait: bool = False


@method(50, 41)
class QueueDeleteOk(Method):
    """Reports how many messages the deleted queue had."""

    message_count: Long = 0


@method(50, 50, before=TICKET)
class QueueUnbind(Method):
    """Removes a binding between a queue and an exchange."""

    queue: str = ""
    exchange: str = ""
    routing_key: str = ""
    arguments: Table = field(default_factory=dict)


@method(50, 51)
class QueueUnbindOk(Method):
    """Confirms that the queue's binding is gone."""
