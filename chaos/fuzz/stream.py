"""A stream client's bytes, through the parser, into a stored batch, and out in both protocols."""

import zlib
from contextlib import suppress
from uuid import UUID

from broker.formats import amqp10, amqp10_mapping, amqp10_message
from broker.formats.properties import (
    Properties,
    decode_properties,
    encode_properties,
    inspect_properties,
)
from broker.formats.stream_entries import CODECS, entry_of
from broker.formats.tables import Timestamp
from broker.model.errors import (
    BrokerError,
)
from broker.model.message import Message, MessageFormat
from broker.protocols.stream import wire
from broker.protocols.stream.chunks import trim_to_filter, wire_chunks_of
from broker.protocols.stream.commands import Create, read_command
from broker.protocols.stream.publish_frames import (
    Publish,
    batch_of,
    join_publishes,
    keys_of,
    with_rising_ids,
)
from broker.protocols.stream.topology_commands import queue_arguments
from broker.protocols.stream.wire import RESPONSE, CommandKey, FrameError, OffsetType
from broker.queues.stream.batches import messages_of, split_for_conversion, with_offsets
from broker.queues.stream.scan import Chunk
from chaos.fuzz import pieces
from chaos.stream_client import offset_spec, publish_frame, sub_batch

FRAME_MAX = 2048
MESSAGES_READ = 50  # A few bytes may claim thousands.

_HEADERS = {"n": 300, "t": Timestamp(1), "x-mixed": [1.5, True, None, b"\xff", {"deep": [-1]}]}
_PROPERTIES = encode_properties(
    Properties("text/plain", None, _HEADERS, 2, 4, "c", "r", "60", UUID(int=1).urn, 1, "t", "u")
)


def examples() -> list[bytes]:
    full = amqp10_mapping.ToAmqp10()((b"\0\1k", _PROPERTIES, b"body"))
    array = amqp10.Encoded(b"\xe0\x04\x02\x50\x01\x02")
    valued = amqp10.described(amqp10_message.APPLICATION, {"a": array}) + b"\x00\x53\x77\xa1\x01v"
    start, name, table = bytes(4), wire.text("name"), wire.table({"max-length-bytes": "10"})
    frames = [
        publish_frame(0, [(1, entry_of(full)), (2, entry_of(valued))]),
        publish_frame(0, [(2, entry_of(b"raw")), (1, entry_of(_PROPERTIES))], ["red", ""]) * 2,
        *[publish_frame(0, [(1, sub_batch([full, b""], codec))]) for codec in CODECS],
        wire.frame(CommandKey.SUBSCRIBE, start, b"\0", name, offset_spec(7), b"\0\1", table),
        wire.frame(CommandKey.CREATE, start, name, table),
        wire.frame(
            CommandKey.CREATE_SUPER_STREAM, start, name, wire.texts("ab"), wire.texts("01"), table
        ),
        wire.frame(CommandKey.COMMAND_VERSIONS, start, wire.array([b"\0\x08\0\1\0\2"])),
        wire.frame(CommandKey.SASL_AUTHENTICATE, start, name, entry_of(b"\0a\0b")),
        wire.frame(
            RESPONSE | CommandKey.CONSUMER_UPDATE, start, b"\0\1", offset_spec(OffsetType.NEXT)
        ),
        wire.frame(CommandKey.STORE_OFFSET, name, name, bytes(8))
        + wire.frame(CommandKey.HEARTBEAT),
    ]
    return [b"\xff" + data for data in (*frames, full, valued, _PROPERTIES)]


def check(data: bytes) -> None:
    """The first byte says how the rest is cut into reads. The rest is also tried as a message."""
    _check_round_trip(amqp10_mapping.FromAmqp10("stream")(data[1:], b""))
    with suppress(BrokerError):
        inspect_properties(data[1:])  # No other properties are ever stored.
        _check_round_trip((b"\0\0", data[1:], data))
    framer, publishes = wire.FrameSplitter(FRAME_MAX), []
    with suppress(FrameError):
        for piece in pieces(data[1:], 1 + sum(data[:1]) ** 2):
            for command in map(read_command, framer.feed(piece)):
                if isinstance(command, Publish) and command.ids:
                    publishes.append(command)
                elif isinstance(command, Create):
                    queue_arguments(command.arguments)
            assert framer.buffered_bytes < 4 + FRAME_MAX
    plain = [each for each in publishes if not each.counts]
    for publish in [each for each in publishes if each.counts] + (
        [join_publishes(plain)] if plain else []
    ):
        _store_and_read(with_rising_ids(publish))


def _store_and_read(publish: Publish) -> None:
    count = sum(publish.counts) or len(publish.ids)
    is_keyed = count <= MESSAGES_READ and not publish.counts
    for keys in [[], keys_of(publish.entries, publish.filter_values, "n")] if is_keyed else [[]]:
        batch = batch_of(publish, True, keys)
        assert batch.count == count
        chunk = Chunk(batch, 0, 0, count, 0)
        deliveries = wire_chunks_of(chunk, FRAME_MAX // 8)
        assert sum(each.messages for each in deliveries) == count
        assert b"".join(each.data for each in deliveries) == batch.payload
        assert all(zlib.crc32(each.data) == each.checksum for each in deliveries)
        trim_to_filter(chunk, frozenset([b"red"]))
        end = Chunk(batch, 0, max(0, count - MESSAGES_READ), count, 0)
        pieces = split_for_conversion([end], MessageFormat.AMQP_0_9_1)
        messages = [message for piece in pieces for message in messages_of(piece)]
        for message in with_offsets(messages, list(end.offsets), 0):
            decode_properties(message[1])


def _check_round_trip(message: Message) -> None:
    """Whatever is converted can be read by the other side, with its body."""
    try:
        _, properties, body = amqp10_mapping.FromAmqp10("stream")(
            amqp10_mapping.ToAmqp10()(message), b""
        )
        if decode_properties(properties).type != amqp10_mapping.ENCODED_BODY:
            assert body == message[2]
    except BrokerError as error:
        raise AssertionError("a conversion failed") from error
