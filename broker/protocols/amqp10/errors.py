"""The specification's error conditions, and the error that carries one to a client."""

from enum import StrEnum

from broker.model import errors
from broker.protocols.amqp10.performatives import Error

# An error must fit the smallest frame that a client may ask for, which has 512 bytes.
MAX_DESCRIPTION_BYTES = 400


class Condition(StrEnum):
    """Why a link, session or connection ends."""

    INTERNAL_ERROR = "amqp:internal-error"
    NOT_FOUND = "amqp:not-found"
    UNAUTHORIZED_ACCESS = "amqp:unauthorized-access"
    DECODE_ERROR = "amqp:decode-error"
    RESOURCE_LIMIT_EXCEEDED = "amqp:resource-limit-exceeded"
    NOT_ALLOWED = "amqp:not-allowed"
    INVALID_FIELD = "amqp:invalid-field"
    NOT_IMPLEMENTED = "amqp:not-implemented"
    RESOURCE_LOCKED = "amqp:resource-locked"
    PRECONDITION_FAILED = "amqp:precondition-failed"
    RESOURCE_DELETED = "amqp:resource-deleted"
    ILLEGAL_STATE = "amqp:illegal-state"
    FRAME_SIZE_TOO_SMALL = "amqp:frame-size-too-small"
    CONNECTION_FORCED = "amqp:connection:forced"
    FRAMING_ERROR = "amqp:connection:framing-error"
    HANDLE_IN_USE = "amqp:session:handle-in-use"
    UNATTACHED_HANDLE = "amqp:session:unattached-handle"
    TRANSFER_LIMIT_EXCEEDED = "amqp:link:transfer-limit-exceeded"
    MESSAGE_SIZE_EXCEEDED = "amqp:link:message-size-exceeded"


# The first that matches counts.
_CONDITIONS = {
    errors.NotFoundError: Condition.NOT_FOUND,
    errors.AccessRefusedError: Condition.UNAUTHORIZED_ACCESS,
    errors.ImpersonationError: Condition.UNAUTHORIZED_ACCESS,
    errors.NotAllowedError: Condition.NOT_ALLOWED,
    errors.QueueLockedError: Condition.RESOURCE_LOCKED,
    errors.MessageTooLargeError: Condition.MESSAGE_SIZE_EXCEEDED,
    errors.InvalidRequestError: Condition.PRECONDITION_FAILED,
    errors.MemoryLimitError: Condition.RESOURCE_LIMIT_EXCEEDED,
    errors.MalformedDataError: Condition.DECODE_ERROR,
    errors.NotSupportedError: Condition.NOT_IMPLEMENTED,
    errors.ForcedCloseError: Condition.CONNECTION_FORCED,
}


class ConditionError(errors.BrokerError):
    """A refusal that only AMQP 1.0 knows, with its condition."""

    def __init__(self, condition: Condition, detail: str) -> None:
        super().__init__(detail)
        self.condition = condition


def error_of(error: errors.BrokerError) -> Error:
    if isinstance(error, ConditionError):
        condition = error.condition
    else:
        matching = (each for kind, each in _CONDITIONS.items() if isinstance(error, kind))
        condition = next(matching, Condition.INTERNAL_ERROR)
    detail = error.detail.encode(errors="replace")[:MAX_DESCRIPTION_BYTES].decode(errors="ignore")
    return Error(condition, detail)
