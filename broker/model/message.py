"""A message, which is kept as the bytes that it arrived in, and what can become of a delivery."""

from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

# An AMQP 0-9-1 message: (address, properties, body). The address is the exchange and the routing
# key as two short strings, and the properties start at their flags word. A plain tuple is the
# cheapest thing to build. A message of another protocol has the same shape: its properties end with
# a native part, which `broker/formats/properties.py` explains.
Message = tuple[bytes, bytes, bytes]

NATIVE_FORMATS_VERSION = 2  # The machine version from which every node knows native parts.
LARGEST_MESSAGE_RULE = (
    "the lesser of a twentieth of the machine's memory and an eighth of --memory-limit-bytes"
)


class MessageFormat(IntEnum):
    """The encoding in which messages arrived.

    The first two are stored with a batch. The others are stored with each message of an AMQP 0-9-1
    batch, in the native part of its properties.
    """

    AMQP_0_9_1 = 1
    STREAM_ENTRIES = 2  # The stream protocol's entries, each of which holds AMQP 1.0 messages.
    AMQP_1_0 = 3
    MQTT = 4


# Consecutive ids of messages in their queue: the first, the count, and whether they may be repeats.
IdRange = tuple[int, int, bool]


class TransferIds(Struct, eq=False):
    """Names messages that come from another queue. Being unequal, two are never batched as one."""

    sender: str
    claim: int
    ranges: list[IdRange]


class MessageMetadata(NamedTuple):
    """What the broker must know of a published message, so that it need not decode it again."""

    persistent: bool
    priority: int | None = None
    expiration: bytes | None = None
    user_id: bytes | None = None
    wants_direct_reply: bool = False
    may_have_cc: bool = False  # True whenever there is a CC or BCC header, and rarely otherwise.
    bcc: bytes = b""  # The packed keys of a BCC header that routing has removed.
    transfer: TransferIds | None = None  # Set if their queue must store them only once.
    is_native: bool = False  # Whether its properties end with another protocol's native part.


class Outcome(IntEnum):
    """How a consumer settles a delivery. The numbers are stored in the log."""

    DONE = 1
    REQUEUE = 2  # After a failed delivery, which counts towards the delivery limit.
    REJECT = 3
    RETURN = 4  # Requeue, though nothing failed.
