"""A copy is one subscriber's claim on a stored message, packed into an integer to stay small.

Its high bits are the message's id, and its low bits say how it is to be delivered. An id, in turn,
is the index of the log entry that brought the message, and its position in that entry. The messages
of one entry are called a block.
"""

QOS_MASK = 0b11
RETAIN = 1 << 2  # It is sent with the RETAIN flag.
ON_SUBSCRIBE = 1 << 3  # It is a retained message for a new subscription.
SHARED = 1 << 4  # It came through a shared subscription.
FLAG_BITS = 5
FLAG_MASK = (1 << FLAG_BITS) - 1
POSITION_BITS = 20

RECEIVED = 0  # Takes the place of a QoS 2 copy between its PUBREC and its PUBCOMP.


def copies_of(first_id: int, count: int, flags: int) -> range:
    step = 1 << FLAG_BITS
    first = first_id << FLAG_BITS | flags
    return range(first, first + count * step, step)


def at_most(copy: int, qos: int) -> int:
    """The same copy, with its QoS lowered to `qos` if it was higher."""
    return copy & ~QOS_MASK | min(copy & QOS_MASK, qos)
