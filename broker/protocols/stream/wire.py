"""The protocol's numbers, its field types and its framing."""

import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import IntEnum
from typing import TypeVar

RESPONSE = 0x8000  # Set in the key of a response.
FRAME_MAX = 1 << 20
MAX_ITEMS = 10_000  # In any array but a publish's.

_START = struct.Struct(">IHH")  # Size, key, version.
_read_size = struct.Struct(">I").unpack_from

T = TypeVar("T")


class CommandKey(IntEnum):
    """The number that identifies each command in a frame."""

    DECLARE_PUBLISHER = 1
    PUBLISH = 2
    PUBLISH_CONFIRM = 3
    PUBLISH_ERROR = 4
    QUERY_SEQUENCE = 5
    DELETE_PUBLISHER = 6
    SUBSCRIBE = 7
    DELIVER = 8
    CREDIT = 9
    STORE_OFFSET = 10
    QUERY_OFFSET = 11
    UNSUBSCRIBE = 12
    CREATE = 13
    DELETE = 14
    METADATA = 15
    METADATA_UPDATE = 16
    PEER_PROPERTIES = 17
    SASL_HANDSHAKE = 18
    SASL_AUTHENTICATE = 19
    TUNE = 20
    OPEN = 21
    CLOSE = 22
    HEARTBEAT = 23
    ROUTE = 24
    PARTITIONS = 25
    CONSUMER_UPDATE = 26
    COMMAND_VERSIONS = 27
    STREAM_STATS = 28
    CREATE_SUPER_STREAM = 29
    DELETE_SUPER_STREAM = 30
    RESOLVE_OFFSET = 31

    @property
    def newest_version(self) -> int:
        return 2 if self in (CommandKey.PUBLISH, CommandKey.DELIVER) else 1


class ResponseCode(IntEnum):
    """The outcome that a response or a close frame reports."""

    OK = 1
    STREAM_DOES_NOT_EXIST = 2
    SUBSCRIPTION_ID_ALREADY_EXISTS = 3
    SUBSCRIPTION_ID_DOES_NOT_EXIST = 4
    STREAM_ALREADY_EXISTS = 5
    STREAM_NOT_AVAILABLE = 6
    SASL_MECHANISM_NOT_SUPPORTED = 7
    AUTHENTICATION_FAILURE = 8
    VHOST_ACCESS_FAILURE = 12
    UNKNOWN_FRAME = 13
    FRAME_TOO_LARGE = 14
    INTERNAL_ERROR = 15
    ACCESS_REFUSED = 16
    PRECONDITION_FAILED = 17
    PUBLISHER_DOES_NOT_EXIST = 18
    NO_OFFSET = 19
    SASL_CANNOT_CHANGE_MECHANISM = 20
    SASL_CANNOT_CHANGE_USERNAME = 21


class OffsetType(IntEnum):
    """The kinds of position from which a subscription can start."""

    NONE = 0
    FIRST = 1
    LAST = 2
    NEXT = 3
    OFFSET = 4
    TIMESTAMP = 5


class _CodedError(Exception):
    """An error that has a response code for the client."""

    def __init__(self, code: ResponseCode, detail: str = "") -> None:
        super().__init__(detail)
        self.code, self.detail = code, detail


class RefusalError(_CodedError):
    """One request has failed. Its response has only the code, so any detail is for the log."""


class FrameError(_CodedError):
    """A reason to close the connection."""


def malformed(detail: str) -> FrameError:
    return FrameError(ResponseCode.UNKNOWN_FRAME, detail)


class FrameSplitter:
    """Cuts a byte stream into frames, and holds no more than one that is incomplete."""

    def __init__(self, frame_max: int) -> None:
        self.frame_max = frame_max
        self.buffered_bytes = 0
        self.wanted_bytes = 0  # The size of the incomplete frame, once that is known.
        self._partial = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Frames without their size. Exhaust this before feeding more."""
        self.buffered_bytes += len(data)
        if self.buffered_bytes < self.wanted_bytes:
            self._partial += data
            return
        at, partial = 0, self._partial
        if self.wanted_bytes:
            at, self.wanted_bytes = self.wanted_bytes - len(partial), 0
            yield b"".join((memoryview(partial)[4:], memoryview(data)[:at]))
        elif partial:
            data = b"".join((partial, data))
        while at + 4 <= len(data):
            (size,) = _read_size(data, at)
            if size > self.frame_max:
                detail = f"a frame of {size} bytes is over the limit of {self.frame_max}"
                raise FrameError(ResponseCode.FRAME_TOO_LARGE, detail)
            if at + 4 + size > len(data):
                self.wanted_bytes = 4 + size
                break
            yield data[at + 4 : (at := at + 4 + size)]
        self.buffered_bytes = len(data) - at
        self._partial = bytearray(memoryview(data)[at:])


class FieldReader:
    """Reads a frame's fields in order. Null text and bytes count as empty."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data, self._at = data, at

    @property
    def is_exhausted(self) -> bool:
        return self._at == len(self._data)

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._data) - self._at:
            raise malformed("a field runs past the end of its frame")
        self._at += size
        return self._data[self._at - size : self._at]

    def rest(self) -> bytes:
        return self.take(len(self._data) - self._at)

    def u8(self) -> int:
        return self.take(1)[0]

    def u16(self) -> int:
        return int.from_bytes(self.take(2))

    def u32(self) -> int:
        return int.from_bytes(self.take(4))

    def u64(self) -> int:
        return int.from_bytes(self.take(8))

    def blob(self, prefix_bytes: int = 4) -> bytes:
        size = int.from_bytes(self.take(prefix_bytes), signed=True)
        return b"" if size == -1 else self.take(size)

    def text(self) -> str:
        try:
            return self.blob(2).decode()
        except UnicodeError:
            raise malformed("a string is not UTF-8") from None

    def array(self, item: Callable[[], T]) -> list[T]:
        if (count := self.u32()) > MAX_ITEMS:
            raise malformed(f"an array of {count} items is over the limit of {MAX_ITEMS}")
        return [item() for _ in range(count)]

    def texts(self) -> list[str]:
        return self.array(self.text)

    def table(self) -> dict[str, str]:
        return dict(self.array(lambda: (self.text(), self.text())))


def text(value: str) -> bytes:
    data = value.encode(errors="replace")
    return len(data).to_bytes(2) + data


def array(items: Collection[bytes]) -> bytes:
    return len(items).to_bytes(4) + b"".join(items)


def texts(values: Collection[str]) -> bytes:
    return array([text(value) for value in values])


def table(values: Mapping[str, str]) -> bytes:
    return array([text(key) + text(value) for key, value in values.items()])


def frame(key: int, *parts: bytes, version: int = 1) -> bytes:
    content = b"".join(parts)
    return _START.pack(4 + len(content), key, version) + content


def response(key: CommandKey, correlation: int, code: ResponseCode, content: bytes = b"") -> bytes:
    return frame(RESPONSE | key, correlation.to_bytes(4), code.to_bytes(2), content)
