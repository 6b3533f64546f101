"""Reply codes, and the error that carries one to a client."""

from enum import IntEnum

from broker.formats.primitives import SHORT_STRING_MAX_BYTES
from broker.model import errors


class ReplyCode(IntEnum):
    """The codes with which a channel or a connection is closed, or a message returned."""

    SUCCESS = 200
    CONTENT_TOO_LARGE = 311
    NO_ROUTE = 312
    NO_CONSUMERS = 313
    CONNECTION_FORCED = 320
    INVALID_PATH = 402
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541


# The first that matches counts. As in RabbitMQ, a queue that cannot be reached is "not found".
_REPLY_CODES = {
    errors.NotFoundError: ReplyCode.NOT_FOUND,
    errors.QueueUnavailableError: ReplyCode.NOT_FOUND,
    errors.AccessRefusedError: ReplyCode.ACCESS_REFUSED,
    errors.NotAllowedError: ReplyCode.NOT_ALLOWED,
    errors.QueueLockedError: ReplyCode.RESOURCE_LOCKED,
    errors.InvalidRequestError: ReplyCode.PRECONDITION_FAILED,
    errors.MemoryLimitError: ReplyCode.RESOURCE_ERROR,
    errors.MalformedDataError: ReplyCode.FRAME_ERROR,
    errors.NotSupportedError: ReplyCode.NOT_IMPLEMENTED,
    errors.ForcedCloseError: ReplyCode.CONNECTION_FORCED,
}


class AmqpError(errors.BrokerError):
    """A reason to close a channel or a connection, with its reply code."""

    def __init__(self, reply: ReplyCode, detail: str) -> None:
        super().__init__(detail)
        self.reply = reply

    @staticmethod
    def of(error: errors.BrokerError) -> "AmqpError":
        if isinstance(error, AmqpError):
            return error
        codes = (code for kind, code in _REPLY_CODES.items() if isinstance(error, kind))
        return AmqpError(next(codes, ReplyCode.INTERNAL_ERROR), error.detail)

    def __str__(self) -> str:
        return f"{self.reply.name} - {self.detail}"

    @property
    def text(self) -> str:
        """The reply text: valid UTF-8 that fits a short string, whatever the detail quotes."""
        return str(self).encode(errors="replace")[:SHORT_STRING_MAX_BYTES].decode(errors="ignore")

    @property
    def closes_connection(self) -> bool:
        """Whether this is one of the specification's hard errors."""
        return self.reply >= 500 or self.reply in (
            ReplyCode.CONNECTION_FORCED,
            ReplyCode.INVALID_PATH,
        )
