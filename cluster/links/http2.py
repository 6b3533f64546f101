"""One long-lived HTTP/2 stream as a two-way pipe of bytes, without I/O.

h2 opens the connection and the stream, and checks all frames but DATA and WINDOW_UPDATE, which are
packed here. Through h2 a DATA frame costs 50 microseconds and several copies, and a confirm takes
four such frames.
"""

import struct

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings
from hyperframe.exceptions import HyperframeError

from cluster.links.errors import PeerError

WINDOW_BYTES = 2**31 - 1
_MAX_FRAME_BYTES = 2**24 - 1
_MAX_CONTROL_FRAME_BYTES = 1024
_DEFAULT_WINDOW_BYTES = 65_535
_DEFAULT_FRAME_BYTES = 16_384
_PREFACE_BYTES = 24

_HEADER = struct.Struct(">IBI")  # Length and type in one word, flags, stream.
_DATA, _WINDOW_UPDATE = 0x0, 0x8
_LAST_CORE_KIND = 0x9  # hyperframe parses some extensions for which h2 then has no handler.
_END_STREAM = 0x1
_CONNECTION_ID, _STREAM_ID = 0, 1
_REQUEST = [(":method", "POST"), (":scheme", "https"), (":authority", "leveret"), (":path", "/")]


class Http2Stream:
    """Wraps bytes in HTTP/2 DATA frames and unwraps them, with flow control."""

    def __init__(self, *, is_dialler: bool) -> None:
        self.is_ended_by_peer = False
        self._h2 = _open_connection(is_dialler)
        self._control_output = self._h2.data_to_send()
        self._has_peer_settings = False
        self._has_peer_headers = False
        self._has_own_headers = is_dialler  # The acceptor's are its answer to the dialler's.
        self._windows = [_DEFAULT_WINDOW_BYTES, _DEFAULT_WINDOW_BYTES]  # For sending, by stream id.
        self._max_frame_bytes = _DEFAULT_FRAME_BYTES
        self._owed_credit_bytes = 0
        self._missing_preface_bytes = 0 if is_dialler else _PREFACE_BYTES
        self._missing_data_bytes = 0  # Of the current DATA frame, which is passed on as it comes.
        self._is_last_frame = False
        self._partial_frame = b""
        self._grant(_CONNECTION_ID, WINDOW_BYTES - _DEFAULT_WINDOW_BYTES)

    @property
    def has_output(self) -> bool:
        return bool(self._control_output)

    @property
    def room_bytes(self) -> int:
        """The most that `wrap` takes now. No data may precede the headers."""
        if not self._has_own_headers:
            return 0
        return max(0, min(*self._windows, self._max_frame_bytes))

    def wrap(self, data: bytes, *, is_last: bool = False) -> bytes:
        """All that is to be sent: waiting control frames, then `data`."""
        return self.announce(len(data), is_last) + data

    def announce(self, size_bytes: int, is_last: bool = False) -> bytes:
        """What `wrap` puts before so much data, which the caller must send right behind it."""
        output, self._control_output = self._control_output, b""
        if not (size_bytes or is_last):
            return output
        self._windows[_CONNECTION_ID] -= size_bytes
        self._windows[_STREAM_ID] -= size_bytes
        flags = _END_STREAM if is_last else 0
        return output + _HEADER.pack(size_bytes << 8 | _DATA, flags, _STREAM_ID)

    def unwrap(self, plaintext: bytes) -> list[memoryview]:
        """The stream's data in `plaintext`, which may be cut anywhere. Raises PeerError."""
        if self._missing_preface_bytes:
            plaintext = self._read_preface(plaintext)
        plaintext = self._partial_frame + plaintext
        chunks, view, offset, end = [], memoryview(plaintext), 0, len(plaintext)
        while offset < end:
            if self._missing_data_bytes:
                chunks.append(chunk := view[offset : offset + self._missing_data_bytes])
                used_bytes = len(chunk)
                self._missing_data_bytes -= used_bytes
                self._owed_credit_bytes += used_bytes
            elif not (used_bytes := self._read_frame(plaintext, offset)):
                break
            offset += used_bytes
        self._partial_frame = plaintext[offset:]
        self.is_ended_by_peer = self._is_last_frame and not self._missing_data_bytes
        if self._owed_credit_bytes >= WINDOW_BYTES // 16:
            self._grant(_CONNECTION_ID, self._owed_credit_bytes)
            self._grant(_STREAM_ID, self._owed_credit_bytes)
            self._owed_credit_bytes = 0
        return chunks

    def _read_preface(self, plaintext: bytes) -> bytes:
        preface = plaintext[: self._missing_preface_bytes]
        self._missing_preface_bytes -= len(preface)
        self._pass_to_h2(preface)
        return plaintext[len(preface) :]

    def _read_frame(self, plaintext: bytes, offset: int) -> int:
        """Take a control frame or the header of a DATA frame. Returns its size, 0 if cut short."""
        body_offset = offset + _HEADER.size
        if body_offset > len(plaintext):
            return 0
        word, flags, stream_id = _HEADER.unpack_from(plaintext, offset)
        size_bytes, kind = word >> 8, word & 0xFF
        if kind == _DATA:
            is_open = self._has_peer_headers and not self._is_last_frame
            if stream_id != _STREAM_ID or flags & ~_END_STREAM or not is_open:
                raise _violation("DATA that is padded or outside the stream")
            self._missing_data_bytes, self._is_last_frame = size_bytes, flags == _END_STREAM
            return _HEADER.size
        if kind > _LAST_CORE_KIND:
            raise _violation(f"an extension frame of type {kind}")
        if size_bytes > _MAX_CONTROL_FRAME_BYTES:
            raise _violation(f"a control frame of over {_MAX_CONTROL_FRAME_BYTES} bytes")
        end: int = body_offset + size_bytes
        if end > len(plaintext):
            return 0
        if kind == _WINDOW_UPDATE:
            self._on_credit(stream_id, plaintext[body_offset:end])
        else:
            self._pass_to_h2(plaintext[offset:end])
        return end - offset

    def _on_credit(self, stream_id: int, body: bytes) -> None:
        if stream_id > _STREAM_ID or len(body) != 4:
            raise _violation("a malformed WINDOW_UPDATE")
        self._windows[stream_id] += int.from_bytes(body)
        if self._windows[stream_id] > WINDOW_BYTES:
            raise _violation("more credit than a window holds")

    def _grant(self, stream_id: int, credit_bytes: int) -> None:
        header = _HEADER.pack(4 << 8 | _WINDOW_UPDATE, 0, stream_id)
        self._control_output += header + credit_bytes.to_bytes(4)

    def _pass_to_h2(self, data: bytes) -> None:
        try:
            for event in self._h2.receive_data(data):
                self._on_event(event)
        except (H2Error, HyperframeError) as error:
            raise _violation(type(error).__name__) from error
        self._control_output += self._h2.data_to_send()

    def _on_event(self, event: events.Event) -> None:
        """Accept each frame that needs an answer only once, so that answers cannot pile up."""
        if isinstance(event, events.RemoteSettingsChanged) and not self._has_peer_settings:
            self._has_peer_settings = True
            settings = self._h2.remote_settings
            self._windows[_STREAM_ID] += settings.initial_window_size - _DEFAULT_WINDOW_BYTES
            self._max_frame_bytes = settings.max_frame_size
        elif isinstance(event, events.RequestReceived) and event.stream_id == _STREAM_ID:
            self._h2.send_headers(_STREAM_ID, [(":status", "200")])
            self._has_peer_headers = self._has_own_headers = True
        elif isinstance(event, events.ResponseReceived):
            self._has_peer_headers = True
        elif not isinstance(event, events.SettingsAcknowledged):
            raise _violation(type(event).__name__)


def _open_connection(is_dialler: bool) -> H2Connection:
    connection = H2Connection(H2Configuration(client_side=is_dialler))
    connection.local_settings = Settings(
        client=is_dialler,
        initial_values={
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
            SettingCodes.MAX_CONCURRENT_STREAMS: 1,
            SettingCodes.MAX_FRAME_SIZE: _MAX_FRAME_BYTES,
        },
    )
    connection.initiate_connection()
    if is_dialler:
        connection.send_headers(_STREAM_ID, _REQUEST)
    return connection


def _violation(what: str) -> PeerError:
    return PeerError(f"it sent HTTP/2 that has no place on a link ({what})")
