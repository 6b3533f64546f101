"""Reply codes, and the error that carries one to a client."""

from enum import IntEnum

SHORT_STRING_MAX_BYTES = 255


class Reply(IntEnum):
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


class AmqpError(Exception):
    """A reason to close a channel or a connection."""

    def __init__(self, reply: Reply, detail: str) -> None:
        super().__init__(reply, detail)
        self.reply = reply
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reply.name} - {self.detail}"

    @property
    def text(self) -> str:
        """The reply text: valid UTF-8 that fits a short string, whatever the detail quotes."""
        return str(self).encode(errors="replace")[:SHORT_STRING_MAX_BYTES].decode(errors="ignore")

    @property
    def closes_connection(self) -> bool:
        """Whether this is one of the specification's hard errors."""
        return self.reply >= 500 or self.reply in (Reply.CONNECTION_FORCED, Reply.INVALID_PATH)
