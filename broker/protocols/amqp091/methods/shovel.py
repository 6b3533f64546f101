"""Leveret's own methods, with which a shovel moves each message exactly once.

A client sends them only to a broker that names SHOVEL_CAPABILITY. `broker/queues/fifo/transfers.py`
explains the rules.
"""

import struct
from typing import Final

from broker.protocols.amqp091.layout import LongLong, Method, method

SHOVEL_CAPABILITY: Final = "leveret_shovel"
SHOVEL_CLASS: Final = 0xF04C  # Classes from 0xF000 on are free for extensions.
ID_RANGE: Final = struct.Struct(">QI?")  # The first id, the count, and whether they may be repeats.


@method(SHOVEL_CLASS, 10)
class ShovelInspect(Method):
    """Asks what a queue is. The channel's deliveries from it are then preceded by their ids."""

    queue: str = ""


@method(SHOVEL_CLASS, 11)
class ShovelInspectOk(Method):
    """Describes a queue. Its identity is 0 until its cluster has been upgraded."""

    identity: LongLong = 0
    next_offset: LongLong = 0
    is_stream: bool = False


@method(SHOVEL_CLASS, 20)
class ShovelOrigin(Method):
    """Says that the next deliveries have consecutive ids, from this one on."""

    first_id: LongLong = 0


@method(SHOVEL_CLASS, 30)
class ShovelClaim(Method):
    """Makes the channel this sender's only way into the queue, and the queue its only target."""

    queue: str = ""
    sender: str = ""


@method(SHOVEL_CLASS, 31)
class ShovelClaimOk(Method):
    """Confirms that the queue refuses what the sender's earlier channels publish."""


@method(SHOVEL_CLASS, 40)
class ShovelExpect(Method):
    """Gives the ids of the messages that the channel publishes next."""

    ranges: bytes = b""


@method(SHOVEL_CLASS, 50)
class ShovelForget(Method):
    """Says that the source will never again deliver the messages with these ids."""

    ranges: bytes = b""
