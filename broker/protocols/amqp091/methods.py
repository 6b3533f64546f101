"""Every method of AMQP 0-9-1 and RabbitMQ's extensions, with its fields in wire order."""

from typing import Final

from msgspec import field

from broker.formats.field_codecs import BINARY, BIT, SHORT, SHORT_TEXT
from broker.formats.tables import Table
from broker.model.errors import BrokerError
from broker.protocols.amqp091.envelope import METHOD_FRAME, frame
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.layout import (
    Long,
    LongLong,
    LongText,
    Octet,
    Short,
    ShortText,
    method,
)
from broker.protocols.amqp091.layout import Method as Method

_TICKET: Final = [SHORT]  # Left over from the access class of AMQP 0-8.


@method(10, 10)
class ConnectionStart(Method):
    version_major: Octet = 0
    version_minor: Octet = 9
    server_properties: Table = field(default_factory=dict)
    mechanisms: LongText = "PLAIN"
    locales: LongText = "en_US"


@method(10, 11)
class ConnectionStartOk(Method):
    client_properties: Table = field(default_factory=dict)
    mechanism: str = "PLAIN"
    response: bytes = b""
    locale: str = "en_US"


@method(10, 20)
class ConnectionSecure(Method):
    challenge: bytes = b""


@method(10, 21)
class ConnectionSecureOk(Method):
    response: bytes = b""


@method(10, 30)
class ConnectionTune(Method):
    channel_max: Short = 0
    frame_max: Long = 0
    heartbeat: Short = 0


@method(10, 31)
class ConnectionTuneOk(Method):
    channel_max: Short = 0
    frame_max: Long = 0
    heartbeat: Short = 0


@method(10, 40, after=[SHORT_TEXT, BIT])
class ConnectionOpen(Method):
    virtual_host: str = "/"


@method(10, 41, after=[SHORT_TEXT])
class ConnectionOpenOk(Method): ...


@method(10, 50)
class ConnectionClose(Method):
    reply_code: Short = 200
    reply_text: ShortText = ""
    class_id: Short = 0
    method_id: Short = 0


@method(10, 51)
class ConnectionCloseOk(Method): ...


@method(10, 60)
class ConnectionBlocked(Method):
    reason: ShortText = ""


@method(10, 61)
class ConnectionUnblocked(Method): ...


@method(10, 70)
class ConnectionUpdateSecret(Method):
    new_secret: bytes = b""
    reason: ShortText = ""


@method(10, 71)
class ConnectionUpdateSecretOk(Method): ...


@method(20, 10, after=[SHORT_TEXT])
class ChannelOpen(Method): ...


@method(20, 11, after=[BINARY])
class ChannelOpenOk(Method): ...


@method(20, 20)
class ChannelFlow(Method):
    active: bool = True


@method(20, 21)
class ChannelFlowOk(Method):
    active: bool = True


@method(20, 40)
class ChannelClose(Method):
    reply_code: Short = 200
    reply_text: ShortText = ""
    class_id: Short = 0
    method_id: Short = 0


@method(20, 41)
class ChannelCloseOk(Method): ...


@method(30, 10, after=[SHORT_TEXT, BIT])
class AccessRequest(Method): ...


@method(30, 11)
class AccessRequestOk(Method):
    ticket: Short = 1


@method(40, 10, before=_TICKET)
class ExchangeDeclare(Method):
    exchange: str = ""
    type: str = "direct"
    passive: bool = False
    durable: bool = False
    auto_delete: bool = False
    internal: bool = False
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(40, 11)
class ExchangeDeclareOk(Method): ...


@method(40, 20, before=_TICKET)
class ExchangeDelete(Method):
    exchange: str = ""
    if_unused: bool = False
    no_wait: bool = False


@method(40, 21)
class ExchangeDeleteOk(Method): ...


@method(40, 30, before=_TICKET)
class ExchangeBind(Method):
    destination: str = ""
    source: str = ""
    routing_key: str = ""
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(40, 31)
class ExchangeBindOk(Method): ...


@method(40, 40, before=_TICKET)
class ExchangeUnbind(Method):
    destination: str = ""
    source: str = ""
    routing_key: str = ""
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(40, 51)
class ExchangeUnbindOk(Method): ...


@method(50, 10, before=_TICKET)
class QueueDeclare(Method):
    queue: str = ""
    passive: bool = False
    durable: bool = False
    exclusive: bool = False
    auto_delete: bool = False
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(50, 11)
class QueueDeclareOk(Method):
    queue: str = ""
    message_count: Long = 0
    consumer_count: Long = 0


@method(50, 20, before=_TICKET)
class QueueBind(Method):
    queue: str = ""
    exchange: str = ""
    routing_key: str = ""
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(50, 21)
class QueueBindOk(Method): ...


@method(50, 30, before=_TICKET)
class QueuePurge(Method):
    queue: str = ""
    no_wait: bool = False


