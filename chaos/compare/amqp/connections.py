"""Handshakes, channels, a user's rights, and frames that break the protocol."""

import struct
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import requests
from pika import spec

from chaos.client import GUEST, Login
from chaos.compare.amqp import client as c
from chaos.compare.amqp.client import Client, Message, connect, frame, method_frame, name_of
from chaos.compare.amqp.fields import encode_table
from chaos.compare.cases import Answers, Case, Target

MINE, THEIRS = "compare.mine", "compare.theirs"
LIMITED = Login("compare.limited", "secret")

_PUBLISH = method_frame(spec.Basic.Publish(routing_key="nowhere"))
_AMQPLAIN = encode_table({"LOGIN": GUEST.user, "PASSWORD": GUEST.password})[4:]

# Each replaces one step of the handshake, which is given by its number.
ODD_HANDSHAKES = {
    "nothing odd": (0, c.GREETING),
    "another protocol": (0, b"GET / HT"),
    "AMQP 0-8": (0, b"AMQP\x01\x01\x08\x00"),
    "AMQP 0-9": (0, b"AMQP\x01\x01\x00\x09"),
    "AMQPLAIN": (1, c.start_ok("AMQPLAIN", _AMQPLAIN)),
    "an identity to act as": (1, c.start_ok("PLAIN", b"guest\0guest\0guest")),
    "a wrong password": (1, c.start_ok("PLAIN", b"\0nobody\0wrong")),
    "an unknown mechanism": (1, c.start_ok("RIDDLE", b"")),
    "a missing vhost": (2, c.tune_and_open("nowhere")),
    "frame_max 4096": (2, c.tune_and_open(frame_max=4096)),
    "frame_max 0": (2, c.tune_and_open(frame_max=0)),
    "frame_max too high": (2, c.tune_and_open(frame_max=1 << 20)),
    "channel_max 0": (2, c.tune_and_open(channel_max=0)),
    "channel_max too high": (2, c.tune_and_open(channel_max=65_535)),
}
ODD_FRAMES = {
    "an unknown method": frame(c.METHOD, 1, struct.pack(">HH", 60, 999)),
    "a method that is cut short": frame(c.METHOD, 1, struct.pack(">HH", 50, 10)),
    "an unknown frame type": frame(9, 1, b""),
    "a wrong end marker": method_frame(spec.Basic.Qos())[:-1] + b"\0",
    "a frame over frame_max": frame(c.BODY, 1, bytes(c.FRAME_MAX + 100)),
    "a heartbeat": frame(c.HEARTBEAT, 0, b"") + method_frame(spec.Channel.Flow(True)),
    "a heartbeat on a channel": frame(c.HEARTBEAT, 1, b""),
    "a method on a closed channel": method_frame(spec.Basic.Qos(), 5),
    "a channel's method on channel 0": method_frame(spec.Basic.Qos(), 0),
    "a header without a publish": c.content_header(1),
    "a body without a header": _PUBLISH + frame(c.BODY, 1, b"m"),
    "a method in place of a body": _PUBLISH + c.content_header(1) + _PUBLISH,
    "a body longer than announced": _PUBLISH + c.content_header(1) + frame(c.BODY, 1, b"mm"),
    "malformed properties": _PUBLISH + c.content_header(0, b"\x80\0"),
    "a name that is not UTF-8": method_frame(spec.Exchange.Declare(0, b"\xff", passive=True)),
}
CHANNEL_METHODS: list[list[Any]] = [
    [spec.Channel.Open()],
    [spec.Channel.Flow(False)],
    [spec.Access.Request()],
    [spec.Basic.Qos(prefetch_size=1)],
    [spec.Basic.Recover(requeue=False)],
    [spec.Basic.RecoverAsync(requeue=True)],
    [spec.Basic.Cancel("unknown")],
    [spec.Basic.Publish(routing_key="nowhere", immediate=True)],
    [spec.Queue.BindOk()],
    [spec.Tx.Commit(), spec.Tx.Rollback()],
    [spec.Tx.Select(), spec.Tx.Select(), spec.Confirm.Select()],
    [spec.Confirm.Select(nowait=True), spec.Confirm.Select(), spec.Tx.Select()],
]


