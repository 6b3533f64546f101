"""What clients send, and how each frame is read."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from broker.protocols.stream.publish_frames import Publish, read_publish
from broker.protocols.stream.wire import RESPONSE, CommandKey, FieldReader, OffsetType, malformed

_MAX_NUMBER = 2**63 - 1


class OffsetSpec(NamedTuple):
    """Says where in a stream to start: a kind of position, and its offset or timestamp."""

    type: OffsetType
    number: int = 0


class Request(Struct):
    """A command that gets a response."""

    KEY: ClassVar[CommandKey]
    REFUSED: ClassVar[bytes] = b""  # What follows the code in a refusal.
    correlation: int


class DeclarePublisher(Request):
    """Registers a publisher id for a stream. A name turns on de-duplication."""

    KEY = CommandKey.DECLARE_PUBLISHER
    publisher: int
    name: str
    stream: str


class QuerySequence(Request):
    """Asks for the highest publishing id that a named publisher has stored."""

    KEY, REFUSED = CommandKey.QUERY_SEQUENCE, bytes(8)
    name: str
    stream: str


class DeletePublisher(Request):
    """Ends a publisher, and frees its id."""

    KEY = CommandKey.DELETE_PUBLISHER
    publisher: int


class Subscribe(Request):
    """Starts reading a stream from a position, with some initial credit."""

    KEY = CommandKey.SUBSCRIBE
    subscription: int
    stream: str
    start: OffsetSpec
    credit: int
    properties: dict[str, str]


class QueryOffset(Request):
    """Asks for the offset that is stored under a consumer's name."""

    KEY, REFUSED = CommandKey.QUERY_OFFSET, bytes(8)
    name: str
    stream: str


class Unsubscribe(Request):
    """Ends a subscription."""

    KEY = CommandKey.UNSUBSCRIBE
    subscription: int


class Create(Request):
    """Creates a stream."""

    KEY = CommandKey.CREATE
    stream: str
    arguments: dict[str, str]


class Delete(Request):
    """Deletes a stream."""

    KEY = CommandKey.DELETE
    stream: str


class Metadata(Request):
    """Asks which nodes hold the leader and the replicas of each stream."""

    KEY = CommandKey.METADATA
    streams: list[str]


class PeerProperties(Request):
    """Gives the client's properties, and asks for the server's."""

    KEY = CommandKey.PEER_PROPERTIES
    properties: dict[str, str]


class SaslHandshake(Request):
    """Asks which login mechanisms the server offers."""

    KEY = CommandKey.SASL_HANDSHAKE
    ignored: bytes


class SaslAuthenticate(Request):
    """Logs in, or renews the login of an open connection."""

    KEY = CommandKey.SASL_AUTHENTICATE
    mechanism: str
    data: bytes


class Open(Request):
    """Names the virtual host that the client wants to use."""

    KEY = CommandKey.OPEN
    vhost: str


class Close(Request):
    """Closes the connection, and gives the reason."""

    KEY = CommandKey.CLOSE
    code: int
    reason: str


class Route(Request):
    """Asks which partitions of a super stream a routing key leads to."""

    KEY, REFUSED = CommandKey.ROUTE, bytes(4)
    routing_key: str
    super_stream: str


class Partitions(Request):
    """Asks for all partitions of a super stream."""

    KEY, REFUSED = CommandKey.PARTITIONS, bytes(4)
    super_stream: str


class CommandVersions(Request):
    """Gives the command versions that the client supports, and asks for the server's."""

    KEY = CommandKey.COMMAND_VERSIONS
    newest: dict[int, int]  # By key.


class StreamStats(Request):
    """Asks for a stream's first and last offsets."""

    KEY, REFUSED = CommandKey.STREAM_STATS, bytes(4)
    stream: str


class CreateSuperStream(Request):
    """Creates a super stream with its partitions."""

    KEY = CommandKey.CREATE_SUPER_STREAM
    super_stream: str
    partitions: list[str]
    binding_keys: list[str]
    arguments: dict[str, str]


class DeleteSuperStream(Request):
    """Deletes a super stream with its partitions."""

    KEY = CommandKey.DELETE_SUPER_STREAM
    super_stream: str


class ResolveOffset(Request):
    """Asks at which offset a subscription from a position would start."""

    KEY, REFUSED = CommandKey.RESOLVE_OFFSET, OffsetType.OFFSET.to_bytes(2) + bytes(8)
    stream: str
    start: OffsetSpec
    properties: dict[str, str]


