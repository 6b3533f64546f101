"""STOMP's frames: how each version escapes headers, and how a frame is read and written."""

import re
from typing import NamedTuple

from broker.formats.primitives import to_bytes, to_text
from broker.model.errors import MalformedDataError, MessageTooLargeError
from broker.protocols.stomp.errors import IgnoredFrameError

VERSIONS = ("1.0", "1.1", "1.2")
MOST_HEAD_BYTES = 64 << 10  # The command and the headers.
MOST_HEADERS = 256
FRAME_END = b"\0\n"  # Like RabbitMQ's, each frame is followed by a line break.

Headers = dict[str, str]

_BETWEEN_FRAMES = re.compile(rb"[\r\n\0]*")
_HEAD_END = re.compile(rb"\n\r?\n|\0")
_ESCAPE = re.compile(r"\\.?", re.DOTALL)
_UNESCAPED = {"\\n": "\n", "\\r": "\r", "\\c": ":", "\\\\": "\\"}
# No version can write a NUL, at which many clients would end the frame. Version 1.0 has no escapes,
# but a line break in a value would start another header, and a colon in a name would start a value.
_VALUES_1_0 = {"\0": "\ufffd", "\n": "\\n", "\r": "\\r"}
_NAMES_1_0 = _VALUES_1_0 | {":": "\\c"}
_BOTH_1_2 = _NAMES_1_0 | {"\\": "\\\\"}
_BOTH_1_1 = _BOTH_1_2 | {"\r": "\r"}
_ESCAPES = {
    "1.0": (str.maketrans(_NAMES_1_0), str.maketrans(_VALUES_1_0)),
    "1.1": (str.maketrans(_BOTH_1_1), str.maketrans(_BOTH_1_1)),
    "1.2": (str.maketrans(_BOTH_1_2), str.maketrans(_BOTH_1_2)),
}


class Frame(NamedTuple):
    """One frame from a client."""

    command: str
    headers: Headers
    body: bytes = b""

    def required(self, name: str, summary: str = "Missing header") -> str:
        if name not in self.headers:
            raise IgnoredFrameError(summary, f"{self.command} must include a '{name}' header")
        return self.headers[name]

    def switch(self, name: str, default: bool) -> bool:
        text = self.headers.get(name, str(default)).strip().lower()
        if text not in ("true", "false"):
            raise invalid_header(name, "true or false")
        return text == "true"

    def number(self, name: str, most: int) -> int | None:
        if name not in self.headers:
            return None
        if (number := whole_number(self.headers[name])) is None or not 0 <= number <= most:
            raise invalid_header(name, f"a whole number from 0 to {most}")
        return number


def whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r" *-?[0-9]{1,20} *", text) else None


def invalid_header(name: str, expected: str) -> IgnoredFrameError:
    return IgnoredFrameError("Invalid header", f"the header '{name}' must be {expected}")


def encode_headers(headers: Headers, version: str) -> bytes:
    names, values = _ESCAPES[version]
    lines = [
        f"{name.translate(names)}:{value.translate(values)}\n" for name, value in headers.items()
    ]
    return to_bytes("".join(lines))


def encode_frame(command: str, headers: Headers, version: str, body: bytes = b"") -> bytes:
    if body:
        headers = headers | {"content-length": str(len(body))}
    return b"%s\n%s\n%s%s" % (command.encode(), encode_headers(headers, version), body, FRAME_END)


class FrameParser:
    """Cuts a client's bytes into frames, however they are split, and looks at each byte once."""

    def __init__(self) -> None:
        self.version = VERSIONS[-1]
        self.most_body_bytes, self.size_limit_origin = 0, ", which holds before the login"
        self._buffer = bytearray()
        self._head: Frame | None = None  # Of the frame whose body is arriving.
        self._head_bytes = 0
        self._body_bytes: int | None = None  # None if that body ends at the first NUL.
        self._searched_bytes = 0

    @property
    def held_bytes(self) -> int:
        return self._head_bytes + len(self._buffer)

    @property
    def needed_bytes(self) -> int:
        """What the unfinished frame will take, as far as it says."""
        return max(self.held_bytes, self._head_bytes + (self._body_bytes or 0))

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_head(self) -> Frame | None:
        """The next frame without its body. It stays the next one."""
        return self._head or self._take_head()

    def next_frame(self) -> Frame | None:
        """None if more bytes are needed. Raises BrokerError, after which it is of no more use."""
        if (head := self.next_head()) is None or (end := self._body_end()) is None:
            return None
        with memoryview(self._buffer) as view:
            body = view[:end].tobytes()
        del self._buffer[: end + 1]
        self._head, self._body_bytes, self._head_bytes, self._searched_bytes = None, None, 0, 0
        return Frame(head.command, head.headers, body)

    def close(self) -> None:
        self._buffer.clear()

    def _take_head(self) -> Frame | None:
        buffer = self._buffer
        if between := _BETWEEN_FRAMES.match(buffer):
            del buffer[: between.end()]
        found = _HEAD_END.search(buffer, max(0, self._searched_bytes - 2), MOST_HEAD_BYTES)
        if found is None:
            if len(buffer) >= MOST_HEAD_BYTES:
                raise MalformedDataError(f"a frame's headers may take {MOST_HEAD_BYTES} bytes")
            self._searched_bytes = len(buffer)
            return None
        if found[0] == b"\0":
            raise MalformedDataError("the frame ends before the empty line that ends its headers")
        self._head = head = self._parse_head(to_text(bytes(buffer[: found.start()])))
        self._head_bytes, self._searched_bytes = found.end(), 0
        del buffer[: found.end()]
        if (length := head.headers.get("content-length")) is not None:
            if (size_bytes := whole_number(length)) is None or size_bytes < 0:
                raise MalformedDataError(f"the content-length {length!r:.40} is not a size")
            self._body_bytes = size_bytes
        return head

    def _parse_head(self, text: str) -> Frame:
        command, *lines = text.split("\n", MOST_HEADERS + 1)
        if len(lines) > MOST_HEADERS:
            raise MalformedDataError(f"a frame may have {MOST_HEADERS} headers")
        command = command.removesuffix("\r")
        headers: Headers = {}
        is_escaped = "\\" in text and self.version != "1.0" and command != "CONNECT"
        for line in lines:
            name, colon, value = line.removesuffix("\r").partition(":")
            if not colon:
                raise MalformedDataError(f"the header {name!r:.40} has no colon")
            if is_escaped:
                name, value = _ESCAPE.sub(_unescape, name), _ESCAPE.sub(_unescape, value)
            headers.setdefault(name, value.lstrip(" ") if self.version == "1.0" else value)
        return Frame(command, headers)

    def _body_end(self) -> int | None:
        buffer = self._buffer
        if (end := self._body_bytes) is None:
            end, self._searched_bytes = buffer.find(0, self._searched_bytes), len(buffer)
            self._require_size(len(buffer) if end < 0 else end)
            return None if end < 0 else end
        self._require_size(end)
        if len(buffer) <= end:
            return None
        if buffer[end]:
            raise MalformedDataError(f"no NUL follows the {end} bytes that content-length names")
        return end

    def _require_size(self, size_bytes: int) -> None:
        if size_bytes > self.most_body_bytes:
            raise MessageTooLargeError(size_bytes, self.most_body_bytes, self.size_limit_origin)


def _unescape(escape: re.Match[str]) -> str:
    if escape[0] not in _UNESCAPED:
        raise MalformedDataError("a backslash in a header must begin \\n, \\r, \\c or \\\\")
    return _UNESCAPED[escape[0]]
