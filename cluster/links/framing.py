"""Messages on a stream of bytes: a 32-bit length, then the payload."""

import struct
from collections import deque

from cluster.links.errors import PeerError

MAX_PAYLOAD_BYTES = 140 << 20
_LENGTH = struct.Struct(">I")
_HEARTBEAT_LENGTH = 0xFFFF_FFFF  # This length marks a heartbeat, which has no payload.

Payload = bytes | memoryview


def frame(payload: Payload) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


class SendBuffer:
    """Queues framed messages until they are encrypted. Each byte is copied only once."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._pieces: deque[Payload] = deque()

    def add(self, *parts: Payload) -> None:
        """Add one message, which is these parts together."""
        size_bytes = sum(map(len, parts))
        self._pieces.append(_LENGTH.pack(size_bytes))
        self._pieces += filter(None, parts)
        self.size_bytes += _LENGTH.size + size_bytes

    def add_heartbeat(self) -> None:
        self._pieces.append(_LENGTH.pack(_HEARTBEAT_LENGTH))
        self.size_bytes += _LENGTH.size

    def take(self, max_bytes: int, prefix: bytes = b"") -> bytes:
        if self.size_bytes <= max_bytes:
            data = b"".join((prefix, *self._pieces))
            self.clear()
            return data
        taken: list[Payload] = [prefix]
        self.size_bytes -= max_bytes
        while max_bytes:
            piece = self._pieces.popleft()
            if len(piece) > max_bytes:
                view = memoryview(piece)
                self._pieces.appendleft(view[max_bytes:])
                piece = view[:max_bytes]
            taken.append(piece)
            max_bytes -= len(piece)
        return b"".join(taken)

    def clear(self) -> None:
        self._pieces.clear()
        self.size_bytes = 0


class Reassembler:
    """Splits received bytes into messages. Its memory grows only as payload arrives."""

    def __init__(self) -> None:
        self._partial_length = b""
        self._partial_payload = bytearray()
        self._missing_bytes = 0

    def feed(self, chunk: Payload, messages: deque[Payload]) -> None:
        """Append the messages that `chunk` completes. Their memory is never reused."""
        if self._partial_length:
            chunk, self._partial_length = self._partial_length + chunk, b""
        view, end = memoryview(chunk), len(chunk)
        offset = self._continue_payload(view, messages) if self._missing_bytes else 0
        while end - offset >= _LENGTH.size:
            (size_bytes,) = _LENGTH.unpack_from(chunk, offset)
            offset += _LENGTH.size
            if size_bytes == _HEARTBEAT_LENGTH:
                continue
            if size_bytes > MAX_PAYLOAD_BYTES:
                raise PeerError(f"it announced a message of over {MAX_PAYLOAD_BYTES} bytes")
            if offset + size_bytes > end:
                self._missing_bytes = size_bytes
                self._continue_payload(view[offset:], messages)
                return
            messages.append(view[offset : offset + size_bytes])
            offset += size_bytes
        self._partial_length = bytes(view[offset:])

    def _continue_payload(self, view: memoryview, messages: deque[Payload]) -> int:
        piece = view[: self._missing_bytes]
        self._partial_payload += piece
        self._missing_bytes -= len(piece)
        if not self._missing_bytes:
            messages.append(memoryview(self._partial_payload).toreadonly())
            self._partial_payload = bytearray()
        return len(piece)
