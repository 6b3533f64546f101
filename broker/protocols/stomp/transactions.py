"""Keeps the frames of a client's open transactions, of which STOMP allows several at once."""

from collections import deque
from collections.abc import Iterator

from broker.core.flow_control import PublishWindow
from broker.formats.footprints import footprint_bytes
from broker.protocols.stomp.errors import IgnoredFrameError, StompError
from broker.protocols.stomp.frames import Frame

FRAME_COST_BYTES = 200


class Transactions:
    """Holds each transaction's frames within the memory budget, until it ends."""

    def __init__(self, window: PublishWindow) -> None:
        self._window = window
        self._open: dict[str, deque[Frame]] = {}  # Each begins with its BEGIN.
        self._size_bytes = 0

    def begin(self, frame: Frame) -> None:
        if (name := _name_in(frame)) in self._open:
            raise StompError("Bad transaction", f"the transaction '{name:.255}' is open already")
        self._open[name] = deque()
        self.add(frame)

    def add(self, frame: Frame) -> None:
        frames, size_bytes = self._frames_of(frame), _cost_bytes(frame)
        self._window.stage(size_bytes, self._size_bytes + size_bytes)
        self._size_bytes += size_bytes
        frames.append(frame)

    def end(self, frame: Frame) -> Iterator[Frame]:
        """The transaction's SEND, ACK and NACK frames. Each is given up as it is yielded."""
        frames = self._frames_of(frame)
        while frames:
            self._release(_cost_bytes(first := frames.popleft()))
            if first.command != "BEGIN":
                yield first
        del self._open[_name_in(frame)]

    def close(self) -> None:
        self._open.clear()
        self._release(self._size_bytes)

    def require_open(self, frame: Frame) -> None:
        if (name := _name_in(frame)) not in self._open:
            raise IgnoredFrameError("Bad transaction", f"there is no transaction '{name:.255}'")

    def _frames_of(self, frame: Frame) -> deque[Frame]:
        self.require_open(frame)
        return self._open[_name_in(frame)]

    def _release(self, size_bytes: int) -> None:
        self._size_bytes -= size_bytes
        self._window.unstage(size_bytes)


def _name_in(frame: Frame) -> str:
    return frame.required("transaction", "Missing transaction")


def _cost_bytes(frame: Frame) -> int:
    return FRAME_COST_BYTES + footprint_bytes(frame.headers) + len(frame.body)
