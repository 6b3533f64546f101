import random

from pika.spec import Basic

from broker.formats.address import address, split_address
from broker.protocols.amqp091 import frames
from broker.protocols.amqp091.errors import ReplyCode
from tests.broker.protocols.amqp091.support import content, method

FRAME_MAX = 24
CHUNK = FRAME_MAX - 8
MESSAGE = (address("x", "key"), b"\x10\x00\x02", bytes(range(40)))
CONTENT = b"".join(content(3, MESSAGE[2], MESSAGE[1], CHUNK))


def test_an_address_keeps_bytes_that_are_not_utf8():
    assert address("é", "\udcff") == b"\x02\xc3\xa9\x01\xff"
    assert split_address(b"\x02\xc3\xa9\x01\xff") == ("é", "\udcff")


def test_deliveries_match_pika_whatever_their_neighbours():
    rng = random.Random(1)
    for _ in range(200):
        redelivered, messages, expected = rng.random() < 0.5, [], []
        for tag in range(2**32 - 3, 2**32 - 3 + rng.randrange(12)):
            exchange, key = rng.choice(["", "x"]), rng.choice(["", "a", "b"])
            properties = rng.choice([b"\0\0", b"\x10\0\x01", b"\x10\0\x02"])
            body = rng.randbytes(rng.choice([0, 1, 1, CHUNK, CHUNK + 1, 3 * CHUNK]))
            messages.append((address(exchange, key), properties, body))
            expected.append(method(300, Basic.Deliver("é", tag, redelivered, exchange, key)))
            expected += content(300, body, properties, CHUNK)
        wire = b"".join(frames.deliver_parts(300, "é", 2**32 - 3, redelivered, messages, FRAME_MAX))
        assert wire == b"".join(expected)


def test_gets_and_returns_match_pika():
    got = method(3, Basic.GetOk(9, True, "x", "key", 5))
    returned = method(3, Basic.Return(312, "NO_ROUTE", "x", "key"))
    assert frames.content_frames(3, MESSAGE[1], MESSAGE[2], FRAME_MAX) == CONTENT
    assert b"".join(frames.get_ok_parts(3, 9, True, MESSAGE, 5, FRAME_MAX)) == got + CONTENT
    parts = frames.return_parts(3, ReplyCode.NO_ROUTE, MESSAGE, FRAME_MAX)
    assert b"".join(parts) == returned + CONTENT


def test_confirms_match_pika():
    for multiple in (False, True):
        assert frames.confirm_frame(3, 9, multiple, True) == method(3, Basic.Ack(9, multiple))
        nack = method(3, Basic.Nack(9, multiple, requeue=False))
        assert frames.confirm_frame(3, 9, multiple, False) == nack
