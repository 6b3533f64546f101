"""Why a request fails. Each front end turns these into the codes of its own protocol."""


class BrokerError(Exception):
    """A request was refused or could not be carried out. `detail` is for the client."""

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail


class NotFoundError(BrokerError):
    """The thing that was named does not exist."""


class UnavailableError(BrokerError):
    """The cluster could not answer in time. A later attempt may succeed."""


class QueueUnavailableError(UnavailableError):
    """The queue exists, but it cannot be reached or has no quorum."""


class AccessRefusedError(BrokerError):
    """The user lacks a right, or the operation is not permitted on that resource."""


class LoginExpiredError(AccessRefusedError):
    """The connection's token has expired, and was not renewed."""


class ReservedNameError(AccessRefusedError):
    """No user may do that with the default exchange, or with a name that begins with `amq.`."""


class NotAllowedError(BrokerError):
    """The client may not use the virtual host, or has too many connections or channels."""


class QueueLockedError(BrokerError):
    """The queue is exclusive to another connection."""


class InvalidRequestError(BrokerError):
    """An argument is wrong, or a condition of the request does not hold."""


class ImpersonationError(InvalidRequestError):
    """A message's user id is not that of its publisher."""


class MessageTooLargeError(InvalidRequestError):
    """A message's body is above the node's limit."""

    def __init__(self, size_bytes: int, limit_bytes: int, origin: str = "") -> None:
        """`origin` ends the sentence, if the limit does not come from --max-message-bytes."""
        detail = f"message size {size_bytes} is larger than configured max size {limit_bytes}"
        super().__init__(detail + origin)
        self.limit_bytes, self.origin = limit_bytes, origin


class MemoryLimitError(UnavailableError):
    """The node has no memory for this now. `detail` names the limit."""


class MalformedDataError(BrokerError):
    """Bytes from a client cannot be decoded."""


class NotSupportedError(BrokerError):
    """The request is valid in its protocol, but Leveret does not do that."""


class ForcedCloseError(BrokerError):
    """The broker ends a connection although the client did nothing wrong."""


class InternalError(BrokerError):
    """A fault in Leveret ended the connection. The node's log has the cause."""


class FatalError(Exception):
    """Ends a command with one line. The text names the cause and the way out for the operator."""