class Credit(Struct):
    """Lets the server send more chunks to a subscription."""

    subscription: int
    credit: int


class StoreOffset(Struct):
    """Stores an offset under a consumer's name. It gets no response."""

    name: str
    stream: str
    offset: int


class Tune(Struct):
    """Gives the frame size and the heartbeat interval that the client has chosen."""

    frame_max: int
    heartbeat_s: int


class Heartbeat(Struct):
    """Shows that the client is still alive."""


class ConsumerUpdateResponse(Struct):
    """Answers the server's consumer update with the position to start from."""

    correlation: int
    code: int
    start: OffsetSpec
    ignored: bytes  # Some clients add an offset to any type.


Command = Request | Publish | Credit | StoreOffset | Tune | Heartbeat | ConsumerUpdateResponse


def _spec(fields: FieldReader) -> OffsetSpec:
    if (number := fields.u16()) > max(OffsetType):
        raise malformed(f"{number} is no offset type")
    if (kind := OffsetType(number)) is OffsetType.OFFSET:
        return OffsetSpec(kind, min(fields.u64(), _MAX_NUMBER))
    if kind is OffsetType.TIMESTAMP:
        return OffsetSpec(kind, max(0, int.from_bytes(fields.take(8), signed=True)))
    return OffsetSpec(kind)


def _optional_table(fields: FieldReader) -> dict[str, str]:
    return {} if fields.is_exhausted else fields.table()


def _versions(fields: FieldReader) -> dict[int, int]:
    ranges = fields.array(lambda: (fields.u16(), fields.u16(), fields.u16()))
    return {key: newest for key, _, newest in ranges}


_Layout = tuple[Callable[[FieldReader], Any], ...]
_U8, _U16, _U32, _TEXT, _TEXTS = (
    FieldReader.u8,
    FieldReader.u16,
    FieldReader.u32,
    FieldReader.text,
    FieldReader.texts,
)
_REQUESTS: dict[type[Request], _Layout] = {
    DeclarePublisher: (_U8, _TEXT, _TEXT),
    QuerySequence: (_TEXT, _TEXT),
    DeletePublisher: (_U8,),
    Subscribe: (_U8, _TEXT, _spec, _U16, _optional_table),
    QueryOffset: (_TEXT, _TEXT),
    Unsubscribe: (_U8,),
    Create: (_TEXT, FieldReader.table),
    Delete: (_TEXT,),
    Metadata: (_TEXTS,),
    PeerProperties: (FieldReader.table,),
    SaslHandshake: (FieldReader.rest,),
    SaslAuthenticate: (_TEXT, FieldReader.blob),
    Open: (_TEXT,),
    Close: (_U16, _TEXT),
    Route: (_TEXT, _TEXT),
    Partitions: (_TEXT,),
    CommandVersions: (_versions,),
    StreamStats: (_TEXT,),
    CreateSuperStream: (_TEXT, _TEXTS, _TEXTS, FieldReader.table),
    DeleteSuperStream: (_TEXT,),
    ResolveOffset: (_TEXT, _spec, _optional_table),
}
_COMMANDS: dict[int, tuple[Callable[..., Command], _Layout]] = {
    **{request.KEY: (request, (_U32, *layout)) for request, layout in _REQUESTS.items()},
    CommandKey.CREDIT: (Credit, (_U8, _U16)),
    CommandKey.STORE_OFFSET: (StoreOffset, (_TEXT, _TEXT, FieldReader.u64)),
    CommandKey.HEARTBEAT: (Heartbeat, ()),
    CommandKey.TUNE: (Tune, (_U32, _U32)),
    RESPONSE | CommandKey.TUNE: (Tune, (_U32, _U32)),
    RESPONSE | CommandKey.CONSUMER_UPDATE: (
        ConsumerUpdateResponse,
        (_U32, _U16, _spec, FieldReader.rest),
    ),
}


def read_command(frame: bytes) -> Command:
    """Raises FrameError."""
    fields = FieldReader(frame)
    key, version = fields.u16(), fields.u16()
    if key == CommandKey.PUBLISH and version in (1, 2):
        return read_publish(frame, has_filter_values=version == 2)
    if key not in _COMMANDS or version != 1:
        raise malformed(f"no command has key {key:#06x} and version {version}")
    build, layout = _COMMANDS[key]
    command = build(*[read(fields) for read in layout])
    if not fields.is_exhausted:
        raise malformed(f"{type(command).__name__} is followed by more bytes in its frame")
    return command
