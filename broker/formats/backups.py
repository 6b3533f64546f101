"""The records of a backup, as its files store them and its routes send them.

`docs/backup-format.md` describes them. Tags and field order never change.
"""

from typing import Annotated

from msgspec import Meta, Struct

Number = Annotated[int, Meta(ge=0, lt=1 << 62)]

MEDIA_TYPE = "application/vnd.msgpack"
MAX_ITEMS = 2000  # In one answer or request.
TRANSFER_BYTES = 2 << 20  # An answer or a request ends with the piece that reaches this.


class _Packed(Struct, array_like=True, gc=False):
    """The base of the records, which are encoded as arrays."""


# What is saved


class Run(_Packed, tag=1):
    """A range of a stream's offsets, or of other ids. Pieces hold the messages that it names."""

    first: Number
    count: Number
    stamp: Number  # Tells these messages from others that once had the same ids.


class QueuedRun(Run, tag=2):
    """Consecutive messages of a queue or a delayed exchange, and the state that they share."""

    stored_ms: Number | None = None  # TTLs count from here. None for the time of loading.
    persistent: bool = True
    returns: Number = 0
    failures: Number = 0
    death: Annotated[int, Meta(ge=0, le=5)] = 0  # Why they wait to be forwarded, if they do.
    due_ms: Number | None = None  # Of a delayed message or a delayed retry.


class State(_Packed, tag=3):
    """Something other than messages, such as de-duplication keys. Its name gives its encoding."""

    name: str
    data: bytes


Item = Run | QueuedRun | State


class Piece(_Packed):
    """The messages of a range of ids, in the encoding of their kind of queue."""

    first: Number
    count: Number
    stamp: Number
    content: bytes


class StreamBatch(_Packed):
    """A stream's messages with consecutive offsets. A stream's piece is a list of these."""

    offset: Number  # As clients see it.
    time_ms: Number | None
    wire_format: int
    payload: bytes
    # Only for the stream protocol's entries, as in the stream's own batches:
    skip: Number = 0
    sizes: bytes = b""
    keys: list[bytes] = []
    filter_values: list[bytes] = []


STREAM_NAMES = "stream-names"


class StreamNames(_Packed):
    """The `State` that a stream keeps by name. Offsets are as clients see them."""

    positions: dict[str, Number] = {}
    offsets: dict[str, Annotated[int, Meta(ge=0)]] = {}
    sequences: dict[str, Annotated[int, Meta(ge=0)]] = {}


# A `State` that no backup has. By it, `leveret migrate` recognises the stream that it was copying.
SOURCE_FINGERPRINT = "source-fingerprint"
MAX_FINGERPRINT_BYTES = 64


# Requests and answers


class Subject(_Packed):
    """Names something that holds messages, within the vhost of the request."""

    kind: str  # "queue", "stream" or "delayed".
    name: str


class CaptureId(_Packed):
    """Names a capture, and the worker that holds it."""

    worker: str
    number: int


class Captured(_Packed):
    """Describes a new capture: a queue as it was at one index of its log."""

    id: CaptureId
    group: int
    index: int
    time_ms: int
    messages: int
    arguments: dict[str, str]  # Those that a restore needs, although a default had set them.


class CaptureRequest(_Packed):
    """Asks a capture for its next items or for the pieces of some runs, or releases it."""

    subject: Subject
    id: CaptureId
    runs: Annotated[list[Run], Meta(max_length=MAX_ITEMS)] = []


class BeginRestore(_Packed):
    """Makes a queue accept the parts of one source, or asks how many of them it has."""

    subject: Subject
    source: Number
    may_merge: bool = False
    is_trial: bool = False


class Progress(_Packed):
    """Says where to continue a restore."""

    position: int  # So many parts have been loaded.
    next_offset: int = 0  # Of a stream: the one after the last that was loaded.
    fingerprint: bytes = b""  # Of a stream: the last SOURCE_FINGERPRINT that was loaded.


class Load(_Packed):
    """Carries the next parts of a restore. Each is an item, and the number of its piece."""

    subject: Subject
    source: Number
    position: Number
    parts: Annotated[list[tuple[Item, Number | None]], Meta(max_length=MAX_ITEMS)]
    pieces: list[Piece]
