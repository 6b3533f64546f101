"""The envelope around every frame: its type, channel and size, and its end marker."""

from struct import Struct
from typing import Final

METHOD_FRAME: Final = 1
HEADER_FRAME: Final = 2
BODY_FRAME: Final = 3
HEARTBEAT: Final = 8
FRAME_END: Final = 0xCE
FRAME_START: Final = Struct(">BHI")  # Type, channel, payload size.
FRAME_OVERHEAD_BYTES: Final = FRAME_START.size + 1
CONTENT_HEADER: Final = Struct(">HHQ")  # Class, weight, body size. The properties follow.
BASIC_CLASS: Final = 60

# A boundary is one frame's end marker and the next frame's type, packed into one 32-bit number. Its
# low 16 bits are left for the channel.
HEADER_BOUNDARY: Final = FRAME_END << 24 | HEADER_FRAME << 16
BODY_BOUNDARY: Final = FRAME_END << 24 | BODY_FRAME << 16
CLASS_AND_WEIGHT: Final = BASIC_CLASS << 16  # How every content header begins.


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return b"".join((FRAME_START.pack(kind, channel, len(payload)), payload, b"\xce"))
