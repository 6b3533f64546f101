"""From what a request names to streams and their starting points, with the user's rights."""

from contextlib import suppress

from broker.amqp.errors import AmqpError, Reply
from broker.catalog.access import Kind, Right
from broker.catalog.records import QueueRecord
from broker.queues.base import QueueClosedError
from broker.session.link import ClientLink
from broker.stream_protocol.commands import OffsetSpec
from broker.stream_protocol.wire import Code, OffsetType, RefusalError
from broker.streams.handle import Stream, StreamType
from broker.streams.operations import Origin, Start

MAX_NAME_BYTES = 255  # Of a producer, a stored offset or a group.

_ORIGINS = {
    OffsetType.FIRST: Origin.FIRST,
    OffsetType.LAST: Origin.LAST_BATCH,
    OffsetType.NEXT: Origin.NEXT,
    OffsetType.OFFSET: Origin.OFFSET,
    OffsetType.TIMESTAMP: Origin.TIME_MS,
}
_CODES = {
    Reply.ACCESS_REFUSED: Code.ACCESS_REFUSED,
    Reply.PRECONDITION_FAILED: Code.PRECONDITION_FAILED,
}


def refusal_of(error: AmqpError) -> RefusalError:
    """What is left over are the timeouts of a stream or of the catalog."""
    if isinstance(error, QueueClosedError):
        return RefusalError(Code.STREAM_DOES_NOT_EXIST)
    return RefusalError(_CODES.get(error.reply, Code.STREAM_NOT_AVAILABLE), error.detail)


def holds(link: ClientLink, name: str, *rights: Right, kind: Kind = "queue") -> bool:
    """Whether the user has any of them."""
    for right in rights:
        with suppress(AmqpError):
            link.access.require(right, kind, name)
            return True
    return False


def record_of(link: ClientLink, name: str) -> QueueRecord | None:
    vhost = link.broker.services.catalog.now.vhosts.get(link.vhost)
    record = vhost.queues.get(name) if vhost else None
    return record if record and record.type == StreamType.name else None


async def find_stream(link: ClientLink, name: str, right: Right) -> Stream:
    link.access.require(right, "queue", name)
    if record_of(link, name) is None:
        await link.broker.services.catalog.require_current()
    record = record_of(link, name)
    if not (record and isinstance(stream := link.broker.queues.open(record), Stream)):
        raise RefusalError(Code.STREAM_DOES_NOT_EXIST)
    return stream


def require_name(name: str, what: str) -> None:
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        detail = f"the name of {what} must have 1 to {MAX_NAME_BYTES} bytes"
        raise RefusalError(Code.PRECONDITION_FAILED, detail)


def start_of(spec: OffsetSpec, offset_base: int) -> Start:
    if spec.type is OffsetType.NONE:
        raise RefusalError(Code.PRECONDITION_FAILED, "the offset specification has no type")
    is_offset = spec.type is OffsetType.OFFSET
    return Start(_ORIGINS[spec.type], max(0, spec.number - offset_base * is_offset))
