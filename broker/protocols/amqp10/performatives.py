"""The bodies of AMQP 1.0's frames, and the composite types within them."""

from typing import Annotated

from msgspec import field

from broker.protocols.amqp10.composite import (
    Binary,
    Composite,
    CompositeReader,
    Fields,
    Flag,
    Name,
    Names,
    Opaque,
    Text,
    UByte,
    UInt,
    ULong,
    UShort,
    one_of,
)

SENDER, RECEIVER = False, True  # The roles.
UNSETTLED, SETTLED, MIXED = range(3)  # A sender's settle modes.
SETTLES_FIRST = 0  # A receiver's usual settle mode.
SASL_OK, SASL_REFUSED = 0, 1
MAX_UINT = 2**32 - 1


class Error(Composite):
    """Says why a link, session or connection ends, or why a message is rejected."""

    CODE, NAME = 0x1D, "error"
    condition: Name
    description: Text | None = None
    info: Opaque | None = None


Cause = Annotated[Error, one_of(Error)]


class Received(Composite):
    """The state of a delivery that has no outcome yet."""

    CODE, NAME = 0x23, "received"
    section_number: UInt
    section_offset: ULong


class Accepted(Composite):
    """The outcome of a message that was stored or processed."""

    CODE, NAME = 0x24, "accepted"


class Rejected(Composite):
    """The outcome of a message that its receiver refuses."""

    CODE, NAME = 0x25, "rejected"
    error: Cause | None = None


class Released(Composite):
    """The outcome of a message that was not acted on."""

    CODE, NAME = 0x26, "released"


class Modified(Composite):
    """The outcome of a message that is given back with changes."""

    CODE, NAME = 0x27, "modified"
    delivery_failed: Flag = False
    undeliverable_here: Flag = False
    message_annotations: Fields = field(default_factory=dict)


DeliveryState = Received | Accepted | Rejected | Released | Modified
State = Annotated[DeliveryState, one_of(Received, Accepted, Rejected, Released, Modified)]


class Terminus(Composite):
    """The fields that both ends of a link have."""

    address: Text | None = None
    durable: UInt = 0
    expiry_policy: Name | None = None
    timeout: UInt = 0
    dynamic: Flag = False
    dynamic_node_properties: Fields = field(default_factory=dict)


class Source(Terminus):
    """Where a link's messages come from."""

    CODE, NAME = 0x28, "source"
    distribution_mode: Name | None = None
    filter: Fields = field(default_factory=dict)
    default_outcome: State | None = None
    outcomes: Names = ()
    capabilities: Names = ()


class Target(Terminus):
    """Where a link's messages go."""

    CODE, NAME = 0x29, "target"
    capabilities: Names = ()


class Coordinator(Composite):
    """The target of a link that controls transactions."""

    CODE, NAME = 0x30, "coordinator"
    capabilities: Names = ()


class Open(Composite):
    """States one side's terms for the connection."""

    CODE, NAME = 0x10, "open"
    container_id: Text
    hostname: Text | None = None
    max_frame_size: UInt = MAX_UINT
    channel_max: UShort = 0xFFFF
    idle_time_out: UInt | None = None
    outgoing_locales: Names = ()
    incoming_locales: Names = ()
    offered_capabilities: Names = ()
    desired_capabilities: Names = ()
    properties: Fields = field(default_factory=dict)


class Begin(Composite, kw_only=True):
    """Begins a session on a channel."""

    CODE, NAME = 0x11, "begin"
    remote_channel: UShort | None = None
    next_outgoing_id: UInt
    incoming_window: UInt
    outgoing_window: UInt
    handle_max: UInt = MAX_UINT


class Attach(Composite):
    """Attaches a link to a session."""

    CODE, NAME = 0x12, "attach"
    name: Text
    handle: UInt
    role: Flag
    snd_settle_mode: UByte = MIXED
    rcv_settle_mode: UByte = SETTLES_FIRST
    source: Annotated[Source, one_of(Source)] | None = None
    target: Annotated[Target | Coordinator, one_of(Target, Coordinator)] | None = None
    unsettled: Opaque | None = None
    incomplete_unsettled: Flag = False
    initial_delivery_count: UInt | None = None
    max_message_size: ULong | None = None
    offered_capabilities: Names = ()
    desired_capabilities: Names = ()
    properties: Fields = field(default_factory=dict)


class Flow(Composite, kw_only=True):
    """Updates a session's windows and, with a handle, a link's credit."""

    CODE, NAME = 0x13, "flow"
    next_incoming_id: UInt | None = None
    incoming_window: UInt
    next_outgoing_id: UInt
    outgoing_window: UInt
    handle: UInt | None = None
    delivery_count: UInt | None = None
    link_credit: UInt | None = None
    available: UInt | None = None
    drain: Flag = False
    echo: Flag = False


class Transfer(Composite):
    """Precedes a message, or a part of one."""

    CODE, NAME = 0x14, "transfer"
    handle: UInt
    delivery_id: UInt | None = None
    delivery_tag: Binary | None = None
    message_format: UInt | None = None
    settled: Flag | None = None
    more: Flag | None = None
    rcv_settle_mode: UByte | None = None
    state: State | None = None
    resume: Flag | None = None
    aborted: Flag | None = None


class Disposition(Composite):
    """Tells the state of a range of deliveries."""

    CODE, NAME = 0x15, "disposition"
    role: Flag
    first: UInt
    last: UInt | None = None
    settled: Flag = False
    state: State | None = None


class Detach(Composite):
    """Ends a link."""

    CODE, NAME = 0x16, "detach"
    handle: UInt
    closed: Flag = False
    error: Cause | None = None


class End(Composite):
    """Ends a session."""

    CODE, NAME = 0x17, "end"
    error: Cause | None = None


class Close(Composite):
    """Ends the connection."""

    CODE, NAME = 0x18, "close"
    error: Cause | None = None


class SaslMechanisms(Composite):
    """Lists the ways to log in."""

    CODE, NAME = 0x40, "sasl-mechanisms"
    mechanisms: Names


class SaslInit(Composite):
    """Chooses a mechanism, and usually carries the credentials."""

    CODE, NAME = 0x41, "sasl-init"
    mechanism: Name
    initial_response: Binary | None = None


class SaslChallenge(Composite):
    """Asks for credentials that `SaslInit` did not carry."""

    CODE, NAME = 0x42, "sasl-challenge"
    challenge: Binary


class SaslResponse(Composite):
    """Answers a challenge."""

    CODE, NAME = 0x43, "sasl-response"
    response: Binary


class SaslOutcome(Composite):
    """Says whether the login succeeded."""

    CODE, NAME = 0x44, "sasl-outcome"
    code: UByte


PERFORMATIVES = Open, Begin, Attach, Flow, Transfer, Disposition, Detach, End, Close
SASL_BODIES = SaslMechanisms, SaslInit, SaslChallenge, SaslResponse, SaslOutcome
AMQP_READER, SASL_READER = CompositeReader(*PERFORMATIVES), CompositeReader(*SASL_BODIES)


def serial_difference(later: int, earlier: int) -> int:
    """Subtract sequence numbers, which wrap around at 32 bits. The result may be negative."""
    return (later - earlier + 2**31) % 2**32 - 2**31
