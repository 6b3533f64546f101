"""Maps the core's errors to response codes, and offset specifications to start points."""

from broker.model.errors import AccessRefusedError, BrokerError, InvalidRequestError, NotFoundError
from broker.protocols.stream.commands import OffsetSpec
from broker.protocols.stream.wire import OffsetType, RefusalError, ResponseCode
from broker.queues.stream.operations import StartKind, StartPoint

_START_KINDS = {
    OffsetType.FIRST: StartKind.FIRST,
    OffsetType.LAST: StartKind.LAST_BATCH,
    OffsetType.NEXT: StartKind.NEXT,
    OffsetType.OFFSET: StartKind.OFFSET,
    OffsetType.TIMESTAMP: StartKind.TIME_MS,
}


def refusal_of(error: BrokerError) -> RefusalError:
    match error:
        case NotFoundError():  # Clients often probe for a stream, so this is not logged.
            return RefusalError(ResponseCode.STREAM_DOES_NOT_EXIST)
        case AccessRefusedError():
            return RefusalError(ResponseCode.ACCESS_REFUSED, error.detail)
        case InvalidRequestError():
            return RefusalError(ResponseCode.PRECONDITION_FAILED, error.detail)
    return RefusalError(ResponseCode.STREAM_NOT_AVAILABLE, error.detail)


def start_of(spec: OffsetSpec, offset_base: int) -> StartPoint:
    if spec.type is OffsetType.NONE:
        raise InvalidRequestError("the offset specification has no type")
    is_offset = spec.type is OffsetType.OFFSET
    return StartPoint(_START_KINDS[spec.type], max(0, spec.number - offset_base * is_offset))
