"""Every method of AMQP 0-9-1 and RabbitMQ's extensions, and their encoding as frames."""

from typing import Final

from broker.model.errors import BrokerError
from broker.protocols.amqp091.envelope import METHOD_FRAME, frame
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.layout import Method
from broker.protocols.amqp091.methods.basic import (
    BasicAck,
    BasicCancel,
    BasicCancelOk,
    BasicConsume,
    BasicConsumeOk,
    BasicDeliver,
    BasicGet,
    BasicGetEmpty,
    BasicGetOk,
    BasicNack,
    BasicPublish,
    BasicQos,
    BasicQosOk,
    BasicRecover,
    BasicRecoverAsync,
    BasicRecoverOk,
    BasicReject,
    BasicReturn,
)
from broker.protocols.amqp091.methods.channel import (
    AccessRequest,
    AccessRequestOk,
    ChannelClose,
    ChannelCloseOk,
    ChannelFlow,
    ChannelFlowOk,
    ChannelOpen,
    ChannelOpenOk,
    ConfirmSelect,
    ConfirmSelectOk,
    TxCommit,
    TxCommitOk,
    TxRollback,
    TxRollbackOk,
    TxSelect,
    TxSelectOk,
)
from broker.protocols.amqp091.methods.connection import (
    ConnectionBlocked,
    ConnectionClose,
    ConnectionCloseOk,
    ConnectionOpen,
    ConnectionOpenOk,
    ConnectionSecure,
    ConnectionSecureOk,
    ConnectionStart,
    ConnectionStartOk,
    ConnectionTune,
    ConnectionTuneOk,
    ConnectionUnblocked,
    ConnectionUpdateSecret,
    ConnectionUpdateSecretOk,
)
from broker.protocols.amqp091.methods.shovel import (
    ShovelClaim,
    ShovelClaimOk,
    ShovelExpect,
    ShovelForget,
    ShovelInspect,
    ShovelInspectOk,
    ShovelOrigin,
)
from broker.protocols.amqp091.methods.topology import (
    ExchangeBind,
    ExchangeBindOk,
    ExchangeDeclare,
    ExchangeDeclareOk,
    ExchangeDelete,
    ExchangeDeleteOk,
    ExchangeUnbind,
    ExchangeUnbindOk,
    QueueBind,
    QueueBindOk,
    QueueDeclare,
    QueueDeclareOk,
    QueueDelete,
    QueueDeleteOk,
    QueuePurge,
    QueuePurgeOk,
    QueueUnbind,
    QueueUnbindOk,
)

__all__ = [
    "METHODS",
    "AccessRequest",
    "AccessRequestOk",
    "BasicAck",
    "BasicCancel",
    "BasicCancelOk",
    "BasicConsume",
    "BasicConsumeOk",
    "BasicDeliver",
    "BasicGet",
    "BasicGetEmpty",
    "BasicGetOk",
    "BasicNack",
    "BasicPublish",
    "BasicQos",
    "BasicQosOk",
    "BasicRecover",
    "BasicRecoverAsync",
    "BasicRecoverOk",
    "BasicReject",
    "BasicReturn",
    "ChannelClose",
    "ChannelCloseOk",
    "ChannelFlow",
    "ChannelFlowOk",
    "ChannelOpen",
    "ChannelOpenOk",
    "ConfirmSelect",
    "ConfirmSelectOk",
    "ConnectionBlocked",
    "ConnectionClose",
    "ConnectionCloseOk",
    "ConnectionOpen",
    "ConnectionOpenOk",
    "ConnectionSecure",
    "ConnectionSecureOk",
    "ConnectionStart",
    "ConnectionStartOk",
    "ConnectionTune",
    "ConnectionTuneOk",
    "ConnectionUnblocked",
    "ConnectionUpdateSecret",
    "ConnectionUpdateSecretOk",
    "ExchangeBind",
    "ExchangeBindOk",
    "ExchangeDeclare",
    "ExchangeDeclareOk",
    "ExchangeDelete",
    "ExchangeDeleteOk",
    "ExchangeUnbind",
    "ExchangeUnbindOk",
    "Method",
    "QueueBind",
    "QueueBindOk",
    "QueueDeclare",
    "QueueDeclareOk",
    "QueueDelete",
    "QueueDeleteOk",
    "QueuePurge",
    "QueuePurgeOk",
    "QueueUnbind",
    "QueueUnbindOk",
    "ShovelClaim",
    "ShovelClaimOk",
    "ShovelExpect",
    "ShovelForget",
    "ShovelInspect",
    "ShovelInspectOk",
    "ShovelOrigin",
    "TxCommit",
    "TxCommitOk",
    "TxRollback",
    "TxRollbackOk",
    "TxSelect",
    "TxSelectOk",
    "decode_method",
    "method_frame",
    "method_ids",
]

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
