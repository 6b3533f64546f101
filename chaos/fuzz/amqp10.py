"""An AMQP 1.0 peer's bytes: as frames, as a message, as a filter and as an address."""

from contextlib import suppress

from broker.formats.amqp10 import Decoder, Described, Encoded, Symbol, described, ubyte, write
from broker.formats.amqp10_mapping import annotate
from broker.formats.amqp10_message import (
    ANNOTATIONS,
    APPLICATION,
    DATA,
    FOOTER,
    HEADER,
    PROPERTIES,
    VALUE,
    MessageEncoder,
    MessageParser,
    read_sections,
    section_code,
)
from broker.formats.convert import to_format
from broker.formats.primitives import to_text
from broker.formats.properties import decode_properties, inspect_properties, split_native
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageFormat
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.addresses import parse_address
from broker.protocols.amqp10.filters import APPLICATION_FILTER, SQL_FILTER, SourceFilters
from broker.protocols.amqp10.frames import AMQP_HEADER, SASL_HEADER, TransferEncoder, frame
from broker.protocols.amqp10.scanner import Acceptances, Event, Frame, FrameScanner, Transfers
from chaos.fuzz import pieces

FRAME_MAX = 1024
WHERE = b"\0\1k"
_BARE = (
    described(PROPERTIES, ["id", None, "/queues/q", "subject"])
    + described(APPLICATION, {"a": "text", "n": 3})
    + described(DATA, b"body")
)
_FULL = (
    described(HEADER, [True, ubyte(3)])
    + described(ANNOTATIONS, {Symbol("x-cc"): ["k"]})
    + described(PROPERTIES, [7, b"ann"])
    + described(VALUE, {"a": [1.5]})
    + described(FOOTER, {})
)
_SQL = "a LIKE 't_x%' ESCAPE '!' AND (n * 2 % 4 IN (2, 0x01) OR NOT p.subject IS NULL) OR UTC() < 1"


def _filter(kind: str, value: object) -> dict[str, Encoded]:
    return {"f": Encoded(write(Described(Symbol(kind), value)))}


def examples() -> list[bytes]:
    filters = _filter(SQL_FILTER, _SQL), _filter(APPLICATION_FILTER, {"a": "&p:t", "n": 3})
    sources = [p.Source("/queues/q", filter=each, outcomes=("a",)) for each in filters]
    bodies = [
        p.Open("id", "vhost:v", properties={"product": "x"}),
        *[p.Attach("name", 1, p.RECEIVER, source=each, target=p.Target()) for each in sources],
        p.Flow(
            next_outgoing_id=0,
            incoming_window=9,
            outgoing_window=9,
            handle=1,
            link_credit=300,
            drain=True,
        ),
        p.Disposition(p.RECEIVER, 1, 2, True, p.Modified(True, False, {"x-a": 1})),
        p.Detach(1, True, p.Error("amqp:not-found", "text")),
    ]
    transfers = TransferEncoder(0, 1, False, FRAME_MAX).whole(5, [(_BARE, b""), (_FULL, b"")])
    acceptances = [frame(0, p.Disposition(p.RECEIVER, n, n, True, p.Accepted())) for n in (1, 2)]
    inputs = [
        *[AMQP_HEADER + frame(0, body) for body in bodies],
        *[AMQP_HEADER + b"".join(frames) for frames in (transfers or [], acceptances)],
        SASL_HEADER + frame(0, p.SaslInit("PLAIN", b"\0a\0b")),
        *(_BARE, _FULL, _SQL.encode(), b"/exchanges/a%2Fb/c"),
    ]
    return [b"\xfe" + data for data in inputs]


def check(data: bytes) -> None:
    """The first byte says how the rest is cut into reads. The rest is tried as each thing."""
    rest = data[1:]
    events = _scan(pieces(rest, 1 + sum(data[:1])))
    assert events == _scan([rest])
    parser = MessageParser()
    for event in events:
        if isinstance(event, Transfers):
            _check_message(parser, event.data)
        elif isinstance(event, Frame) and event.body:
            _check_body(event)
    _check_message(parser, rest)
    _check_filters(_filter(SQL_FILTER, to_text(rest)))
    with suppress(BrokerError):
        parse_address(to_text(rest)).address_for(None)


def _scan(reads: list[bytes]) -> list[Event]:
    """Batches depend on the reads, so they are taken apart."""
    scanner, has_header = FrameScanner(FRAME_MAX), False
    events: list[Event] = []
    with suppress(BrokerError):
        for data in reads:
            scanner.feed(data)
            has_header = has_header or bool(scanner.take_header())
            while has_header and (event := scanner.next_event()):
                _add_singly(events, event)
            assert scanner.needed_bytes <= FRAME_MAX
    return events


def _add_singly(events: list[Event], event: Event) -> None:
    if isinstance(event, Transfers):
        for number, (start, end) in enumerate(event.spans, event.first_id):
            events.append(event._replace(first_id=number, data=event.data[start:end], spans=[]))
    elif isinstance(event, Acceptances) and events and isinstance(last := events[-1], Acceptances):
        is_next = (event.channel, event.first) == (last.channel, last.last + 1)
        events[-1:] = [last._replace(last=event.last)] if is_next else [last, event]
    else:
        events.append(event)


def _check_body(event: Frame) -> None:
    """An attach and a disposition are sent back, so whatever was read must be writable."""
    assert event.body is not None
    reader = p.SASL_READER if isinstance(event.body, p.SASL_BODIES) else p.AMQP_READER
    assert type(reader.read(Decoder(), event.body.encode(), 0)[0]) is type(event.body)
    if isinstance(event.body, p.Attach) and event.body.source:
        _check_filters(event.body.source.filter)


def _check_filters(wanted: dict[str, Encoded], message: Message | None = None) -> None:
    try:
        filters = SourceFilters(wanted, True, lambda: 0)
    except BrokerError:
        return
    filters.describe()
    if selector := filters.selector:
        selector(message or (WHERE, *MessageParser().parse(_BARE, 0, len(_BARE))))


def _check_message(parser: MessageParser, data: bytes) -> None:
    """What is accepted is delivered with the same bare message, and converts."""
    try:
        properties, body = parser.parse(data, 0, len(data))
    except ValueError:
        return
    assert (properties, body) == MessageParser().parse(data, 0, len(data))
    parser.addressing()
    for _ in range(2):  # The first call may only learn the layout.
        assert parser.parse_alike(WHERE, data, [(0, len(data))]) in (
            [],
            [(WHERE, properties, body)],
        )
    inspect_properties(properties)
    read_sections(split_native(properties)[2])
    for stored in (properties, annotate(properties, {"x-a": b"\x41"})):
        assert _bare(MessageEncoder().head(WHERE, stored, True) + body) == _bare(data)
        decode_properties(to_format([(WHERE, stored, body)], MessageFormat.AMQP_0_9_1)[0][1])
    _check_filters(_filter(SQL_FILTER, _SQL), (WHERE, properties, body))


def _bare(data: bytes) -> bytes:
    sections = Decoder().described_values(data)
    return data[next(at for code, at, _, _ in sections if section_code(code) >= PROPERTIES) :]
