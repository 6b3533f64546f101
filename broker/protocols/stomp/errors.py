"""What an ERROR frame says, and whether the connection survives it."""

from broker.model import errors

# The `message` header for the core's errors, as RabbitMQ words it. The first that matches counts.
_SUMMARIES = {
    errors.NotFoundError: "not_found",
    errors.AccessRefusedError: "access_refused",
    errors.NotAllowedError: "not_allowed",
    errors.QueueLockedError: "resource_locked",
    errors.InvalidRequestError: "precondition_failed",
    errors.MemoryLimitError: "resource_error",
    errors.UnavailableError: "unavailable",
    errors.MalformedDataError: "Invalid frame",
    errors.NotSupportedError: "not_implemented",
    errors.ForcedCloseError: "connection_forced",
}


class StompError(errors.BrokerError):
    """Ends the connection. `summary` is the frame's `message` header, and `detail` its body."""

    def __init__(self, summary: str, detail: str) -> None:
        super().__init__(detail)
        self.summary = summary


class IgnoredFrameError(StompError):
    """Refuses a frame that has had no effect. As in RabbitMQ, the connection stays open."""


def summary_of(error: errors.BrokerError) -> str:
    if isinstance(error, StompError):
        return error.summary
    found = (summary for kind, summary in _SUMMARIES.items() if isinstance(error, kind))
    return next(found, "internal_error")