def shake_hands(what: str, target: Target) -> Answers:
    position, odd = ODD_HANDSHAKES[what]
    with closing(Client(target)) as client:
        for number, (data, reply) in enumerate(c.handshake()):
            answer = client.send(f"handshake, {what}", odd if number == position else data, [reply])
            if what == "nothing odd" or c.is_refusal(answer) or reply == "channel.open-ok":
                yield answer
            if not client.is_open:
                return


def send_frames(what: str, target: Target) -> Answers:
    with connect(target) as client:
        yield client.send(f"frames, {what}", ODD_FRAMES[what], ["channel.flow-ok"])


def _ask_each(client: Client, methods: list[Any], note: str = "") -> Answers:
    for method in methods:
        message = Message() if isinstance(method, spec.Basic.Publish) else None
        passive = ", passive" if getattr(method, "passive", False) else ""
        yield client.ask(name_of(method) + passive + note, method, message=message)


def use_channel(methods: list[Any], target: Target) -> Answers:
    with connect(target) as client:
        yield from _ask_each(client, methods)


def _uses_of(queue: str) -> list[Any]:
    return [
        spec.Queue.Declare(queue=queue, passive=True),
        spec.Queue.Declare(queue=queue, durable=True),
        spec.Queue.Bind(queue=queue, exchange="amq.direct"),
        spec.Queue.Unbind(queue=queue, exchange="amq.direct"),
        spec.Basic.Get(queue=queue),
        spec.Basic.Consume(queue=queue),
        spec.Queue.Purge(queue=queue),
        spec.Queue.Delete(queue=queue),
    ]


def use_locked_queue(target: Target) -> Answers:
    with connect(target) as owner, connect(target) as client:
        owner.ask("", spec.Queue.Declare(queue=THEIRS, exclusive=True))
        yield from _ask_each(client, _uses_of(THEIRS), ", locked")
        owner.ask("", spec.Queue.Delete(queue=THEIRS))


def _manage(target: Target, method: str, path: str, **body: str) -> None:
    with requests.Session() as session:
        session.auth, session.trust_env = GUEST, False
        url = f"{target.http_url}/api/{path}"
        session.request(method, url, json=body, timeout=c.PATIENCE_S).raise_for_status()


def use_without_rights(methods: list[Any], target: Target) -> Answers:
    """The user has every right to MINE, and none to anything else."""
    rights = dict.fromkeys(("configure", "write", "read"), rf"^\Q{MINE}\E$")
    onward = {"x-dead-letter-exchange": THEIRS}
    _manage(target, "PUT", f"users/{LIMITED.user}", password=LIMITED.password, tags="")
    try:
        _manage(target, "PUT", f"permissions/%2F/{LIMITED.user}", **rights)
        with connect(target, [MINE, THEIRS]) as owner, connect(target, login=LIMITED) as client:
            owner.ask("", spec.Queue.Declare(queue=THEIRS, durable=True))
            declare = spec.Queue.Declare(queue=MINE, durable=True)
            yield client.ask("declare with dead letters, no rights", declare, onward)
            owner.ask("", declare, onward)
            yield client.ask("redeclare with dead letters, no rights", declare, onward)
            yield from _ask_each(client, methods, ", no rights")
    finally:
        _manage(target, "DELETE", f"users/{LIMITED.user}")


def fixed() -> Iterator[Case]:
    yield from (partial(shake_hands, what) for what in ODD_HANDSHAKES)
    yield from (partial(send_frames, what) for what in ODD_FRAMES)
    yield from (partial(use_channel, methods) for methods in CHANNEL_METHODS)
    yield use_locked_queue
    passive, *uses = _uses_of(THEIRS)
    uses += [
        spec.Queue.Declare(),
        spec.Queue.Bind(queue=MINE, exchange="amq.direct"),
        spec.Exchange.Declare(exchange=THEIRS),
        spec.Exchange.Bind(destination=THEIRS, source="amq.direct"),
        spec.Exchange.Delete(exchange=THEIRS),
        spec.Basic.Publish(routing_key=MINE),
    ]
    for methods in (uses, [passive], [spec.Exchange.Declare(exchange="amq.topic", passive=True)]):
        yield partial(use_without_rights, methods)
