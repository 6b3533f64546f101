"""One long-lived HTTP/2 stream as a two-way pipe of bytes, without I/O."""

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings
from hyperframe.exceptions import HyperframeError

from cluster.links.errors import PeerError

WINDOW_BYTES = 2**31 - 1
_MAX_FRAME_BYTES = 2**24 - 1
_DEFAULT_WINDOW_BYTES = 65_535
_STREAM_ID = 1
_REQUEST = [(":method", "POST"), (":scheme", "https"), (":authority", "leveret"), (":path", "/")]
_HARMLESS_EVENTS = (events.WindowUpdated, events.SettingsAcknowledged, events.ResponseReceived)


class Http2Stream:
    def __init__(self, *, is_dialler: bool) -> None:
        self.has_output = True
        self.is_ended_by_peer = False
        self._has_peer_settings = False
        self._owed_credit_bytes = 0
        self._h2 = H2Connection(H2Configuration(client_side=is_dialler))
        self._h2.local_settings = Settings(
            client=is_dialler,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
                SettingCodes.MAX_CONCURRENT_STREAMS: 1,
                SettingCodes.MAX_FRAME_SIZE: _MAX_FRAME_BYTES,
            },
        )
        self._h2.max_inbound_frame_size = _MAX_FRAME_BYTES
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(WINDOW_BYTES - _DEFAULT_WINDOW_BYTES)
        if is_dialler:
            self._h2.send_headers(_STREAM_ID, _REQUEST)

    @property
    def room_bytes(self) -> int:
        """The most that `wrap` takes now."""
        try:
            window_bytes = self._h2.local_flow_control_window(_STREAM_ID)
        except H2Error as error:
            raise _violation(error) from error
        return min(window_bytes, self._h2.max_outbound_frame_size)

    def wrap(self, data: bytes, *, is_last: bool = False) -> bytes:
        """All that is to be sent: waiting control frames, then `data`."""
        if data or is_last:
            try:
                self._h2.send_data(_STREAM_ID, data, end_stream=is_last)
            except H2Error as error:
                raise _violation(error) from error
        self.has_output = False
        return self._h2.data_to_send()

    def unwrap(self, plaintext: bytes) -> list[bytes]:
        """The stream's data in the frames that `plaintext` completes. Raises PeerError."""
        chunks = []
        try:
            for event in self._h2.receive_data(plaintext):
                if isinstance(event, events.DataReceived):
                    chunks.append(event.data)
                    self._owed_credit_bytes += event.flow_controlled_length
                else:
                    self._on_control(event)
            if self._owed_credit_bytes >= WINDOW_BYTES // 16 and not self.is_ended_by_peer:
                self._return_credit()
        except (H2Error, HyperframeError) as error:
            raise _violation(error) from error
        return chunks

    def _on_control(self, event: events.Event) -> None:
        """Nothing that wants an answer may come twice, so answers cannot pile up unsent."""
        if isinstance(event, events.RemoteSettingsChanged) and not self._has_peer_settings:
            self._has_peer_settings = self.has_output = True
        elif isinstance(event, events.RequestReceived) and event.stream_id == _STREAM_ID:
            self._h2.send_headers(_STREAM_ID, [(":status", "200")])
            self.has_output = True
        elif isinstance(event, events.StreamEnded):
            self.is_ended_by_peer = True
        elif not isinstance(event, _HARMLESS_EVENTS):
            raise _violation(event)

    def _return_credit(self) -> None:
        self._h2.increment_flow_control_window(self._owed_credit_bytes)
        self._h2.increment_flow_control_window(self._owed_credit_bytes, _STREAM_ID)
        self._owed_credit_bytes = 0
        self.has_output = True


def _violation(cause: object) -> PeerError:
    return PeerError(f"it sent HTTP/2 that has no place on a link ({type(cause).__name__})")
