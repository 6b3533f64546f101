"""The methods of the basic class, which publish, deliver and settle messages."""

from msgspec import field

from broker.formats.field_codecs import SHORT_TEXT
from broker.formats.tables import Table
from broker.protocols.amqp091.layout import (
    TICKET,
    Long,
    LongLong,
    Method,
    Short,
    ShortText,
    method,
)


@method(60, 10)
class BasicQos(Method):
    """Limits unacknowledged deliveries, for each new consumer or for the whole channel."""

    prefetch_size: Long = 0
    prefetch_count: Short = 0
    global_: bool = False


@method(60, 11)
class BasicQosOk(Method):
    """Confirms the new prefetch limit."""


@method(60, 20, before=TICKET)
class BasicConsume(Method):
    """Starts a consumer on a queue."""

    queue: str = ""
    consumer_tag: str = ""
    no_local: bool = False
    no_ack: bool = False
    exclusive: bool = False
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(60, 21)
class BasicConsumeOk(Method):
    """Confirms that the consumer has started, and gives its tag."""

    consumer_tag: str = ""


@method(60, 30)
class BasicCancel(Method):
    """Stops a consumer. The server sends it when it ends a consumer itself."""

    consumer_tag: str = ""
    no_wait: bool = False


@method(60, 31)
class BasicCancelOk(Method):
    """Confirms that the consumer has stopped."""

    consumer_tag: str = ""


@method(60, 40, before=TICKET)
class BasicPublish(Method):
    """Sends a message to an exchange. Its header and body frames follow."""

    exchange: str = ""
    routing_key: ShortText = ""
    mandatory: bool = False
    immediate: bool = False


@method(60, 50)
class BasicReturn(Method):
    """Gives an unroutable mandatory message back to its publisher."""

    reply_code: Short = 0
    reply_text: ShortText = ""
    exchange: str = ""
    routing_key: ShortText = ""


@method(60, 60)
class BasicDeliver(Method):
    """Pushes a message to a consumer."""

    consumer_tag: str = ""
    delivery_tag: LongLong = 0
    redelivered: bool = False
    exchange: str = ""
    routing_key: ShortText = ""


@method(60, 70, before=TICKET)
class BasicGet(Method):
    """Asks for one message from a queue, without starting a consumer."""

    queue: str = ""
    no_ack: bool = False


@method(60, 71)
class BasicGetOk(Method):
    """Answers a basic.get with a message."""

    delivery_tag: LongLong = 0
    redelivered: bool = False
    exchange: str = ""
    routing_key: ShortText = ""
    message_count: Long = 0


@method(60, 72, after=[SHORT_TEXT])
class BasicGetEmpty(Method):
    """Answers a basic.get when the queue has no ready message."""


@method(60, 80)
class BasicAck(Method):
    """Acknowledges deliveries or, from the server, confirms publishes."""

    delivery_tag: LongLong = 0
    multiple: bool = False


@method(60, 90)
class BasicReject(Method):
    """Refuses one delivery, which is then requeued, dead-lettered or dropped."""

    delivery_tag: LongLong = 0
    requeue: bool = True


@method(60, 100)
class BasicRecoverAsync(Method):
    """Requeues the channel's unacknowledged deliveries, and gets no reply."""

    requeue: bool = False


@method(60, 110)
class BasicRecover(Method):
    """Requeues the channel's unacknowledged deliveries."""

    requeue: bool = False


@method(60, 111)
class BasicRecoverOk(Method):
    """Answers a basic.recover."""


@method(60, 120)
class BasicNack(Method):
    """Refuses deliveries or, from the server, reports that publishes failed."""

    delivery_tag: LongLong = 0
    multiple: bool = False
    requeue: bool = True
