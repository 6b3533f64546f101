"""Properties of the type codec, the frame scanner and the message parser."""

from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.formats import amqp10
from broker.formats.amqp10 import Decoder, Symbol, TimestampMs, decode, described, write
from broker.formats.amqp10_message import APPLICATION, DATA, PROPERTIES, MessageParser
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.assembly import MessageAssembly
from broker.protocols.amqp10.frames import AMQP_HEADER, TransferEncoder, frame, settlement_frame
from broker.protocols.amqp10.scanner import Acceptances, FrameScanner, Transfers
from chaos.fuzz import amqp10 as fuzz_target
from chaos.fuzz import pieces
from tests.optional import require_proton

UINTS = st.integers(0, p.MAX_UINT)
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.binary(max_size=300),
    st.text(max_size=100),
    st.text("abc-:", max_size=300).map(Symbol),
    st.integers(0, 2**62).map(TimestampMs),
    st.integers(0, 2**128 - 1).map(lambda number: UUID(int=number)),
)
KEYS = st.text(max_size=5)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8
)


def scan(data, read_bytes=1 << 20, frame_max=512):
    scanner, events = FrameScanner(frame_max), []
    scanner.feed(AMQP_HEADER)
    scanner.take_header()
    for piece in pieces(data, read_bytes):
        scanner.feed(piece)
        events += iter(scanner.next_event, None)
    return events


@given(VALUES)
def test_a_value_survives_a_round_trip(value):
    assert Decoder().read(encoded := write(value), 0) == (value, len(encoded))


@given(VALUES)
def test_qpid_proton_reads_what_we_write_and_we_read_what_it_writes(value):
    require_proton()
    import proton

    theirs = proton.Data()
    assert theirs.decode(encoded := write(value)) == len(encoded)
    assert decode(bytes(theirs.encode())) == value


@given(VALUES, st.data())
def test_a_value_that_is_cut_short_is_refused(value, data):
    encoded = write(value)
    with pytest.raises(ValueError, match=r"cut short|missing"):
        decode(encoded[: data.draw(st.integers(0, len(encoded) - 1))])


@given(st.lists(SCALARS) | st.dictionaries(KEYS, SCALARS), st.data())
def test_the_quick_check_accepts_nothing_that_the_decoder_refuses(value, data):
    damaged = bytearray(write(value))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        end = amqp10.skip_flat(bytes(damaged), 0, amqp10.LISTS + amqp10.MAPS)
    except IndexError:
        return
    assert not 0 < end <= len(damaged) or Decoder().read(damaged, 0)[1] == end


@given(st.lists(st.tuples(SCALARS, st.sampled_from([None, b"ann"]), VALUES, st.binary())))
def test_a_parser_that_has_seen_other_messages_gives_the_same_results(rows):
    used = MessageParser()
    for message_id, user, value, body in rows:
        head = described(PROPERTIES, [message_id, user, "to"]) + described(
            APPLICATION, {"a": value}
        )
        data = head + described(DATA, body)
        properties, payload = used.parse(data, 0, len(data))
        assert (properties, payload) == MessageParser().parse(data, 0, len(data))
        assert (payload, used.addressing()) == (body, ("to", None))
        assert head in properties and (user is None or properties.count(user) >= 2)


@given(
    st.text(max_size=9) | st.uuids() | UINTS,
    st.dictionaries(KEYS, st.text(max_size=9), max_size=3),
    st.binary(),
    st.data(),
)
def test_a_known_layout_accepts_only_what_the_full_parser_does(key, headers, body, data):
    head = described(PROPERTIES, [key]) + described(APPLICATION, headers)
    first, parser = head + described(DATA, body), MessageParser()
    for _ in range(2):
        learned = parser.parse_alike(b"", first, [(0, len(first))])
    assert learned == [(b"", *MessageParser().parse(first, 0, len(first)))]

    damaged = bytearray(first)
    damaged[data.draw(st.integers(0, len(first) - 1))] = data.draw(st.integers(0, 255))
    for _, *parsed in parser.parse_alike(b"", bytes(damaged), [(0, len(first))]):
        assert tuple(parsed) == MessageParser().parse(bytes(damaged), 0, len(first))


@given(st.lists(st.binary(max_size=1500), min_size=1, max_size=6), st.integers(1, 700))
def test_messages_survive_any_cut_into_frames_and_reads(messages, read_bytes):
    encoder, assembly, got = TransferEncoder(3, 1, False, 512), MessageAssembly(lambda _: None), []
    frames = [f for n, m in enumerate(messages, 254) for f in encoder.split(n, (m[:9], m[9:]))]
    for event in scan(b"".join(part for parts in frames for part in parts), read_bytes):
        wholes = assembly.finish(event) if isinstance(event, Transfers) else [assembly.add(event)]
        for whole in filter(None, wholes):
            got += enumerate([whole.data[a:b] for a, b in whole.spans], whole.first_id)
    assert got == list(enumerate(messages, 254))


@given(UINTS, UINTS, st.text(max_size=60), st.booleans())
def test_a_packed_disposition_reads_as_the_general_one(first, last, text, is_accepted):
    state = p.Accepted() if is_accepted else p.Rejected(p.Error("x" * 150, text))
    general = p.Disposition(p.RECEIVER, first, last, True, state)
    [event] = scan(settlement_frame(2, first, last, state.encode()))
    assert [event] == scan(frame(2, general))
    assert event == Acceptances(2, first, last) or event.body == general


@given(st.text(), UINTS, st.booleans(), st.none() | st.text(), st.lists(st.text("ab:")))
def test_an_attach_survives_a_round_trip(name, handle, role, address, capabilities):
    source = p.Source(address, default_outcome=p.Released(), capabilities=tuple(capabilities))
    attach = p.Attach(name, handle, role, source=source, target=p.Target(address))
    assert scan(frame(0, attach), frame_max=1 << 20)[0].body == attach


@given(st.sampled_from(fuzz_target.examples()), st.data())
def test_damaged_input_is_refused_and_never_crashes(example, data):
    at = data.draw(st.integers(0, len(example)))
    fuzz_target.check(example[:at] + data.draw(st.binary(max_size=3)) + example[at + 1 :])
