"""MQTT's packet types and reason codes, and the code for each of the core's errors."""

from enum import IntEnum

from broker.core.mqtt_publisher import QuotaExceededError, TopicTooLongError
from broker.model import errors
from broker.queues.mqtt.handle import SessionTakenOverError

V3_1, V3_1_1, V5 = 3, 4, 5  # The protocol levels in CONNECT.


class PacketType(IntEnum):
    """The high four bits of a packet's first byte."""

    CONNECT = 1
    CONNACK = 2
    PUBLISH = 3
    PUBACK = 4
    PUBREC = 5
    PUBREL = 6
    PUBCOMP = 7
    SUBSCRIBE = 8
    SUBACK = 9
    UNSUBSCRIBE = 10
    UNSUBACK = 11
    PINGREQ = 12
    PINGRESP = 13
    DISCONNECT = 14
    AUTH = 15


class Reason(IntEnum):
    """The reason codes of MQTT 5 that Leveret sends or acts on."""

    SUCCESS = 0x00
    NO_MATCHING_SUBSCRIBERS = 0x10
    NO_SUBSCRIPTION_EXISTED = 0x11
    UNSPECIFIED_ERROR = 0x80
    MALFORMED_PACKET = 0x81
    PROTOCOL_ERROR = 0x82
    IMPLEMENTATION_SPECIFIC_ERROR = 0x83
    UNSUPPORTED_PROTOCOL_VERSION = 0x84
    CLIENT_IDENTIFIER_NOT_VALID = 0x85
    BAD_USER_NAME_OR_PASSWORD = 0x86
    NOT_AUTHORIZED = 0x87
    SERVER_UNAVAILABLE = 0x88
    SERVER_BUSY = 0x89
    BAD_AUTHENTICATION_METHOD = 0x8C
    KEEP_ALIVE_TIMEOUT = 0x8D
    SESSION_TAKEN_OVER = 0x8E
    TOPIC_FILTER_INVALID = 0x8F
    TOPIC_NAME_INVALID = 0x90
    PACKET_IDENTIFIER_NOT_FOUND = 0x92
    RECEIVE_MAXIMUM_EXCEEDED = 0x93
    TOPIC_ALIAS_INVALID = 0x94
    PACKET_TOO_LARGE = 0x95
    QUOTA_EXCEEDED = 0x97
    ADMINISTRATIVE_ACTION = 0x98
    MAXIMUM_CONNECT_TIME = 0xA0


class MqttError(errors.BrokerError):
    """An error with the reason code that the client is to get."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


# A subclass comes before its base.
_REASONS: dict[type[errors.BrokerError], Reason] = {
    SessionTakenOverError: Reason.SESSION_TAKEN_OVER,
    QuotaExceededError: Reason.QUOTA_EXCEEDED,
    TopicTooLongError: Reason.TOPIC_NAME_INVALID,
    errors.LoginExpiredError: Reason.MAXIMUM_CONNECT_TIME,
    errors.AccessRefusedError: Reason.NOT_AUTHORIZED,
    errors.NotAllowedError: Reason.NOT_AUTHORIZED,
    errors.MessageTooLargeError: Reason.PACKET_TOO_LARGE,
    errors.MemoryLimitError: Reason.QUOTA_EXCEEDED,
    errors.MalformedDataError: Reason.MALFORMED_PACKET,
    errors.UnavailableError: Reason.SERVER_BUSY,
    errors.ForcedCloseError: Reason.ADMINISTRATIVE_ACTION,
    errors.InternalError: Reason.UNSPECIFIED_ERROR,
}
# The return codes of a CONNACK before MQTT 5. Any other refusal is "server unavailable".
_OLD_RETURN_CODES = {
    Reason.SUCCESS: 0,
    Reason.UNSUPPORTED_PROTOCOL_VERSION: 1,
    Reason.CLIENT_IDENTIFIER_NOT_VALID: 2,
    Reason.BAD_USER_NAME_OR_PASSWORD: 4,
    Reason.NOT_AUTHORIZED: 5,
}
_OLD_SERVER_UNAVAILABLE = 3


def reason_for(error: errors.BrokerError) -> Reason:
    if isinstance(error, MqttError):
        return error.reason
    known = (reason for kind, reason in _REASONS.items() if isinstance(error, kind))
    return next(known, Reason.IMPLEMENTATION_SPECIFIC_ERROR)


def connack_code(reason: Reason, version: int) -> int:
    """CONNACK has fewer codes than DISCONNECT."""
    if version < V5:
        return _OLD_RETURN_CODES.get(reason, _OLD_SERVER_UNAVAILABLE)
    is_for_disconnect = reason in (
        Reason.SERVER_BUSY,
        Reason.SESSION_TAKEN_OVER,
        Reason.ADMINISTRATIVE_ACTION,
        Reason.MAXIMUM_CONNECT_TIME,
    )
    return Reason.SERVER_UNAVAILABLE if is_for_disconnect else reason