@method(50, 31)
class QueuePurgeOk(Method):
    message_count: Long = 0


@method(50, 40, before=_TICKET)
class QueueDelete(Method):
    queue: str = ""
    if_unused: bool = False
    if_empty: bool = False
    no_wait: bool = False


@method(50, 41)
class QueueDeleteOk(Method):
    message_count: Long = 0


@method(50, 50, before=_TICKET)
class QueueUnbind(Method):
    queue: str = ""
    exchange: str = ""
    routing_key: str = ""
    arguments: Table = field(default_factory=dict)


@method(50, 51)
class QueueUnbindOk(Method): ...


@method(60, 10)
class BasicQos(Method):
    prefetch_size: Long = 0
    prefetch_count: Short = 0
    global_: bool = False


@method(60, 11)
class BasicQosOk(Method): ...


@method(60, 20, before=_TICKET)
class BasicConsume(Method):
    queue: str = ""
    consumer_tag: str = ""
    no_local: bool = False
    no_ack: bool = False
    exclusive: bool = False
    no_wait: bool = False
    arguments: Table = field(default_factory=dict)


@method(60, 21)
class BasicConsumeOk(Method):
    consumer_tag: str = ""


@method(60, 30)
class BasicCancel(Method):
    consumer_tag: str = ""
    no_wait: bool = False


@method(60, 31)
class BasicCancelOk(Method):
    consumer_tag: str = ""


@method(60, 40, before=_TICKET)
class BasicPublish(Method):
    exchange: str = ""
    routing_key: ShortText = ""
    mandatory: bool = False
    immediate: bool = False


@method(60, 50)
class BasicReturn(Method):
    reply_code: Short = 0
    reply_text: ShortText = ""
    exchange: str = ""
    routing_key: ShortText = ""


@method(60, 60)
class BasicDeliver(Method):
    consumer_tag: str = ""
    delivery_tag: LongLong = 0
    redelivered: bool = False
    exchange: str = ""
    routing_key: ShortText = ""


@method(60, 70, before=_TICKET)
class BasicGet(Method):
    queue: str = ""
    no_ack: bool = False


@method(60, 71)
class BasicGetOk(Method):
    delivery_tag: LongLong = 0
    redelivered: bool = False
    exchange: str = ""
    routing_key: ShortText = ""
    message_count: Long = 0


@method(60, 72, after=[SHORT_TEXT])
class BasicGetEmpty(Method): ...


@method(60, 80)
class BasicAck(Method):
    delivery_tag: LongLong = 0
    multiple: bool = False


@method(60, 90)
class BasicReject(Method):
    delivery_tag: LongLong = 0
    requeue: bool = True


@method(60, 100)
class BasicRecoverAsync(Method):
    requeue: bool = False


@method(60, 110)
class BasicRecover(Method):
    requeue: bool = False


@method(60, 111)
class BasicRecoverOk(Method): ...


@method(60, 120)
class BasicNack(Method):
    delivery_tag: LongLong = 0
    multiple: bool = False
    requeue: bool = True


@method(85, 10)
class ConfirmSelect(Method):
    no_wait: bool = False


@method(85, 11)
class ConfirmSelectOk(Method): ...


@method(90, 10)
class TxSelect(Method): ...


@method(90, 11)
class TxSelectOk(Method): ...


@method(90, 20)
class TxCommit(Method): ...


@method(90, 21)
class TxCommitOk(Method): ...


@method(90, 30)
class TxRollback(Method): ...


@method(90, 31)
class TxRollbackOk(Method): ...


METHODS: Final = {(cls.CLASS_ID, cls.METHOD_ID): cls for cls in Method.__subclasses__()}


def method_ids(payload: bytes) -> tuple[int, int]:
    """The class and method that a method frame's payload names; zeros if it is too short."""
    return divmod(int.from_bytes(payload[:4]), 1 << 16) if len(payload) >= 4 else (0, 0)


def decode_method(payload: bytes) -> Method:
    if len(payload) < 4:
        raise AmqpError(ReplyCode.FRAME_ERROR, "a method frame is too short to name a method")
    class_id, method_id = method_ids(payload)
    cls = METHODS.get((class_id, method_id))
    if cls is None:
        raise AmqpError(
            ReplyCode.NOT_IMPLEMENTED, f"unknown method {method_id} of class {class_id}"
        )
    try:
        return cls(*cls.LAYOUT.decode(payload, 4))
    except BrokerError as error:
        detail = f"cannot decode {cls.NAME}: {error.detail}"
        raise AmqpError(AmqpError.of(error).reply, detail) from None


def method_frame(channel: int, method: Method) -> bytes:
    ids = (method.CLASS_ID << 16 | method.METHOD_ID).to_bytes(4)
    return frame(METHOD_FRAME, channel, ids + method.LAYOUT.encode(method))
