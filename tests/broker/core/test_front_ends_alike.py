"""Each right and each limit is the core's, so every front end enforces it alike."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import trio

from broker.protocols.stream.wire import ResponseCode as Code
from chaos.client import Login
from chaos.sim.story import story
from tests.broker.core.front_ends import (
    FRONT_ENDS,
    NO_ANSWER,
    Amqp091,
    Amqp10,
    Mqtt,
    Refused,
    Stomp,
    StreamProtocol,
)
from tests.broker.http.support import EVERYTHING, Api

ANN = Login("ann", "secret")
MAX_BYTES = 2000


class Operator:
    """Sets the conditions of a case. Each method is called once to forbid, and once to allow."""

    def __init__(self, node):
        self.node, self.api = node, Api(node)

    async def state(self):
        await trio.sleep(1)
        return {queue["name"]: queue["messages"] for queue in await self.api.get("queues")}


def right(name):
    async def set_up(operator, is_allowed):
        others = dict.fromkeys(EVERYTHING, "" if is_allowed else ".*")
        own = {name: ".*" if is_allowed else "^other$"}
        await operator.api.ok("PUT", "permissions/%2F/ann", others | own)

    return set_up


def limit(path, too_low):
    async def set_up(operator, is_allowed):
        await operator.api.ok("PUT", path, {"value": too_low + is_allowed})

    return set_up


async def password(operator, is_allowed):
    await operator.api.ok("PUT", "users/ann", {"password": "secret" if is_allowed else "another"})


async def vhost_access(operator, is_allowed):
    await operator.api.ok("PUT" if is_allowed else "DELETE", "permissions/%2F/ann", EVERYTHING)


async def free_memory(operator, is_allowed):
    operator.node.memory_used_bytes = 0 if is_allowed else 1 << 50
    await trio.sleep(1)


async def free_disk(operator, is_allowed):
    operator.node.disk.capacity_bytes = 1 << 40 if is_allowed else 100 << 20
    await trio.sleep(1)


async def nothing(operator, is_allowed):
    """The request itself differs."""


class Rule(NamedTuple):
    set_up: Callable
    request: Callable  # Of a client, and of whether it is to be allowed.
    codes: tuple  # The refusal in each front end, or None where the rule has no meaning.


def declare(client, _):
    return client.declare("new")


def publish(client, _):
    return client.publish("log")


NO_RIGHT = 403, Code.ACCESS_REFUSED, 401
INVALID = 406, Code.PRECONDITION_FAILED, 400
BLOCKED = NO_ANSWER, NO_ANSWER, 503
TOO_MANY_CONNECTIONS = 530, Code.VHOST_ACCESS_FAILURE, None  # An HTTP request is no connection.

RULES = {
    "password": Rule(password, declare, (403, Code.AUTHENTICATION_FAILURE, 401)),
    "access to the vhost": Rule(vhost_access, declare, (530, Code.VHOST_ACCESS_FAILURE, 401)),
    "configure, to declare": Rule(right("configure"), declare, NO_RIGHT),
    "configure, to delete": Rule(right("configure"), lambda c, _: c.delete("log"), NO_RIGHT),
    "write": Rule(right("write"), publish, NO_RIGHT),
    "read": Rule(right("read"), lambda c, _: c.read("log"), NO_RIGHT),
    "max-queues": Rule(limit("vhost-limits/%2F/max-queues", 1), declare, INVALID),
    "a vhost's max-connections": Rule(
        limit("vhost-limits/%2F/max-connections", 0), declare, TOO_MANY_CONNECTIONS
    ),
    "a user's max-connections": Rule(
        limit("user-limits/ann/max-connections", 0), declare, TOO_MANY_CONNECTIONS
    ),
    "a user's max-channels": Rule(
        limit("user-limits/ann/max-channels", 0), declare, (530, None, None)
    ),
    "message size": Rule(
        nothing,
        lambda client, fits: client.publish("log", b"x" * (MAX_BYTES + (not fits))),
        (406, Code.FRAME_TOO_LARGE, 400),
    ),
    "range of an argument": Rule(
        nothing, lambda client, fits: client.declare("new", "1s" if fits else "0s"), INVALID
    ),
    "reserved prefix": Rule(
        nothing,
        lambda client, fits: client.declare("amqnew" if fits else "amq.new"),
        (403, Code.PRECONDITION_FAILED, 401),
    ),
    "memory alarm": Rule(free_memory, publish, BLOCKED),
    "disk alarm": Rule(free_disk, publish, BLOCKED),
}

CASES = [
    pytest.param(rule, front_end, code, id=f"{name}-{front_end.__name__}")
    for name, rule in RULES.items()
    for front_end, code in zip(FRONT_ENDS, rule.codes, strict=True)
    if code is not None
]
# A later protocol has a code for each of AMQP 0-9-1's, and some rules have no meaning in it.
CODES_OF = {
    Amqp10: {
        403: "amqp:unauthorized-access",
        406: 409,
        530: "amqp:not-allowed",
        NO_ANSWER: NO_ANSWER,
        "password": "sasl",
        "message size": "amqp:link:message-size-exceeded",
        "reserved prefix": 403,
    },
    Stomp: {
        403: "access_refused",
        406: "precondition_failed",
        530: "Bad CONNECT",
        NO_ANSWER: NO_ANSWER,
        "password": "Bad CONNECT",
        "configure, to delete": None,
        "a user's max-channels": "not_allowed",
    },
    Mqtt: {
        "password": 0x86,
        "access to the vhost": 0x87,
        "write": 0x87,
        "a vhost's max-connections": 0x87,
        "a user's max-connections": 0x87,
        "message size": 0x95,
        NO_ANSWER: NO_ANSWER,
    },
}
CASES += [
    pytest.param(rule, front_end, code, id=f"{name}-{front_end.__name__}")
    for name, rule in RULES.items()
    for front_end, codes in CODES_OF.items()
    if (code := codes.get(name, codes.get(rule.codes[0]))) is not None
]


async def start(cluster):
    (node,) = await cluster.start(
        1, max_message_bytes=MAX_BYTES, disk_free_limit_bytes=256 << 20, protocols=("mqtt", "stomp")
    )
    await node.declare("log", "stream")
    await node.publish("log", b"first")
    operator = Operator(node)
    await operator.api.add_user("ann", "management")
    await operator.api.ok("POST", "bindings/%2F/e/amq.topic/q/log", {"routing_key": "log"})
    return operator


@pytest.mark.parametrize(("rule", "front_end", "code"), CASES)
@story()
async def test_a_rule_refuses_the_request_and_changes_nothing(cluster, rule, front_end, code):
    operator, client = await start(cluster), front_end(cluster, ANN)
    await rule.set_up(operator, False)
    with pytest.raises(Refused) as refusal:
        await rule.request(client, False)
    assert (refusal.value.code, await operator.state()) == (code, {"log": 1})

    await rule.set_up(operator, True)
    await rule.request(client, True)


FAULTS = [
    (Amqp091, "read", "broker.protocols.amqp091.channel_output.deliver_parts", 541),
    (Amqp091, "publish", "broker.protocols.amqp091.confirms.confirm_frame", 541),
    (Amqp091, "publish", "broker.protocols.amqp091.confirms.ConfirmTracker._resolve", 541),
    (Amqp091, "read", "broker.protocols.amqp091.methods.BasicConsumeOk", 541),
    (Amqp091, "publish", "broker.protocols.amqp091.scanner.scan_publishes", 541),
    (
        StreamProtocol,
        "read",
        "broker.protocols.stream.subscription.wire_chunks_of",
        Code.INTERNAL_ERROR,
    ),
    (
        StreamProtocol,
        "publish",
        "broker.protocols.stream.publishers.PublisherCommands._report",
        Code.INTERNAL_ERROR,
    ),
    (StreamProtocol, "publish", "broker.protocols.stream.publishers.batch_of", Code.INTERNAL_ERROR),
    (Amqp10, "read", "broker.formats.amqp10_message.MessageEncoder.head", "amqp:internal-error"),
    (Amqp10, "publish", "broker.protocols.amqp10.incoming.settlement_frame", "amqp:internal-error"),
    (Stomp, "read", "broker.protocols.stomp.deliveries.headers_of", "internal_error"),
    (Stomp, "publish", "broker.protocols.stomp.sending.Receipts._answer", "internal_error"),
    (Mqtt, "read", "broker.protocols.mqtt.outbox.Outbox._begin", 0x80),
    (Mqtt, "read", "broker.protocols.mqtt.inbox.Inbox.try_publish", 0x80),
    (Mqtt, "publish", "broker.protocols.mqtt.inbox.Inbox._answer", 0x80),
]


def fail(*_):
    raise RuntimeError("a planted fault")


@pytest.mark.parametrize(("front_end", "request_name", "function", "code"), FAULTS)
@story(errors=["connection failed"])
async def test_an_exception_in_a_front_end_closes_only_its_connection(
    cluster, monkeypatch, front_end, request_name, function, code
):
    operator = await start(cluster)
    request = getattr(front_end(cluster, ANN), request_name)
    async with operator.node.client() as bystander:
        with monkeypatch.context() as planted, pytest.raises(Refused) as refusal:
            planted.setattr(function, fail)
            await request("log")
        await trio.sleep(5)
        declared = await bystander.call(bystander.channel.queue_declare, "log", passive=True)

    assert (refusal.value.code, declared.consumer_count) == (code, 0)
    await request("log")


@story(errors=["connection failed"])
async def test_a_front_end_that_fails_while_closing_still_gives_its_deliveries_back(
    cluster, monkeypatch
):
    (node,) = await cluster.start(1)
    await node.declare("jobs")
    await node.publish("jobs", b"job")
    with monkeypatch.context() as planted:
        for step in ("_stop", "_prepare_close", "_finish_closing"):
            planted.setattr(f"broker.protocols.amqp091.connection.AmqpConnection.{step}", fail)
        async with node.client() as client:
            assert await client.get("jobs", lambda *_: None)
        await cluster.until(lambda: not node.parts.clients)

    assert await node.drain("jobs") == [b"job"]
