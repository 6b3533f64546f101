import random

import pytest
from msgspec.structs import asdict
from pika import spec

from broker.protocols.amqp091 import methods
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.methods import METHODS, decode_method, method_frame
from broker.protocols.amqp091.methods.shovel import SHOVEL_CLASS
from tests.broker.protocols.amqp091 import support

PIKA_NAMES = {"no_wait": "nowait", "global_": "global_qos"}
STANDARD = {ids: cls for ids, cls in METHODS.items() if cls.CLASS_ID != SHOVEL_CLASS}
each_method = pytest.mark.parametrize("cls", METHODS.values(), ids=lambda cls: cls.NAME)


def random_method(rng, cls):
    makers = {
        bool: lambda: rng.random() < 0.5,
        int: lambda: rng.randrange(256),
        str: lambda: "é" * rng.randrange(5),
        bytes: lambda: b"\xff" + rng.randbytes(3),
        dict: lambda: {"k": [str(rng.random()), 2**40]},
    }
    return cls(**{name: makers[type(default)]() for name, default in asdict(cls()).items()})


def test_every_method_that_pika_knows_is_declared():
    assert {c << 16 | m for c, m in STANDARD} == set(spec.methods)


@pytest.mark.parametrize("cls", STANDARD.values(), ids=lambda cls: cls.NAME)
def test_methods_round_trip_and_match_pika(cls):
    rng = random.Random(cls.NAME)
    theirs = spec.methods[cls.CLASS_ID << 16 | cls.METHOD_ID]
    assert theirs.NAME.replace(".", "") == cls.__name__
    for _ in range(20):
        ours = random_method(rng, cls)
        fields = {PIKA_NAMES.get(name, name): value for name, value in asdict(ours).items()}
        wire = support.method(7, theirs(**fields))
        assert decode_method(wire[7:-1]) == decode_method(method_frame(7, ours)[7:-1]) == ours
        if cls is not methods.AccessRequest:  # pika fills its reserved fields.
            assert method_frame(7, ours) == wire


@each_method
def test_a_short_or_long_payload_is_a_frame_error(cls):
    payload = method_frame(1, random_method(random.Random(0), cls))[7:-1]
    for wrong in [payload + b"\0", *(payload[:size] for size in range(len(payload)))]:
        with pytest.raises(AmqpError) as caught:
            decode_method(wrong)
        assert caught.value.reply == ReplyCode.FRAME_ERROR


def test_an_unknown_method_is_named():
    with pytest.raises(AmqpError, match="NOT_IMPLEMENTED - unknown method 99 of class 60"):
        decode_method(b"\x00\x3c\x00\x63")


def test_names_must_be_utf8_but_published_routing_keys_need_not():
    with pytest.raises(AmqpError, match=r"queue\.declare: malformed UTF-8"):
        decode_method(support.method(1, spec.Queue.Declare(queue=b"\xff"))[7:-1])
    wire = support.method(1, spec.Basic.Publish(routing_key=b"\xff"))
    assert method_frame(1, decode_method(wire[7:-1])) == wire
